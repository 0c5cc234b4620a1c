"""Finds a Sudoku in a photo or a screenshot, straightens it, and cuts out what its cells hold."""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from vabs_fast.errors import InputError

CELL = 56
SIDE = 9 * CELL
_WORKING_SIDE = 800
_REACH = CELL // 7  # A ruled line may be this far from where it would lie on a flat page.


class Board(NamedTuple):
    pixels: np.ndarray  # (SIDE, SIDE, 3)
    glyphs: dict[int, np.ndarray]  # Each cell that holds a digit has its ink here, from 0 to 1.

    def rotate(self, quarters: int) -> "Board":
        came_from = np.rot90(np.arange(81).reshape(9, 9), quarters).ravel().tolist()
        glyphs = {
            n: np.rot90(self.glyphs[old], quarters) for n, old in enumerate(came_from) if old in self.glyphs
        }
        return Board(np.rot90(self.pixels, quarters).copy(), glyphs)


def find_board(pixels: np.ndarray) -> Board:
    height, width, _ = pixels.shape
    scale = min(2 * _WORKING_SIDE / max(height, width), 1)
    pixels = _scale_image(pixels, scale)  # A board that fills a third of the photo keeps its full detail.
    scale = _WORKING_SIDE / max(pixels.shape[:2])
    small = _scale_image(pixels, scale)
    grey = cv2.cvtColor(small, cv2.COLOR_RGB2GRAY)
    # Light print on a dark page skews the pixels above their local median.
    is_dark = bool(((grey.astype(np.float32) - cv2.medianBlur(grey, 21)) ** 3).mean() > 0)
    ink = _measure_ink(small, is_dark, 15)
    scored = [(_score_grid(ink, outline), outline) for outline in _find_outlines(ink)]
    score, corners = max(scored, key=lambda pair: pair[0])
    if score < 0.58:
        raise InputError("cannot find a 9x9 Sudoku grid in this image: crop to the board, with all its edges")
    straight = _rectify_board(pixels, corners / scale)
    return Board(
        straight[_REACH:-_REACH, _REACH:-_REACH], _extract_glyphs(_measure_ink(straight, is_dark, CELL // 2))
    )


def _scale_image(pixels: np.ndarray, scale: float) -> np.ndarray:
    size = [max(1, round(side * scale)) for side in pixels.shape[1::-1]]
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR)


def _measure_ink(pixels: np.ndarray, is_dark: bool, widest: int) -> np.ndarray:
    """Measures how much darker than the paper around it each pixel is, in any colour and under any shadow."""
    planes = cv2.split(255 - pixels if is_dark else pixels)
    grey = cv2.GaussianBlur(
        np.minimum.reduce(planes) / np.float32(2) + planes[1] / np.float32(2), (0, 0), 0.8
    )
    paper = cv2.morphologyEx(grey, cv2.MORPH_CLOSE, np.ones((widest, widest), np.uint8))
    return (paper - grey) / (paper + 8)


def _find_outlines(ink: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the four corners of everything that might be the board, ending with the whole image.

    These are large shapes, and also large groups of square holes, since a heading may touch the frame.
    """
    for level in (0.04, 0.08, 0.16, 0.32):
        # One threshold is tried with a border of ink, which closes a board that touches the image's edge.
        mask = np.pad(ink > level, 1, constant_values=level == 0.08).astype(np.uint8)
        shapes = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=(-1, -1))[0]
        holes = np.zeros(ink.shape, np.uint8)
        for shape in shapes:
            if 100 < (area := cv2.contourArea(shape, oriented=True)) < ink.size / 8:
                width, height = cv2.minAreaRect(shape)[1]
                if area > 0.7 * max(width, height) ** 2:
                    cv2.fillPoly(holes, [shape], (1,))
        joined = cv2.dilate(holes, np.ones((11, 11), np.uint8))
        groups = cv2.findContours(joined, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
        for shape in (*shapes, *groups):
            if cv2.contourArea(shape) > ink.size / 40 and len(cv2.convexHull(shape)) >= 4:
                corners = cv2.approxPolyN(shape, 4).reshape(-1, 2).astype(np.float32)
                x, y = (corners - corners.mean(0)).T
                yield corners[np.arctan2(y, x).argsort()]
    height, width = ink.shape
    yield np.array([(0, 0), (width, 0), (width, height), (0, height)], np.float32)


def _rectify_board(image: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """Warps the corners to a square of `SIDE` pixels, with a margin of `_REACH` around it."""
    square = np.array([(0, 0), (SIDE, 0), (SIDE, SIDE), (0, SIDE)], np.float32) + _REACH
    warp = cv2.getPerspectiveTransform(corners.astype(np.float32), square)
    return cv2.warpPerspective(image, warp, (SIDE + 2 * _REACH,) * 2, borderMode=cv2.BORDER_REPLICATE)


def _score_grid(ink: np.ndarray, corners: np.ndarray) -> float:
    """Scores, from 0 to 1, how well the inner borders of 81 cells fall on ruled lines."""
    straight, scores = _rectify_board(ink, corners), []
    for image in (straight, straight.T):
        # A low quantile along each cell keeps a line, which runs its whole length, and drops a digit.
        lines = np.sort(image[_REACH:-_REACH].reshape(9, CELL, -1)[:, ::4], 1)[:, 3]
        bands = lines[:, _REACH + CELL // 2 :][:, : 8 * CELL].reshape(9, 8, CELL)
        scores.append(np.maximum(0, 1 - np.abs(bands.argmax(2) - CELL // 2) / (2 * _REACH)).mean())
    return float(min(scores))


def _extract_glyphs(ink: np.ndarray) -> dict[int, np.ndarray]:
    """Removes the ruled lines, and cuts out the marks near the middle of each cell."""
    lines = [cv2.morphologyEx(ink, cv2.MORPH_OPEN, np.ones(k, np.uint8)) for k in ((1, CELL), (CELL, 1))]
    marks = (ink - np.maximum(*lines))[_REACH:-_REACH, _REACH:-_REACH]
    cells = marks.reshape(9, CELL, 9, CELL).swapaxes(1, 2).reshape(81, CELL, CELL)
    middle = slice(CELL // 4, -CELL // 4)
    strengths = np.percentile(cells[:, middle, middle], 95, axis=(1, 2))
    # At least 17 cells hold a digit. Print that shows through from the back is far fainter.
    faintest = max(0.04, 0.28 * np.sort(strengths)[-12])
    glyphs = {}
    for cell in np.flatnonzero(strengths > faintest).tolist():
        written = (cells[cell] > strengths[cell] / 2).astype(np.uint8)
        _, labels, _, centres = cv2.connectedComponentsWithStats(written)
        own = np.isin(
            labels, [n for n, at in enumerate(centres) if n and np.abs(at - CELL / 2).max() < CELL / 3.5]
        )
        x, y, width, height = cv2.boundingRect(own.astype(np.uint8))
        if max(width, height) >= CELL / 4:
            near = cv2.dilate(own.astype(np.uint8), np.ones((5, 5), np.uint8))
            glyph = np.pad((cells[cell] * near / strengths[cell]).clip(0, 1), 2)
            glyphs[cell] = glyph[y : y + height + 4, x : x + width + 4]
    return glyphs
