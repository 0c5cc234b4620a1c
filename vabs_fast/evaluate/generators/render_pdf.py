"""A page of a PDF with sentences added to its paragraphs, from PDFium."""

import ctypes
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import mode
from typing import Any, NamedTuple

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from vabs_fast.errors import InputError
from vabs_fast.evaluate.generators.rendering import Insertion, Rendering

_DENSE = 1800  # The fewest characters on a page that counts as dense.
_WIDEST_LETTER = 0.55  # An upper bound on a sentence's mean advance, in ems.


class FullStop(NamedTuple):
    """A full stop that ends a line. Lengths are in points, from the page's bottom left."""

    right: float
    baseline: float
    size: float
    font: str


def count_pages(path: Path) -> int:
    with _open(path) as document:
        return len(document)


def render_pdf(path: Path, number: int, height: int, insertions: Sequence[Insertion]) -> Rendering | None:
    """Returns None if the page has little text, or too few paragraphs whose last line has room."""
    with _open(path) as document:
        page = document[number]
        text = page.get_textpage()
        if text.count_chars() < _DENSE or page.get_rotation():
            return None
        stops = _find_insertion_points(text, max(len(insertion.text) for insertion in insertions))
        if len(stops) < len(insertions):
            return None
        bounds = [
            _write(document, page, sentence, stops.pop(int(position * len(stops))))
            for sentence, position in insertions
        ]
        page.gen_content()
        bitmap = page.render(scale=height / page.get_height())
        to_pixels = bitmap.get_posconv(page).to_bitmap
        boxes = [(*to_pixels(left, top), *to_pixels(right, bottom)) for left, bottom, right, top in bounds]
        return Rendering(bitmap.to_pil().convert("RGB"), boxes)


def _open(path: Path) -> Any:
    try:
        return pdfium.PdfDocument(path)
    except (pdfium.PdfiumError, OSError) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def _find_insertion_points(text: Any, letters: int) -> list[FullStop]:
    """Finds the ends of paragraphs in the body text that have room after them for this many letters."""
    characters = [chr(raw.FPDFText_GetUnicode(text, index)) for index in range(text.count_chars())]
    stops = [
        _measure_full_stop(text, match.start()) for match in re.finditer(r"\.(?=\r)", "".join(characters))
    ]
    if not stops:
        return []
    margin = max(text.get_rect(index)[2] for index in range(text.count_rects()))
    body_size = mode(stop.size for stop in stops)
    roomy = []
    for stop in stops:
        end = stop.right + (letters + 1) * _WIDEST_LETTER * stop.size
        beside = text.get_text_bounded(stop.right + 1, stop.baseline, end, stop.baseline + stop.size / 2)
        if stop.size == body_size and end <= margin and not beside.strip():
            roomy.append(stop)
    return roomy


def _measure_full_stop(text: Any, index: int) -> FullStop:
    x, y = ctypes.c_double(), ctypes.c_double()
    matrix, name = raw.FS_MATRIX(), ctypes.create_string_buffer(256)
    raw.FPDFText_GetCharOrigin(text, index, x, y)
    raw.FPDFText_GetMatrix(text, index, matrix)
    raw.FPDFText_GetFontInfo(text, index, name, len(name), None)
    size = round(raw.FPDFText_GetFontSize(text, index) * abs(matrix.d), 1)
    return FullStop(text.get_charbox(index)[2], y.value, size, name.value.decode(errors="replace"))


def _write(document: Any, page: Any, sentence: str, stop: FullStop) -> tuple[float, float, float, float]:
    """Adds the sentence after the stop, and returns its left, bottom, right and top."""
    # An embedded font holds only the letters that the document uses, so the nearest standard one stands in.
    is_sans = re.search("sans|helvet|arial|heros", stop.font, re.IGNORECASE)
    handle = raw.FPDFPageObj_NewTextObj(document, b"Helvetica" if is_sans else b"Times-Roman", stop.size)
    encoded = ctypes.create_string_buffer(f"{sentence}\0".encode("utf-16-le"))
    raw.FPDFText_SetText(handle, ctypes.cast(encoded, raw.FPDF_WIDESTRING))
    added = pdfium.PdfObject(handle, pdf=document)
    added.transform(pdfium.PdfMatrix().translate(stop.right + stop.size / 3, stop.baseline))
    page.insert_obj(added)
    return added.get_bounds()
