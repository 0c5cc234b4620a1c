"""Compares the model's own answer for a field with the values that a page prints."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from rapidfuzz import fuzz

from vabs_fast.ocr import PageText, locate_span, normalize_text
from vabs_fast.parsing.values.dates import find_dates
from vabs_fast.parsing.values.numbers import find_numbers
from vabs_fast.pipelines.extraction.candidates import Candidate, get_shape, get_value_key

_MIN_SIMILARITY = 0.5
_MIN_LOCATED_SIMILARITY = 0.8


class Draft(NamedTuple):
    """The model's own answer for a field."""

    text: str
    probability: float | None
    presence: float = 0  # the log-odds of Yes when it is asked whether the document states the field


class DraftMatcher:
    def __init__(self, text: str) -> None:
        self.shape, self._key = get_shape(text), normalize_text(text)
        self._values: set[Hashable] = {frozenset(each.values.values()) for each in find_dates(text)}
        self._values |= {self._key} | {float(v) for each in find_numbers(text) for v in each.values.values()}

    def is_equal(self, candidate: Candidate) -> bool:
        """A model may drop a sign or change a date's format."""
        key = get_value_key(candidate.text, candidate.shape)
        return (abs(key) if isinstance(key, float) else key) in self._values

    def compute_similarity(self, candidate: Candidate) -> float:
        """Return 1 for the draft's value, less for a misreading or a part of it, and 0 for another value."""
        if self.is_equal(candidate):
            return 1
        similarity = fuzz.ratio(self._key, normalize_text(candidate.text)) / 100
        return max(0, (similarity - _MIN_SIMILARITY) / (1 - _MIN_SIMILARITY))


def locate_draft(text: str, pages: Mapping[int, PageText]) -> Candidate | None:
    """Return the whole words that spell `text` most nearly, which may be only part of a line."""
    spans = {}
    for index, page in pages.items():
        page_key = normalize_text("".join(line.text for line in page.lines))
        is_near = fuzz.partial_ratio(normalize_text(text), page_key) >= 100 * _MIN_LOCATED_SIMILARITY
        if is_near and (span := locate_span(text, page)):
            spans[index] = span
    if not spans:
        return None
    index, span = max(spans.items(), key=lambda entry: entry[1].similarity)
    if span.similarity < _MIN_LOCATED_SIMILARITY and not (
        span.is_superstring and span.similarity > _MIN_SIMILARITY
    ):
        return None
    row_index = next(row_index for row_index, row in enumerate(pages[index].rows) if span.lines[0] in row)
    words = span.text.strip(" ,;:")
    label = span.lines[0].text.partition(words)[0] if words in span.lines[0].text else ""
    return Candidate(words, get_shape(words), index, row_index, span.lines, label, is_whole=False)
