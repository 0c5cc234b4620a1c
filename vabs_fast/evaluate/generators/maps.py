"""Frozen lakes and mazes, each with exactly one route."""

import random
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from vabs_fast.evaluate.generators.seeds import Seeds
from vabs_fast.evaluate.item import Item
from vabs_fast.evaluate.judges import Route

type Cell = tuple[int, int]
LAKE_SIDES = (4, 6, 8)
MAZE_SIDES = (5, 8, 12, 20, 30)  # These count junctions. A maze of blocks has a block between each two.
_INKS = (("#000000", "#ffffff"), ("#1c2333", "#ffffff"), ("#2b2118", "#f7f1e1"), ("#e8e8e8", "#101014"))


def _list_neighbours(cell: Cell, side: int) -> list[Cell]:
    r, c = cell
    return [
        near
        for near in ((r - 1, c), (r + 1, c), (r, c - 1), (r, c + 1))
        if 0 <= min(near) <= max(near) < side
    ]


def _format_rows(side: int, marks: dict[Cell, str]) -> tuple[str, ...]:
    return tuple("".join(marks.get((r, c), "#") for c in range(side)) for r in range(side))


def generate_lake_rows(side: int, rng: random.Random) -> tuple[str, ...]:
    """Ice grows only where it touches one other cell of ice, so it never closes a loop."""
    start = rng.randrange(side), rng.randrange(side)
    distance, edge = {start: 0}, _list_neighbours(start, side)
    while edge:
        cell = edge.pop(rng.randrange(len(edge)))
        touching = [near for near in _list_neighbours(cell, side) if near in distance]
        if cell not in distance and len(touching) == 1:
            distance[cell] = distance[touching[0]] + 1
            edge += _list_neighbours(cell, side)
    goal = rng.choice([cell for cell, steps in distance.items() if steps >= max(distance.values()) - 1])
    return _format_rows(side, dict.fromkeys(distance, "_") | {start: "@", goal: "*"})


def generate_maze_rows(side: int, rng: random.Random) -> tuple[str, ...]:
    """Carves a maze by randomised depth-first search. Its junctions lie at odd rows and columns."""
    marks, stack = {(1, 1): "@"}, [(0, 0)]
    while stack:
        if onward := [
            (r, c) for r, c in _list_neighbours(stack[-1], side) if (2 * r + 1, 2 * c + 1) not in marks
        ]:
            r, c = rng.choice(onward)
            marks[2 * r + 1, 2 * c + 1] = marks[r + stack[-1][0] + 1, c + stack[-1][1] + 1] = "_"
            stack.append((r, c))
        else:
            stack.pop()
    return _format_rows(2 * side + 1, marks | {(2 * side - 1, 2 * side - 1): "*"})


@dataclass(frozen=True)
class Lake:
    rows: tuple[str, ...]
    pitch: int

    def draw(self) -> np.ndarray:
        tiles = {mark: np.asarray(_draw_lake_tile(mark).resize((self.pitch,) * 2)) for mark in "_#@*"}
        return np.vstack([np.hstack([tiles[mark] for mark in row]) for row in self.rows])


def _draw_lake_tile(mark: str) -> Image.Image:
    tile = Image.new("RGB", (200, 200), "#f4f9fd")
    pen = ImageDraw.Draw(tile)
    for x, y in ((20, 30), (110, 60), (40, 120), (120, 160)):
        pen.arc((x, y, x + 60, y + 24), 200, 340, "#dbe9f5", 5)
    pen.rectangle((0, 0, 199, 199), None, "#a9c4de", 4)
    if mark == "#":
        pen.ellipse((20, 28, 180, 172), "#2a9fe0", "#17619c", 8)
        for x, y in ((50, 70), (95, 100), (55, 125)):
            pen.arc((x, y, x + 55, y + 20), 20, 160, "#bfe8ff", 5)
    elif mark == "*":
        pen.rectangle((45, 80, 155, 172), "#d32f2f", "#6d1414", 4)
        pen.rectangle((36, 62, 164, 92), "#e64a45", "#6d1414", 4)
        pen.rectangle((89, 62, 111, 172), "#ffd23f")
        for x in (58, 100):
            pen.ellipse((x, 30, x + 42, 64), None, "#f0b400", 9)
    elif mark == "@":
        for side in (-1, 1):
            pen.line((100 + 11 * side, 135, 100 + 16 * side, 184), "#2b3550", 16)
            pen.line((100 + 20 * side, 88, 100 + 46 * side, 128), "#2e8b46", 14)
        pen.rounded_rectangle((76, 78, 124, 142), 10, "#2e8b46")
        pen.ellipse((74, 30, 126, 82), "#f2c29b", "#7a4a28", 2)
        pen.polygon([(70, 46), (100, 8), (130, 46)], "#c62828")
        for x in (90, 110):
            pen.circle((x, 57), 3, "black")
        pen.arc((89, 58, 111, 73), 20, 160, "black", 2)
    return tile


@dataclass(frozen=True)
class Maze:
    rows: tuple[str, ...]
    wall: int  # The three widths are in pixels.
    passage: int
    margin: int
    inks: tuple[str, str]  # These are the colours of the walls and of the floor.

    def draw(self) -> np.ndarray:
        widths = [self.passage if n % 2 else self.wall for n in range(len(self.rows))]
        edges = (self.margin + np.cumsum([0, *widths])).tolist()
        image = Image.new("RGB", (edges[-1] + self.margin,) * 2, self.inks[1])
        pen = ImageDraw.Draw(image)
        for r, c in np.ndindex(len(widths), len(widths)):
            x0, y0, x1, y1 = edges[c], edges[r], edges[c + 1] - 1, edges[r + 1] - 1
            if (mark := self.rows[r][c]) == "#":
                pen.rectangle((x0, y0, x1, y1), self.inks[0])
            elif mark != "_":
                gap = self.passage // 6
                pen.ellipse((x0 + gap, y0 + gap, x1 - gap, y1 - gap), "#e01b1b" if mark == "@" else "#13a538")
        return np.array(image)


def make_lakes(seeds: Seeds) -> Iterator[Item]:
    for number, name, rng in seeds.iter_items():
        side = LAKE_SIDES[number % len(LAKE_SIDES)]
        rows = generate_lake_rows(side, rng)
        yield Item.from_puzzle("lake", name, Lake(rows, rng.randrange(40, 97)), Route(rows), f"{side}x{side}")


def make_mazes(seeds: Seeds) -> Iterator[Item]:
    """Every other maze has thin walls between its cells, and the rest are made of blocks."""
    for number, name, rng in seeds.iter_items():
        side, is_thin = MAZE_SIDES[number % len(MAZE_SIDES)], number % 2 == 1
        rows, passage = generate_maze_rows(side, rng), rng.randrange(12, 33)
        wall = rng.randrange(2, passage // 4 + 1) if is_thin else passage
        image = Maze(rows, wall, passage, rng.choice((0, 0, 9, 30)), rng.choice(_INKS))
        stride = 2 if is_thin else 1  # A thin wall has a row of its own, but is not a cell to step on.
        yield Item.from_puzzle("maze", name, image, Route(rows, stride), "thin" if is_thin else "blocks")
