"""Photos cut into pieces and shuffled."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from vabs_fast.evaluate.generators.seeds import Seeds, list_photos
from vabs_fast.evaluate.item import Item
from vabs_fast.evaluate.judges import Order
from vabs_fast.media import read_image

SIDES = (3, 4, 5, 6)


@dataclass(frozen=True)
class Shuffled:
    directory: Path = field(repr=False)
    photo: str
    side: int
    shown: tuple[int, ...]  # This is the photo's 0-based piece at each position.

    def draw(self) -> np.ndarray:
        pixels, n = read_image(self.directory / self.photo).pixels.numpy(), self.side
        height, width = pixels.shape[0] // n, pixels.shape[1] // n
        pieces = pixels[: n * height, : n * width].reshape(n, height, n, width, 3).swapaxes(1, 2)
        shuffled = pieces.reshape(n * n, height, width, 3)[list(self.shown)].reshape(pieces.shape)
        return shuffled.swapaxes(1, 2).reshape(n * height, n * width, 3)


def make_jigsaws(directory: Path, seeds: Seeds) -> Iterator[Item]:
    """Cuts each photo in turn at every size of grid."""
    photos = list_photos(directory)
    for number, name, rng in seeds.iter_items():
        photo, side = photos[number // len(SIDES) % len(photos)], SIDES[number % len(SIDES)]
        shown = tuple(rng.sample(range(side**2), side**2))
        image = Shuffled(directory, photo.relative_to(directory).as_posix(), side, shown)
        order = Order(tuple(shown.index(piece) + 1 for piece in range(side**2)))
        yield Item.from_puzzle("jigsaw", name, image, order, f"{side}x{side}")
