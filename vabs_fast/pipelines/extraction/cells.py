"""Finds the table cells whose row label and column header match a field's or a question's words."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import regex

from vabs_fast.media import TextLine
from vabs_fast.ocr import extract_terms
from vabs_fast.parsing.noun_phrases import FUNCTION_WORDS
from vabs_fast.pipelines.extraction.candidates import is_label
from vabs_fast.pipelines.extraction.labels import (
    ABBREVIATIONS,
    GENERIC_TERMS,
    MIN_QUERY_MATCH,
    compute_match,
    contains_term,
    weigh_terms,
)
from vabs_fast.pipelines.extraction.tables import Table, TableRow, is_number

_WORD = regex.compile(r"\d+|[\pL\pM]+|#")
_BRACKETED = regex.compile(r"(?<=\S) ?\([^()]*\)")
_MIN_PREFIX_LENGTH = 3  # of an abbreviation, such as "Jan"
_FUNCTION_WORD_WEIGHT = 0.05
_MINOR_TERMS = GENERIC_TERMS | FUNCTION_WORDS


class CellMatch(NamedTuple):
    line: TextLine | None  # None if the cell is empty
    page_index: int
    row_index: int
    row_labels: tuple[str, ...]  # those that add a word of the query
    headers: tuple[str, ...]  # likewise
    terms: frozenset[str] = frozenset()  # the query's, that these labels have
    match: float = 0  # 1 if the labels have exactly the query's words
    needs_both_labels: bool = False  # whether the row and the column each add a specific word
    is_conflicting: bool = False  # whether both sides have another word, as "net pay" and "gross pay" do


@functools.lru_cache(16384)
def extract_cell_terms(text: str) -> frozenset[str]:
    """Numbers and function words are kept, since they distinguish "2024", "May" and "Plan A"."""
    words = (ABBREVIATIONS.get(word, word) for word in _WORD.findall(text.casefold()))
    return frozenset(term for word in words for term in extract_terms(word) or [word])


def match_cells(tables: Mapping[int, Sequence[Table]], query_terms: Iterable[str]) -> list[CellMatch]:
    """Return the cells with a row label or a header that has one of `query_terms`. `tables` is by page."""
    rows = [row for each in tables.values() for table in each for row in table]
    texts = {text for row in rows for text in (*row.context, *(cell.text for cell in row.cells if cell))}
    printed = frozenset().union(*map(extract_cell_terms, texts))
    terms = {_find_printed_form(term, printed) for term in query_terms}
    weights = weigh_terms(terms, printed) | dict.fromkeys(terms & FUNCTION_WORDS, _FUNCTION_WORD_WEIGHT)
    return [
        match
        for page_index, each in tables.items()
        for table in each
        for match in _match_table(table, page_index, weights)
    ]


def select_cells(matches: Sequence[CellMatch]) -> list[CellMatch]:
    """Return the best cell if both its row and its column identify it, or several that are tied."""
    best = max((each.match for each in matches), default=0)
    selected = [
        each
        for each in matches
        if each.needs_both_labels and each.match == best >= MIN_QUERY_MATCH
        # The rows of a form look like a table, and give such partial matches by chance.
        if not each.is_conflicting or (each.line and not is_label(each.line.text))
    ]
    return [each for each in selected if each.line] or selected


def _find_printed_form(term: str, printed: frozenset[str]) -> str:
    """Return `term`, or else its misread or abbreviated form in `printed`."""
    if term in printed or term in _MINOR_TERMS or not term.isalpha():
        return term
    forms = (
        other
        for other in printed - _MINOR_TERMS
        if contains_term([other], term) or (len(other) >= _MIN_PREFIX_LENGTH and term.startswith(other))
    )
    return max(forms, default=term)


def _match_table(table: Table, page_index: int, weights: Mapping[str, float]) -> Iterator[CellMatch]:
    headers: list[list[str]] = [[] for _ in table[0].cells]  # for each column, those that match
    for row in table:
        texts = [cell.text if cell and _is_matched(cell.text, weights) else "" for cell in row.cells]
        for column, line in enumerate(row.cells if not row.is_header and any([*texts, *headers]) else ()):
            labels = [texts[n] for n in _list_label_columns(row, column, headers) if texts[n]]
            # A line with the query's words is a label. Only the first column labels an empty cell.
            is_cell = not (texts[column] and is_label(line.text)) if line else texts[0]
            if is_cell and (labels or headers[column]):
                context = [*row.context, *headers[0]] if column else row.context
                match = CellMatch(line, page_index, row.row_index, tuple(labels), tuple(headers[column]))
                yield _score_labels(match, context, weights)
        for column, text in enumerate(texts if row.may_be_header else ()):
            if text and text not in headers[column] and not text.endswith(":"):  # not a form's label
                headers[column].append(text)


def _is_matched(text: str, weights: Mapping[str, float]) -> bool:
    """A minor word, such as "Amount" or "May", matches only as a whole label that is not in lower case."""
    if not (matched := extract_cell_terms(text).intersection(weights)):
        return False
    terms = extract_cell_terms(_BRACKETED.sub("", text))
    return bool(matched - _MINOR_TERMS) or (bool(terms) and terms <= matched and not text.islower())


def _list_label_columns(row: TableRow, column: int, headers: Sequence[Sequence[str]]) -> list[int]:
    """Return the columns that may label a cell: the first, and those with text before it, or else after."""
    line = row.cells[column]
    text_columns = [n for n, cell in enumerate(row.cells) if cell and not (n and is_number(cell.text))]
    before = [n for n in text_columns if n < column and row.cells[n] != line]
    if line and column in text_columns:
        return before
    # A repeated header belongs to a second table beside the first, if that has its own row labels.
    start = max((n for n in range(column) if headers[n] and headers[n] == headers[column]), default=-1)
    return [n for n in before if n > start] or before or text_columns


def _score_labels(cell: CellMatch, context: Sequence[str], weights: Mapping[str, float]) -> CellMatch:
    """Labels are taken greedily, while one adds a word. `context` adds its words at no cost."""
    terms, other_terms, added = set[str](), set[str](), dict[str, frozenset[str]]()
    for label in sorted([*cell.row_labels, *cell.headers], key=lambda text: _rank_label(text, weights)):
        if new_terms := extract_cell_terms(label).intersection(weights) - terms:
            added[label] = new_terms
            terms |= new_terms
            other_terms |= extract_cell_terms(_BRACKETED.sub("", label)) - _MINOR_TERMS
    matched = terms.union(*map(extract_cell_terms, context)) & weights.keys()
    row_labels = tuple(label for label in added if label in cell.row_labels)
    headers = tuple(label for label in added if label not in row_labels)
    return cell._replace(
        row_labels=row_labels,
        headers=headers,
        terms=frozenset(terms),
        match=compute_match(matched, other_terms | matched, weights),
        needs_both_labels=all(any(added[x] - GENERIC_TERMS for x in each) for each in (row_labels, headers)),
        is_conflicting=bool(weights.keys() - matched - _MINOR_TERMS and other_terms - matched),
    )


def _rank_label(text: str, weights: Mapping[str, float]) -> tuple[int, int]:
    terms = extract_cell_terms(text)
    return -len(terms & weights.keys()), len(terms)
