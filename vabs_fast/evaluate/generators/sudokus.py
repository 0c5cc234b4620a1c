"""Rendered Sudokus with exactly one solution."""

import random
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from vabs_fast.evaluate.generators.seeds import Seeds
from vabs_fast.evaluate.item import Item
from vabs_fast.evaluate.judges import Filling
from vabs_fast.puzzles.sudoku.rules import find_solutions

GIVENS = {"easy": 40, "medium": 32, "hard": 24}  # A board keeps more if it needs them to have one solution.
_INKS = (  # Each scheme has the colours of the paper, the lines and the digits.
    ("#ffffff", "#000000", "#000000"),
    ("#ffffff", "#44506a", "#1d2f5e"),
    ("#f6efdc", "#5b4a36", "#a01818"),
    ("#16181d", "#9aa3b5", "#f0f0f0"),
)


def generate_givens(given_count: int, rng: random.Random) -> str:
    board = [0] * 81
    for corner in (0, 30, 60):  # These three boxes share no row or column, so any digits fit.
        for index, digit in enumerate(rng.sample(range(1, 10), 9)):
            board[corner + index // 3 * 9 + index % 3] = digit
    (board,) = find_solutions(board, 1)
    for cell in rng.sample(range(81), 81):
        fewer = [*board[:cell], 0, *board[cell + 1 :]]
        if 81 - board.count(0) > given_count and len(find_solutions(fewer)) == 1:
            board = fewer
    return "".join(map(str, board))


@dataclass(frozen=True)
class Sheet:
    givens: str
    pitch: int = 60
    margin: int = 20
    share: float = 0.65  # This is the font size as a share of a cell.
    inks: tuple[str, str, str] = _INKS[0]

    def draw(self) -> np.ndarray:
        paper, lines, digits = self.inks
        near, far = self.margin, self.margin + 9 * self.pitch
        image = Image.new("RGB", (far + near + 1,) * 2, paper)
        pen, font = ImageDraw.Draw(image), ImageFont.load_default(self.share * self.pitch)
        for n, at in enumerate(range(near, far + 1, self.pitch)):
            for ends in ((near, at, far, at), (at, near, at, far)):
                pen.line(ends, lines, 1 if n % 3 else 3)
        for cell, digit in enumerate(self.givens):
            centre = near + self.pitch * (cell % 9 + 0.5), near + self.pitch * (cell // 9 + 0.5)
            if digit != "0":
                pen.text(centre, digit, digits, font, "mm")
        return np.array(image)


def make_sudokus(seeds: Seeds) -> Iterator[Item]:
    for number, name, rng in seeds.iter_items():
        level = list(GIVENS)[number % len(GIVENS)]
        givens = generate_givens(GIVENS[level], rng)
        look = rng.randrange(32, 101), rng.choice((0, 4, 20, 90)), rng.uniform(0.55, 0.8), rng.choice(_INKS)
        yield Item.from_puzzle("sudoku", name, Sheet(givens, *look), Filling(givens), level)
