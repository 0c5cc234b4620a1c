"""`vabs serve`: OpenAI's chat and responses APIs, and the routes of the live page."""
