"""Object detection for `find`, and counting."""
