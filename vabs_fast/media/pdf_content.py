"""Measures what a PDF page draws, without rendering it: images, visible text and filled outlines."""

import ctypes
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pypdfium2.raw as pdfium_c

from vabs_fast.media.picture import Size

_MAX_IMAGE_COVERAGE = 0.1  # of the page. A letterhead's logo and a QR code cover less.
_MAX_RECTANGLE_SEGMENTS = 5
_SEGMENTS_PER_GLYPH = 20  # about the mean for a Latin font's outlines


class PlacedImage(NamedTuple):
    size: Size
    area: float  # in square points on the page


@dataclass
class PageContent:
    page_area: float
    object_count: int = 0  # excluding Form XObjects, which only group other objects
    images: list[PlacedImage] = field(default_factory=list)
    visible_text_area: float = 0
    outline_segment_count: int = 0

    def is_mostly_text(self, character_count: int) -> bool:
        """Return False if images or outlines could hold much text that the text layer lacks.

        An OCR layer over a scan does not count as text, because nothing shows that it is correct.
        """
        image_area = sum(image.area for image in self.images)
        return (
            image_area < min(self.visible_text_area, _MAX_IMAGE_COVERAGE * self.page_area)
            and self.outline_segment_count < _SEGMENTS_PER_GLYPH * character_count / 2
        )


def measure_content(page: Any) -> PageContent:
    content = PageContent(math.prod(page.get_size()))
    fill_mode, is_stroked = ctypes.c_int(), ctypes.c_int()
    objects = (pdfium_c.FPDFPage_GetObject(page, n) for n in range(pdfium_c.FPDFPage_CountObjects(page)))
    for handle, kind, area_scale in _flatten_forms(objects, 1):
        content.object_count += 1
        if kind == pdfium_c.FPDF_PAGEOBJ_IMAGE:
            width, height = ctypes.c_uint(), ctypes.c_uint()
            pdfium_c.FPDFImageObj_GetImagePixelSize(handle, width, height)
            area = area_scale * _get_area_scale(handle)  # An image's matrix maps the unit square.
            content.images.append(PlacedImage((max(1, width.value), max(1, height.value)), area))
        elif kind == pdfium_c.FPDF_PAGEOBJ_TEXT:
            if pdfium_c.FPDFTextObj_GetTextRenderMode(handle) != pdfium_c.FPDF_TEXTRENDERMODE_INVISIBLE:
                content.visible_text_area += area_scale * _get_bounds_area(handle)
        elif kind == pdfium_c.FPDF_PAGEOBJ_PATH:
            segment_count = pdfium_c.FPDFPath_CountSegments(handle)
            if segment_count > _MAX_RECTANGLE_SEGMENTS:
                pdfium_c.FPDFPath_GetDrawMode(handle, fill_mode, is_stroked)
                if fill_mode.value != pdfium_c.FPDF_FILLMODE_NONE:
                    content.outline_segment_count += segment_count
    return content


def _flatten_forms(objects: Iterable[Any], area_scale: float) -> Iterator[tuple[Any, int, float]]:
    """Yield each object, its type, and the factor by which the enclosing Form XObjects scale its area."""
    for handle in objects:
        if (kind := pdfium_c.FPDFPageObj_GetType(handle)) == pdfium_c.FPDF_PAGEOBJ_FORM:
            indices = range(pdfium_c.FPDFFormObj_CountObjects(handle))
            children = [pdfium_c.FPDFFormObj_GetObject(handle, index) for index in indices]
            yield from _flatten_forms(children, area_scale * _get_area_scale(handle))
        else:
            yield handle, kind, area_scale


def _get_area_scale(handle: Any) -> float:
    pdfium_c.FPDFPageObj_GetMatrix(handle, matrix := pdfium_c.FS_MATRIX())
    return abs(matrix.a * matrix.d - matrix.b * matrix.c)


def _get_bounds_area(handle: Any) -> float:
    left, bottom, right, top = ctypes.c_float(), ctypes.c_float(), ctypes.c_float(), ctypes.c_float()
    pdfium_c.FPDFPageObj_GetBounds(handle, left, bottom, right, top)
    return (right.value - left.value) * (top.value - bottom.value)
