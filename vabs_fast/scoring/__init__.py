"""Scores crops and answers with a model, and calibrates those scores."""
