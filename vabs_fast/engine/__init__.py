"""The native inference engine: scheduling, prefix caching and sampling."""
