"""Gives each generated item a random number generator of its own, and each split its source files."""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from vabs_fast.errors import InputError
from vabs_fast.evaluate.splits import SPLITS, check_split, compute_split
from vabs_fast.media import find_images

_FEWEST_FILES = 3  # With fewer in a half, its items would be too much alike.


class Seeds(NamedTuple):
    split: str = "report"
    seed: int = 0
    items: int = 100

    def iter_items(self) -> Iterator[tuple[int, str, random.Random]]:
        """Yields each item's number, its id and its random number generator."""
        check_split(self.split)
        for number in range(self.items):
            name = f"{self.split}-{self.seed}-{number}"
            yield number, name, random.Random(f"{self.split}/{self.seed}/{number}")

    def select_files(self, files: list[Path]) -> list[Path]:
        """Returns this split's half of the source files, or all of them if there are too few to divide."""
        check_split(self.split)
        halves = {split: [file for file in files if compute_split(file) == split] for split in SPLITS}
        return halves[self.split] if min(map(len, halves.values())) >= _FEWEST_FILES else files


def list_photos(directory: Path) -> list[Path]:
    if not (photos := find_images(directory)):
        raise InputError(f"{directory} is not a directory with photos in it")
    return photos
