"""Applies a token limit to a JSON reply that is assembled from separately generated fields."""

import math
from bisect import bisect_right

from vabs_fast.backends.base import Backend, Prompt
from vabs_fast.parsing.schema import Schema
from vabs_fast.server.handler import Json

_MIN_FIELD_TOKENS = 4  # a quote, the key, the colon and the value
_CHARACTERS_PER_TOKEN = 3  # an estimate for JSON, used if the tokenizer is not available


def prune_schema(schema: Schema, max_tokens: int) -> Json:
    """Return the schema without the top-level properties that cannot start within `max_tokens`."""
    kept_keys, token_count = set[str](), 0
    for field in schema.fields:
        if token_count < max_tokens:
            kept_keys.update(field.path[:1])
        token_count += _MIN_FIELD_TOKENS if field.is_required else 0
    document = schema.document
    if not kept_keys or kept_keys == document["properties"].keys():
        return document
    return document | {
        "properties": {key: value for key, value in document["properties"].items() if key in kept_keys},
        "required": [key for key in document.get("required", ()) if key in kept_keys],
    }


def truncate_to_tokens(text: str, max_tokens: int, backend: Backend) -> str:
    def count_remaining_tokens(length: int) -> float:
        return backend.count_remaining_tokens(Prompt((f"?\n{text[:length]}",)))

    baseline = count_remaining_tokens(0)
    if math.isinf(baseline):
        return text[: _CHARACTERS_PER_TOKEN * max_tokens]
    lengths = range(1, len(text) + 1)
    return text[: bisect_right(lengths, max_tokens, key=lambda n: int(baseline - count_remaining_tokens(n)))]
