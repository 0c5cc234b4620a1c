"""Selects the rows and the region of a document that are shown to the model."""

import re
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from vabs_fast.backends.base import Parts
from vabs_fast.media.geometry import get_cell_centres, get_centre
from vabs_fast.ocr import compute_bm25
from vabs_fast.pipelines.document.sections import Section
from vabs_fast.scoring.crop_scorer import GRID_SIZE

EXCERPT_HEADING = "Text from the page:\n"
_MAX_ROW_LENGTH = 300
# A row gets these fractions of the match of the rows from two below it to three above it, because a value
# is beside or below its label.
_NEIGHBOUR_WEIGHTS = (0.15, 0.35, 1, 0.7, 0.4, 0.2)
_LATER_SECTION_WEIGHT = 0.6  # Only the first section is shown as an image.
_MATCH_WEIGHT = 0.2  # of all matching lines, against 1 for the attention on the whole page
_ATTENTION_WEIGHT, _HEADER_WEIGHT, _HEADER_ROW_COUNT = 0.6, 0.25, 4


def build_excerpt(
    sections: Sequence[Section], query: str, max_tokens: int, attention: np.ndarray | None = None
) -> Parts:
    """Return the most relevant rows in reading order. `attention` is a map of the first section."""
    rows = [(section, row) for section in sections for row in section.text.joined_rows]
    if not rows:
        return ()
    texts = [row.text[:_MAX_ROW_LENGTH] for _, row in rows]
    matches = np.array(compute_bm25(texts, query))
    matches[len(sections[0].text.rows) :] *= _LATER_SECTION_WEIGHT
    scores = np.convolve((matches / (matches.max() + 1e-9)) ** 2, _NEIGHBOUR_WEIGHTS)[2 : 2 + len(rows)]
    first_rows = sections[0].text.joined_rows
    scores[: min(_HEADER_ROW_COUNT, len(first_rows))] += _HEADER_WEIGHT
    if attention is not None and first_rows:
        _, top, _, bottom = sections[0].image.view.box
        profile = attention.sum(1) / attention.sum(1).max()
        heights = [(get_centre(row.box)[1] - top) / (bottom - top) * len(profile) - 0.5 for row in first_rows]
        scores[: len(first_rows)] += _ATTENTION_WEIGHT * np.interp(heights, range(len(profile)), profile)
    order = np.argsort(-scores, kind="stable")
    token_counts = np.cumsum([estimate_token_count(texts[index]) for index in order])
    selected = sorted(order[: max(1, int((token_counts <= max_tokens).sum()))])
    blocks = [
        "\n".join([label] * (len(sections) > 1) + [texts[index] for index in indices])
        for label, indices in groupby(selected, lambda index: rows[index][0].image.label)
    ]
    return (EXCERPT_HEADING + "\n\n".join(blocks) + "\n\n",)


def build_relevance_map(section: Section, query: str, attention: np.ndarray | None) -> np.ndarray:
    """Return the attention, with added weight on the lines that match `query`."""
    relevance = np.full((GRID_SIZE, GRID_SIZE), 1e-6) if attention is None else attention.copy()
    lines, (x, y) = section.text.lines, get_cell_centres(relevance.shape, section.image.view.box)
    weights = np.array(compute_bm25([line.text for line in lines], query)) ** 4
    for line, weight in zip(lines, weights / (weights.sum() + 1e-9), strict=True):
        centre_x, centre_y = get_centre(line.box)
        relevance.flat[np.hypot(x - centre_x, y - centre_y).argmin()] += _MATCH_WEIGHT * weight
    return relevance / relevance.sum()


def estimate_token_count(text: str) -> int:
    """Many tokenizers spend a token on each digit and symbol, and on every few letters."""
    return 1 + len(re.findall(r"[a-z]{1,6}|[A-Z]{2,3}|[A-Z][a-z]{0,5}|\S", text))
