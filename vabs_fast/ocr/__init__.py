"""A picture's text with its boxes, from a PDF's text layer or from OCR."""

from vabs_fast.ocr.alignment import Span, locate_span, normalize_text
from vabs_fast.ocr.page_text import PageText
from vabs_fast.ocr.ranking import compute_bm25, extract_terms
from vabs_fast.ocr.reader import clear_text_cache, detect_text, read_text, split_sections

__all__ = [
    "PageText",
    "Span",
    "clear_text_cache",
    "compute_bm25",
    "detect_text",
    "extract_terms",
    "locate_span",
    "normalize_text",
    "read_text",
    "split_sections",
]
