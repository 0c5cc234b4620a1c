"""Groups a page's rows into tables, and assigns their lines to columns. Ruling lines are not needed."""

import functools
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import regex
from scipy.optimize import linear_sum_assignment

from vabs_fast.media import Box, TextLine
from vabs_fast.media.geometry import rotate_box
from vabs_fast.ocr import PageText
from vabs_fast.pipelines.extraction.candidates import get_shape, measure_overlap

_YEAR = regex.compile(r"\b(19|20)\d\d\b")
_MIN_TABLE_GAP = 1.5  # times both the line height and the previous gap between rows
_TITLE_ROW_COUNT = 2

type _Boxes = dict[TextLine, Box]


class TableRow(NamedTuple):
    row_index: int  # in the page
    cells: tuple[TextLine | None, ...]  # one for each column. A line may span several.
    may_be_header: bool
    is_header: bool  # whether it is the first row, or the last before the numbers
    context: tuple[str, ...]  # the table's title, and the heading of the row's section


type Table = list[TableRow]


class _Row(NamedTuple):
    row_index: int
    lines: tuple[TextLine, ...]
    is_numeric: bool
    is_separated: bool  # from the previous row of several lines, by a blank or a heading
    headings: tuple[str, ...]  # the rows of one line since that row


@functools.lru_cache(16384)
def is_number(text: str) -> bool:
    """A year or a name such as "MX 500" does not count, since it is more often a header."""
    shape = get_shape(text)
    return shape == "amount" or (shape == "integer" and not text[0].isalpha() and not _YEAR.search(text))


def list_tables(page: PageText) -> list[Table]:
    boxes = {line: rotate_box(line.box, page.quarter_turns, (0, 0)) for line in page.lines}
    return [_build_table(rows, boxes) for rows in _split_rows(page, boxes) if len(rows) > 1]


def _split_rows(page: PageText, boxes: _Boxes) -> Iterator[list[_Row]]:
    """A separated row without numbers starts a table. One with numbers continues under the same header."""
    rows: list[_Row] = []
    headings: list[str] = []
    bottom = previous_gap = 0
    for row_index, lines in enumerate(page.rows):
        _, top, _, next_bottom = boxes[lines[0]]
        gap, bottom = top - bottom, next_bottom
        if len(lines) == 1:
            headings.append(lines[0].text)
            continue
        is_numeric = any(is_number(line.text) for line in lines[1:])
        is_separated = len(rows) > 1 and (
            gap > _MIN_TABLE_GAP * max(bottom - top, previous_gap)
            or (bool(headings) and (rows[-1].is_numeric or lines[-1].text == rows[0].lines[-1].text))
        )
        if is_separated and (not is_numeric or _has_units(lines) > _has_units(rows[-1].lines)):
            yield rows
            rows = []
        rows.append(_Row(row_index, lines, is_numeric, is_separated, tuple(headings[-_TITLE_ROW_COUNT:])))
        headings, previous_gap = [], gap
    yield rows


def _has_units(lines: Sequence[TextLine]) -> bool:
    """After plain numbers, a row such as "250 ml  500 ml" is a header."""
    return all(line.text[-1].isalpha() for line in lines[1:])


def _build_table(rows: Sequence[_Row], boxes: _Boxes) -> Table:
    # A header may be aligned unlike its cells, so only they define the columns.
    body = [row for row in rows[1:] if row.is_numeric and not row.is_separated] or rows[1:]
    columns: list[TextLine] = []
    for row in sorted(body, key=lambda row: -len(row.lines)):
        columns += [
            line
            for line in row.lines
            if all(measure_overlap(boxes[line], boxes[column]) <= 0 for column in columns)
        ]
    columns.sort(key=boxes.__getitem__)
    table, section = [], tuple[str, ...]()
    for index, row in enumerate(rows):
        section = row.headings[-1:] if index and row.headings else section
        may_be_header = not index or not row.is_numeric or row.is_separated
        is_header = not index or [each.is_numeric for each in rows[index - 1 : index + 2]] == [0, 0, 1]
        cells = _assign_columns(row.lines, columns, boxes)
        table.append(TableRow(row.row_index, cells, may_be_header, is_header, rows[0].headings + section))
    for index, row in enumerate(rows[:-1]):
        if not row.is_numeric and not rows[index + 1].is_numeric:
            table[index] = _spread_group_headers(table[index], row.lines, table[index + 1])
    return table


def _assign_columns(
    lines: Sequence[TextLine], columns: Sequence[TextLine], boxes: _Boxes
) -> tuple[TextLine | None, ...]:
    """A column takes the line that overlaps it most. The other lines take the nearest free columns."""
    cells: list[TextLine | None] = []
    for column in columns:
        overlaps = [measure_overlap(boxes[line], boxes[column]) for line in lines]
        cells.append(lines[overlaps.index(max(overlaps))] if max(overlaps) > 0 else None)
    remaining = [line for line in lines if line not in cells]
    free = [index for index, cell in enumerate(cells) if not cell]
    if free[:1] == [0] and len(free) > len(remaining):  # The column of row labels often has no header.
        del free[0]
    if remaining and free:
        costs = [[measure_overlap(boxes[line], boxes[columns[n]]) ** 2 for n in free] for line in remaining]
        for line_index, free_index in zip(*linear_sum_assignment(costs), strict=True):
            cells[free[free_index]] = remaining[line_index]
    return tuple(cells)


def _spread_group_headers(row: TableRow, lines: Sequence[TextLine], next_row: TableRow) -> TableRow:
    """In "2023  2024" above "Q1  Q2  Q1  Q2", each line spans one repetition of the headers below."""
    texts = [cell and cell.text for cell in next_row.cells]
    first = next((text for text in texts if text and texts.count(text) > 1), None)
    if not first or len(lines) - texts.count(first) not in (0, 1):
        return row
    groups = lines[-texts.count(first) :]
    numbers = accumulate(int(text == first) for text in texts)
    corner = lines[0] if len(lines) > len(groups) else None
    return row._replace(cells=tuple(groups[number - 1] if number else corner for number in numbers))
