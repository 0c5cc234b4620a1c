"""Locates a generated answer in a page's text."""

import unicodedata
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import regex
from rapidfuzz.distance import Levenshtein

from vabs_fast.media import Box, TextLine
from vabs_fast.media.geometry import get_intersection_area, get_union_box, rotate_box
from vabs_fast.ocr.page_text import PageText

# A word ends at a space, after a label's colon, or after a Chinese or Japanese character.
_WORD = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}]|[\S--\p{Han}\p{Hiragana}\p{Katakana}]+?"
    r"(?:(?<=\D[:\uff1a])|(?=[\s\p{Han}\p{Hiragana}\p{Katakana}]|$))",
    regex.V1,
)
_MAX_WORD_COUNT = 64  # of a text to locate
_EXTRA_WORD_COUNT = 2  # The page may split the text into this many more words.
_MIN_SIMILARITY = 0.5


class Span(NamedTuple):
    """Consecutive whole words of a page."""

    text: str  # as printed
    box: Box
    similarity: float  # to the located text, from 0 to 1, ignoring case, spaces and punctuation
    is_superstring: bool  # whether the located text is a proper substring, as "AB" is of "ABC-1234"
    lines: tuple[TextLine, ...]  # those that contain it

    @property
    def confidence(self) -> float:
        return min(line.confidence for line in self.lines)


class _Word(NamedTuple):
    line: TextLine
    start: int
    end: int
    key: str


def normalize_text(text: str) -> str:
    """Return only the letters and digits of `text`, case-folded."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", text).casefold()))


def locate_span(text: str, page: PageText, region: Box | None = None) -> Span | None:
    """Return the words most similar to `text`, or None if none are similar. Ties go to those in `region`."""
    key, word_count = normalize_text(text), len(_WORD.findall(text))
    if not key or word_count > _MAX_WORD_COUNT:
        return None
    words = [
        _Word(line, match.start(), match.end(), word_key)
        for line in page.lines
        for match in _WORD.finditer(line.text)
        if (word_key := normalize_text(match[0]))
    ]
    best_score, ties = _MIN_SIMILARITY, list[Sequence[_Word]]()
    for start in range(len(words)):
        candidate = ""
        for end, word in enumerate(words[start : start + word_count + _EXTRA_WORD_COUNT], start + 1):
            candidate += word.key
            score = Levenshtein.normalized_similarity(key, candidate)
            if len(key) > 1 and key in candidate:
                score = max(score, (2 + score) / 3)  # An exact part is better evidence than a near miss.
            if score > best_score:
                best_score, ties = score, []
            if score == best_score:
                ties.append(words[start:end])
    spans = [_build_span(key, each, page.quarter_turns) for each in ties]
    return max(
        spans,
        key=lambda span: (bool(region and get_intersection_area(span.box, region)), span.text == text),
        default=None,
    )


def _build_span(key: str, words: Sequence[_Word], quarter_turns: int) -> Span:
    ranges: dict[TextLine, tuple[int, int]] = {}
    for line, start, end, _ in words:
        ranges[line] = ranges.get(line, (start,))[0], end
    boxes = (_slice_box(line, start, end, quarter_turns) for line, (start, end) in ranges.items())
    span_key = "".join(word.key for word in words)
    return Span(
        " ".join(line.text[start:end] for line, (start, end) in ranges.items()),
        reduce(get_union_box, boxes),
        Levenshtein.normalized_similarity(key, span_key),
        key in span_key and key != span_key,
        tuple(ranges),
    )


def _slice_box(line: TextLine, start: int, end: int, quarter_turns: int) -> Box:
    """Estimate the box of a range of characters from equal widths, with a margin of one character."""
    x0, y0, x1, y1 = rotate_box(line.box, quarter_turns, (0, 0))
    step = (x1 - x0) / len(line.text)
    left, right = max(x0, int(x0 + (start - 1) * step)), min(x1, int(x0 + (end + 1) * step) + 1)
    return rotate_box((left, y0, right, y1), -quarter_turns, (0, 0))
