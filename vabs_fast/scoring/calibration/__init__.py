"""Finds, for any model, which attention heads point at things and what its scores mean."""
