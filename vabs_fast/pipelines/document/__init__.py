"""Reads pages of text."""
