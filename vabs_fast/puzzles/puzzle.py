"""What a built-in puzzle provides, and what it is given."""

from collections.abc import Callable
from numbers import Integral
from typing import Any, NamedTuple

from vabs_fast.backends.base import Backend, View
from vabs_fast.errors import InputError
from vabs_fast.search.task import Guide, Task

type GridShape = tuple[int, int]
"""The numbers of rows and columns."""


class PuzzleInput(NamedTuple):
    whole: View
    backend: Backend
    guide: Guide
    grid: int | GridShape | None = None  # This is the user's hint, which has not been checked yet.


class Puzzle(NamedTuple):
    make: Callable[[PuzzleInput], Task]
    # The direct mode takes one look and parses one reply, which is not checked against the image.
    solve_directly: Callable[[PuzzleInput], Any]
    # This is true if only a model can read the picture, so that even the heuristic mode must load one.
    always_needs_model: bool = False
    # This lays out a solution's text for the terminal.
    format_text: Callable[[str], str] = str


def validate_grid(grid: object, least: int, most: int) -> GridShape | None:
    """Returns the user's hint as rows and columns. A single number stands for a square grid."""
    if grid is None:
        return None
    sides: list[Any] = list(grid) if isinstance(grid, list | tuple) else [grid, grid]
    if len(sides) != 2 or not all(isinstance(n, Integral) and least <= int(n) <= most for n in sides):
        allowed = f"a number or (rows, columns), from {least} to {most}" if least < most else least
        raise InputError(f"this task's grid must be {allowed}, not {grid!r}")
    return int(sides[0]), int(sides[1])
