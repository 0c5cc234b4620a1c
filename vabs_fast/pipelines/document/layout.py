"""Classifies a picture as a page of text or a photo, and measures its layout, without a model.

Blank margins need no view, and the text height determines the crop size.
"""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter

from vabs_fast.media import Box, Picture
from vabs_fast.media.drawing import shrink_picture

_THUMBNAIL_PIXELS, _MEASURED_PIXELS = 1 << 15, 1 << 21
_BACKGROUND_LEVEL_RANGE = 24  # A uniform background varies by at most this many grey levels.
# Regularity is the height-weighted fraction of line segments that are near the median height. A scan or
# screenshot is a page if its regularity times its background fraction reaches this score.
_MIN_PAGE_SCORE = 0.33
_MIN_SCAN_REGULARITY, _MIN_LINE_COUNT = 0.6, 40
# A photographed page has uneven lighting and a surrounding surface, so only its lines are tested.
_MIN_PHOTO_REGULARITY, _MIN_PHOTO_LINE_COUNT = 0.75, 100
_DARK_BACKGROUND_LEVEL = 88  # Text is taken to be light if the picture's median grey level is below this.
_INK_CONTRAST = 14  # A stroke differs from its surroundings by more than this many grey levels.
_STRIP_WIDTH = 48  # Lines are detected per vertical strip, to tolerate columns and slight skew.


class PageLayout(NamedTuple):
    content: Box  # the page without its blank margins
    text_height: float  # the median height of a line's ink, in the picture's pixels
    line_boxes: np.ndarray  # one for each line in each strip

    def has_ink(self, box: Box) -> bool:
        return bool(((self.line_boxes[:, :2] < box[2:]) & (self.line_boxes[:, 2:] > box[:2])).all(1).any())


def measure_page(picture: Picture) -> PageLayout | None:
    """Return None unless the picture is mostly a uniform background with lines of text."""
    thumbnail = _downscale_to_grey(picture, _THUMBNAIL_PIXELS)
    levels = np.asarray(thumbnail)
    background_fraction = _compute_background_fraction(levels)
    if (
        max(
            background_fraction,
            _compute_background_fraction(_compute_local_contrast(thumbnail, min(thumbnail.size) // 12)),
        )
        < _MIN_PAGE_SCORE
    ):
        return None
    grey = _downscale_to_grey(picture, _MEASURED_PIXELS)
    contrast = _compute_local_contrast(grey, 3)
    is_dark = np.median(levels) < _DARK_BACKGROUND_LEVEL
    lines = _find_lines(contrast > _INK_CONTRAST if is_dark else contrast < -_INK_CONTRAST)
    if len(lines) < _MIN_LINE_COUNT:
        return None
    heights = lines[:, 3] - lines[:, 1]
    median_height = float(np.median(np.repeat(heights, heights)))  # weighted by height, to discount specks
    # Lines of text have similar heights. Leaves, gravel and other textures do not.
    regularity = heights[abs(heights - median_height) <= 0.5 * median_height].sum() / heights.sum()
    is_scan = regularity >= _MIN_SCAN_REGULARITY and background_fraction * regularity >= _MIN_PAGE_SCORE
    is_photographed = (
        not is_dark and regularity >= _MIN_PHOTO_REGULARITY and len(lines) >= _MIN_PHOTO_LINE_COUNT
    )
    if not (is_scan or is_photographed):
        return None
    scale, pad = picture.size[0] / grey.width, 2 * median_height
    x0, y0 = np.maximum(scale * (lines[:, :2].min(0) - pad), 0).astype(int).tolist()
    x1, y1 = np.minimum(scale * (lines[:, 2:].max(0) + pad), picture.size).astype(int).tolist()
    return PageLayout((x0, y0, x1, y1), scale * median_height, scale * lines)


def measure_background(picture: Picture) -> float:
    """Return the fraction of the picture that has one grey level."""
    return _compute_background_fraction(np.asarray(_downscale_to_grey(picture, _THUMBNAIL_PIXELS)))


def is_blank(picture: Picture) -> bool:
    return int(np.ptp(np.asarray(_downscale_to_grey(picture, _MEASURED_PIXELS)))) <= _INK_CONTRAST


def _compute_background_fraction(levels: np.ndarray) -> float:
    """Return the largest fraction of pixels within `_BACKGROUND_LEVEL_RANGE` of each other."""
    counts = np.bincount((levels - levels.min()).ravel())
    return float(np.convolve(counts, np.ones(_BACKGROUND_LEVEL_RANGE)).max() / levels.size)


def _compute_local_contrast(grey: Image.Image, radius: int) -> np.ndarray:
    """Subtract the local mean from each pixel, which removes uneven lighting."""
    return np.asarray(grey, np.int16) - np.asarray(grey.filter(ImageFilter.BoxBlur(radius)), np.int16)


def _downscale_to_grey(picture: Picture, pixel_count: int) -> Image.Image:
    side = max(picture.size) * math.sqrt(pixel_count / math.prod(picture.size))
    return shrink_picture(picture, math.ceil(side)).convert("L")


def _find_lines(ink: np.ndarray) -> np.ndarray:
    """Return the box of each run of inked rows in each strip. Specks, rules and edges have too little ink."""
    height, width = ink.shape
    strips = np.pad(ink, ((0, 0), (0, -width % _STRIP_WIDTH))).reshape(height, -1, _STRIP_WIDTH).sum(2).T
    transitions = np.diff((strips >= 3).astype(np.int8), prepend=0, append=0)
    (strip, top), (_, bottom) = np.nonzero(transitions > 0), np.nonzero(transitions < 0)
    totals = np.pad(strips.cumsum(1), ((0, 0), (1, 0)))
    is_line = (bottom - top >= 3) & (totals[strip, bottom] - totals[strip, top] >= 24)
    return np.stack([strip * _STRIP_WIDTH, top, (strip + 1) * _STRIP_WIDTH, bottom], 1)[is_line]
