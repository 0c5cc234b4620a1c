"""The backend for OpenAI-compatible endpoints."""
