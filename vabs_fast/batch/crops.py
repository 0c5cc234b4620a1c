"""Saves the evidence for a row's cells as image files."""

import hashlib
import logging
import re
from collections.abc import Mapping
from functools import cache, partial, reduce
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw

from vabs_fast.errors import InputError, sanitize_text
from vabs_fast.evaluate.item import Item
from vabs_fast.media import Box, Picture, get_picture, read_media
from vabs_fast.media.drawing import shrink_picture
from vabs_fast.media.geometry import get_union_box
from vabs_fast.utils.filesystem import translate_write_errors, write_atomically

_MAX_SIDE = 1600
_ROW_MARGIN, _COLUMN_MARGIN = 0.8, 0.06  # of the picture. A value's label may be at the row's other end.
_OUTLINE_COLOUR, _OUTLINE_WIDTH = "#e4002b", 2

logger = logging.getLogger(__name__)


class Evidence(NamedTuple):
    position: float  # the index of an image or page, or the timestamp of a frame
    boxes: tuple[Box, ...]  # If it is empty, the evidence is the whole picture.


def save_crops(item: Item, evidence_by_column: Mapping[str, Evidence], directory: Path) -> dict[str, Path]:
    """Return each column's file. A name includes a digest of the evidence, so existing files are reused."""
    get_media, paths = cache(partial(read_media, item.files)), {}
    for column, evidence in evidence_by_column.items():
        digest = hashlib.sha256(ascii((item.id, column, evidence)).encode()).hexdigest()[:12]
        stem = re.sub(r"[^A-Za-z0-9]+", "-", f"{item.files[0].stem[:60]} {column[:60]} {digest}").lstrip("-")
        path = directory / f"{stem}.jpg"
        if not path.exists():
            try:
                image = _render_crop(get_picture(get_media(), evidence.position), evidence.boxes)
                item.check_files_unchanged()
            except InputError as error:  # The table must still be written.
                logger.warning(sanitize_text(f"No crop was saved for {column}: {error}"))
                continue
            with translate_write_errors(path):
                write_atomically(path, partial(image.save, format="JPEG", quality=90))
        paths[column] = path
    return paths


def _render_crop(picture: Picture, boxes: tuple[Box, ...]) -> Image.Image:
    if not boxes:
        return shrink_picture(picture, _MAX_SIDE)
    width, height = picture.size
    x0, y0, x1, y1 = picture.validate_box(reduce(get_union_box, boxes))
    # The rows of a sideways scan are vertical.
    fractions = (_COLUMN_MARGIN, _ROW_MARGIN) if y1 - y0 > 1.5 * (x1 - x0) else (_ROW_MARGIN, _COLUMN_MARGIN)
    x_margin, y_margin = round(fractions[0] * width), round(fractions[1] * height)
    left, top = max(0, x0 - x_margin), max(0, y0 - y_margin)
    right, bottom = min(width, x1 + x_margin), min(height, y1 + y_margin)
    image = shrink_picture(picture, _MAX_SIDE, (left, top, right, bottom))
    scale, padding = image.width / (right - left), 2 * _OUTLINE_WIDTH  # The outline must not cover the text.
    for x0, y0, x1, y1 in boxes:
        top_left = (x0 - left) * scale - padding, (y0 - top) * scale - padding
        bottom_right = (x1 - left) * scale + padding, (y1 - top) * scale + padding
        ImageDraw.Draw(image).rectangle(
            (top_left, bottom_right), outline=_OUTLINE_COLOUR, width=_OUTLINE_WIDTH
        )
    return image
