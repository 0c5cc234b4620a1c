"""Seeded large scenes with small objects in known places."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from vabs_fast.evaluate.generators.coco import has_coco
from vabs_fast.evaluate.generators.seeds import Seeds, list_photos
from vabs_fast.evaluate.generators.sprites import CutOut, read_coco
from vabs_fast.evaluate.item import Item
from vabs_fast.media import Box, read_image
from vabs_fast.media.shapes import COLOURS, SHAPES, Shape

KINDS = ("text", "colour", "object", "position")
SIZES = ((2048, 1365), (3000, 2000), (3840, 2160), (5120, 2880), (6000, 4000), (7680, 4320))
# An object's long side as a share of the scene's width. V* Bench's targets are about as small.
SMALL, LARGE = (0.015, 0.03), (0.10, 0.14)
EASY_EVERY = 5
_GRID = (3, 2)  # Each object has a cell of its own, so none overlap.
_OBJECTS = 4


class Placed(NamedTuple):
    sprite: Shape | CutOut
    box: Box
    label: str = ""  # This is written on a plate under the object.

    def paste_on(self, scene: Image.Image) -> None:
        (x0, y0, x1, y1), draw = self.box, ImageDraw.Draw(scene)
        image = self.sprite.image().resize((x1 - x0, y1 - y0), Image.Resampling.LANCZOS)
        scene.paste(image, (x0, y0), image)
        if self.label:
            size = max(11, max(image.size) // 4)
            font = ImageFont.load_default(size)
            x, y = (x0 + x1) // 2, y1 + size * 3 // 4
            draw.rectangle((x - 1.1 * size, y - 0.6 * size, x + 1.1 * size, y + 0.6 * size), "white")
            draw.text((x, y), self.label, "black", font, anchor="mm")


@dataclass(frozen=True)
class NeedleScene:
    directory: Path
    photo: str
    size: tuple[int, int]
    objects: tuple[Placed, ...]

    def __repr__(self) -> str:
        # Results files store a hash of this text, so it must stay the same for them to resume.
        return f"Scene(photo={self.photo!r}, size={self.size!r}, objects={self.objects!r})"

    def draw(self) -> np.ndarray:
        scene = ImageOps.fit(read_image(self.directory / self.photo).to_pil(), self.size)
        for placed in self.objects:
            placed.paste_on(scene)
        return np.array(scene)


def make_needles(directory: Path, objects: Path | None, seeds: Seeds) -> Iterator[Item]:
    """`directory` has the backgrounds. Objects are drawn, or cut from COCO data there or in `objects`."""
    photos = list_photos(directory)
    cut_outs, present = read_objects(directory, objects)
    for number, item_id, rng in seeds.iter_items():
        kind, easy = KINDS[number % len(KINDS)], number % EASY_EVERY == EASY_EVERY - 1
        photo, size = rng.choice(photos), rng.choice(SIZES)
        # Only drawn objects have a known colour.
        sprites = pick_sprites({} if kind == "colour" else cut_outs, present.get(photo.name, set()), rng)
        placed = position_sprites(sprites, kind, size, LARGE if easy else SMALL, rng)
        question, options, targets = build_question(kind, placed)
        order = rng.sample(options, len(options))
        yield Item(
            id=item_id,
            image=NeedleScene(directory, photo.relative_to(directory).as_posix(), size, tuple(placed)),
            question=question,
            orders=(tuple(order),),
            expected=(order.index(options[0]),),
            category=f"{'easy' if easy else 'zoom'}/{kind}",
            targets=tuple(target.sprite.name for target in targets),
            boxes=tuple(target.box for target in targets),
        )


def read_objects(
    directory: Path, objects: Path | None
) -> tuple[dict[str, list[CutOut]], dict[str, set[str]]]:
    """Return what `read_coco` finds in `objects`, or else in `directory`: nothing without COCO data."""
    return read_coco(objects or directory) if objects or has_coco(directory) else ({}, {})


def pick_sprites(
    cut_outs: dict[str, list[CutOut]], shown: set[str], rng: random.Random
) -> list[Shape | CutOut]:
    """Picks a scene's objects and one spare. Their names differ, and the background shows none of them."""
    usable = {name: each for name, each in cut_outs.items() if name not in shown}
    names = sorted(usable if len(usable) > _OBJECTS else (set(SHAPES) - shown) | set(usable))
    colours = rng.sample(sorted(COLOURS), _OBJECTS + 1)
    return [
        rng.choice(usable[name]) if name in usable else Shape(name, colour)
        for name, colour in zip(rng.sample(names, _OBJECTS + 1), colours, strict=True)
    ]


def position_sprites(
    sprites: list[Shape | CutOut],
    kind: str,
    size: tuple[int, int],
    scale: tuple[float, float],
    rng: random.Random,
) -> list[Placed]:
    """Places the sprites, the first two in different columns. For "object", the spare is by the first."""
    columns, rows = _GRID
    first = [(column, rng.randrange(rows)) for column in rng.sample(range(columns), 2)]
    others = [(column, row) for column in range(columns) for row in range(rows) if (column, row) not in first]
    cells = first + rng.sample(others, _OBJECTS - 2)
    labels = [str(number) if kind == "text" else "" for number in rng.sample(range(100, 1000), _OBJECTS)]
    width, height = size[0] // columns, size[1] // rows
    placed: list[Placed] = []
    beside = []
    for sprite, (column, row), label in zip(sprites, cells, labels, strict=False):
        side = round(size[0] * rng.uniform(*scale))
        paired = kind == "object" and not placed
        # The margins leave room for the label, for any neighbour, and for a clear gap between columns.
        x = column * width + rng.randrange(side // 8, width - side * (2 if paired else 1) - side // 8)
        y = row * height + rng.randrange(height - side * 3 // 2)
        placed.append(Placed(sprite, fit_box(sprite, x, y, side), label))
        if paired:
            beside = [Placed(sprites[-1], fit_box(sprites[-1], placed[0].box[2] + side // 10, y, side))]
    return placed + beside


def fit_box(sprite: Shape | CutOut, x: int, y: int, side: int) -> Box:
    return x, y, x + round(side * min(1, sprite.aspect)), y + round(side / max(1, sprite.aspect))


def build_question(kind: str, placed: list[Placed]) -> tuple[str, list[str], list[Placed]]:
    """Returns the question, options and targets. The first option is right; the rest fit other objects."""
    target, other = placed[:2]
    name = target.sprite.name
    if kind == "text":
        return f"What number is written under the {name}?", [p.label for p in placed], [target]
    if kind == "colour":
        colours = [p.sprite.colour for p in placed if isinstance(p.sprite, Shape)]
        return f"What is the color of the {name}?", colours, [target]
    if kind == "object":
        return f"What is right next to the {name}?", [p.sprite.name for p in reversed(placed[1:])], [target]
    sides = ["left", "right"] if target.box[0] < other.box[0] else ["right", "left"]
    return f"Is the {name} on the left or right side of the {other.sprite.name}?", sides, [target, other]
