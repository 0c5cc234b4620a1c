"""Lists the spans of a page that could be a field's value, with the labels printed beside them."""

import functools
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

import regex

from vabs_fast.media import Box, TextLine
from vabs_fast.media.geometry import get_size, rotate_box
from vabs_fast.ocr import PageText, normalize_text
from vabs_fast.parsing.values.dates import find_dates, find_times
from vabs_fast.parsing.values.locales import load_currency_codes
from vabs_fast.parsing.values.numbers import find_numbers

type Shape = Literal["date", "time", "amount", "integer", "code", "text"]

SHAPES_BY_VALUE_TYPE = {
    "number": ("amount", "integer"),
    "date": ("date",),
    "date-time": ("date",),
    "time": ("time",),
}

_GROUP = r"(?:\(\d+\)|[A-Z]*\d[A-Z\d]*+(?![\w%]|[.,/:]\d))"
# A phone number, an IBAN or a postcode is printed in groups, each of which has a digit.
_GROUPED_CODE = regex.compile(
    rf"(?<![\w.,/:-])\+?{_GROUP}"
    rf"(?:(?: ?- ?| |(?<=\))){_GROUP})+"
)
_CODE = regex.compile(r"(?<![^\s:#\uff1a(])(?=[^\s:#\uff1a]*\d)\w[\w./-]*\w(?![^\s,;:#).])")
_LABEL_END = regex.compile(r"(?<=\D)[:\uff1a](?!//)|^[:\uff1a]|(?<=\pL ?)#")
TRAILING_CODE = regex.compile(r"(?<=\S) ?\([^()]*\d[^()]*\)?$")
_RANGE_SEPARATOR = regex.compile(r"\s*(?:[-\u2013\u2014~]|\pL{1,7})\s*")
_MAX_LABEL_DISTANCE = 2.5  # in line heights, from a value to the label above it
_MAX_WRAP_DISTANCE, _MAX_WRAPPED_LINE_COUNT = 1, 4
_MAX_HEADER_ROW_COUNT = 8  # An empty run of this many rows ends a column.


class Candidate(NamedTuple):
    text: str
    shape: Shape
    page_index: int
    row_index: int
    lines: tuple[TextLine, ...]  # those that contain it
    left_label: str = ""  # the nearest words before it in its row
    upper_label: str = ""  # the words directly above it, or the header of a number's column
    range_side: int = 0  # -1 for the start of a range such as "1 May 2026 - 9 May 2026", and 1 for its end
    is_adjacent: bool = True  # whether no other value is between `left_label` and it
    is_whole: bool = True  # False if it is only some words of a longer text
    is_continued: bool = False  # whether it has a left label, and the text goes on below it without one


def get_shape(text: str) -> Shape:
    """Return the shape of the first typed value in `text` if that is most of it, and otherwise "text"."""
    spans = _find_typed_spans(text)
    if len(spans) > 1 and _GROUPED_CODE.fullmatch(text):
        return "code"
    return spans[0][2] if spans and 2 * sum(end - start for start, end, _ in spans) >= len(text) else "text"


@functools.lru_cache(4096)
def get_value_key(text: str, shape: str) -> Hashable:
    """Occurrences of one value have equal keys, whatever their currency or their date format."""
    if shape == "date" and (printed := next(find_dates(text), None)):
        return frozenset(printed.values.values())
    if shape == "amount" and (number := next(find_numbers(text), None)):
        return float(number.signs[0] * max(number.values.values()))
    return normalize_text(text)


def list_candidates(page: PageText, page_index: int) -> list[Candidate]:
    candidates: list[Candidate] = []
    boxes = {line: rotate_box(line.box, page.quarter_turns, (0, 0)) for line in page.lines}
    left_cells = {line: left for row in page.rows for left, line in pairwise(row)}
    headers: dict[TextLine, str] = {}
    paragraphs: dict[TextLine, list[Candidate]] = {}  # the texts that end with each line
    continued: set[Candidate] = set()
    for row_index, row in enumerate(page.rows):
        label, previous_label, is_adjacent = "", "", True
        for line in row:
            above = _find_line_above(boxes[line], page.rows[:row_index], boxes)
            header = headers[line] = (above.text if is_label(above.text) else headers[above]) if above else ""
            distance = (boxes[line][1] - boxes[above][3]) / get_size(boxes[line])[1] if above else 0
            upper_label = header if above and header == above.text and distance <= _MAX_LABEL_DISTANCE else ""
            base = Candidate(line.text, "text", page_index, row_index, (line,), label, upper_label)
            base = base._replace(is_adjacent=is_adjacent)
            candidates += _list_typed_candidates(base, header)
            # "Advertiser  Name:  Acme" has its label in two cells.
            is_split = len(label.split()) == 1 and label.endswith(":") and not previous_label.endswith(":")
            left_label = f"{previous_label} {label}".strip() if is_split else label
            texts = list(_list_text_candidates(base._replace(left_label=left_label if is_adjacent else "")))
            starts = []
            if above and distance <= _MAX_WRAP_DISTANCE and not _LABEL_END.search(line.text):
                starts = [each for each in paragraphs[above] if len(each.lines) < _MAX_WRAPPED_LINE_COUNT]
                neighbours = [boxes[left_cells[each]] for each in (above, line) if each in left_cells]
                if len(neighbours) < 2 or measure_overlap(*neighbours) <= 0:  # It has no label of its own.
                    continued.update(each for each in starts if each.left_label)
            wrapped = [
                each._replace(text=f"{each.text} {line.text}", lines=(*each.lines, line)) for each in starts
            ]
            paragraphs[line] = texts[:1] + wrapped
            candidates += texts + wrapped
            if is_label(line.text):
                label, previous_label, is_adjacent = line.text, label, True
            elif any(map(str.isdigit, line.text)):
                is_adjacent = False
    return [each._replace(is_continued=True) if each in continued else each for each in candidates]


def is_label(text: str) -> bool:
    """Return whether `text` has a word other than a currency, and more letters than digits."""
    words = regex.findall(r"\pL{2,}|\p{Han}", text)
    has_word = any(word not in load_currency_codes() for word in words)
    return has_word and sum(map(len, words)) > sum(map(str.isdigit, text))


def _find_line_above(
    box: Box, rows: Sequence[Sequence[TextLine]], boxes: dict[TextLine, Box]
) -> TextLine | None:
    for row in reversed(rows[-_MAX_HEADER_ROW_COUNT:]):
        overlaps = {line: measure_overlap(box, boxes[line]) for line in row}
        if overlaps[nearest := max(row, key=overlaps.__getitem__)] > 0:
            return nearest
    return None


def measure_overlap(first: Box, second: Box) -> int:
    """Return the width that the boxes share, which is negative if they are apart."""
    return min(first[2], second[2]) - max(first[0], second[0])


def _find_typed_spans(text: str) -> list[tuple[int, int, Shape]]:
    """Return disjoint spans in order. Where they overlap, a date has priority, and a code has the least."""
    if not any(map(str.isdigit, text)):
        return []
    found: list[tuple[int, int, Shape]] = [(each.start, each.end, "date") for each in find_dates(text)]
    found += [(each.start, each.end, "time") for each in find_times(text)]
    for number in find_numbers(text):
        is_integer = text[number.start : number.end].isdigit()
        found.append((number.start, number.end, "integer" if is_integer else "amount"))
    found += [(match.start(), match.end(), "code") for match in _CODE.finditer(text)]
    spans: list[tuple[int, int, Shape]] = []
    for start, end, shape in found:
        if all(end <= other_start or other_end <= start for other_start, other_end, _ in spans):
            spans.append((start, end, shape))
    return sorted(spans)


def _list_typed_candidates(base: Candidate, header: str) -> Iterator[Candidate]:
    text, label, is_adjacent, label_start = base.text, base.left_label, base.is_adjacent, 0
    spans = _find_typed_spans(text)
    is_range = [
        first[2] == second[2] and bool(_RANGE_SEPARATOR.fullmatch(text, first[1], second[0]))
        for first, second in pairwise(spans)
    ]
    groups = [match.span() for match in _GROUPED_CODE.finditer(text)]
    for index, (start, end, shape) in enumerate(spans):
        range_side = 1 if index and is_range[index - 1] else -1 if any(is_range[index : index + 1]) else 0
        if range_side != 1 and is_label(prefix := text[label_start:start]):
            label, is_adjacent, label_start = prefix.strip(), True, start
        group = next((each for each in groups if each[0] < end and start < each[1]), None)
        candidate = base._replace(
            text=text[start:end],
            shape=shape,
            left_label=label,
            upper_label=header if shape in ("amount", "integer") else base.upper_label,
            range_side=range_side,
            is_adjacent=is_adjacent,
        )
        if group and shape not in ("date", "time") and end - start < group[1] - group[0]:
            if start <= group[0] + 1:  # A plus sign may precede the first group.
                yield candidate._replace(text=text[slice(*group)], shape="code", upper_label=base.upper_label)
            candidate = candidate._replace(is_whole=False)
        yield candidate
        is_adjacent, label_start = is_adjacent and range_side == -1, end


def _list_text_candidates(base: Candidate) -> Iterator[Candidate]:
    """Yield the line, or its part after an inline label, with and without a trailing bracketed code."""
    *label, text = (part.strip() for part in _LABEL_END.split(base.text, 1))
    if label and label[0]:
        base = base._replace(left_label=label[0], upper_label="", is_adjacent=True)
    for variant in dict.fromkeys((text, TRAILING_CODE.sub("", text))):
        if any(map(str.isalnum, variant)) and [span[:2] for span in _find_typed_spans(variant)] != [
            (0, len(variant))
        ]:
            yield base._replace(text=variant)
