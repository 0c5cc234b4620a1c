"""One pipeline for each kind of request. Each has a `run(request) -> Result` function."""
