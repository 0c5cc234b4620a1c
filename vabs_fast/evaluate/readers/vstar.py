"""V* Bench: `test_questions.jsonl`, parquet, or directories with a JSON file beside each image."""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vabs_fast.evaluate.item import Item
from vabs_fast.evaluate.readers.labels import find_option_index
from vabs_fast.evaluate.readers.notes import read_notes
from vabs_fast.evaluate.records import locate_errors, read_json, read_parquet
from vabs_fast.media import MAX_PIXELS, Box, find_images
from vabs_fast.parsing.question import parse_multiple_choice, parse_question, validate_text, validate_texts


def read_vstar(path: Path, seed: int) -> Iterator[Item]:
    if not path.is_dir():
        yield from _read_listing(path)
    elif (listing := path / "test_questions.jsonl").exists():
        yield from _read_listing(listing)
    elif items := list(_read_directories(path, seed)):
        yield from items
    else:
        for shard in sorted(path.rglob("*.parquet")):
            yield from _read_listing(shard)


def _read_listing(path: Path) -> Iterator[Item]:
    for location, record in read_parquet(path) if path.suffix.lower() == ".parquet" else read_json(path):
        with locate_errors(location):
            image, question = (
                _read_image_field(record["image"], path.parent),
                parse_multiple_choice(record["text"]),
            )
            expected = find_option_index(record["label"], question.options)
            labels = {}
            if isinstance(image, Path) and (notes := image.with_suffix(".json")).exists():
                labels = _read_labels(read_notes(notes)[1])
            name, category = str(record["question_id"]), validate_text("its category", record["category"])
            item = Item(name, image, question.text, (question.options,), (expected,), category, **labels)
        yield item


def _read_image_field(cell: Any, directory: Path) -> Path | bytes:
    """The datasets library stores an image as its bytes and its path, either of which may be null."""
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell["path"]
    return cell if isinstance(cell, bytes) else directory / cell.replace("\\", "/")


def _read_directories(directory: Path, seed: int) -> Iterator[Item]:
    for image in find_images(directory):
        if not (notes := image.with_suffix(".json")).exists():
            continue
        location, record = read_notes(notes)
        with locate_errors(location):
            text, options, _ = parse_question(record["question"], record["options"])
            if not options:
                raise ValueError("it has no options")
            # In these files the first option is always the right one.
            order = random.Random(f"{seed}/{image.stem}").sample(range(len(options)), len(options))
            shuffled, name = tuple(options[i] for i in order), image.relative_to(directory).as_posix()
            category = image.absolute().parent.name
            item = Item(name, image, text, (shuffled,), (order.index(0),), category, **_read_labels(record))
        yield item


def _read_labels(record: dict[str, Any]) -> dict[str, Any]:
    targets = validate_texts("a target", record.get("target_object", ()))
    return {"targets": tuple(targets), "boxes": tuple(map(_convert_box, record.get("bbox", ())))}


def _convert_box(box: Any) -> Box:
    numbers = box if isinstance(box, list) else []
    if len(numbers) != 4 or not all(isinstance(n, int | float) and abs(n) <= MAX_PIXELS for n in numbers):
        raise ValueError(f"bbox must be a list of [x, y, width, height] in pixels, but holds {box!r:.40}")
    x, y, width, height = numbers
    return x, y, x + width, y + height
