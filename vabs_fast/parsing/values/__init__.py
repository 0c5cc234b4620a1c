"""Finds printed numbers and dates, and parses them by their document's conventions."""
