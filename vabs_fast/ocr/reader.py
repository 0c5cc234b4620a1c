"""Reads a picture's text from its text layer if that is complete, and otherwise by OCR."""

import threading

import numpy as np
from cachetools import LRUCache, cached

from vabs_fast.media import Box, Picture
from vabs_fast.media.geometry import get_centre, split_elongated_box
from vabs_fast.ocr import recognizer
from vabs_fast.ocr.page_text import PageText
from vabs_fast.utils.profiling import time_stage

_MIN_SECTION_SIDE = 1024  # so that a thin strip does not make thousands of sections
_CACHED_LINE_COUNT, _CACHED_DETECTION_COUNT = 100_000, 64


def split_sections(picture: Picture) -> list[Box]:
    """Return the picture's box, or overlapping sections if it is too elongated to be read at one scale."""
    return split_elongated_box(picture.box, max(min(picture.size), _MIN_SECTION_SIDE))


def read_text(picture: Picture, region: Box | None = None) -> PageText:
    """Return the text of `picture`, or of a `region` of it. Boxes are in the picture's pixels."""
    if picture.has_complete_text:
        lines = picture.text_lines
        return PageText.from_lines(line for line in lines if not region or _contains(region, line.box))
    sections = [region] if region else split_sections(picture)
    pages = [_recognize(picture, section) for section in sections]
    if len(pages) == 1:
        return pages[0]
    # A line in an overlap is kept only by the section whose centre is nearest.
    return PageText.from_lines(
        line
        for section, page in zip(sections, pages, strict=True)
        for line in page.lines
        if section == min(sections, key=lambda other: _measure_distance(other, line.box))
    )


def detect_text(picture: Picture, region: Box) -> list[float]:
    """Return the area of each line of text, which costs a fraction of reading them. `read_text` reuses it."""
    return np.prod(recognizer.measure_sides(_detect(picture, region)), 0).tolist()


def _get_cache_key(picture: Picture, region: Box) -> tuple[object, ...]:
    """The key holds no pixels, so a cache keeps no picture alive."""
    return picture.digest, picture.size, region


@cached(LRUCache(_CACHED_DETECTION_COUNT), _get_cache_key, condition=threading.Condition())
@time_stage("ocr")
def _detect(picture: Picture, region: Box) -> np.ndarray:
    return recognizer.detect_lines(picture, region)


@cached(
    LRUCache(_CACHED_LINE_COUNT, lambda page: 1 + len(page.lines)),
    _get_cache_key,
    condition=threading.Condition(),
)
@time_stage("ocr")
def _recognize(picture: Picture, region: Box) -> PageText:
    return recognizer.recognize_text(picture, region, _detect(picture, region))


def clear_text_cache() -> None:
    _detect.cache_clear()
    _recognize.cache_clear()


def _contains(region: Box, box: Box) -> bool:
    x, y = get_centre(box)
    return region[0] <= x < region[2] and region[1] <= y < region[3]


def _measure_distance(first: Box, second: Box) -> float:
    return abs(complex(*get_centre(first)) - complex(*get_centre(second)))
