"""Matches a field's name and description with the labels that a page prints."""

import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import regex
from rapidfuzz.distance import Levenshtein

from vabs_fast.ocr import extract_terms
from vabs_fast.parsing.schema import Field
from vabs_fast.pipelines.extraction.candidates import Candidate, Shape

MIN_LABEL_MATCH = 0.7  # A label that matches this well names the field.
MIN_QUERY_MATCH = 0.6  # likewise for `compute_match`
ABBREVIATIONS = {"#": "number", "no": "number", "nr": "number", "num": "number", "id": "number"}
ABBREVIATIONS |= {"amt": "amount", "qty": "quantity", "inv": "invoice", "ref": "reference", "tel": "phone"}
_MINOR_WEIGHT = 0.3  # of a word that is not printed, or that names only a type, as "number" in "order number"
MAX_LABEL_LENGTH = 60  # A longer text is prose.
_MIN_FUZZY_LENGTH = 5  # A term of this length matches despite one misread character.
_START_WORDS = {"from", "start", "begin", "beginning", "since", "first", "min", "minimum"}
_END_WORDS = {"to", "end", "until", "through", "last", "max", "maximum"}


@functools.lru_cache(4096)
def extract_label_terms(text: str) -> frozenset[str]:
    words = regex.findall(r"[\pL\pM]+|#", text.casefold())
    return frozenset(extract_terms(" ".join(ABBREVIATIONS.get(word, word) for word in words)))


_TERMS_BY_SHAPE: Mapping[Shape, frozenset[str]] = {
    "date": extract_label_terms("date dated day period"),
    "time": extract_label_terms("time"),
    "code": extract_label_terms("number code reference"),
    "amount": extract_label_terms("amount total subtotal sum price cost balance"),
    "text": extract_label_terms("name address description"),
}
_SHAPE_BY_VALUE_TYPE: Mapping[str, Shape] = {
    "number": "amount",
    "date": "date",
    "date-time": "date",
    "time": "time",
}
GENERIC_TERMS = extract_label_terms("date number code amount name value")


def weigh_terms(terms: Iterable[str], printed: Collection[str]) -> dict[str, float]:
    """Return the weight of each of a query's `terms`. `printed` has the terms of the searched text."""
    return {term: 1 if term in printed and term not in GENERIC_TERMS else _MINOR_WEIGHT for term in terms}


def compute_match(
    matched: Collection[str], label_terms: Collection[str], weights: Mapping[str, float]
) -> float:
    """Return a geometric mean of the recall of a query's terms and the precision of a label's."""
    recall = math.fsum(map(weights.__getitem__, matched)) / math.fsum(weights.values())
    return float((recall**2 * len(matched) / len(label_terms)) ** (1 / 3))


class FieldQuery:
    """What a field's schema implies about its label and the shape of its value."""

    def __init__(self, field: Field, schema_fields: Sequence[Field]) -> None:
        terms = extract_label_terms(field.label)
        self._weights = weigh_terms(terms, terms)
        self._quoted_terms = extract_label_terms(field.description)  # A description may be the label itself.
        self._description_terms = self._quoted_terms - terms - GENERIC_TERMS
        self.value_type, self.shape = field.value_type, _infer_shape(field, terms)
        # "ship_to" is not the end of a range, unless the schema also has "ship_from".
        side = get_range_side(field.label)
        is_paired = any(
            get_range_side(other.label) == -side and terms & extract_label_terms(other.label)
            for other in schema_fields
        )
        self.range_side = (
            side if self.shape in ("date", "time", "amount") or (is_paired and not self.shape) else 0
        )
        self.match_label = functools.cache(self._match_label)

    def _match_label(self, label: str) -> float:
        """Return 1 if `label` has exactly the field's words, and less for each missing or extra word."""
        terms = extract_label_terms(label) if len(label) <= MAX_LABEL_LENGTH else frozenset()
        if terms and terms == self._quoted_terms:
            return 1
        if not (matched := {term for term in self._weights if contains_term(terms, term)}):
            return 0
        recall = sum(map(self._weights.__getitem__, matched)) / sum(self._weights.values())
        extra_count = max(
            0, len(terms - GENERIC_TERMS - self._description_terms) - len(matched - GENERIC_TERMS)
        )
        return recall * (1 + 1 / (1 + extra_count)) / 2

    def match_shape(self, candidate: Candidate) -> bool:
        if candidate.shape == "integer":  # One digit is seldom a code.
            return self.shape == "code" and len(candidate.text) > 2
        return candidate.shape == self.shape

    def match_description(self, label: str) -> float:
        """Return the fraction of the label's specific words that only the description has."""
        terms = extract_label_terms(label) - GENERIC_TERMS
        return len(terms & self._description_terms) / max(1, len(terms))


def names_shape(label: str, shape: Shape | None) -> bool:
    """Return whether `label` has a word such as "date" or "total" that announces a value of `shape`."""
    return shape is not None and not extract_label_terms(label).isdisjoint(_TERMS_BY_SHAPE.get(shape, ()))


def looks_like_label(text: str) -> bool:
    return any(names_shape(text, shape) for shape in _TERMS_BY_SHAPE)


def get_range_side(label: str) -> int:
    words = set(regex.findall(r"\pL+", label.casefold()))
    return bool(words & _END_WORDS) - bool(words & _START_WORDS)


def _infer_shape(field: Field, terms: frozenset[str]) -> Shape | None:
    if field.value_type in _SHAPE_BY_VALUE_TYPE:
        return _SHAPE_BY_VALUE_TYPE[field.value_type]
    for source in (terms, extract_label_terms(field.description)):
        if shapes := [shape for shape, words in _TERMS_BY_SHAPE.items() if source & words]:
            return shapes[0]
    return None


def contains_term(terms: Collection[str], term: str) -> bool:
    if term in terms or len(term) < _MIN_FUZZY_LENGTH:
        return term in terms
    return any(len(other) == len(term) and Levenshtein.distance(term, other) <= 1 for other in terms)
