"""Reads a PDF page's text layer and form values, as plain text or as lines with boxes."""

import ctypes
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from functools import lru_cache
from typing import Any, NamedTuple

import pypdfium2.raw as pdfium_c

from vabs_fast.media.picture import Box, Size, TextLine

_LINE_END_HYPHEN = "\x02"  # PDFium replaces a hyphen and the line break after it with this.
_HYPHENATED_WORD = re.compile(rf"{_LINE_END_HYPHEN}(\w*)")
_LEADER = re.compile(r"([^\w\s]|_)(?: ?\1){2,}")  # a row of dots or dashes
_MAX_GAP = 0.9  # in line heights. A space is narrower, even in a monospaced font.
_MAX_INVALID_FRACTION = 0.02
_MIN_ALPHANUMERIC_FRACTION = 0.6
_MIN_VOWEL_FRACTION = 0.27  # Languages in Latin script have a third or more, and random letters 6 in 26.
_MIN_LETTER_COUNT = 40  # Fewer letters give no reliable vowel fraction.
_UNMAPPED_SAMPLE_COUNT = 100
_HIDDEN_FLAGS = pdfium_c.FPDF_ANNOT_FLAG_HIDDEN | pdfium_c.FPDF_ANNOT_FLAG_NOVIEW
_PASSWORD_FLAG = 1 << 13
_CHOICE_FIELDS = (pdfium_c.FPDF_FORMFIELD_COMBOBOX, pdfium_c.FPDF_FORMFIELD_LISTBOX)
_TOGGLE_FIELDS = (pdfium_c.FPDF_FORMFIELD_CHECKBOX, pdfium_c.FPDF_FORMFIELD_RADIOBUTTON)

type _Rect = tuple[float, float, float, float]
"""Left, bottom, right and top, in the page's own coordinates."""


class _Glyph(NamedTuple):
    text: str  # This starts with a space if one precedes the glyph.
    ink: _Rect
    centre: complex  # of the font's cell, whose size does not depend on the ink
    direction: complex  # the unit vector along the baseline
    width: float
    height: float


class _Run(NamedTuple):
    text: str
    rect: _Rect


def read_text(page: Any) -> str:
    if form_values := list(_read_form_values(page)):  # Each value must follow its label, which needs boxes.
        return "\n".join(run.text for run in _read_runs(page, form_values))
    with closing(page.get_textpage()) as text_page:
        return _normalize_hyphens(text_page.get_text_bounded().replace("\r\n", "\n"))


def read_text_lines(page: Any, size: Size) -> tuple[TextLine, ...]:
    """Return the lines with boxes in the pixels of the upright page at `size`."""
    runs = _read_runs(page, list(_read_form_values(page)))
    return tuple(TextLine(run.text, _convert_to_box(page, run.rect, size)) for run in runs)


def is_garbled(page: Any, text: str) -> bool:
    """Return whether `text` looks like the output of a font with a missing or wrong Unicode mapping."""
    characters = "".join(_LEADER.sub("", text).split())
    counts: Counter[str] = Counter()
    for character, count in Counter(characters).items():
        for kind in _classify_character(character):
            counts[kind] += count
    is_latin = counts["latin"] >= max(_MIN_LETTER_COUNT, counts["L"] / 2)
    return (
        counts["invalid"] > _MAX_INVALID_FRACTION * len(characters)
        or counts["L"] + counts["M"] + counts["N"] < _MIN_ALPHANUMERIC_FRACTION * len(characters)
        or (is_latin and counts["vowel"] < _MIN_VOWEL_FRACTION * counts["latin"])
        or _estimate_unmapped_fraction(page) > 1 / 2  # PDFium guesses such characters from their codes.
    )


@lru_cache(maxsize=4096)
def _classify_character(character: str) -> tuple[str, ...]:
    """Return the Unicode major category, and "invalid", "latin" or "vowel" where they apply."""
    category = unicodedata.category(character)
    if character == "\ufffd" or category in ("Cc", "Cn", "Co"):
        return ("invalid",)
    base = unicodedata.normalize("NFKD", character)[0].lower()
    if category[0] != "L" or not base.isascii():
        return (category[0],)
    return ("L", "latin", "vowel") if base in "aeiouy" else ("L", "latin")


def _estimate_unmapped_fraction(page: Any) -> float:
    with closing(page.get_textpage()) as text_page:
        count = text_page.count_chars()
        indices = range(0, count, 1 + count // _UNMAPPED_SAMPLE_COUNT)
        error_count = sum(pdfium_c.FPDFText_HasUnicodeMapError(text_page, index) == 1 for index in indices)
    return error_count / max(1, len(indices))


def _normalize_hyphens(text: str) -> str:
    """Join each word that is split at a line's end. "INV-2024" and "Anglo-Saxon" keep their hyphens."""
    if _LINE_END_HYPHEN in text:
        text = _HYPHENATED_WORD.sub(
            lambda match: match[1] if match[1][:1].islower() else f"-{match[1]}", text
        )
    return text.replace("\xad", "-")  # Some fonts map their visible hyphen to the soft hyphen.


def _read_runs(page: Any, form_values: list[_Run]) -> list[_Run]:
    lines: list[list[_Glyph]] = []
    hyphenated_line: list[_Glyph] | None = None
    for glyph in _read_glyphs(page):
        if hyphenated_line and not glyph.text.startswith(" "):  # The whole word goes on its first line.
            hyphenated_line[-1] = hyphenated_line[-1]._replace(text=hyphenated_line[-1].text + glyph.text)
            continue
        if lines and not hyphenated_line and _are_adjacent(lines[-1][-1], glyph):
            lines[-1].append(glyph)
        else:
            lines.append([glyph])
        hyphenated_line = lines[-1] if glyph.text.endswith(_LINE_END_HYPHEN) else None
    runs = list(map(_join_glyphs, lines))
    values_by_label: dict[int, list[_Run]] = {}
    for value in form_values:
        distances = [_measure_label_distance(run.rect, value.rect) for run in runs]
        values_by_label.setdefault(distances.index(min(distances)) if runs else 0, []).append(value)
    return [each for n, run in enumerate(runs) for each in (run, *values_by_label.get(n, ()))] or form_values


def _read_glyphs(page: Any) -> Iterator[_Glyph]:
    """Yield the glyphs inside the crop box, except white space."""
    page_left, page_bottom, page_right, page_top = page.get_bbox()
    matrix, cell, prefix = pdfium_c.FS_MATRIX(), pdfium_c.FS_RECTF(), ""
    left, bottom, right, top = (ctypes.c_double() for _ in range(4))
    with closing(page.get_textpage()) as text_page:
        handle = text_page.raw
        for index in range(text_page.count_chars()):
            code_point = pdfium_c.FPDFText_GetUnicode(handle, index)
            character = chr(code_point) if 0 < code_point <= 0x10FFFF else "\ufffd"
            if character.isspace():
                prefix = " "
                continue
            pdfium_c.FPDFText_GetCharBox(handle, index, left, right, bottom, top)
            ink = left.value, bottom.value, right.value, top.value
            if ink[2] < page_left or ink[0] > page_right or ink[3] < page_bottom or ink[1] > page_top:
                continue
            pdfium_c.FPDFText_GetLooseCharBox(handle, index, cell)
            pdfium_c.FPDFText_GetMatrix(handle, index, matrix)
            baseline = complex(matrix.a, matrix.b) or 1
            width, height = cell.right - cell.left, cell.top - cell.bottom
            if abs(matrix.b) > abs(matrix.a):
                width, height = height, width
            centre = complex(cell.left + cell.right, cell.bottom + cell.top) / 2
            yield _Glyph(prefix + character, ink, centre, baseline / abs(baseline), width, height)
            prefix = ""


def _are_adjacent(previous: _Glyph, glyph: _Glyph) -> bool:
    offset = (glyph.centre - previous.centre) / previous.direction  # Its real axis is now the baseline.
    height = max(previous.height, glyph.height)
    gap = abs(offset.real) - (previous.width + glyph.width) / 2
    return abs(offset.imag) <= height / 2 and gap <= _MAX_GAP * height


def _join_glyphs(glyphs: list[_Glyph]) -> _Run:
    text = "".join(glyph.text for glyph in glyphs).lstrip()
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # PDFium yields UTF-16 units.
    lefts, bottoms, rights, tops = zip(*(glyph.ink for glyph in glyphs), strict=True)
    return _Run(_normalize_hyphens(text), (min(lefts), min(bottoms), max(rights), max(tops)))


def _convert_to_box(page: Any, rect: _Rect, size: Size) -> Box:
    """Apply the page's rotation and crop box, and round outwards within `size`."""
    x, y, corners = ctypes.c_int(), ctypes.c_int(), []
    for point in (rect[:2], rect[2:]):
        pdfium_c.FPDF_PageToDevice(page, 0, 0, *size, 0, *point, x, y)
        corners.append((x.value, y.value))
    (x0, x1), (y0, y1) = (
        (min(max(min(ends) - 1, 0), limit - 1), max(min(max(ends) + 1, limit), 1))
        for ends, limit in zip(zip(*corners, strict=True), size, strict=True)
    )
    return x0, y0, x1, y1


def _measure_label_distance(label: _Rect, widget: _Rect) -> float:
    """Return the gap between the rectangles. A label on the widget's row counts as nearer than one above."""
    horizontal_gap = max(0, widget[0] - label[2], label[0] - widget[2])
    vertical_gap = max(0, widget[1] - label[3], label[1] - widget[3])
    is_left_on_same_row = vertical_gap == 0 and label[0] < widget[0]
    return horizontal_gap / 20 if is_left_on_same_row else math.hypot(horizontal_gap, vertical_gap)


def _read_form_values(page: Any) -> Iterator[_Run]:
    """Yield the visible value of each form field, with its widget's rectangle."""
    for index in range(pdfium_c.FPDFPage_GetAnnotCount(page) if page.formenv else 0):
        widget = pdfium_c.FPDFPage_GetAnnot(page, index)
        is_widget = pdfium_c.FPDFAnnot_GetSubtype(widget) == pdfium_c.FPDF_ANNOT_WIDGET
        is_visible = is_widget and not pdfium_c.FPDFAnnot_GetFlags(widget) & _HIDDEN_FLAGS
        text = " ".join(_read_widget_text(page.formenv, widget).split()) if is_visible else ""
        pdfium_c.FPDFAnnot_GetRect(widget, rect := pdfium_c.FS_RECTF())
        pdfium_c.FPDFPage_CloseAnnot(widget)
        (left, right), (bottom, top) = sorted((rect.left, rect.right)), sorted((rect.bottom, rect.top))
        if text and left < right and bottom < top:
            yield _Run(text, (left, bottom, right, top))


def _read_widget_text(form: Any, widget: Any) -> str:
    field_type = pdfium_c.FPDFAnnot_GetFormFieldType(form, widget)
    if field_type in _TOGGLE_FIELDS:
        return "[x]" if pdfium_c.FPDFAnnot_IsChecked(form, widget) else "[ ]"
    if field_type in _CHOICE_FIELDS:  # The value is an export code, and the option's label is drawn.
        labels = [
            _read_string(pdfium_c.FPDFAnnot_GetOptionLabel, form, widget, index)
            for index in range(pdfium_c.FPDFAnnot_GetOptionCount(form, widget))
            if pdfium_c.FPDFAnnot_IsOptionSelected(form, widget, index)
        ]
        if labels:
            return ", ".join(labels)
    elif field_type != pdfium_c.FPDF_FORMFIELD_TEXTFIELD:
        return ""
    if pdfium_c.FPDFAnnot_GetFormFieldFlags(form, widget) & _PASSWORD_FLAG:
        return ""
    return _read_string(pdfium_c.FPDFAnnot_GetFormFieldValue, form, widget)


def _read_string(getter: Any, *arguments: Any) -> str:
    """Call a PDFium function that fills a buffer with null-terminated UTF-16."""
    byte_count = getter(*arguments, None, 0)
    buffer = (pdfium_c.FPDF_WCHAR * (byte_count // 2))()
    getter(*arguments, buffer, byte_count)
    return bytes(buffer)[:-2].decode("utf-16-le", "replace")
