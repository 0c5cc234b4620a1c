"""Estimates the probability that each candidate is a field's value, with a conditional logit model.

`python -m bench.fit_fields` fits weights.json.
"""

import functools
import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib.resources import files
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from vabs_fast.ocr import PageText
from vabs_fast.pipelines.extraction.candidates import (
    SHAPES_BY_VALUE_TYPE,
    TRAILING_CODE,
    Candidate,
    get_value_key,
    is_label,
)
from vabs_fast.pipelines.extraction.drafts import Draft, DraftMatcher, locate_draft
from vabs_fast.pipelines.extraction.field_cells import FieldCells
from vabs_fast.pipelines.extraction.labels import FieldQuery, get_range_side, looks_like_label

_DEFAULT_PROBABILITY = 0.5  # of a draft from a backend without log-probabilities
_MAX_PRESENCE = 3
_MIN_PARTIAL_MATCH = 0.5  # of a label that has some of a field's specific words
_VALUE = re.compile(r"\d[.,/]?\d\d")


class Option(NamedTuple):
    """One distinct value, at its best occurrence. A None `candidate` stands for none of the page's values."""

    candidate: Candidate | None
    features: dict[str, float]


@functools.cache
def load_coefficients() -> Mapping[str, float]:
    return json.loads(files(__package__).joinpath("weights.json").read_text())


def compute_probabilities(options: Sequence[Option], coefficients: Mapping[str, float]) -> np.ndarray:
    return softmax([sum(coefficients[name] * x for name, x in each.features.items()) for each in options])


def list_options(
    query: FieldQuery,
    cells: FieldCells,
    draft: Draft,
    candidates: Sequence[Candidate],
    pages: Mapping[int, PageText],
) -> list[Option]:
    """Return the option of no value, followed by each distinct value that has the field's type."""
    if shapes := SHAPES_BY_VALUE_TYPE.get(query.value_type):
        candidates = [each for each in candidates if each.shape in shapes]
    else:
        candidates = [*candidates, *filter(None, [locate_draft(draft.text, pages)])]
    groups = defaultdict(list)
    for candidate in candidates:
        groups[get_value_key(candidate.text, candidate.shape)].append(candidate)
    builder = _OptionBuilder(query, cells, draft, candidates, pages[0])
    none_features = {"none": 1, "none_presence": min(max(draft.presence, -_MAX_PRESENCE), _MAX_PRESENCE)}
    return [Option(None, none_features), *map(builder.build_option, groups.values())]


class _OptionBuilder:
    def __init__(
        self,
        query: FieldQuery,
        cells: FieldCells,
        draft: Draft,
        candidates: Sequence[Candidate],
        first_page: PageText,
    ) -> None:
        self._query, self._draft_text, self._matcher = query, draft.text, DraftMatcher(draft.text)
        self._cells = cells
        # The square root offsets the length of a value, which lowers its probability.
        self._certainty = math.sqrt(_DEFAULT_PROBABILITY if draft.probability is None else draft.probability)
        self._word_row_counts = [0, *accumulate(is_label(row.text) for row in first_page.joined_rows)]
        labelled = [each for each in candidates if max(self._match_labels(each)) >= _MIN_PARTIAL_MATCH]
        self._is_labelled = bool(labelled)
        keys = (get_value_key(each.text, each.shape) for each in labelled)
        self._max_labelled_amount = max((key for key in keys if isinstance(key, float)), default=None)
        self._is_draft_printed = any(
            self._matcher.is_equal(each) for each in candidates if each.shape != "text"
        )
        # A label such as "End date" or "Ship to" has priority over the end of any printed range.
        self._has_side_label = any(
            not each.range_side and self._get_label_side(each) == query.range_side for each in labelled
        )
        self._first_range = next(
            (each.lines for each in candidates if each.range_side and each.shape == "date"), ()
        )

    def build_option(self, group: Sequence[Candidate]) -> Option:
        """`group` has the occurrences of one value."""
        query, matches = self._query, list(map(self._match_labels, group))
        best, (left_matches, upper_matches) = self._select_occurrence(group), zip(*matches, strict=True)
        similarity, is_text = self._matcher.compute_similarity(best), best.shape == "text"
        if self._is_draft_printed and not is_text:  # A similar number is then not what the model read.
            similarity = float(similarity == 1)
        key, side = get_value_key(best.text, best.shape), self._match_side(best)
        labels = [(each.left_label, each.upper_label) for each in group]
        row_count = len({(each.page_index, each.row_index) for each in group})
        features = {
            "left_label": max(left_matches),
            "upper_label": max(upper_matches),
            "both_labels": self._cells.get_match(best)
            or max(min(query.match_label(x) + query.match_description(x) for x in pair) for pair in labels),
            "description_label": max(query.match_description(label) for pair in labels for label in pair),
            "draft_similarity": similarity,
            "draft_probability": similarity**2 * self._certainty,
            "unlabelled_draft": similarity * (not self._is_labelled),
            "draft_shape": best.shape == self._matcher.shape,
            "expected_shape": query.match_shape(best),
            "range_side": side,
            "first_range": side == 1 and best.lines == self._first_range,
            "amount_count": math.log(row_count) * (best.shape == "amount"),
            "largest_labelled_amount": key == self._max_labelled_amount,
            "first_rows": is_text
            and not group[0].page_index
            and 1 / (1 + self._word_row_counts[group[0].row_index]),
            "is_label": is_text and looks_like_label(best.text),
            "wrap_count": (len(best.lines) - 1) * (1 - similarity),
            "is_continued": best.is_continued and similarity < 1,
            "is_partial": query.value_type == "text" and not any(each.is_whole for each in group),
            "extra_digits": is_text and _has_digit(best.text) and not _has_digit(self._draft_text),
            "extra_comma": is_text and "," in best.text and "," not in self._draft_text,
            "trailing_code": is_text and bool(TRAILING_CODE.search(best.text)),
            "ocr_error": 1 - max(min(line.confidence for line in each.lines) for each in group),
        }
        return Option(best, {name: float(value) for name, value in features.items()})

    def _select_occurrence(self, group: Sequence[Candidate]) -> Candidate:
        return max(group, key=lambda each: (max(self._match_labels(each)), self._match_side(each)))

    def _match_labels(self, candidate: Candidate) -> tuple[float, float]:
        """Return the matches of the left and the upper label. "Total: 1.25" labels no value below it."""
        if (match := self._cells.get_match(candidate)) or self._cells.has_value:
            return match, match
        left, upper = map(self._query.match_label, (candidate.left_label, candidate.upper_label))
        return left, upper and upper * (not _VALUE.search(candidate.upper_label))

    def _get_label_side(self, candidate: Candidate) -> int:
        left, upper = self._match_labels(candidate)
        return (
            get_range_side(candidate.left_label if left >= upper else candidate.upper_label)
            if left or upper
            else 0
        )

    def _match_side(self, candidate: Candidate) -> int:
        """Return 1 if `candidate` is the field's end of a range, -1 if it is the other end, or else 0."""
        if not self._query.range_side:
            return 0
        side = self._get_label_side(candidate) if self._has_side_label else candidate.range_side
        return side * self._query.range_side


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))
