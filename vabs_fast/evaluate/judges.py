"""The labels of a puzzle. Each gives a solution its score, from 0 to 1."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

_STEPS = {"U": (-1, 0), "D": (1, 0), "L": (0, -1), "R": (0, 1)}


class Judge(Protocol):
    """Scores a solution. Its `repr` goes into a fingerprint, so it must differ for other labels."""

    def __call__(self, solution: Any) -> float: ...


@dataclass(frozen=True)
class Route:
    """Walks the route. A step off the edge does nothing, one onto # loses, and reaching * from @ wins."""

    rows: tuple[str, ...]
    stride: int = 1  # marks to a step: 2 where walls lie between the cells

    def __post_init__(self) -> None:
        marks = "".join(self.rows)
        if len(set(map(len, self.rows))) != 1 or (marks.count("@"), marks.count("*")) != (1, 1):
            raise ValueError("a map needs rows of one length, one start and one goal")

    def __call__(self, solution: str | None) -> float:
        marks = {(r, c): mark for r, row in enumerate(self.rows) for c, mark in enumerate(row)}
        at = next(cell for cell, mark in marks.items() if mark == "@")
        if solution is None:
            free, reached = {cell for cell, mark in marks.items() if mark != "#"} - {at}, [at]
            for r, c in reached:
                reached += (near := {(r + dr, c + dc) for dr, dc in _STEPS.values()} & free)
                free -= near
            return float(all(marks[cell] != "*" for cell in reached))
        for down, across in (_STEPS[letter] for letter in solution for _ in range(self.stride)):
            at = cell if (cell := (at[0] + down, at[1] + across)) in marks else at
            if marks[at] in "#*":
                break
        return float(marks[at] == "*")


@dataclass(frozen=True)
class Order:
    """Scores a jigsaw by the share of positions that have their own piece."""

    pieces: tuple[int, ...]

    def __call__(self, solution: Sequence[int]) -> float:
        if len(solution) != len(self.pieces):
            return 0.0
        return sum(a == b for a, b in zip(solution, self.pieces, strict=True)) / len(self.pieces)


@dataclass(frozen=True)
class Filling:
    """Checks that a solved Sudoku keeps the givens and the rules."""

    givens: str

    def __call__(self, solution: str) -> float:
        if len(solution) != 81 or any(g not in ("0", s) for g, s in zip(self.givens, solution, strict=True)):
            return 0.0
        rows = [solution[9 * r : 9 * r + 9] for r in range(9)]
        boxes = ["".join(row[c : c + 3] for row in rows[r : r + 3]) for r in (0, 3, 6) for c in (0, 3, 6)]
        units = [*rows, *(solution[c::9] for c in range(9)), *boxes]
        return float(all(set(unit) == set("123456789") for unit in units))
