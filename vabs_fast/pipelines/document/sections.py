"""Selects the pages, or the sections of a long page, whose text best matches a question."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import reduce
from itertools import islice
from typing import NamedTuple

from vabs_fast.media import Box, Picture, TextLine
from vabs_fast.media.geometry import get_area, get_size, get_union_box, rotate_box
from vabs_fast.ocr import (
    PageText,
    compute_bm25,
    detect_text,
    extract_terms,
    normalize_text,
    read_text,
    split_sections,
)
from vabs_fast.pipelines.document.layout import is_blank, measure_background, measure_page
from vabs_fast.request import RequestContext
from vabs_fast.scoring.views import LocatedImage

_MAX_SECTION_COUNT = 3
_MIN_SCANNED_COUNT = 3  # This many sections are read by OCR even after a match, and no more at low effort.
_PASSAGE_ROW_COUNT = 2
_LABEL_WORD_COUNT = 3
_STOP_FRACTION = 0.65  # A passage with this fraction of the terms, such as two of three, ends the OCR.
_MIN_PAGE_BACKGROUND, _MIN_CARD_BACKGROUND = 0.33, 0.9
_MIN_TEXT_FRACTION, _MIN_LINE_COUNT = 0.12, 5
_ANSWER_COST = 2.5  # of a view, its text and a draft. A latency budget must leave this after the OCR.


class Section(NamedTuple):
    image: LocatedImage  # its view's box is the section
    text: PageText
    quarter_turns: int = 0  # by which the file's picture was rotated to make `image` upright

    def enclose_rows(self, lines: Collection[TextLine]) -> Box:
        """Return the box of the rows that have `lines`, with a margin, in the file's own pixels."""
        boxes = [line.box for row in self.text.rows if not set(row).isdisjoint(lines) for line in row]
        (x0, y0, x1, y1), (width, height) = reduce(get_union_box, boxes), self.image.view.picture.size
        margin = min(min(get_size(box)) for box in boxes)
        return self.restore_box(
            (max(0, x0 - margin), max(0, y0 - margin), min(width, x1 + margin), min(height, y1 + margin))
        )

    def restore_box(self, box: Box) -> Box:
        """Convert a box in `image` to the pixels of the file's picture."""
        return rotate_box(box, -self.quarter_turns, self.image.view.picture.size)


def is_document(images: Sequence[LocatedImage]) -> bool:
    """A document may start with a cover that has little text, so several pages are tested."""
    return any(is_page(image.view.picture) for image in images[:_MAX_SECTION_COUNT])


def is_page(picture: Picture) -> bool:
    """The cheap tests come first. Forms, tables and handwriting need the text detector."""
    background = measure_background(picture)
    if (background >= _MIN_PAGE_BACKGROUND and picture.text.strip()) or measure_page(picture):
        return True
    if background < _MIN_PAGE_BACKGROUND or is_blank(picture):
        return False
    section, *_ = split_sections(picture)
    areas = detect_text(picture, section)
    # A photo with a plain sky may have a few signs, but they cover little of what is not sky.
    if sum(areas) < _MIN_TEXT_FRACTION * (1 - background) * get_area(section):
        return False
    if len(areas) >= _MIN_LINE_COUNT or background < _MIN_CARD_BACKGROUND:
        return len(areas) >= _MIN_LINE_COUNT
    # The detector also fires on a plain shape, so a card's few lines must be legible.
    return any(len(normalize_text(line.text)) > 1 for line in read_text(picture, section).lines)


def list_sections(images: Iterable[LocatedImage]) -> Iterator[LocatedImage]:
    """Yield each image, or its sections if it is too elongated for one view."""
    for image in images:
        boxes = split_sections(image.view.picture)
        for number, box in enumerate(boxes, 1):
            label = f"{image.label.rstrip(':')} section {number}:".strip() if len(boxes) > 1 else image.label
            yield image._replace(view=image.view._replace(box=box), label=label)


def read_best_sections(
    request: RequestContext, images: Sequence[LocatedImage], query: str, passage: str
) -> list[Section]:
    """Return a few sections with their text, the best match first.

    Text layers are all searched. Scans are read in order, until adjacent rows match `passage`.
    """
    sections: list[Section] = []

    def read_sections() -> None:
        # A scan's own text layer may be partial or wrong, so it only sets the order.
        scores = _score_pages([image.view.picture.text.splitlines() for image in images], query)
        ranked = [images[index] for index in _rank_indices(scores)]
        layered = (image for image in ranked if image.view.picture.has_complete_text)
        sections.extend(map(_read_unrotated, list_sections(list(islice(layered, _MAX_SECTION_COUNT)))))
        has_match = any(find_passage(section.text, passage, _STOP_FRACTION) for section in sections)
        scans = list_sections(image for image in ranked if not image.view.picture.has_complete_text)
        for number, image in enumerate(scans, 1):
            request.report_progress("Reading text", number - 1, max(number, len(images)))
            if len(images) == 1 or not is_blank(image.view.picture):
                sections.append(section := _read_unrotated(image))
                has_match = has_match or bool(find_passage(section.text, passage, _STOP_FRACTION))
            if number >= _MIN_SCANNED_COUNT and (has_match or request.effort == "low"):
                return

    request.deadline.run(read_sections, _ANSWER_COST)
    # A page on which the terms are scattered is a worse match than one that has them in one passage.
    matches = _score_pages([[line.text for line in section.text.lines] for section in sections], query)
    scores = [
        score * (2 if find_passage(each.text, passage) else 1)
        for score, each in zip(matches, sections, strict=True)
    ]
    best = [_rotate_upright(sections[index]) for index in _rank_indices(scores)[:_MAX_SECTION_COUNT]]
    return best or [Section(next(list_sections(images)), PageText())]


def read_section(image: LocatedImage) -> Section:
    return _rotate_upright(_read_unrotated(image))


def _read_unrotated(image: LocatedImage) -> Section:
    return Section(image, read_text(image.view.picture, image.view.box))


def _rotate_upright(section: Section) -> Section:
    """Return a copy of a sideways or inverted scan, which holds its own pixels."""
    if not (turns := section.text.quarter_turns):
        return section
    view = section.image.view
    lines = (line._replace(box=rotate_box(line.box, turns, view.picture.size)) for line in section.text.lines)
    return Section(section.image._replace(view=view.rotate(turns)), PageText.from_lines(lines), turns)


def find_passage(text: PageText, query: str, min_fraction: float = 1) -> Sequence[TextLine]:
    """Return the lines of the first and fewest adjacent rows with `min_fraction` of the terms of `query`."""
    terms, rows = set(extract_terms(query)), [set(extract_terms(row.text)) for row in text.joined_rows]
    for count in range(1, _PASSAGE_ROW_COUNT + 1):
        for start in range(len(rows) - count + 1):
            if terms and len(terms & set().union(*rows[start : start + count])) >= min_fraction * len(terms):
                return [line for row in text.rows[start : start + count] for line in row]
    return ()


def _score_pages(pages: Sequence[Sequence[str]], query: str) -> list[float]:
    """Return the score of each page's best line. A short one, such as a label, outranks a word in prose."""
    scores = iter(compute_bm25([line for page in pages for line in page], query))
    return [
        max((next(scores) / math.sqrt(max(len(line.split()), _LABEL_WORD_COUNT)) for line in page), default=0)
        for page in pages
    ]


def _rank_indices(scores: Sequence[float]) -> list[int]:
    return sorted(range(len(scores)), key=lambda index: -scores[index])
