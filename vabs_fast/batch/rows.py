"""Builds a batch's input rows from a directory or from a table of questions."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from vabs_fast.batch.directory import list_media_files
from vabs_fast.errors import InputError
from vabs_fast.evaluate.item import Item
from vabs_fast.evaluate.question_files import read_question_records
from vabs_fast.evaluate.readers.custom import read_custom
from vabs_fast.parsing.question import Question


class Row(NamedTuple):
    cells: dict[str, Any]  # the input's columns, which are written back unchanged
    item: Item | None  # None if the file is skipped
    skip_reason: str | None = None


def read_directory_rows(
    directory: Path, question: Question, excluded_paths: Collection[Path] = ()
) -> list[Row]:
    """Return a row for each image, PDF and video below `directory`, then one for each skipped entry."""
    files, skipped = list_media_files(directory, excluded_paths)
    if not files:
        raise InputError(f"{directory} holds no image, PDF or video")

    def build_cells(path: Path) -> dict[str, Any]:
        return {"image": path.relative_to(directory).as_posix()}

    rows = [
        _build_row(build_cells(file), Item("", file, question.text, (question.options,)), directory)
        for file in files
    ]
    return rows + [Row(build_cells(path), None, reason) for path, reason in skipped.items()]


def read_table_rows(table: Path) -> list[Row]:
    """Read `table` as `vabs eval custom` does. Its labels are copied to the output, and not graded."""
    records = read_question_records(table, keeps_names=True)
    rows = [
        _build_row(
            cells, Item("", item.image, item.question, item.orders, targets=item.targets), table.parent
        )
        for item, (_, cells) in zip(read_custom(table, is_graded=False), records, strict=True)
    ]
    if not rows:
        raise InputError(f"{table} holds no questions")
    return rows


def _build_row(cells: dict[str, Any], item: Item, directory: Path) -> Row:
    """The id is a digest of the question and the media, so rows and files may change between runs."""
    names = [file.as_posix().removeprefix(f"{directory.as_posix()}/") for file in item.files]
    item = item.pin_files()
    # Journals store these ids, so the layout of this tuple is part of their format.
    digest = item.hash_with_media((item.question, item.orders, (), "", item.targets, ()))
    return Row(cells, replace(item, id=" ".join([*names, digest])))
