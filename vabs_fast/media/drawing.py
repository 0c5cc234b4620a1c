"""Prepares images for display: it draws boxes on them, shrinks them, and encodes them as data URLs."""

import base64
import functools
import io
from collections.abc import Mapping
from itertools import cycle

from PIL import Image, ImageDraw, ImageFont

from vabs_fast.media.picture import Box, Picture

_COLOURS = ("#ffd400", "#00e5ff", "#ff5fd2", "#7dff5a")
_LONGEST_LABEL = 60


def draw_boxes(image: Image.Image, found: Mapping[str, Box], size: tuple[int, int]) -> Image.Image:
    """Draws labelled boxes on the image, in place. `size` is that of the image that they were found in."""
    scale = max(image.size) / max(size)
    boxes = {target: [edge * scale for edge in box] for target, box in found.items()}
    draw = ImageDraw.Draw(image)
    line = max(1, max(image.size) // 500)
    font = ImageFont.load_default(max(12, 10 * line))
    labels: list[tuple[float, float, float, float]] = []
    for (x0, y0, x1, y1), colour in zip(boxes.values(), cycle(_COLOURS)):
        inside = x0, y0, max(x0, x1 - 1), max(y0, y1 - 1)
        # A dark edge keeps the line visible on any background.
        draw.rectangle(inside, outline="black", width=line + max(1, line // 2))
        draw.rectangle(inside, outline=colour, width=line)
    for index, (target, (x0, y0, _, _)) in enumerate(boxes.items()):
        text, colour = _choose_label(target, index + 1), _COLOURS[index % len(_COLOURS)]
        width, height = draw.textlength(text, font) + 4 * line, max(16, 14 * line)
        x, y = max(0, min(x0, image.width - width)), max(0, y0 - height)
        # A label moves down until it covers no earlier one.
        while any(x < r and left < x + width and y < b and top < y + height for left, top, r, b in labels):
            y += height
        labels.append((x, y, x + width, y + height))
        draw.rectangle(labels[-1], fill=colour)
        draw.text((x + 2 * line, y + height / 2), text, fill="black", font=font, anchor="lm")
    return image


def _choose_label(target: str, number: int) -> str:
    """Returns the target's name, or its number if the font would draw any of the name as an empty box."""
    text = " ".join(target.split())
    if len(text) > _LONGEST_LABEL:
        text = text[: _LONGEST_LABEL - 3] + "..."
    return text if all(map(_has_glyph, text)) else str(number)


@functools.lru_cache(maxsize=1024)
def _has_glyph(character: str) -> bool:
    font = ImageFont.load_default(16)
    # No font has U+FFFF, so that shows how a missing glyph is drawn.
    return character.isprintable() and bytes(font.getmask(character)) != bytes(font.getmask("\uffff"))


def shrink_picture(picture: Picture, side: int, box: Box | None = None) -> Image.Image:
    """Returns the picture, or a box of it, scaled down so that no side is longer than `side`."""
    x0, y0, x1, y1 = box = box or picture.box
    scale = min(1, side / max(x1 - x0, y1 - y0))
    return picture.to_pil(box, (max(1, round((x1 - x0) * scale)), max(1, round((y1 - y0) * scale))))


def encode_data_url(image: Image.Image, side: int | None = None) -> str:
    if side and max(image.size) > side:
        image = image.copy()
        image.thumbnail((side, side))
    file = io.BytesIO()
    image.save(file, "JPEG", quality=90, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
