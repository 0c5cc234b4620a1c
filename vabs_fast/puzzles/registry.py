"""The puzzles that `solve` knows by name. A new one is a directory here and a line in `PUZZLES`."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from vabs_fast.errors import InputError

if TYPE_CHECKING:
    from vabs_fast.puzzles.puzzle import Puzzle

# Each value locates a `Puzzle` in this package. It is imported on use, so listing the names needs no torch.
PUZZLES = {
    "lake": "maps.task:LAKE",
    "roads": "maps.task:ROADS",
    "maze": "maps.task:MAZE",
    "jigsaw": "jigsaw.task:JIGSAW",
    "sudoku": "sudoku.task:SUDOKU",
}


def find_puzzle(name: str) -> "Puzzle":
    if name not in PUZZLES:
        raise InputError(f"unknown task {name!r}: use one of {', '.join(PUZZLES)}")
    return resolve_name(f"{__package__}.{PUZZLES[name]}")
