"""A PDF's pages. Each view of one is rendered by PDFium at the size at which it will be seen."""

import math
import threading
from collections.abc import Sequence
from contextlib import closing
from functools import cached_property
from typing import Any

import pypdfium2 as pdfium
import pypdfium2.raw as pdfium_c
import torch
from blake3 import blake3
from cachetools import LRUCache, cached

from vabs_fast.media.files import MediaFile, check_size
from vabs_fast.media.pdf_content import PageContent, measure_content
from vabs_fast.media.pdf_file import PdfFile
from vabs_fast.media.pdf_text import is_garbled, read_text, read_text_lines
from vabs_fast.media.picture import Box, Picture, Size, TextLine

DPI = 300  # This sets the unit of a page's boxes, and a search's maximum useful zoom.
_MAX_PAGE_PIXELS = 150_000_000  # An A0 sheet has fewer at that resolution.
_POINTS_PER_INCH = 72
_CACHED_LINE_COUNT = 20_000


def read_pdf_pages(file: MediaFile, max_pixels: int) -> tuple[Picture, ...]:
    pdf = PdfFile(file)
    return tuple(PdfPage(pdf, index, max_pixels) for index in range(pdf.count_pages()))


class PdfPage(Picture):
    """A page holds no pixels. Its `size` is a grid for boxes, and does not limit the rendering resolution."""

    def __init__(self, pdf: PdfFile, index: int, max_pixels: int) -> None:
        self._pdf, self._index, self._max_pixels = pdf, index, max_pixels
        self.page = pdf.file.page(index + 1)
        self.digest = blake3(self.page.document + b"page %d" % index).digest()

    @property
    def size(self) -> Size:
        return self._size

    @cached_property
    def text(self) -> str:
        with self._pdf.open_page(self._index) as page:
            return read_text(page)

    @property
    def text_lines(self) -> tuple[TextLine, ...]:
        return self._read_text_lines()

    # The lines of every page of a long document would take hundreds of megabytes.
    @cached(
        LRUCache(_CACHED_LINE_COUNT, lambda lines: 1 + len(lines)),
        key=lambda page: (page.digest, page.size),
        lock=threading.Lock(),
    )
    def _read_text_lines(self) -> tuple[TextLine, ...]:
        size = self.size
        with self._pdf.open_page(self._index) as page:
            return read_text_lines(page, size)

    @cached_property
    def has_complete_text(self) -> bool:
        text = self.text.strip()
        if not text or not self._content.is_mostly_text(len(text)):
            return False
        with self._pdf.open_page(self._index) as page:
            return not is_garbled(page, text)

    @property
    def pixels(self) -> torch.Tensor:
        return self.list_rasters([self.box], self.size)[0][0]

    def list_rasters(self, boxes: Sequence[Box], size: Size) -> list[tuple[torch.Tensor, list[Box]]]:
        page_size, rasters = self.size, []
        for box in boxes:
            with self._pdf.open_page(self._index) as page:
                pixels = _render_box(page, page_size, box, size)
            rasters.append((pixels.to(self.device), [(0, 0, *size)]))
        return rasters

    @cached_property
    def _content(self) -> PageContent:
        with self._pdf.open_page(self._index) as page:
            return measure_content(page)

    @cached_property
    def _size(self) -> Size:
        """A plain scan has its own resolution. Any other page has `DPI`, or that of a finer large image."""
        content, densities = self._content, []
        for size, area in content.images:
            # PDFium decodes all of an image, however small the view.
            check_size(f"an image on page {self._index + 1} of {self._pdf.file.name}", size, self._max_pixels)
            if area > content.page_area / 2:
                densities.append(math.sqrt(math.prod(size) / area))
        with self._pdf.open_page(self._index) as page:
            if not (densities and content.object_count == 1) or pdfium_c.FPDFPage_GetAnnotCount(page):
                densities.append(DPI / _POINTS_PER_INCH)
            width, height = page.get_size()
            scale = min(max(densities), math.sqrt(min(self._max_pixels, _MAX_PAGE_PIXELS) / (width * height)))
            return max(1, round(width * scale)), max(1, round(height * scale))


def _render_box(page: Any, page_size: Size, box: Box, size: Size) -> torch.Tensor:
    """pypdfium2's own `render` has one scale for both axes, so its result would need resampling again."""
    (x0, y0, x1, y1), (width, height) = box, size
    x_scale, y_scale = width / (x1 - x0), height / (y1 - y0)
    viewport = map(round, (-x0 * x_scale, -y0 * y_scale, page_size[0] * x_scale, page_size[1] * y_scale))
    with closing(pdfium.PdfBitmap.new_native(width, height, pdfium_c.FPDFBitmap_BGRx)) as bitmap:
        bitmap.fill_rect((255, 255, 255, 255), 0, 0, width, height)
        arguments = bitmap, page, *viewport, 0, pdfium_c.FPDF_ANNOT
        pdfium_c.FPDF_RenderPageBitmap(*arguments)
        if page.formenv:
            pdfium_c.FPDF_FFLDraw(page.formenv, *arguments)
        return torch.from_numpy(bitmap.to_numpy()[:, :, 2::-1].copy())
