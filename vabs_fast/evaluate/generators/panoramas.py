"""Very wide or very tall strips of photos, with one small labelled object on each."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from vabs_fast.evaluate.generators.needles import Placed, fit_box, pick_sprites, read_objects
from vabs_fast.evaluate.generators.seeds import Seeds, list_photos
from vabs_fast.evaluate.generators.wording import build_choice_fields, build_open_fields
from vabs_fast.evaluate.item import Item
from vabs_fast.media import read_image

SHORT_SIDES = (800, 1000, 1200)
ASPECTS = (5, 12)
_SCALE = (0.08, 0.13)  # The object's long side, as a share of the strip's short side.
_TO_READ = (
    "What number is written under the {name}?",
    "Which number is on the label below the {name}?",
    "The {name} has a tag. What number does it show?",
)
_TO_NAME = (
    "What is just above the number {label}?",
    "Which object has the label {label}?",
    "One thing is tagged {label}. What is it?",
)


@dataclass(frozen=True)
class Strip:
    directory: Path = field(repr=False)
    photos: tuple[str, ...]
    size: tuple[int, int]
    target: Placed

    def draw(self) -> np.ndarray:
        strip = Image.new("RGB", self.size)
        width, height = self.size
        step = math.ceil(max(self.size) / len(self.photos))
        panel = (step, height) if width > height else (width, step)
        panels = {
            name: ImageOps.fit(read_image(self.directory / name).to_pil(), panel) for name in set(self.photos)
        }
        for index, name in enumerate(self.photos):
            strip.paste(panels[name], (index * step, 0) if width > height else (0, index * step))
        self.target.paste_on(strip)
        return np.array(strip)


def make_panoramas(directory: Path, objects: Path | None, seeds: Seeds) -> Iterator[Item]:
    """`directory` and `objects` are as for needles."""
    photos = seeds.select_files(list_photos(directory))
    cut_outs, present = read_objects(directory, objects)
    for number, item_id, rng in seeds.iter_items():
        is_wide, is_named, has_options = number % 2 == 0, number % 3 == 2, number % 3 != 0
        short, aspect = rng.choice(SHORT_SIDES), rng.uniform(*ASPECTS)
        size = (round(short * aspect), short) if is_wide else (short, round(short * aspect))
        joined = _choose_panels(photos, round(aspect / 1.5 if is_wide else aspect), rng)
        shown = {name for photo in joined for name in present.get(photo.name, ())}
        sprite, *others = pick_sprites(cut_outs, shown, rng)
        label, *other_labels = map(str, rng.sample(range(100, 1000), 4))
        side = round(short * rng.uniform(*_SCALE))
        # The margins leave room for the label, which is below the object and may be wider.
        x, y = rng.randrange(side // 4, size[0] - side * 5 // 4), rng.randrange(size[1] - side * 3 // 2)
        target = Placed(sprite, fit_box(sprite, x, y, side), label)
        if is_named:
            answer = build_choice_fields(sprite.name, [other.name for other in others[:3]], rng)
        else:
            answer = (
                build_choice_fields(label, other_labels, rng) if has_options else build_open_fields(label)
            )
        yield Item(
            id=item_id,
            image=Strip(directory, tuple(p.relative_to(directory).as_posix() for p in joined), size, target),
            question=rng.choice(_TO_NAME if is_named else _TO_READ).format(name=sprite.name, label=label),
            category=f"{'wide' if is_wide else 'tall'}/{'name' if is_named else 'read'}",
            targets=(f"number {label}" if is_named else sprite.name,),
            boxes=(target.box,),
            **answer,
        )


def _choose_panels(photos: list[Path], count: int, rng: random.Random) -> list[Path]:
    """Picks the strip's photos. One is repeated only when there are too few."""
    shuffled = rng.sample(photos, min(count, len(photos)))
    return [shuffled[index % len(shuffled)] for index in range(count)]
