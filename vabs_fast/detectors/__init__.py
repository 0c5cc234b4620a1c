"""Open-vocabulary object detectors, which propose the boxes that the model verifies."""
