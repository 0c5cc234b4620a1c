"""Solves Sudoku as an exact cover problem.

A board is 81 digits, with 0 for a blank. A placement is one digit in one cell. A set of placements is an
integer, in which bit 9 * cell + digit - 1 stands for each.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice

LEAST_GIVENS = 17  # No board with fewer has exactly one solution.


@cache
def _build_tables() -> tuple[list[int], list[int]]:
    """Returns the 324 sets that must each hold one placement, and the set compatible with each placement."""
    constraints_of = []
    for placement in range(729):
        cell, digit = divmod(placement, 9)
        row, column = divmod(cell, 9)
        units = (row, 9 + column, 18 + row // 3 * 3 + column // 3)
        constraints_of.append([cell, *(81 + 9 * unit + digit for unit in units)])
    rules = [0] * 324
    for placement, own in enumerate(constraints_of):
        for rule in own:
            rules[rule] |= 1 << placement
    compatible = []
    for placement, (a, b, c, d) in enumerate(constraints_of):
        rivals = rules[a] | rules[b] | rules[c] | rules[d]
        compatible.append(~rivals | 1 << placement)
    return rules, compatible


def _compute_allowed(board: Sequence[int]) -> int:
    _, compatible = _build_tables()
    allowed = (1 << 729) - 1
    for cell, digit in enumerate(board):
        if digit:
            allowed &= compatible[9 * cell + digit - 1]
    return allowed


def _propagate(allowed: int) -> int:
    """Makes every forced placement, and returns those still allowed, or 0 on a contradiction."""
    rules, compatible = _build_tables()
    before = 0
    while allowed != before:
        before = allowed
        for rule in rules:
            if not (left := allowed & rule):
                return 0
            if left.bit_count() == 1:
                allowed &= compatible[left.bit_length() - 1]
    return allowed


def _list_digits(allowed: int) -> list[list[int]]:
    return [[digit + 1 for digit in range(9) if allowed >> 9 * cell + digit & 1] for cell in range(81)]


def _decode_board(allowed: int) -> list[int]:
    return [digits[0] if len(digits) == 1 else 0 for digits in _list_digits(allowed)]


def _generate_covers(allowed: int) -> Iterator[int]:
    """Yields every solution, by backtracking on the rule that has the fewest placements left."""
    allowed = _propagate(allowed)
    if allowed.bit_count() == 81:
        yield allowed
    elif allowed:
        rules, compatible = _build_tables()
        left = min((x for rule in rules if (x := allowed & rule).bit_count() > 1), key=int.bit_count)
        while left:
            placement = left.bit_length() - 1
            left ^= 1 << placement
            yield from _generate_covers(allowed & compatible[placement])


def find_solutions(board: Sequence[int], most: int = 2) -> list[list[int]]:
    return [_decode_board(cover) for cover in islice(_generate_covers(_compute_allowed(board)), most)]


def list_candidates(board: Sequence[int]) -> list[list[int]]:
    """Lists for each cell the digits that clash with none on the board. A given that clashes has none."""
    return _list_digits(_compute_allowed(board))


def fill_forced_digits(board: Sequence[int]) -> list[int]:
    """Fills in every forced digit. The board comes back unchanged if they lead to a contradiction."""
    return _decode_board(settled) if (settled := _propagate(_compute_allowed(board))) else list(board)
