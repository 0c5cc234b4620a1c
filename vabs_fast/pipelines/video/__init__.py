"""Temporal localization of objects in a video, and answers from the resulting spans."""
