"""Looks up the values whose printed labels match a question, as in a form or a table."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import regex

from vabs_fast.ocr import PageText, extract_terms
from vabs_fast.pipelines.extraction.candidates import Candidate, get_shape, get_value_key, list_candidates
from vabs_fast.pipelines.extraction.cells import extract_cell_terms, match_cells, select_cells
from vabs_fast.pipelines.extraction.labels import (
    GENERIC_TERMS,
    MAX_LABEL_LENGTH,
    MIN_QUERY_MATCH,
    compute_match,
    weigh_terms,
)
from vabs_fast.pipelines.extraction.tables import list_tables

_MAX_ENTRY_COUNT = 4
_MATCH_TOLERANCE = 0.9  # An entry is kept if it has this fraction of the best match.
_NEXT_LABEL = regex.compile(r"\s\S*\pL[:\uff1a](?!//)")


class Entry(NamedTuple):
    label: str
    value: str
    match: float  # 1 if the label has exactly the question's words
    page_index: int
    line_count: int


def find_entries(pages: Sequence[PageText], query: str) -> list[Entry]:
    """Return the few distinct values whose labels best match `query`, the best first."""
    query_terms = set(extract_terms(query))
    printed = [query_terms.intersection(extract_terms(page.text)) for page in pages]
    weights = weigh_terms(query_terms, set().union(*printed))
    entries = _list_cell_entries(pages, query)
    entries += [
        entry
        for index, page in enumerate(pages)
        if printed[index]
        for entry in _iterate_entries(page, index, weights)
    ]
    entries.sort(key=lambda entry: (-entry.match, -entry.line_count))
    selected: list[Entry] = []
    for entry in entries:
        if entry.match < _MATCH_TOLERANCE * entries[0].match or len(selected) == _MAX_ENTRY_COUNT:
            break
        if not match_answer(entry.value, selected):
            selected.append(entry)
    return selected


def match_answer(text: str, entries: Sequence[Entry]) -> float:
    """Return the match of the best entry whose value has all the words of `text`, or 0."""
    keys = _get_word_keys(text)
    return max((each.match for each in entries if keys and keys <= _get_word_keys(each.value)), default=0)


def _get_word_keys(text: str) -> set[Hashable]:
    """Equal numbers have equal keys, however they are printed."""
    shapes = {word: get_shape(word) for word in text.split()}
    return {get_value_key(word, shape.replace("integer", "amount")) for word, shape in shapes.items()} - {""}


def _iterate_entries(page: PageText, page_index: int, weights: Mapping[str, float]) -> Iterator[Entry]:
    """A value is labelled by the words before it, by those above it, or by both."""
    candidates = list_candidates(page, page_index)
    # Without a colon, the text beside a label may be the header of the next column.
    continued_lines = {
        each.lines
        for each in candidates
        if each.is_continued and (each.left_label.endswith(":") or each.left_label in each.lines[0].text)
    }
    # "Total" in "Total  1.25" is not also the label of the text below it.
    used_labels = {each.left_label for each in candidates if each.shape != "text" and each.is_adjacent}
    for candidate in candidates:
        left, upper, terms = candidate.left_label, candidate.upper_label, set(extract_terms(candidate.text))
        is_label = candidate.text.endswith(":") or (terms and terms <= weights.keys())
        if is_label or (len(candidate.lines) > 1 and candidate.lines[:-1] not in continued_lines):
            continue
        labels = [(left,), (left, upper)]
        if candidate.shape != "text" or upper not in used_labels:
            labels.append((upper,))
        match, best = max((_match_label(each, weights), each) for each in labels)
        if match >= MIN_QUERY_MATCH:
            yield Entry(
                _join_labels(best),
                _extend_value(candidate),
                match,
                page_index,
                len(candidate.lines),
            )


def _extend_value(candidate: Candidate) -> str:
    """Return the text from `candidate` to the next label, since a number may start a longer value."""
    text, line = candidate.text, candidate.lines[0].text
    after_label = line.partition(candidate.left_label)[2] or line if candidate.left_label else line
    if candidate.shape != "text" and (match := regex.search(rf"(?<!\d){regex.escape(text)}.*", after_label)):
        text = match[0]
    return str(_NEXT_LABEL.split(text, 1)[0])


def _list_cell_entries(pages: Sequence[PageText], query: str) -> list[Entry]:
    matches = match_cells(dict(enumerate(map(list_tables, pages))), extract_cell_terms(query))
    return [
        Entry(_join_labels([*cell.row_labels, *cell.headers]), cell.line.text, cell.match, cell.page_index, 1)
        for cell in select_cells(matches)
        if cell.line
    ]


def _join_labels(labels: Sequence[str]) -> str:
    return ", ".join(label.strip(" :") for label in labels)


def _match_label(parts: Sequence[str], weights: Mapping[str, float]) -> float:
    terms = [set(extract_terms(part)) if len(part) <= MAX_LABEL_LENGTH else set() for part in parts]
    matches = [each & weights.keys() for each in terms]
    matched = set().union(*matches)
    # Each part of a combined label must add a specific word.
    if not matched or (len(parts) > 1 and any(matched - GENERIC_TERMS <= each for each in matches)):
        return 0
    return compute_match(matched, set().union(*terms), weights)
