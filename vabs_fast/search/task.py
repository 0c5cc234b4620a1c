"""What the beam loop needs from a task. States are the rows of an integer tensor."""

from collections.abc import Generator, Sequence
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import torch
from PIL import Image
from torch import Tensor

from vabs_fast.backends.base import Prompt, View
from vabs_fast.errors import InputError
from vabs_fast.search.node import Node


@runtime_checkable
class DeviceQuestions(Protocol):
    """Questions about states on the model's device. The driver copies a level's states in one transfer."""

    @property
    def states(self) -> Tensor: ...

    def prompts(self, states: Sequence[Sequence[int]]) -> list[Prompt]:
        """Build the prompts from the host's copy of the states."""


type Questions = Sequence[Prompt] | DeviceQuestions | Tensor
"""Yes/No questions, or their evidence if the task already has it."""

type SearchCoroutine[T] = Generator[Sequence[Questions], Sequence[Tensor], T]
"""A search yields its questions and is sent their evidence, so that several can share one forward pass."""

Guide = Literal["search", "auto", "heuristic", "model"]
"""A guide says what ranks a level. "search" adds the model's score to the heuristic, and "auto" does so only
where the model could change the winner. "heuristic" and "model" each use that one alone."""


class Moves(NamedTuple):
    """`actions[i]` describes each action open to state i; `children` has their results, in that order."""

    children: Tensor
    actions: Sequence[Sequence[str]]


class Task(Protocol):
    """A problem to search. States are rows of an integer tensor. Members from `heuristic` on are optional."""

    @property
    def depth(self) -> int:
        """The number of levels, unless `Config.depth` is set."""

    def start(self) -> Tensor:
        """Return the first state, as a tensor with one row."""

    def act(self, beam: Tensor) -> Moves:
        """Apply every action to every state of the beam. The search ends when there is none."""

    def think(self, beam: Tensor) -> Questions:
        """Return one question for each action of each state, which asks whether it is worth taking."""

    def observe(self, children: Tensor) -> Questions:
        """Return one question for each child, which asks whether it looks right."""

    def heuristic(self, children: Tensor, depth: int) -> Tensor | None:
        """Return a value for each child that is added to the model's score, which runs from 0 to 1."""
        return None

    @property
    def exact(self) -> bool:
        """Whether the heuristic's best child is always right, so that the model can add nothing."""
        return False

    def done(self, beam: Tensor) -> bool:
        """Return whether to stop before the depth limit. The beam's best state comes first."""
        return False

    def solution(self, best: Node | None) -> Any:
        """Convert the last level's best node into the answer. The node is None if no action was possible."""
        return list(best.state) if best else self.start()[0].tolist()

    def draw(self, node: Node | None) -> Image.Image:
        """Draw a node, or the start if it is None. The default is the image that the observer is shown."""
        questions = self.observe(torch.tensor([node.state]) if node else self.start())
        prompts = (
            questions.prompts(questions.states.tolist())
            if isinstance(questions, DeviceQuestions)
            else questions
        )
        if not isinstance(prompts, Tensor):
            for prompt in prompts:
                for part in prompt.parts:
                    if isinstance(part, View):
                        return part.to_pil()
        raise InputError("this task's observer is shown no image, so it needs its own draw method")
