"""Questions about a whole image, which no closer look helps with. The answers come from COCO's labels."""

import random
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from vabs_fast.errors import InputError
from vabs_fast.evaluate.generators.coco import read_boxes
from vabs_fast.evaluate.generators.facts import FACT_KINDS, make_fact
from vabs_fast.evaluate.generators.seeds import Seeds, list_photos
from vabs_fast.evaluate.generators.wording import build_choice_fields, build_open_fields
from vabs_fast.evaluate.item import Item
from vabs_fast.media import Box, read_image

LONG_SIDES = (2048, 3000, 4032, 6000)
_WORDINGS = {
    "subject": ("What is this photo mainly of?", "Which of these is the main subject of the picture?"),
    "describe": ("Describe this image.", "What does this picture show?", "Write a caption for this photo."),
    "place": ("Was this taken indoors or outdoors?", "Where is this scene?"),
    "colour": ("Is this photo in colour or in black and white?", "What kind of photograph is this?"),
    "medium": ("Is this a photo or a page of text?", "What kind of image is this?"),
}
KINDS = tuple(_WORDINGS)
_PLACES = {
    "indoors": {"bed", "couch", "microwave", "oven", "refrigerator", "sink", "tv"},
    "outdoors": {"airplane", "boat", "bus", "car", "stop sign", "traffic light", "train", "truck"},
}
_SYNONYMS = {
    "person": ("people", "man", "men", "woman", "women", "boy", "girl", "child", "children"),
    "airplane": ("plane", "aircraft", "jet"),
    "bicycle": ("bike",),
    "boat": ("ship", "ferry"),
    "cat": ("kitten",),
    "couch": ("sofa",),
    "cow": ("cattle",),
    "dining table": ("table",),
    "motorcycle": ("motorbike", "bike"),
    "tv": ("television", "monitor"),
}
_SUBJECT_SHARE, _SUBJECT_LEAD = 0.15, 2.5  # A subject's boxes cover this much, and this many times the next.
_COLOURFUL = 20  # The mean gap between a pixel's brightest and darkest channel, out of 255.


@dataclass(frozen=True)
class Enlarged:
    directory: Path = field(repr=False)
    photo: str
    long_side: int
    is_grey: bool = False

    def draw(self) -> np.ndarray:
        photo = read_image(self.directory / self.photo).to_pil()
        if self.is_grey:
            photo = photo.convert("L").convert("RGB")
        scale = self.long_side / max(photo.size)
        return np.array(photo.resize((round(photo.width * scale), round(photo.height * scale))))


@dataclass(frozen=True)
class TextPage:
    text: str
    long_side: int

    def draw(self) -> np.ndarray:
        page = Image.new("RGB", (self.long_side * 17 // 22, self.long_side), "white")
        font, margin = ImageFont.load_default(self.long_side // 60), self.long_side // 14
        lines = "\n".join(textwrap.wrap(self.text, 76)[:36])
        ImageDraw.Draw(page).multiline_text((margin, margin), lines, "black", font, spacing=margin // 10)
        return np.array(page)


class PhotoLabels(NamedTuple):
    names: set[str]
    subject: str | None
    place: str | None


def make_scenes(directory: Path, seeds: Seeds) -> Iterator[Item]:
    """`directory` has photos and COCO's instances*.json."""
    boxes = read_boxes(directory)
    labels = {
        photo: _label(photo, boxes[photo.name]) for photo in list_photos(directory) if photo.name in boxes
    }
    everything = {name for label in labels.values() for name in label.names}

    def choose_photo(photos: list[Path], what: str, rng: random.Random) -> Path:
        if not photos:
            raise InputError(f"{directory} has no labelled photo {what}")
        return rng.choice(seeds.select_files(photos))

    for number, item_id, rng in seeds.iter_items():
        # Each kind with two answers takes them in turn, so that always giving one scores a half.
        kind, turn = KINDS[number % len(KINDS)], number // len(KINDS) % 2
        answer: dict[str, Any]
        if kind in ("subject", "describe"):
            photo = choose_photo([p for p in labels if labels[p].subject], "with one main subject", rng)
            subject = str(labels[photo].subject)
            if kind == "subject":
                absent = sorted(everything - labels[photo].names)
                answer = build_choice_fields(subject, rng.sample(absent, min(3, len(absent))), rng)
            else:
                answer = build_open_fields(subject) | {
                    "alternatives": _list_synonyms(subject),
                    "is_free_text": True,
                }
        elif kind == "place":
            right, wrong = _select_in_rotation("indoors", "outdoors", turn)
            photo = choose_photo([p for p in labels if labels[p].place == right], f"taken {right}", rng)
            answer = build_choice_fields(right, [wrong], rng)
        elif kind == "colour":
            right, wrong = _select_in_rotation("colour", "black and white", turn)
            photo = choose_photo(list(filter(_is_colourful, labels)), "in colour", rng)
            answer = build_choice_fields(right, [wrong], rng)
        else:
            right, wrong = _select_in_rotation("a photo", "a page of text", turn)
            photo = choose_photo(list(labels), "at all", rng)
            answer = build_choice_fields(right, [wrong], rng)
        name, long_side = photo.relative_to(directory).as_posix(), rng.choice(LONG_SIDES)
        image: Enlarged | TextPage = Enlarged(
            directory, name, long_side, is_grey=kind == "colour" and turn == 1
        )
        if kind == "medium" and turn == 1:
            sentences = (make_fact(rng.choice(FACT_KINDS), rng).sentence for _ in range(80))
            image = TextPage(" ".join(sentences), long_side)
        yield Item(item_id, image, rng.choice(_WORDINGS[kind]), category=kind, **answer)


def _select_in_rotation(first: str, second: str, turn: int) -> tuple[str, str]:
    return (second, first) if turn else (first, second)


def _label(photo: Path, boxes: dict[str, list[Box]]) -> PhotoLabels:
    with Image.open(photo) as image:
        pixels = image.width * image.height
    shares = {
        name: sum((x1 - x0) * (y1 - y0) for x0, y0, x1, y1 in each) / pixels for name, each in boxes.items()
    }
    largest, *others = sorted(shares, key=shares.__getitem__, reverse=True)
    stands_out = shares[largest] >= max([_SUBJECT_SHARE, *(_SUBJECT_LEAD * shares[name] for name in others)])
    places = [place for place, signs in _PLACES.items() if signs & set(boxes)]
    return PhotoLabels(set(boxes), largest if stands_out else None, places[0] if len(places) == 1 else None)


def _list_synonyms(name: str) -> tuple[str, ...]:
    others = _SYNONYMS.get(name, ())
    plurals = (f"{each}es" if each.endswith(("s", "ch")) else f"{each}s" for each in (name, *others))
    return (*others, *plurals)


@cache
def _is_colourful(photo: Path) -> bool:
    pixels = np.asarray(read_image(photo).to_pil().resize((32, 32)))
    return bool(np.ptp(pixels, axis=2).mean() >= _COLOURFUL)
