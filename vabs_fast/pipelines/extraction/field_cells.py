"""Decides which table cell a field names, and whether a value from a table needs review."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from vabs_fast.parsing.schema import Field
from vabs_fast.pipelines.extraction.candidates import (
    SHAPES_BY_VALUE_TYPE,
    Candidate,
    Shape,
    get_shape,
    get_value_key,
    is_label,
)
from vabs_fast.pipelines.extraction.cells import CellMatch, extract_cell_terms, match_cells, select_cells
from vabs_fast.pipelines.extraction.labels import GENERIC_TERMS, MIN_QUERY_MATCH
from vabs_fast.pipelines.extraction.tables import Table, is_number


class FieldCells:
    def __init__(
        self, field: Field, tables: Mapping[int, Sequence[Table]], candidates: Sequence[Candidate]
    ) -> None:
        self._shapes = SHAPES_BY_VALUE_TYPE.get(field.value_type)
        self._candidates = [each for each in candidates if not self._shapes or each.shape in self._shapes]
        self._value_lines = {each.lines[0] for each in self._candidates}
        self._has_label = functools.cache(self._find_label)
        name_terms, description_terms = map(extract_cell_terms, (field.label, field.description))
        # A description has incidental words, so it is used only if the name is not enough.
        for terms in dict.fromkeys((name_terms, name_terms | (description_terms - GENERIC_TERMS))):
            self._matches = match_cells(tables, terms)
            self._selected = list(filter(self._is_plausible, select_cells(self._matches)))
            if len(self._selected) == 1 and not self._selected[0].is_conflicting:
                break
        self._match_by_line = {(each.page_index, each.line): each.match for each in self._selected}
        self._cell_lines = {
            line for each in tables.values() for table in each for row in table for line in row.cells
        }
        is_named = any(not each.is_conflicting for each in self._selected)
        self.has_value = is_named and any(map(self.get_match, self._candidates))
        self.is_empty = is_named and not self.has_value

    def get_match(self, candidate: Candidate) -> float:
        """Return the match of the field's cell if `candidate` is in it, and otherwise 0."""
        match = self._match_by_line.get((candidate.page_index, candidate.lines[0]), 0)
        return match and match * self._cell_lines.isdisjoint(candidate.lines[1:])

    def is_ambiguous(self, candidate: Candidate) -> bool:
        """Return whether the field's words fit another cell as well as they fit `candidate`."""
        if self._selected:
            is_tied = len(set(map(_get_cell_key, self._selected))) > 1
            return is_tied or not (self.has_value and self.get_match(candidate))
        # A number that is printed again outside the table, as a total is, does not depend on its cell.
        key = get_value_key(candidate.text, candidate.shape)
        cells = {(each.page_index, each.line): each for each in self._matches}
        occurrences = [
            cells.get((each.page_index, each.lines[0]))
            for each in self._candidates
            if get_value_key(each.text, each.shape) == key
        ]
        rows = defaultdict(list)
        for each in self._matches:
            rows[each.page_index, each.row_index].append(each)

        def has_rival(cell: CellMatch) -> bool:
            """The rival is in the row if that labels `cell`, and otherwise next in the column."""
            return any(
                _is_rival(cell, other) and (cell.row_labels or other.headers == cell.headers)
                for offset in ((0,) if cell.row_labels else (-1, 1))
                for other in rows[cell.page_index, cell.row_index + offset]
            )

        return bool(occurrences) and all(cell and has_rival(cell) for cell in occurrences)

    def _is_plausible(self, cell: CellMatch) -> bool:
        """Reject words in place of a typed value, and two labels whose words one label elsewhere has."""
        if cell.line and self._shapes and is_label(cell.line.text) and cell.line not in self._value_lines:
            return False
        return not self._has_label(cell.terms, get_shape(cell.line.text) if cell.line else None)

    def _find_label(self, terms: frozenset[str], shape: Shape | None) -> bool:
        """Return whether a value of `shape`, or of any if that is None, has a label with all of `terms`."""
        return any(
            terms <= extract_cell_terms(label)
            for each in self._candidates
            if shape in (None, each.shape)
            for label in (each.left_label, each.upper_label)
        )


def _is_rival(cell: CellMatch, other: CellMatch) -> bool:
    """Return whether `other` is a different number whose labels match at least as well."""
    if not (cell.line and other.line and other.match >= cell.match >= MIN_QUERY_MATCH):
        return False
    is_alike = is_number(cell.line.text) and get_shape(cell.line.text) == get_shape(other.line.text)
    return is_alike and _get_cell_key(cell) != _get_cell_key(other)


def _get_cell_key(cell: CellMatch) -> Hashable:
    return cell.line and get_value_key(cell.line.text, get_shape(cell.line.text))
