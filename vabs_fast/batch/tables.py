"""Writes a table as CSV, XLSX or JSONL. No text in it, a user's or a model's, can become a formula."""

import csv
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from vabs_fast.errors import InputError
from vabs_fast.evaluate.records import Unreadable
from vabs_fast.utils.filesystem import translate_write_errors, write_atomically

XLSX_MAX_TEXT_LENGTH = 32_767  # in UTF-16 code units
XLSX_MAX_LINK_COUNT = 65_530  # Excel reports a sheet with more as corrupt.

# A spreadsheet reads a CSV cell that starts like this as a formula. A signed number is harmless. One that
# expects semicolons or tabs between cells ignores our quotes, so a cell may start after those too.
_OPERATOR = r"(?:[=@]|[-+](?![\d.,]*%?$))"
_FORMULA = re.compile(rf'^(?=\s*{_OPERATOR})|(?<=[;\t\r\n])(?=[ "]*{_OPERATOR})')
_INVALID_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_EXACT_NUMBER_LIMIT = 10**15  # Excel keeps 15 digits, so it would change a longer id. It has no NaN.
_REVIEW_COLOUR, _LINK_COLOUR = "FFEB9C", "0563C1"
_MIN_COLUMN_WIDTH, _MAX_COLUMN_WIDTH = 10, 40


class Cell(NamedTuple):
    """A value with annotations. Only XLSX shows them on the cell itself."""

    value: Any
    review_reason: str | None = None
    link: str | None = None  # a POSIX path, relative to the table


type _Rows = list[list[Cell]]


def check_format(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"cannot write {path}: give it the extension .csv, .xlsx or .jsonl")


def is_cut_in(path: Path, value: Any) -> bool:
    """Return whether `value` is too long for a cell in the format of `path`."""
    if path.suffix.lower() != ".xlsx" or not isinstance(text := _flatten_value(value), str):
        return False
    return len(_fit_xlsx_text(text)) < len(text)


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Replace `path` atomically. A row holds plain values or `Cell`s."""
    cells = [list(map(_convert_to_cell, row)) for row in rows]
    write = _WRITERS[path.suffix.lower()]
    with translate_write_errors(path):
        write_atomically(path, lambda temporary_path: write(temporary_path, header, cells))


def _convert_to_cell(value: Any) -> Cell:
    if isinstance(value, Cell):
        return value
    return Cell(value.value if isinstance(value, Unreadable) else value)


def _write_jsonl(path: Path, header: Sequence[str], rows: _Rows) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for row in rows:
            record = {name: cell.value for name, cell in zip(header, row, strict=True)}
            record = json.loads(json.dumps(record, default=str), parse_constant=str)  # JSON has no NaN.
            print(json.dumps(record, ensure_ascii=False), file=file)


def _write_csv(path: Path, header: Sequence[str], rows: _Rows) -> None:
    # Excel needs the byte order mark to read the file as UTF-8.
    with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_escape_csv_value, header))
        writer.writerows((_escape_csv_value(cell.value) for cell in row) for row in rows)


def _escape_csv_value(value: Any) -> Any:
    value = _flatten_value(value)
    return _FORMULA.sub("'", value) if isinstance(value, str) else value


def _write_xlsx(path: Path, header: Sequence[str], rows: _Rows) -> None:
    import openpyxl  # It is slow to import.
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.comments import Comment
    from openpyxl.styles import Font, PatternFill
    from openpyxl.utils import get_column_letter

    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet("Answers")
    sheet.freeze_panes = "A2"
    sheet.auto_filter.ref = f"A1:{get_column_letter(len(header))}{len(rows) + 1}"
    for index, name in enumerate(header):
        width = max([_MIN_COLUMN_WIDTH, len(name), *(len(str(row[index].value)) for row in rows)])
        sheet.column_dimensions[get_column_letter(index + 1)].width = min(width + 3, _MAX_COLUMN_WIDTH)
    link_count = 0

    def build_cell(cell: Cell) -> Any:
        nonlocal link_count
        value = _flatten_value(cell.value)
        if isinstance(value, int | float) and not abs(value) < _EXACT_NUMBER_LIMIT:
            value = str(value)
        if isinstance(value, str):
            output = WriteOnlyCell(sheet, _fit_xlsx_text(value))
            output.data_type = "s"  # Otherwise openpyxl takes text that starts with = for a formula.
        else:
            output = WriteOnlyCell(sheet, value)
        if cell.review_reason:
            output.fill = PatternFill("solid", start_color=_REVIEW_COLOUR)
            output.comment = Comment(_fit_xlsx_text(cell.review_reason), "vabs", height=100, width=320)
        # openpyxl would fill an empty cell with its link's target.
        if cell.link and value is not None and (link_count := link_count + 1) <= XLSX_MAX_LINK_COUNT:
            output.hyperlink = quote(cell.link, errors="surrogateescape")
            output.font = Font(name="Calibri", size=11, color=_LINK_COLOUR, underline="single")
        return output

    for row in (list(map(Cell, header)), *rows):
        sheet.append(list(map(build_cell, row)))
    workbook.save(path)


def _fit_xlsx_text(text: str) -> str:
    encoded = _INVALID_XML.sub("\ufffd", text).encode("utf-16-le")
    return encoded[: 2 * XLSX_MAX_TEXT_LENGTH].decode("utf-16-le", "ignore")


def _flatten_value(value: Any) -> Any:
    """Return a list or an object as JSON, so that it fits in one cell."""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value


_WRITERS = {".csv": _write_csv, ".xlsx": _write_xlsx, ".jsonl": _write_jsonl}
