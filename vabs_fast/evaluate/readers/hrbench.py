"""HR-Bench as TSV, parquet or ZoomEye's JSON. A question's four option orders make one item."""

import base64
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from vabs_fast.errors import InputError
from vabs_fast.evaluate.item import Item
from vabs_fast.evaluate.metrics import normalize_answer
from vabs_fast.evaluate.records import Record, locate_errors, read_json, read_parquet, read_table
from vabs_fast.parsing.question import LETTERS, parse_multiple_choice, parse_question

_CATEGORIES = {"single": "FSP", "cross": "FCP"}
_MOST_ORDERS = 24  # Four options have no more permutations than this.


def read_hrbench(path: Path, split: str | None) -> Iterator[Item]:
    if path.is_dir():
        path = _find(path, split or "")
    if path.suffix.lower() == ".json":
        return _read_zoomeye(path)
    if path.suffix.lower() == ".parquet":
        return _read_rows(read_parquet(path))
    return _read_rows(read_table(path, [["question"], ["image"], ["answer"]]))


def _find(directory: Path, split: str) -> Path:
    for pattern in ("*.parquet", "*.tsv", "annotation_*.json"):
        files = [file for file in sorted(directory.rglob(pattern)) if split.lower() in file.name.lower()]
        if len(files) > 1:
            raise InputError(
                f"{directory} holds {', '.join(f.name for f in files)}: name one, or give --split 4k"
            )
        if files:
            return files[0]
    raise InputError(f"{directory} holds no HR-Bench {split} file (.parquet, .tsv or annotation_*.json)")


def _read_rows(rows: Iterator[Record]) -> Iterator[Item]:
    """Merges the consecutive rows of one question into an item. Only one image is in memory at a time."""
    item: Item | None = None
    encoded, indices = "", set[str]()
    for location, row in rows:
        with locate_errors(location):
            options = tuple(str(row[letter]) for letter in "abcd")
            question, options, _ = parse_question(row["question"], options)
            expected = _parse_letter(row["answer"])
            # Some copies give a repeated image as the index of the row that has it.
            same_image = item and (
                row["image"] == encoded or (len(row["image"]) < 20 and row["image"] in indices)
            )
            if item and same_image and (question, sorted(options)) == (item.question, sorted(item.orders[0])):
                if len(item.orders) == _MOST_ORDERS:
                    raise ValueError(f"its question has come {_MOST_ORDERS} times already")
                item = replace(item, orders=(*item.orders, options), expected=(*item.expected, expected))
                indices.add(str(row["index"]))
                continue
            if not same_image:
                encoded, indices = row["image"], set()
            indices.add(str(row["index"]))
            image = item.image if item and same_image else base64.b64decode(row["image"], validate=True)
            finished = item
            item = Item(str(row["index"]), image, question, (options,), (expected,), _parse_category(row))
        if finished:
            yield finished
    if item:
        yield item


def _read_zoomeye(path: Path) -> Iterator[Item]:
    for location, record in read_json(path):
        with locate_errors(location):
            orders = tuple(
                parse_multiple_choice("Options?\n" + listed).options for listed in record["options"]
            )
            expected = tuple(map(_parse_letter, record["answer"]))
            if len(expected) != len(orders) or {len(options) for options in orders} != {4}:
                raise ValueError("expected an answer and four lettered options for each order")
            image = path.parent / record["input_image"]
            question = parse_question(record["question"], ()).text
            item = Item(str(record["index"]), image, question, orders, expected, _parse_category(record))
        yield item


def _parse_letter(answer: str) -> int:
    if answer not in tuple("ABCD"):
        raise ValueError(f"the answer must be A, B, C or D, not {answer!r:.40}")
    return LETTERS.index(answer)


def _parse_category(row: dict[str, Any]) -> str:
    name = str(row["category"] or "")
    return _CATEGORIES.get(normalize_answer(name), name)
