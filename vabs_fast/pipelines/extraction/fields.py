"""Generates the values of a schema's fields, as one batch on a shared prefix."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jiter

from vabs_fast.backends.base import (
    UNLIMITED_TOKENS,
    Generation,
    InspectableBackend,
    Parts,
    Prompt,
    SamplingParams,
)
from vabs_fast.errors import ModelError
from vabs_fast.parsing.schema import Field, Json
from vabs_fast.parsing.values.conventions import Conventions
from vabs_fast.parsing.values.conversion import PARSED_TYPES, convert_text
from vabs_fast.request import RequestContext
from vabs_fast.scoring.answer import compute_content_probability
from vabs_fast.scoring.prompts import get_scoring_rule

_LONG_REPLY_FACTOR = 8  # times `max_new_tokens`, for a list or for a schema that is read whole
_MAX_PARSED_TOKENS = 40  # of the draft of a number or a date. Only a reply that loops is longer.
_DEFAULT_PRESENCE = 1  # typical of a stated field; a model that finds none says so in its draft
_NULL_ANSWER = re.compile(
    r"|none|null|n/a|unknown|there (is|are) no\b.*"
    r"|.*(\bnot|n't) (be )?"
    r"(provide|state|mention|show|specif|list|available|given|visible|present|found|includ|contain).*",
    re.IGNORECASE,
)


class FieldReading(NamedTuple):
    value: Json
    probability: float | None  # None if the backend gives no log-probabilities
    truncated: bool = False
    alternatives: Sequence[Json] = ()  # the other readings of an ambiguous number or date


def format_field_question(field: Field) -> str:
    """Return an empty string for a schema that is read whole, which only the caller's question describes."""
    if not field.path:
        return ""
    return f"What {'are' if field.is_list else 'is'} the {_describe_field(field)}?"


def _format_draft_question(field: Field) -> str:
    if field.value_type == "choice" and field.is_valid(True):
        return f"Is this true: {_describe_field(field)}? Answer Yes or No."
    return f"{format_field_question(field)} Answer briefly."


def _describe_field(field: Field) -> str:
    return f"{field.label} ({field.description.rstrip('.')})" if field.description else field.label


def append_notes(parts: Parts, earlier_answer: str) -> Parts:
    return (*parts, f"Notes: {earlier_answer}\n")


def strip_sentence(field: Field, draft: str) -> str:
    """Return "Acme" for "The vendor name is Acme." and for "Vendor name: Acme"."""
    opening = rf"^(the )?{re.escape(field.label)}(\b[^\d:.]{{0,60}}? (is|are):?|:) "
    return re.sub(opening, "", draft.strip(), count=1, flags=re.IGNORECASE).removesuffix(".")


def is_null_answer(text: str) -> bool:
    return bool(_NULL_ANSWER.fullmatch(text))


class FieldReader:
    """Reads the fields of one request, and counts the tokens generated for them."""

    def __init__(self, request: RequestContext) -> None:
        self.request = request
        self.token_count = 0
        self._is_local = isinstance(request.backend, InspectableBackend)

    def read_fields(self, fields: Sequence[Field], parts: Sequence[Parts]) -> list[FieldReading]:
        """Read each field from its entry of `parts`. Equal entries are encoded and prefilled once.

        A small model hallucinates more when it must generate JSON. So a local model first answers freely, and
        is constrained to the field's grammar only if that answer is not a valid value.
        """
        indices = [n for n, field in enumerate(fields) if self._is_local and field.is_scalar]
        drafts = self.generate_drafts([fields[n] for n in indices], [parts[n] for n in indices])
        return self.complete_drafts(fields, parts, dict(zip(indices, drafts, strict=True)), Conventions())

    def generate_drafts(self, fields: Sequence[Field], parts: Sequence[Parts]) -> list[Generation]:
        prompts = list(map(self._build_prompt, parts, map(_format_draft_question, fields)))
        limits = (
            _MAX_PARSED_TOKENS if each.value_type in PARSED_TYPES else UNLIMITED_TOKENS for each in fields
        )
        max_tokens = self.request.config.max_new_tokens
        return self._generate(prompts, [SamplingParams(min(limit, max_tokens)) for limit in limits])

    def complete_drafts(
        self,
        fields: Sequence[Field],
        parts: Sequence[Parts],
        drafts: dict[int, Generation],
        conventions: Conventions,
    ) -> list[FieldReading]:
        """Parse `drafts`, which are by index. Generate JSON for each field that has no valid draft."""
        parts, readings = list(parts), dict[int, FieldReading]()
        for n, draft in drafts.items():
            if values := list_valid_values(fields[n], draft.text, conventions):
                readings[n] = _build_reading(fields[n], values[0], draft)._replace(alternatives=values[1:])
            else:
                parts[n] = append_notes(parts[n], draft.text)
        indices = [n for n in range(len(fields)) if n not in readings]
        generated = self.generate_json([fields[n] for n in indices], [parts[n] for n in indices])
        readings.update(zip(indices, generated, strict=True))
        return [readings[n] for n in range(len(fields))]

    def generate_json(
        self, fields: Sequence[Field], parts: Sequence[Parts], token_limit: int = UNLIMITED_TOKENS
    ) -> list[FieldReading]:
        max_tokens = self.request.config.max_new_tokens
        prompts = [
            self._build_prompt(prefix, format_field_question(field), " Answer in JSON.")
            for field, prefix in zip(fields, parts, strict=True)
        ]
        sampling_params = [
            SamplingParams(
                min(token_limit, max_tokens * (1 if each.is_scalar else _LONG_REPLY_FACTOR)),
                schema=each.reply_schema,
            )
            for each in fields
        ]
        return [
            _build_reading(field, _parse_value(field, generation), generation)
            for field, generation in zip(fields, self._generate(prompts, sampling_params), strict=True)
        ]

    def score_presence(self, fields: Sequence[Field], parts: Sequence[Parts]) -> list[float]:
        """Return the log-odds that each field is stated. An endpoint is not asked: each costs a request."""
        if not (self._is_local and fields):
            return [_DEFAULT_PRESENCE] * len(fields)
        prompts = [
            Prompt((*prefix, f"Does this document state the {field.label}? Answer Yes or No."))
            for field, prefix in zip(fields, parts, strict=True)
        ]
        return self.request.backend.score(prompts, get_scoring_rule(self.request.config)).tolist()

    def _build_prompt(self, parts: Parts, question: str, suffix: str = "") -> Prompt:
        lines = (self.request.question.context, self.request.question.text, question)
        return Prompt((*parts, "\n".join(filter(None, lines)) + suffix))

    def _generate(self, prompts: Sequence[Prompt], params: Sequence[SamplingParams]) -> list[Generation]:
        generations = self.request.backend.generate(prompts, params) if prompts else []
        self.token_count += sum(generation.token_count for generation in generations)
        return generations


def list_valid_values(field: Field, draft: str, conventions: Conventions) -> list[Json]:
    """Return the readings of `draft` that `field` allows, most probable first."""
    text = strip_sentence(field, draft)
    if field.is_optional and is_null_answer(text) and not _is_enum_member(field, text):
        return [None]
    if field.value_type in PARSED_TYPES:
        return list(filter(field.is_valid, convert_text(text, field.value_type, conventions)))
    booleans = [text.lower() == "yes"] if text.lower() in ("yes", "no") else []
    numbers = convert_text(text, "number", conventions) if field.value_type != "text" else []
    return list(filter(field.is_valid, (*numbers, *booleans, text)))[:1]


def _is_enum_member(field: Field, word: str) -> bool:
    """Return whether `field` lists `word`, as an enum may list "none", and does not accept any text."""
    forms = (word, word.lower(), word.capitalize(), word.upper())
    return any(field.is_valid(form) and not field.is_valid(f"{form}x") for form in forms)


def _build_reading(field: Field, value: Json, generation: Generation) -> FieldReading:
    probability = compute_content_probability(generation, field.label)
    return FieldReading(value, probability, generation.finish_reason == "length")


def _parse_value(field: Field, generation: Generation) -> Json:
    # A small model may repeat itself until `max_tokens`, so the complete part of its output is kept.
    truncated = generation.finish_reason == "length"
    partial_mode: Literal["trailing-strings", "off"] = "trailing-strings" if truncated else "off"
    try:
        document = jiter.from_json(generation.text.encode(), allow_inf_nan=False, partial_mode=partial_mode)
        value = document[field.path[-1]] if field.path else document
    except (ValueError, KeyError, TypeError):
        raise ModelError(
            f"the model wrote {generation.text!r:.80} for {field.name}, which is not the JSON that was asked "
            "for: raise max_new_tokens if it is cut off, or use a server that enforces response_format"
        ) from None
    return value[:-1] if truncated and isinstance(value, list) else value
