"""The model reads a Sudoku's digits: a few to a view at first, and one by one wherever there is doubt."""

from collections.abc import Mapping, Sequence
from itertools import batched
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from vabs_fast.backends.base import Backend, Prompt, View
from vabs_fast.errors import InputError
from vabs_fast.puzzles.maps.grid import cluster_thumbnails
from vabs_fast.puzzles.sudoku.rules import LEAST_GIVENS, find_solutions, list_candidates

if TYPE_CHECKING:  # That module needs OpenCV, which is optional.
    from vabs_fast.puzzles.sudoku.board import Board

_DIGITS = "123456789"
_DIGITS_PER_VIEW = 4  # With six, SmolVLM2 starts to skip repeated digits.
_SURE, _PLAUSIBLE = 0.7, 0.05
_HEIGHT = 48
_VIEW_TOKENS = 128  # This is plenty for a few large digits.


def read_givens(found: "Board", backend: Backend) -> tuple["Board", list[int]]:
    """Returns the upright board and its givens, which have one solution. The rules never choose a digit."""
    if (count := len(found.glyphs)) < LEAST_GIVENS:
        raise InputError(f"found {count} digits on this board; a Sudoku needs {LEAST_GIVENS} or more")
    # A phone held flat does not know which way is up. Digits are taller than they are wide.
    is_sideways = np.median([glyph.shape[1] / glyph.shape[0] for glyph in found.glyphs.values()]) > 1.1
    tried = []
    for quarters in (1, 3) if is_sideways else (0, 2):
        upright = found.rotate(quarters)
        probabilities = _read_all(upright.glyphs, backend)
        confidence = probabilities.max(1).sum() / count
        tried.append((confidence, upright, probabilities))
        if confidence > _SURE and len(find_solutions(_select_digits(probabilities))) == 1:
            break
    _, upright, probabilities = max(tried, key=lambda attempt: attempt[0])
    return upright, _correct_digits(upright.glyphs, probabilities, backend)


def _select_digits(probabilities: np.ndarray) -> list[int]:
    return np.where(probabilities.any(1), probabilities.argmax(1) + 1, 0).tolist()


def _draw_glyph(glyph: np.ndarray) -> Image.Image:
    """Draws a glyph in black on white. The exponent thins strokes that blur has thickened."""
    return Image.fromarray((255 - 255 * glyph**1.5).astype(np.uint8))


def _read_all(glyphs: Mapping[int, np.ndarray], backend: Backend) -> np.ndarray:
    """Returns (81, 9) probabilities, which are zero for a blank. Digits that look the same are read once."""
    images = [_draw_glyph(glyph) for glyph in glyphs.values()]
    thumbnails = np.stack([np.asarray(image.resize((8, 12)), np.float32).ravel() for image in images])
    kinds = cluster_thumbnails(thumbnails, tolerance=40, most=len(images))
    assert kinds is not None
    firsts, kind_of = np.unique(kinds, return_inverse=True)
    probabilities = np.zeros((81, 9))
    together = _DIGITS_PER_VIEW if backend.supports_reply_prefix else 1
    probabilities[list(glyphs)] = _read([images[first] for first in firsts], together, backend)[kind_of]
    return probabilities


def _correct_digits(
    glyphs: Mapping[int, np.ndarray], probabilities: np.ndarray, backend: Backend
) -> list[int]:
    """Reads doubtful digits again, one to a view, until the board has exactly one solution."""
    unchecked = set(glyphs)
    doubtful = [cell for cell in glyphs if probabilities[cell].max() < _SURE]
    while True:
        if doubtful:
            probabilities[doubtful] *= _read([_draw_glyph(glyphs[cell]) for cell in doubtful], 1, backend)
            probabilities[doubtful] /= probabilities[doubtful].sum(1, keepdims=True)
            unchecked -= set(doubtful)
        board = _select_digits(probabilities)
        if len(found := find_solutions(board)) == 1:
            # A misread digit seldom leaves a solution, so doubt matters only if another reading has one too.
            for cell, rival in np.argwhere(probabilities > _PLAUSIBLE).tolist():
                if rival + 1 != board[cell] and find_solutions(
                    [*board[:cell], rival + 1, *board[cell + 1 :]], 1
                ):
                    raise InputError(f"cannot read the digit in row {cell // 9 + 1}, column {cell % 9 + 1}")
            return board
        if not unchecked:
            fault = "more than one solution" if found else "no solution"
            read = "".join(str(digit or ".") for digit in board)
            raise InputError(
                f"this Sudoku has {fault}, or a digit was misread or missed; it was read as {read}"
            )
        doubtful = _find_suspect_cells(board, unchecked) or sorted(unchecked)


def _find_suspect_cells(board: list[int], cells: set[int]) -> list[int]:
    """Returns the cells whose digits clash, or else those without which the board can be solved."""
    allowed = list_candidates(board)
    if clashing := [cell for cell in sorted(cells) if not allowed[cell]]:
        return clashing
    return [cell for cell in sorted(cells) if find_solutions([*board[:cell], 0, *board[cell + 1 :]], 1)]


def _read(images: Sequence[Image.Image], together: int, backend: Backend) -> np.ndarray:
    """Returns each digit's probabilities. A view shows a row of digits, and all rows decode as one batch."""
    rows = list(batched(images, together))
    views = [View.of(_draw_row(row), _VIEW_TOKENS) for row in rows]
    digits_so_far = [""] * len(rows)
    probabilities = np.empty((len(images), 9))
    for place in range(len(rows[0])):
        unfinished = [index for index, row in enumerate(rows) if place < len(row)]
        prompts = [
            Prompt((views[i], "Read the number in this image."), f"Number: {digits_so_far[i]}")
            for i in unfinished
        ]
        for index, distribution in zip(unfinished, backend.score_choices(prompts, _DIGITS), strict=True):
            probabilities[index * together + place] = distribution
            digits_so_far[index] += _DIGITS[int(np.argmax(distribution))]
    return probabilities


def _draw_row(images: Sequence[Image.Image]) -> Image.Image:
    widths = [max(1, round(image.width * _HEIGHT / image.height)) for image in images]
    gap = _HEIGHT // 8
    length = sum(widths) + gap * (len(images) - 1)
    side = max(length + _HEIGHT, 9 * _HEIGHT)  # Blurred digits are read better when they are small.
    row, x = Image.new("L", (side, side), 255), (side - length) // 2
    for image, width in zip(images, widths, strict=True):
        row.paste(image.resize((width, _HEIGHT)), (x, (side - _HEIGHT) // 2))
        x += width + gap
    return row
