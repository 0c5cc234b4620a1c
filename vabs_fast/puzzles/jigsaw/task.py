"""Jigsaws. A state is the piece at each position; an action is a permutation, composed with it."""

import re
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vabs_fast.backends.base import Backend, Prompt, SamplingParams, View, generate_one
from vabs_fast.ops import crop_resize, rearrange
from vabs_fast.puzzles.jigsaw.seams import MAX_PIECES, Seams, find_cuts
from vabs_fast.puzzles.puzzle import GridShape, Puzzle, PuzzleInput, validate_grid
from vabs_fast.search.node import Node
from vabs_fast.search.task import Moves, Task

WHOLE_QUESTION = "Is this a single continuous photo? Answer Yes or No."
_CANDIDATES = 3
_SHOWN_SIDE = 2048
_CLOSE_CALL = 0.5  # The model's score, from 0 to 1, can make up this much difference in seam cost.


class Jigsaw(Task):
    def __init__(self, given: PuzzleInput) -> None:
        self._whole, self._backend, self._guide = given.whole, given.backend, given.guide
        pixels = self._whole.picture.pixels.cpu().numpy()
        self._shape = validate_grid(given.grid, 2, MAX_PIECES) or find_cuts(pixels)
        self._seams = Seams(pixels, self._shape)
        # The model sees less than this, so the orders of a large photo are shown from a smaller copy.
        used = [side // n * n for side, n in zip(pixels.shape, self._shape, strict=False)]
        scale = min(1, _SHOWN_SIDE / max(used))
        size = [max(1, round(scale * side / n)) * n for side, n in zip(used, self._shape, strict=True)]
        box = torch.tensor([[0, 0, used[1], used[0]]])
        self._shown = crop_resize(self._whole.picture.pixels, box, size)[0]
        self._identity = np.arange(self._shape[0] * self._shape[1])
        if self._guide == "model":
            self._assembled = np.empty((0, len(self._identity)), np.int64)
        else:
            self._assembled = self._seams.assemble(_CANDIDATES)
        self._actions: dict[tuple[int, ...], list[list[int]]] = {}

    @property
    def depth(self) -> int:
        """The first level offers the seams' best orders. A second one lets the model correct them."""
        return 1 if self._guide in ("auto", "heuristic") else 2

    def start(self) -> Tensor:
        return torch.from_numpy(self._identity)[None]

    def _build_views(self, states: Tensor) -> list[View]:
        return [View.of(image, self._whole.budget) for image in rearrange(self._shown, states, self._shape)]

    def _list_permutations(self, state: Tensor) -> list[list[int]]:
        """Returns a state's actions, as permutations of its current order. The first changes nothing."""
        if (key := tuple(state.tolist())) not in self._actions:
            order, is_first = state.numpy(), not self._actions
            orders = [order, *(self._assembled if is_first else ())]
            if not is_first and self._guide != "model":
                orders += list(self._seams.list_neighbours(order, _CANDIDATES - 1))
            if self._guide == "model" or (is_first and self._needs_proposal()):
                proposal = propose(self._build_views(state[None])[0], self._shape, self._backend)
                if sorted(proposal) == self._identity.tolist():
                    orders.append(order[proposal])
            distinct = dict.fromkeys(tuple(order.argsort()[new].tolist()) for new in orders)
            self._actions[key] = [list(permutation) for permutation in distinct]
        return self._actions[key]

    def _needs_proposal(self) -> bool:
        """In the auto mode, the model proposes an order only if the seams' best two are close."""
        best, second = self._seams.compute_costs(self._assembled[:2])
        return self._guide == "search" or (self._guide == "auto" and second - best <= _CLOSE_CALL)

    def act(self, beam: Tensor) -> Moves:
        actions = [self._list_permutations(state) for state in beam]
        children = [state[torch.tensor(options)] for state, options in zip(beam, actions, strict=True)]
        return Moves(torch.cat(children), [[_format_order(p) for p in options] for options in actions])

    def think(self, beam: Tensor) -> list[Prompt]:
        return [
            Prompt((view, build_order_question(self._shape, permutation)))
            for view, state in zip(self._build_views(beam), beam, strict=True)
            for permutation in self._list_permutations(state)
        ]

    def observe(self, children: Tensor) -> list[Prompt]:
        return [Prompt((view, WHOLE_QUESTION)) for view in self._build_views(children)]

    def heuristic(self, children: Tensor, depth: int) -> Tensor:
        costs = self._seams.compute_costs(children.numpy())
        return torch.from_numpy((costs.min() - costs) / _CLOSE_CALL).float()

    def solution(self, best: Node | None) -> list[int]:
        return [piece + 1 for piece in super().solution(best)]

    def draw(self, node: Node | None) -> Image.Image:
        order = torch.tensor([node.state]) if node else self.start()
        return Image.fromarray(rearrange(self._whole.picture.pixels, order, self._shape)[0].cpu().numpy())


def _format_order(permutation: Sequence[int]) -> str:
    return " ".join(str(piece + 1) for piece in permutation)


def _describe_grid(shape: GridShape) -> str:
    return f"This photo is cut into {shape[0]}x{shape[1]} shuffled pieces, numbered from 1 in reading order."


def build_order_question(shape: GridShape, permutation: Sequence[int]) -> str:
    return (
        f"{_describe_grid(shape)} Answer Yes or No: does this order restore it? {_format_order(permutation)}"
    )


def propose(view: View, shape: GridShape, backend: Backend) -> list[int]:
    """Asks the model for an order, and returns it 0-based. It may repeat pieces or leave some out."""
    count = shape[0] * shape[1]
    request = f"{_describe_grid(shape)} List all {count} numbers in the order that restores the photo."
    reply = generate_one(backend, Prompt((view, request), "Order:"), SamplingParams(4 * count, ("\n",))).text
    return [int(number) - 1 for number in re.findall(r"[0-9]{1,3}", reply)[:count]]


def solve_directly(given: PuzzleInput) -> list[int]:
    shape = validate_grid(given.grid, 2, MAX_PIECES) or find_cuts(given.whole.picture.pixels.cpu().numpy())
    return [piece + 1 for piece in propose(given.whole, shape, given.backend)]


JIGSAW = Puzzle(Jigsaw, solve_directly)
