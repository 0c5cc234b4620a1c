"""Selects the reader for a file of questions by its extension."""

from collections.abc import Iterator
from pathlib import Path

from vabs_fast.errors import InputError
from vabs_fast.evaluate.records import Record, read_json, read_table

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
# A table's header has one spelling of each of these columns.
_REQUIRED_COLUMNS = (("image", "images", "video", "path", "image_1", "image1"), ("question", "problem"))


def read_question_records(path: Path, keeps_names: bool = False) -> Iterator[Record]:
    """With `keeps_names`, columns are named exactly as in the header."""
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson", ".json"):
        return read_json(path)
    if suffix in (".csv", ".tsv", ".txt"):
        return read_table(path, _REQUIRED_COLUMNS, keeps_names)
    if suffix in WORKBOOK_SUFFIXES:
        from vabs_fast.evaluate.workbooks import read_workbook  # openpyxl is slow to import.

        return read_workbook(path, _REQUIRED_COLUMNS, keeps_names)
    raise InputError(f"cannot read {path}: save the questions as .csv (UTF-8), .xlsx or .jsonl")
