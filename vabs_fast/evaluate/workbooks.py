"""Records from an Excel workbook, with each cell as the text that the spreadsheet shows."""

import re
import warnings
from collections.abc import Iterator, Sequence
from decimal import ROUND_HALF_UP, Decimal, localcontext
from itertools import groupby
from pathlib import Path
from typing import Any

import openpyxl

from vabs_fast.errors import InputError
from vabs_fast.evaluate.records import (
    HEADER_WITHIN,
    Record,
    Unreadable,
    build_header_error,
    locate_errors,
    normalize_column_name,
    parse_header,
)

_PLAIN_NUMBER = re.compile(r"(?P<grouped>#,##)?(?P<digits>0+)(?:\.(?P<decimals>0+))?(?P<percent>%?)")


def read_workbook(
    path: Path, required: Sequence[Sequence[str]], keeps_names: bool = False
) -> Iterator[Record]:
    """Reads the one visible sheet that has a header with each `required` column."""
    sheets = [sheet for sheet in _open(path, data_only=True).worksheets if sheet.sheet_state == "visible"]
    with locate_errors(path):
        tables = [(sheet, *found) for sheet in sheets if (found := _find_header(sheet, required))]
        if not tables:
            raise build_header_error(required)
        if len(tables) > 1:
            titles = " and ".join(repr(sheet.title) for sheet, *_ in tables)
            raise ValueError(f"the sheets {titles} hold questions: hide or remove all but one")
    ((sheet, header_row, header),) = tables
    names = list(map(normalize_column_name, header.values()))
    keys = list(header.values()) if keeps_names else names
    formulas = _open(path, data_only=False)[sheet.title]
    # A cell that is merged downwards holds for each of its rows, but is stored only in the first.
    blocks = sheet.merged_cells.ranges
    merged = {coordinates: (block.min_row, block.min_col) for block in blocks for coordinates in block.left}
    for number in sorted({row for row, _ in _read_filled_cells(formulas) if row > header_row}):
        places = [merged.get((number, column), (number, column)) for column in header]
        with locate_errors(location := f"{path}, row {number}"):
            cells = [_format_cell(sheet.cell(*each), formulas.cell(*each)) for each in places]
        if any(cells) and [normalize_column_name(str(cell)) for cell in cells] != names:
            yield location, dict(zip(keys, cells, strict=True))


def _open(path: Path, data_only: bool) -> Any:
    """A cell with a formula holds its last result if `data_only` is set, and otherwise the formula."""
    try:
        # Its warnings are about styles and extensions that it would lose on saving.
        with warnings.catch_warnings(action="ignore"):
            return openpyxl.load_workbook(path, data_only=data_only)
    except Exception as error:  # a damaged file fails in the zip, XML or workbook layer, each in its own way
        cause = (
            getattr(error, "strerror", None) or "it is damaged, encrypted or no workbook; save it as .xlsx"
        )
        raise InputError(f"cannot read {path}: {cause}") from error


def _read_filled_cells(sheet: Any) -> dict[tuple[int, int], Any]:
    """Values by row and column. `iter_rows` would make every empty cell up to the last one with a format."""
    return {coordinates: cell.value for coordinates, cell in sheet._cells.items() if cell.value is not None}


def _find_header(sheet: Any, required: Sequence[Sequence[str]]) -> tuple[int, dict[int, str]] | None:
    """Returns the header's row, and the name of each column that has one."""
    top = sorted(
        (coordinates, value)
        for coordinates, value in _read_filled_cells(sheet).items()
        if coordinates[0] <= HEADER_WITHIN
    )
    for number, cells in groupby(top, lambda cell: cell[0][0]):
        header = {column: name for (_, column), value in cells if (name := _unescape_text(value))}
        if parse_header(header.values(), required):
            return number, header
    return None


def _unescape_text(value: object) -> str:
    """Excel stores the carriage return of a pasted line break as _x000D_, which openpyxl leaves in."""
    return str(value).replace("_x000D_", "").strip()


def _format_cell(cell: Any, as_typed: Any) -> str | Unreadable:
    value = cell.value
    # A script's workbook has formulas with no results. A result that is an empty text has the type str.
    if value is None and as_typed.data_type == "f" and cell.data_type != "str":
        cause = f"the formula in cell {cell.coordinate} has no result: save the file from a spreadsheet"
        return Unreadable(cause, str(getattr(as_typed.value, "text", as_typed.value)))
    if value is None:
        return ""
    if cell.data_type == "e" and value != "#N/A":
        return Unreadable(f"cell {cell.coordinate} holds the error {value}", value)
    if isinstance(value, str | bool):
        return _unescape_text(value)
    if isinstance(value, int | float):
        if cell.number_format.lower() in ("general", "@"):
            return f"{value:.15g}"  # Excel keeps 15 digits
        if form := _PLAIN_NUMBER.fullmatch(cell.number_format):
            return _format_number(Decimal(str(value)), form)
    # How a date or a sum of money is shown depends on the locale of whoever opens the file.
    return Unreadable(
        f"cell {cell.coordinate} has the format {cell.number_format!r}, so its wording is not known: "
        "format it as Text and type it again",
        value,
    )


def _format_number(number: Decimal, form: re.Match[str]) -> str:
    """Applies a format such as 0.00, 000, #,##0 or 0%."""
    decimals = len(form["decimals"] or "")
    width = len(form["digits"]) + (decimals + 1 if decimals else 0)
    grouping = "," if form["grouped"] else ""
    if form["percent"]:
        number *= 100
    with localcontext(rounding=ROUND_HALF_UP):
        return f"{number:0{width}{grouping}.{decimals}f}{form['percent']}"
