"""The reasons for which a field needs review."""

from collections.abc import Sequence
from dataclasses import replace

from vabs_fast.parsing.schema import Json
from vabs_fast.pipelines.extraction.fields import FieldReading
from vabs_fast.result import FieldValue

NOT_PRINTED = "The value was not found in the page's text."
PARTLY_PRINTED = "A part of the value was not found in the page's text."
REPEATED_TEXT = "Two parts of the value were read from the same printed text."
PARTIAL_TEXT = "A list inside this value was read from only an excerpt of the document."
MAY_BE_ABSENT = "The document may not state this field."
MAY_BE_PRESENT = "No value was read, but the document may state this field."
LOW_CONFIDENCE = "The confidence is low."
AMBIGUOUS_CELL = "The field's name and description do not identify one row and column of the table."
EMPTY_CELL = "The table cell that the field names has no value of its type."
UNVERIFIED = "The latency budget ended before the value was checked against the page's text."
TRUNCATED = "The value reached its length limit, and is incomplete."
INCOMPLETE_LIST = "The page has similar rows that were not read as items."
SKIPPED_PAGE = "The list may continue on a page from which no item was read."
UNCERTAIN_ITEMS = "Some items may not belong to this list."
DROPPED_ITEMS = "Items that were not found in the page's text, or exceed maxItems, were omitted."

MIN_CONFIDENCE = 0.8  # A less probable value, or absence of one, needs review.


def flag_value(value: FieldValue, *reasons: str | bool | None) -> FieldValue:
    """Mark `value` with its first reason. A reason that does not apply is False or None."""
    reason = next((each for each in (value.review_reason, *reasons) if isinstance(each, str)), None)
    return replace(value, needs_review=reason is not None, review_reason=reason)


def describe_ambiguity(readings: Sequence[Json]) -> str | None:
    if len(readings) < 2:
        return None
    return f"The notation is ambiguous: it may mean {' or '.join(map(str, readings))}."


def build_value(reading: FieldReading) -> FieldValue:
    """Return a value without evidence, marked only if it is truncated or ambiguous."""
    value = FieldValue(reading.value, reading.probability, truncated=reading.truncated)
    return flag_value(
        value, reading.truncated and TRUNCATED, describe_ambiguity([reading.value, *reading.alternatives])
    )


def flag_unprinted(value: FieldValue, is_choice: bool) -> FieldValue:
    """Mark a value that no text supports. A choice need not be printed, so only its probability counts."""
    if value.value is None:
        return value
    is_improbable = value.confidence is not None and value.confidence < MIN_CONFIDENCE
    return flag_value(value, is_improbable and LOW_CONFIDENCE if is_choice else NOT_PRINTED)
