"""Putting a picture's shuffled pieces back in order."""
