"""A Sudoku, and a scripted model that reads its digits."""

import random

import cv2
import numpy as np

from tests.support.puzzle_eyes import Eyes
from vabs_fast.evaluate.generators.sudokus import Sheet, generate_givens
from vabs_fast.puzzles.sudoku.board import find_board

GIVENS = generate_givens(24, random.Random(3))


def shape(ink):
    ys, xs = np.nonzero(ink > 0.4)
    return cv2.resize(
        ink[ys.min() : ys.max() + 1, xs.min() : xs.max() + 1], (10, 14), interpolation=cv2.INTER_AREA
    )


class Reader(Eyes):
    """Reads the row that it is shown by comparing shapes. `slips` are its misreadings of rows of several."""

    def __init__(self, slips=None, **rest):
        super().__init__(**rest)
        self.slips, self.alone = slips or {}, 0
        known = find_board(Sheet("123456789" * 2 + "0" * 63).draw()).glyphs
        self.shapes = np.stack([shape(known[cell] ** 1.5) for cell in range(9)])

    def score_choices(self, prompts, words):
        answers = []
        for prompt in prompts:
            ink = 1 - prompt.parts[0].picture.pixels[..., 0].numpy() / np.float32(255)
            edges = np.flatnonzero(np.diff((ink > 0.4).any(0))).reshape(-1, 2)
            left, right = edges[len(prompt.reply_prefix.removeprefix("Number: "))] + 1
            distances = np.abs(self.shapes - shape(ink[:, left:right])).mean((1, 2))
            digit, sure = int(distances.argmin()) + 1, 0.99 if distances.min() < 0.2 else 0.2
            self.alone += len(edges) == 1
            if len(edges) > 1 and digit in self.slips:
                digit, sure = self.slips[digit], 0.9
            answers.append([sure if n == digit else (1 - sure) / 8 for n in range(1, 10)])
        return answers
