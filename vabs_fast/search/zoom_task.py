"""The paper's visual search. A state is a box; an action zooms on one of its four overlapping corners."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vabs_fast.backends.base import Backend, Prompt, TokenBudget, View
from vabs_fast.media import Box, Picture
from vabs_fast.ops.dispatch import upload
from vabs_fast.scoring.prompts import format_presence_question, format_region_question
from vabs_fast.search.task import Moves, Task

CORNERS = ("top-left", "top-right", "bottom-left", "bottom-right")
_PADDED_CROP_SCALE = 0.7  # Corners that overlap this much seldom all cut a target.


class CropQuestions(NamedTuple):
    """Questions about boxes that lie on the model's device: `texts[i]` are asked of `states[i]`."""

    picture: Picture
    states: Tensor  # (N, 4) boxes
    texts: Sequence[Sequence[str]]
    budget: TokenBudget = None

    def prompts(self, states: Sequence[Sequence[int]]) -> list[Prompt]:
        views = (View(self.picture, (x0, y0, x1, y1), self.budget) for x0, y0, x1, y1 in states)
        return [Prompt((view, text)) for view, texts in zip(views, self.texts, strict=True) for text in texts]


@dataclass(frozen=True)
class ZoomTask(Task):
    picture: Picture
    target: str
    levels: int
    crop_scale: float  # a corner's fraction of each side
    budget: TokenBudget = None
    is_question: bool = False  # whether `target` is the whole question, because it names no object
    use_heuristic: bool = False
    should_stop: Callable[[Box], bool] | None = None  # receives the beam's best box

    @property
    def depth(self) -> int:
        return self.levels

    def start(self) -> Tensor:
        return upload([self.picture.box], self.picture.device)

    def act(self, beam: Tensor) -> Moves:
        top_left, bottom_right = beam[:, None, :2], beam[:, None, 2:]
        size = (round(1000 * self.crop_scale) * (bottom_right - top_left) + 500) // 1000
        corner = torch.arange(len(CORNERS), device=beam.device)
        origin = top_left + torch.stack([corner % 2, corner // 2], 1) * (bottom_right - top_left - size)
        return Moves(torch.cat([origin, origin + size], 2).flatten(0, 1), [CORNERS] * len(beam))

    def think(self, beam: Tensor) -> CropQuestions:
        subject = f'the answer to "{self.target}"' if self.is_question else f"the {self.target}"
        texts = [format_region_question(subject, corner) for corner in CORNERS]
        return CropQuestions(self.picture, beam, [texts] * len(beam), self.budget)

    @property
    def presence_question(self) -> str:
        subject = f'the answer to "{self.target}"' if self.is_question else f"there a {self.target}"
        return format_presence_question(subject)

    def observe(self, children: Tensor) -> CropQuestions:
        return CropQuestions(self.picture, children, [[self.presence_question]] * len(children), self.budget)

    def heuristic(self, children: Tensor, depth: int) -> Tensor | None:
        """The paper's Appendix I. A level's crops are all one size, so it shifts their scores alike."""
        if not self.use_heuristic:
            return None
        area = (children[:, 2:] - children[:, :2]).prod(1) / math.prod(self.picture.size)
        return 0.7 / (1 + 0.1 * depth) + 0.3 * area

    def done(self, beam: Tensor) -> bool:
        return self.should_stop is not None and self.should_stop(self.picture.validate_box(beam[0].tolist()))

    def pad_box(self, box: Box) -> Box:
        """Expand `box` to the size that it would have if the last corner had taken 0.7 of each side."""
        (x0, y0, x1, y1), (width, height) = box, self.picture.size
        dx, dy = (
            round(side * max(0, _PADDED_CROP_SCALE / self.crop_scale - 1) / 2) for side in (x1 - x0, y1 - y0)
        )
        return max(0, x0 - dx), max(0, y0 - dy), min(width, x1 + dx), min(height, y1 + dy)


def compute_max_useful_depth(view: View, crop_scale: float, backend: Backend) -> int:
    """Return the level whose crops are closest to the model's input resolution. Deeper ones add no detail.

    If direct inference would upscale the image, the search zooms as far as that, up to a factor of two.
    """
    pixels, direct_pixels = (
        math.prod(view.size),
        math.prod(backend.get_resolution(view._replace(budget="native"))),
    )
    downscale = math.sqrt(
        min(max(pixels, direct_pixels), 4 * pixels) / math.prod(backend.get_resolution(view))
    )
    return max(1, round(math.log(downscale, 1 / crop_scale)))
