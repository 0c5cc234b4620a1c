"""The JSON file that some benchmarks keep beside each image."""

from pathlib import Path

from vabs_fast.errors import InputError
from vabs_fast.evaluate.records import Record, read_json


def read_notes(path: Path) -> Record:
    """An empty file is refused, since it would drop its item from the score unnoticed."""
    records = list(read_json(path))
    if len(records) != 1:
        raise InputError(f"{path}: expected one JSON object, found {len(records)}")
    return records[0]
