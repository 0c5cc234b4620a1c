"""Puzzles as search tasks: their states, actions and prompts."""
