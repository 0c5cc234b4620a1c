"""Builds the prompt prefix that all fields share: a few page overviews, and the relevant text."""

import heapq
from collections.abc import Mapping, Sequence
from functools import reduce

from vabs_fast.backends.base import Parts, TokenBudget, View
from vabs_fast.media import Picture
from vabs_fast.media.geometry import expand_box, get_union_box
from vabs_fast.ocr import PageText
from vabs_fast.pipelines.extraction.candidates import Candidate, get_value_key
from vabs_fast.pipelines.extraction.labels import FieldQuery, looks_like_label, names_shape

_MAX_EXCERPT_LENGTH = 1400  # in characters, unless the labelled values alone are longer
_MAX_ROW_LENGTH = 200
_LABELLED_VALUES_PER_FIELD = 3
_UPPER_LABEL_WEIGHT = 0.8
_MARGIN = 0.05


def select_labelled_values(query: FieldQuery, candidates: Sequence[Candidate]) -> list[tuple[str, Candidate]]:
    """Return the distinct values whose labels best match `query`, each after its label."""
    scores: dict[str, tuple[float, str, Candidate]] = {}
    for candidate in candidates:
        if len(candidate.lines) > 1 or (candidate.shape == "text" and looks_like_label(candidate.text)):
            continue
        is_range_side = candidate.range_side == query.range_side != 0
        shape = candidate.shape if is_range_side else query.shape
        left, upper = (
            query.match_label(label) + query.match_description(label) / 2 + names_shape(label, shape) / 4
            for label in (candidate.left_label, candidate.upper_label)
        )
        score = (left + _UPPER_LABEL_WEIGHT * upper) * (1 + is_range_side + query.match_shape(candidate))
        if score > scores.get(candidate.text, (0,))[0]:
            labels = [candidate.upper_label] * bool(upper) + [candidate.left_label] * bool(left)
            scores[candidate.text] = score, ", ".join(labels), candidate
    best = heapq.nlargest(_LABELLED_VALUES_PER_FIELD, scores.values(), key=lambda entry: entry[0])
    return [(label, candidate) for _, label, candidate in best] or _select_typed_values(query, candidates)


def _select_typed_values(query: FieldQuery, candidates: Sequence[Candidate]) -> list[tuple[str, Candidate]]:
    """Return the first dates or the largest amounts, since a page may label them in another language."""
    values = {
        get_value_key(each.text, each.shape): each
        for each in candidates
        if each.shape == query.shape and each.shape in ("amount", "date")
    }
    keys = sorted(values, key=lambda key: -key if isinstance(key, float) else 0)
    selected = (values[key] for key in keys[:_LABELLED_VALUES_PER_FIELD])
    return [(each.left_label or each.upper_label, each) for each in selected]


def build_excerpt(pages: Mapping[int, PageText], labelled_values: Sequence[tuple[str, Candidate]]) -> str:
    """Return all of a short text. Of a longer one, return its first rows and then the labelled values."""
    rows = [row.text[:_MAX_ROW_LENGTH] for page in pages.values() for row in page.joined_rows]
    if sum(map(len, rows)) <= _MAX_EXCERPT_LENGTH:
        return "\n".join(rows)
    ordered = sorted(labelled_values, key=lambda pair: (pair[1].page_index, pair[1].row_index))
    pairs = dict.fromkeys(_format_pair(label, candidate) for label, candidate in ordered)
    length, first_rows = sum(map(len, pairs)), []
    for row in rows:
        if (length := length + len(row)) > _MAX_EXCERPT_LENGTH:
            break
        first_rows.append(row)
    return "\n".join([*first_rows, *pairs])


def build_text_view(picture: Picture, page: PageText, budget: TokenBudget) -> View:
    """Return an upright view of the picture without the blank margins around its text."""
    if not page.lines:
        return View.of(picture, budget)
    box = expand_box(reduce(get_union_box, (line.box for line in page.lines)), _MARGIN, picture.box)
    view = View(picture, box, budget)
    return view.rotate(page.quarter_turns) if page.quarter_turns else view


def build_text_parts(text: str) -> Parts:
    return (f"Text from the page:\n{text}\n\n",) if text else ()


def _format_pair(label: str, candidate: Candidate) -> str:
    line = candidate.lines[0].text[:_MAX_ROW_LENGTH]
    return line if label in line else f"{label.rstrip(': ')[:_MAX_ROW_LENGTH]}: {line}"
