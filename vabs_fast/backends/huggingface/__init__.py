"""The Transformers engine: any image-text model, run through its own modules and caches."""
