"""The request fields that differ between servers, and the variant of each that one server accepts."""

from collections.abc import Mapping
from typing import Any

from vabs_fast.backends.base import UNLIMITED_TOKENS

type Fields = dict[str, Any]

_LIMIT_SUFFIX = "_tokens"  # matches both of `_LIMIT_FIELDS` in an error message
_LIMIT_FIELDS = {"max_completion_tokens", "max_tokens"}
_MIN_ACCEPTED_LIMIT = 16  # OpenAI's reasoning models reject a limit of one token
_FORMAT_FIELD = "response_format"
_DISABLE_THINKING_FIELDS: Fields = {
    "reasoning_effort": "none",
    # The flag's name differs between chat templates, which ignore unknown names.
    "chat_template_kwargs": {"enable_thinking": False, "thinking": False},
}
_NONSTANDARD_FIELDS = {*_DISABLE_THINKING_FIELDS, "repetition_penalty", "top_k", "min_p"}


class Dialect:
    """Each feature has variants, in order of preference. An error that mentions it selects the next one.

    A request applies fallbacks to a copy, which is merged only on success, so a request that is invalid for
    another reason changes nothing.
    """

    def __init__(self, extra_body: Mapping[str, Any]) -> None:
        self._extra_body = extra_body
        self._variant_indices: dict[str, int] = {}  # by feature
        self._has_succeeded = False

    @property
    def rejects_logprobs(self) -> bool:
        return not self._build_variants(1, {"logprobs": True})["logprobs"][
            self._variant_indices.get("logprobs", 0)
        ]

    def copy(self) -> "Dialect":
        copy = Dialect(self._extra_body)
        copy._variant_indices, copy._has_succeeded = dict(self._variant_indices), self._has_succeeded
        return copy

    def merge_accepted(self, accepted: "Dialect") -> None:
        indices = dict(self._variant_indices)
        for feature, index in accepted._variant_indices.items():
            indices[feature] = max(index, indices.get(feature, 0))
        indices.pop(_FORMAT_FIELD, None)  # The rejection may be specific to one schema.
        self._variant_indices, self._has_succeeded = indices, True

    def build_fields(self, max_tokens: int, requested: Fields) -> Fields:
        """Return the request's fields. `extra_body` overrides them, and a value of None omits its field."""
        fields: Fields = {}
        for feature, variants in self._build_variants(max_tokens, requested).items():
            fields |= variants[self._variant_indices.get(feature, 0)]
        for name, value in self._extra_body.items():
            is_nested = isinstance(value, dict) and isinstance(fields.get(name), dict)
            fields[name] = fields[name] | value if is_nested else value
        return {name: value for name, value in fields.items() if value is not None}

    def apply_fallback(self, error_message: str, max_tokens: int, requested: Fields) -> bool:
        """Select the next variant of the rejected features. Return False if there is none."""
        variants = self._build_variants(max_tokens, requested)
        with_fallback = [
            feature
            for feature in variants
            if self._variant_indices.get(feature, 0) + 1 < len(variants[feature])
        ]
        # Some servers append the whole request to the error, so only the first mention counts.
        if mentioned := [feature for feature in with_fallback if feature in error_message]:
            rejected = [min(mentioned, key=error_message.index)]
        elif self._has_succeeded:
            rejected = []
        else:  # Some servers do not name the unknown field.
            rejected = [feature for feature in with_fallback if feature in _NONSTANDARD_FIELDS]
        for feature in rejected:
            self._variant_indices[feature] = self._variant_indices.get(feature, 0) + 1
        return bool(rejected)

    def detect_ignored_limit(self, token_count: int) -> None:
        """Switch to `max_tokens` if the server ignored `max_completion_tokens=1`, as older ones do."""
        if token_count > 1 and not self._variant_indices.get(_LIMIT_SUFFIX):
            self._variant_indices = self._variant_indices | {_LIMIT_SUFFIX: 1}

    def _build_variants(self, max_tokens: int, requested: Fields) -> dict[str, list[Fields]]:
        variants = {
            name: [{name: value}, {}] for name, value in (_DISABLE_THINKING_FIELDS | requested).items()
        }
        if "logprobs" in requested:
            variants["logprobs"] = [*({"logprobs": True, "top_logprobs": count} for count in (20, 5)), {}]
        if _FORMAT_FIELD in requested:
            # OpenAI's strict mode accepts only a subset of JSON Schema. Otherwise the schema is a hint.
            schema = {"name": "reply", "schema": requested[_FORMAT_FIELD]}
            variants[_FORMAT_FIELD] = [
                {_FORMAT_FIELD: {"type": "json_schema", "json_schema": schema | {"strict": is_strict}}}
                for is_strict in (True, False)
            ]
        if max_tokens < UNLIMITED_TOKENS and not _LIMIT_FIELDS & self._extra_body.keys():
            variants[_LIMIT_SUFFIX] = [
                {name: limit}
                for limit in (max_tokens, max(max_tokens, _MIN_ACCEPTED_LIMIT))
                for name in ("max_completion_tokens", "max_tokens")
            ]
        return variants
