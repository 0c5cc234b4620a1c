"""Answers a directory of files or a table of questions, and writes a spreadsheet."""
