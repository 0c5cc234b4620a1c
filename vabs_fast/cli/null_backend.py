"""A reasoner for the puzzles that a heuristic solves alone, so that no model is loaded."""

from collections.abc import Sequence
from typing import cast

import torch

from vabs_fast.backends.base import Backend, Prompt, ScoringRule
from vabs_fast.puzzles.registry import find_puzzle
from vabs_fast.reasoner import Reasoner
from vabs_fast.utils.profiling import Usage


class _NullBackend:
    """Implements the part of `Backend` that a search uses when it has no prompts to score."""

    device = torch.device("cpu")

    def __init__(self) -> None:
        self.usage = Usage()

    def describe(self) -> str:
        return "no model"

    def score(self, prompts: Sequence[Prompt], rule: ScoringRule) -> torch.Tensor:
        assert not prompts
        return torch.zeros(0)


def create_null_reasoner(task: str, mode: str) -> Reasoner | None:
    """Return a reasoner with a null backend, or None if `task` needs a model in `mode`."""
    if mode != "heuristic" or find_puzzle(task).always_needs_model:
        return None
    return Reasoner(cast(Backend, _NullBackend()))
