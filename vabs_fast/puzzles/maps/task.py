"""Lakes, road maps and mazes. A state is a cell and the steps taken to it; an action is a move."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, chain

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from vabs_fast.backends.base import Prompt, SamplingParams, generate_one
from vabs_fast.errors import ModelError
from vabs_fast.puzzles.maps.reading import STEPS, WORLDS, Cell, World, read_map
from vabs_fast.puzzles.puzzle import Puzzle, PuzzleInput
from vabs_fast.search.node import Node
from vabs_fast.search.task import Moves, Task

_WORDS = {"U": "up", "D": "down", "L": "left", "R": "right"}
_LETTERS = "".join(STEPS)
_OPPOSITE = [_LETTERS.index(letter) for letter in "DURL"]  # These are the steps that undo U, D, L and R.
_HOPELESS = -1e5
_CRASHED = -1  # A state that has entered a blocked cell holds this in place of its number of steps.
_DRAWN_SIDE = 768


class Navigation(Task):
    """A state is row, column, steps taken, and the index of the last step."""

    exact = True

    def __init__(self, world: World, given: PuzzleInput) -> None:
        self._world, self._whole, self._map = world, given.whole, read_map(world, given)
        self._uses_heuristic = given.guide != "model"
        # A breadth-first search from the goal gives each reachable cell's distance to it.
        self._distance = {self._map.goal: 0}
        queue = [self._map.goal]
        for cell in queue:
            for _, neighbour in self._list_neighbours(cell):
                if neighbour not in self._distance:
                    self._distance[neighbour] = self._distance[cell] + 1
                    queue.append(neighbour)
        self._visited: dict[Cell, int] = {}  # This holds the fewest steps that have reached each cell.

    @property
    def depth(self) -> int:
        return len(self._distance) if self._map.start in self._distance else 0

    def start(self) -> Tensor:
        return torch.tensor([[*self._map.start, 0, 0]])

    def _list_neighbours(self, cell: Cell, above: float = 0) -> Iterator[tuple[int, Cell]]:
        """Yields each step whose openness is above the threshold, with the cell that it leads to."""
        for step, (down, across) in enumerate(STEPS.values()):
            if self._map.openness[(*cell, step)] > above:
                yield step, (cell[0] + down, cell[1] + across)

    def _list_moves(self, state: list[int]) -> dict[str, list[int]]:
        """Maps each move's letters to its child. With the heuristic, a move runs to its corridor's end."""
        row, column, taken, last = state
        here, moves = (row, column), {}
        if taken == _CRASHED or here == self._map.goal or self._visited[here] < taken:
            return {}
        for step, cell in self._list_neighbours(here, above=-np.inf):
            if (taken and step == _OPPOSITE[last]) or self._visited.get(cell, np.inf) <= taken:
                continue
            steps, safe = [step], self._map.openness[row, column, step] > 0
            while safe and self._uses_heuristic and cell not in (self._map.goal, here):
                onward = [way for way in self._list_neighbours(cell) if way[0] != _OPPOSITE[steps[-1]]]
                if len(onward) != 1:
                    break
                step, cell = onward[0]
                steps.append(step)
            name = "".join(_LETTERS[step] for step in steps)
            moves[name] = [*cell, taken + len(steps) if safe else _CRASHED, steps[-1]]
        return moves

    def _list_beam_moves(self, beam: Tensor) -> list[dict[str, list[int]]]:
        """Returns each state's moves. A duplicate has none, and with the heuristic nor has a detour."""
        states, shortest = beam.tolist(), self._distance.get(self._map.start)
        if shortest is None:
            return [{} for _ in states]
        for row, column, taken, _ in states:
            if taken != _CRASHED:
                self._visited[row, column] = min(taken, self._visited.get((row, column), taken))
        moves = []
        for index, state in enumerate(states):
            is_duplicate = any(other[:3] == state[:3] for other in states[:index])
            is_detour = self._uses_heuristic and self._compute_route_length(state) != shortest
            moves.append({} if is_duplicate or is_detour else self._list_moves(state))
        return moves

    def _compute_route_length(self, state: list[int]) -> int | None:
        """Returns the length of the shortest route to the goal through this state, or None if it crashed."""
        row, column, taken, _ = state
        return None if taken == _CRASHED else taken + self._distance[row, column]

    def act(self, beam: Tensor) -> Moves:
        choices = self._list_beam_moves(beam)
        children = [child for moves in choices for child in moves.values()]
        return Moves(torch.tensor(children).view(-1, 4), [list(moves) for moves in choices])

    def think(self, beam: Tensor) -> list[Prompt]:
        """Every prompt starts with the same view and words, so the prefix cache leaves few tokens to run."""
        return [
            Prompt((self._whole, build_move_question(self._world, (row, column), name[0])))
            for (row, column, _, _), moves in zip(beam.tolist(), self._list_beam_moves(beam), strict=True)
            for name in moves
        ]

    def observe(self, children: Tensor) -> Tensor:
        """Returns the evidence for each child's last step, which the model gave when the map was read."""
        row, column, _, step = children.numpy().T
        down, across = np.array(list(STEPS.values()))[step].T
        return torch.from_numpy(self._map.openness[row - down, column - across, step]).float()

    def heuristic(self, children: Tensor, depth: int) -> Tensor:
        lengths = map(self._compute_route_length, children.tolist())
        shortest = self._distance[self._map.start]
        return torch.tensor([_HOPELESS if n is None else 2.0 * (shortest - n) for n in lengths])

    def _has_arrived(self, state: tuple[int, ...] | list[int]) -> bool:
        return tuple(state[:2]) == self._map.goal and state[2] != _CRASHED

    def done(self, beam: Tensor) -> bool:
        return self._has_arrived(beam[0].tolist())

    def solution(self, best: Node | None) -> str | None:
        if self._map.start not in self._distance:
            return None
        if best is None or not self._has_arrived(best.state):
            raise ModelError("the search ended short of the goal, though the map as read has a route")
        return "".join(best.path)

    def select_route(self, options: Sequence[str]) -> str | None:
        """Return the first option that reaches the goal on the map as read, or else one that is no route."""
        routes = [option for option in options if set(option) <= set(STEPS)]
        others = (option for option in options if option not in routes)
        return next(chain(filter(self._reaches_goal, routes), others), None)

    def _reaches_goal(self, route: str) -> bool:
        cell = self._map.start
        for letter in route:
            neighbours = dict(self._list_neighbours(cell))
            if (step := _LETTERS.index(letter)) not in neighbours:
                return False
            cell = neighbours[step]
        return cell == self._map.goal

    def draw(self, node: Node | None) -> Image.Image:
        grid, image = self._map.grid, self._whole.to_pil()
        if (growth := _DRAWN_SIDE // max(image.size)) > 1:
            image = image.resize((image.width * growth, image.height * growth), Image.Resampling.NEAREST)
        scale = image.width / grid.pixels.shape[2]
        steps = (STEPS[letter] for letter in "".join(node.path if node else ()))
        cells = accumulate(steps, lambda a, b: (a[0] + b[0], a[1] + b[1]), initial=self._map.start)
        xs, ys = (grid.across.centres * scale).tolist(), (grid.down.centres * scale).tolist()
        points = [(xs[column], ys[row]) for row, column in cells]
        width, pen = max(2, round(grid.across.pitch * scale / 6)), ImageDraw.Draw(image)
        for colour, edge in (("white", max(1, width // 4)), ("#e0189c", 0)):
            pen.line(points, colour, width + 2 * edge, joint="curve")
            pen.circle(points[-1], 0.9 * width + edge, colour)
        return image


def build_move_question(world: World, cell: Cell, letter: str) -> str:
    return (
        f"Answer Yes or No: on this map, is this move on the way to {world.goal}? "
        f"From row {cell[0] + 1}, column {cell[1] + 1}, go {_WORDS[letter]}."
    )


def solve_directly(world: World, given: PuzzleInput) -> str:
    request = (
        f"This map is a grid. Give the moves, one for each cell, from {world.start} to {world.goal}, "
        f"avoiding {world.blocked}. Use only the letters U, D, L and R, for up, down, left and right."
    )
    prompt = Prompt((given.whole, request), "Moves:")
    reply = generate_one(given.backend, prompt, SamplingParams(256, stop=("\n",))).text
    return "".join(
        word if word.isupper() and set(word) <= set(STEPS) else word[0].upper()
        for word in re.findall(r"\b(?:[UDLR]+|(?i:up|down|left|right))\b", reply)
    )


def _create_puzzle(world: World) -> Puzzle:
    return Puzzle(partial(Navigation, world), partial(solve_directly, world))


LAKE = _create_puzzle(WORLDS["lake"])
ROADS = _create_puzzle(WORLDS["roads"])
MAZE = _create_puzzle(WORLDS["maze"])
