"""Synthetic scenes with known answers, on which a model is calibrated."""

import random
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from vabs_fast.media import Box
from vabs_fast.media.shapes import COLOURS, SHAPES, Shape

SIDE = 768
_FIELDS = (
    "account number, arrival time, balance, batch, deposit, distance, door code, due date, fee, flight, "
    "height, order number, postcode, seat, serial number, temperature, ticket number, voltage, weight"
)
_FILLER = (
    "all and are before by can copy each for from has if in is keep may must next not of office on or our "
    "please read return see should terms that the this to under until was when will with you your"
)
_ABSENT_OBJECTS = ("bicycle", "bird", "boat", "bottle", "cat", "chair", "clock", "horse", "ladder", "truck")


class SceneTarget(NamedTuple):
    """An object or a field in a scene, and a question about it."""

    name: str
    question: str
    box: Box | None  # None if the scene does not show it


class CalibrationScene(NamedTuple):
    image: Image.Image
    targets: list[SceneTarget]
    is_text: bool


def draw_scene(seed: int) -> CalibrationScene:
    """Draw objects among clutter for an even `seed`, and a page of text for an odd one."""
    rng = random.Random(seed)
    return _draw_page(rng) if seed % 2 else _draw_objects(rng)


def _draw_objects(rng: random.Random) -> CalibrationScene:
    image, targets = _draw_clutter(rng), []
    *names, unused = rng.sample(SHAPES, 4)
    third = SIDE // 3
    for name, cell in zip([*names, "sign"], rng.sample(range(9), 4), strict=True):
        side = round(SIDE * rng.uniform(0.05, 0.13))
        x, y = (third * index + rng.randrange(third - side) for index in divmod(cell, 3))
        if name == "sign":
            sprite, question = _draw_sign(str(rng.randrange(10, 100))), "What does the sign say?"
        else:
            sprite, question = Shape(name, rng.choice(list(COLOURS))).image(), _format_colour_question(name)
        sprite = sprite.resize((side, side), Image.Resampling.LANCZOS)
        image.paste(sprite, (x, y), sprite)
        targets.append(SceneTarget(name, question, (x, y, x + side, y + side)))
    targets += [
        SceneTarget(name, _format_colour_question(name), None)
        for name in (unused, rng.choice(_ABSENT_OBJECTS))
    ]
    return CalibrationScene(image, targets, is_text=False)


def _format_colour_question(name: str) -> str:
    return f"Which colour has the {name}?"


def _draw_clutter(rng: random.Random) -> Image.Image:
    """Draw smooth colour under blocks and lines, so that the objects are not the only edges."""
    patches = np.random.default_rng(rng.getrandbits(32)).integers(70, 200, (5, 5, 3), np.uint8)
    image = Image.fromarray(patches).resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)
    for _ in range(90):
        x, y, width, height = (rng.randrange(limit) for limit in (SIDE, SIDE, SIDE // 6, SIDE // 6))
        grey = rng.randrange(50, 210)
        colour = tuple(grey + rng.randrange(-35, 35) for _ in range(3))
        rng.choice((draw.rectangle, draw.ellipse, draw.line))((x, y, x + width, y + height), colour)
    return image.filter(ImageFilter.GaussianBlur(1))


def _draw_sign(text: str) -> Image.Image:
    image = Image.new("RGBA", (400, 400))
    draw = ImageDraw.Draw(image)
    draw.rectangle((185, 250, 215, 399), "grey")
    draw.rounded_rectangle((5, 5, 395, 290), 30, "white", "navy", 22)
    draw.text((200, 150), text, "black", ImageFont.load_default(220), anchor="mm", stroke_width=5)
    return image


def _draw_page(rng: random.Random) -> CalibrationScene:
    """Draw two columns of filler text with labelled values, of which some are targets."""
    image = Image.new("RGB", (SIDE, SIDE), "white")
    draw, size = ImageDraw.Draw(image), rng.randrange(15, 24)
    font, column = ImageFont.load_default(size), SIDE // 2
    origins = [(x, y) for x in (20, column + 10) for y in range(15, SIDE - 2 * size, size * 8 // 5)]
    names = rng.sample(_FIELDS.split(", "), 10)
    fields, targets = dict(zip(rng.sample(origins, 8), names, strict=False)), []
    for (x, y), words in ((origin, rng.choices(_FILLER.split(), k=12)) for origin in origins):
        if name := fields.get((x, y)):
            text = f"{name.capitalize()}: {rng.randrange(100, 100_000)}"
            box = x, y, x + round(font.getlength(text)), y + size
            targets.append(SceneTarget(name, f"Which {name} is given?", box))
        else:
            while font.getlength(text := " ".join(words)) > column - 35:
                words.pop()
        draw.text((x, y), text, "black", font)
    return CalibrationScene(image, rng.sample(targets, 4), is_text=True)
