"""Seeded large scenes with 1 to 12 small objects of one kind, among a few of other kinds."""

import random
from collections.abc import Iterator
from pathlib import Path

from vabs_fast.evaluate.generators.needles import (
    SIZES,
    SMALL,
    NeedleScene,
    Placed,
    fit_box,
    pick_sprites,
    read_objects,
)
from vabs_fast.evaluate.generators.seeds import Seeds, list_photos
from vabs_fast.evaluate.generators.sprites import CutOut
from vabs_fast.evaluate.generators.wording import build_open_fields
from vabs_fast.evaluate.item import Item
from vabs_fast.media.shapes import Shape

MOST = 12
_STRIDE = 5  # It shares no factor with MOST, so each run of 12 items has every count, and short runs vary.
_DISTRACTORS = 2
_COLUMNS, _ROWS = 12, 7  # Each object has a cell to itself, so none overlap.
_WORDINGS = (
    "How many {things} are there?",
    "How many {things} are in this picture?",
    "How many {things} can you see?",
    "Count the {things}.",
)


def make_counts(directory: Path, objects: Path | None, seeds: Seeds) -> Iterator[Item]:
    """`directory` and `objects` are as for needles. Every fourth scene has its objects in a row."""
    photos = seeds.select_files(list_photos(directory))
    cut_outs, present = read_objects(directory, objects)
    for number, item_id, rng in seeds.iter_items():
        count, is_row = 1 + number * _STRIDE % MOST, number % 4 == 3
        photo, size = rng.choice(photos), rng.choice(SIZES)
        counted, *others = pick_sprites(cut_outs, present.get(photo.name, set()), rng)
        sprites = [counted] * count + others[:_DISTRACTORS]
        cells = _choose_cells(count, is_row, rng)
        placed = [
            _position_sprite(sprite, cell, size, rng) for sprite, cell in zip(sprites, cells, strict=True)
        ]
        yield Item(
            id=item_id,
            image=NeedleScene(directory, photo.relative_to(directory).as_posix(), size, tuple(placed)),
            question=rng.choice(_WORDINGS).format(things=_pluralize(counted.name)),
            category="row" if is_row else "scattered",
            boxes=tuple(each.box for each in placed[:count]),
            **build_open_fields(str(count), "numerical"),
        )


def _choose_cells(count: int, is_row: bool, rng: random.Random) -> list[tuple[int, int]]:
    """The counted objects' cells, and then the distractors'."""
    grid = [(column, row) for column in range(_COLUMNS) for row in range(_ROWS)]
    first, row = rng.randrange(_COLUMNS - count + 1), rng.randrange(_ROWS)
    counted = [(first + step, row) for step in range(count)] if is_row else rng.sample(grid, count)
    return counted + rng.sample([cell for cell in grid if cell not in counted], _DISTRACTORS)


def _position_sprite(
    sprite: Shape | CutOut, cell: tuple[int, int], size: tuple[int, int], rng: random.Random
) -> Placed:
    width, height = size[0] // _COLUMNS, size[1] // _ROWS
    side = round(size[0] * rng.uniform(*SMALL))
    x, y = cell[0] * width + rng.randrange(width - side), cell[1] * height + rng.randrange(height - side)
    return Placed(sprite, fit_box(sprite, x, y, side))


def _pluralize(name: str) -> str:
    return name + ("es" if name.endswith(("s", "ch", "sh", "x")) else "s")
