"""Text lines in reading order, grouped into rows."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Self

from vabs_fast.media import Box, TextLine
from vabs_fast.media.geometry import get_centre, get_size, get_union_box, rotate_box


@dataclass(frozen=True)
class PageText:
    """A row holds the lines that share a baseline, such as a label and its value, from left to right."""

    rows: tuple[tuple[TextLine, ...], ...] = ()
    quarter_turns: int = 0  # the counterclockwise rotation that makes the text upright

    @classmethod
    def from_lines(cls, lines: Iterable[TextLine], quarter_turns: int = 0) -> Self:
        upright = [(rotate_box(line.box, quarter_turns, (0, 0)), line) for line in lines]
        rows: list[list[tuple[Box, TextLine]]] = []
        for box, line in sorted(upright, key=lambda entry: get_centre(entry[0])[::-1]):
            if rows and _continues_row(box, [other for other, _ in rows[-1]]):
                rows[-1].append((box, line))
            else:
                rows.append([(box, line)])
        return cls(tuple(tuple(line for _, line in sorted(row)) for row in rows), quarter_turns)

    @cached_property
    def lines(self) -> tuple[TextLine, ...]:
        return tuple(line for row in self.rows for line in row)

    @cached_property
    def joined_rows(self) -> tuple[TextLine, ...]:
        """Each row as one line."""
        return tuple(
            TextLine(
                " ".join(line.text for line in row),
                reduce(get_union_box, (line.box for line in row)),
                min(line.confidence for line in row),
            )
            for row in self.rows
        )

    @property
    def text(self) -> str:
        return "\n".join(row.text for row in self.joined_rows)


def _continues_row(box: Box, row: list[Box]) -> bool:
    """Compare `box` with the horizontally nearest box of `row`, which tolerates a skewed scan."""
    (x, y), height = get_centre(box), get_size(box)[1]
    nearest = min(row, key=lambda other: abs(get_centre(other)[0] - x))
    is_stacked = nearest[0] < x < nearest[2]
    return not is_stacked and abs(get_centre(nearest)[1] - y) < min(height, get_size(nearest)[1]) / 2
