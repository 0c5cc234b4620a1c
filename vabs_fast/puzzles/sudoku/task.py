"""Sudoku. A state is 81 digits, 0 for a blank; an action writes one, and any that the rules then force."""

import re
import textwrap
from functools import cache

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from vabs_fast.backends.base import Prompt, SamplingParams, View, generate_one
from vabs_fast.errors import ModelError, require_extra
from vabs_fast.puzzles.puzzle import Puzzle, PuzzleInput, validate_grid
from vabs_fast.puzzles.sudoku.reading import read_givens
from vabs_fast.puzzles.sudoku.rules import fill_forced_digits, find_solutions, list_candidates
from vabs_fast.search.node import Node
from vabs_fast.search.task import Moves, Task

_VALID = "Is this Sudoku free of repeated digits in every row, column and box? Answer Yes or No."


class Sudoku(Task):
    exact = True

    def __init__(self, given: PuzzleInput) -> None:
        require_extra("cv2", "sudoku", "reading a Sudoku", "opencv-python-headless")
        from vabs_fast.puzzles.sudoku.board import find_board

        validate_grid(given.grid, 9, 9)
        board, givens = read_givens(find_board(given.whole.picture.pixels.cpu().numpy()), given.backend)
        self._givens = torch.tensor(givens)
        self._paper = torch.from_numpy(board.pixels).float()
        self._pen = torch.tensor([10.0, 60, 230] if self._paper.median() > 64 else [110.0, 200, 255])
        self._uses_heuristic, self._budget = given.guide != "model", given.whole.budget

    @property
    def depth(self) -> int:
        return int((self._givens == 0).sum())

    def start(self) -> Tensor:
        return self._givens[None]

    def _list_moves(self, board: list[int]) -> dict[str, list[int]]:
        """Each move fills one cell: with the heuristic the most constrained, and otherwise the first."""
        blanks, allowed = [cell for cell, digit in enumerate(board) if not digit], list_candidates(board)
        if not blanks or (self._uses_heuristic and not find_solutions(board, 1)):
            return {}
        cell = min(blanks, key=lambda cell: len(allowed[cell])) if self._uses_heuristic else blanks[0]
        moves = {}
        for digit in allowed[cell]:
            child = [*board[:cell], digit, *board[cell + 1 :]]
            name = f"{digit} in row {cell // 9 + 1}, column {cell % 9 + 1}"
            moves[name] = fill_forced_digits(child) if self._uses_heuristic else child
        return moves

    def act(self, beam: Tensor) -> Moves:
        choices = [self._list_moves(board) for board in beam.tolist()]
        children = [child for moves in choices for child in moves.values()]
        return Moves(torch.tensor(children).view(-1, 81), [list(moves) for moves in choices])

    def _draw_boards(self, boards: Tensor) -> Tensor:
        """Draws each state's new digits on the straightened board, and returns uint8 NHWC."""
        side = len(self._paper)
        new_digits = boards.masked_fill(self._givens != 0, 0)
        ink = _draw_numerals(side // 9)[new_digits].unflatten(1, (9, 9)).transpose(2, 3)
        return self._paper.lerp(self._pen, ink.reshape(-1, side, side, 1)).byte()

    def think(self, beam: Tensor) -> list[Prompt]:
        views = [View.of(pixels, self._budget) for pixels in self._draw_boards(beam)]
        return [
            Prompt((view, f"Answer Yes or No: does this Sudoku need a {name}?"))
            for view, board in zip(views, beam.tolist(), strict=True)
            for name in self._list_moves(board)
        ]

    def observe(self, children: Tensor) -> list[Prompt]:
        return [Prompt((View.of(pixels, self._budget), _VALID)) for pixels in self._draw_boards(children)]

    def heuristic(self, children: Tensor, depth: int) -> Tensor:
        return torch.tensor([0.0 if find_solutions(board, 1) else -2.0 for board in children.tolist()])

    def done(self, beam: Tensor) -> bool:
        return bool(beam[0].all())

    def solution(self, best: Node | None) -> str:
        board = super().solution(best)
        if find_solutions(board) != [board]:
            raise ModelError("the search did not fill the board, though the board as read has a solution")
        return "".join(map(str, board))

    def draw(self, node: Node | None) -> Image.Image:
        return Image.fromarray(
            self._draw_boards(torch.tensor([node.state]) if node else self.start())[0].numpy()
        )


@cache
def _draw_numerals(side: int) -> Tensor:
    """Returns the ink of a blank and of each digit, as (10, side, side)."""
    sheet = Image.new("L", (side, 10 * side))
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(0.65 * side)
    for digit in range(1, 10):
        pen.text((side / 2, side * (digit + 0.5)), str(digit), 255, font, "mm", stroke_width=0.6)
    return torch.from_numpy(np.array(sheet)).view(10, side, side) / 255


def solve_directly(given: PuzzleInput) -> str:
    request = "Solve this Sudoku. Give all 81 digits of the solved board, row by row."
    reply = generate_one(given.backend, Prompt((given.whole, request), "Solution:"), SamplingParams(256)).text
    digits = re.findall("[1-9]", reply)[:81]
    if len(digits) < 81 or not find_solutions(list(map(int, digits)), 1):
        raise ModelError("the model's answer is not a filled Sudoku that keeps the rules")
    return "".join(digits)


def _format_rows(digits: str) -> str:
    return "\n".join(" ".join(row) for row in textwrap.wrap(digits, 9))


SUDOKU = Puzzle(Sudoku, solve_directly, always_needs_model=True, format_text=_format_rows)
