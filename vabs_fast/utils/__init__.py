"""Validation, cancellation, profiling and file system helpers that every layer may use."""
