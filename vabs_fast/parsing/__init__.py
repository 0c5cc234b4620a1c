"""Parsers for questions, options, schemas and model output."""
