"""V-ABS over time, for `mode="search"`. A state is a span of a video, and an action narrows it.

A span's view is a montage of its first and last frames.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vabs_fast.backends.base import Prompt, TokenBudget, View
from vabs_fast.media import Video
from vabs_fast.ops import crop_resize
from vabs_fast.scoring.prompts import format_presence_question, format_region_question
from vabs_fast.search.node import Node
from vabs_fast.search.task import Moves, Questions, Task

_MIN_FRAME_COUNT, _MAX_FRAME_COUNT = 16, 256
_TARGET_SPACING_MS = 2000  # A better frame is seldom found between two that are this close.
_MAX_TILE_SIDE = 512


class SampledFrames:
    """Builds a video's montages, which the searches for all targets share. Times are in milliseconds."""

    def __init__(
        self,
        video: Video,
        frames: int | None,
        budget: TokenBudget,
        get_resolution: Callable[[View], tuple[int, int]],
    ) -> None:
        self._video, self._budget = video, budget
        self.start, self.end = math.ceil(1000 * video.start), math.floor(1000 * video.duration)
        count = frames or min(max(_MIN_FRAME_COUNT, round(video.length)), _MAX_FRAME_COUNT)
        self._frame_count = count + count % 2
        self.spacing = (self.end - self.start) / self._frame_count
        # Two frames make a nearly square montage. Among four, a small model misses small objects.
        self._axis = int(video.size[0] < video.size[1])
        self.halves = ("left", "right") if self._axis else ("top", "bottom")
        first = View.of(video.frame_at(video.start), budget)
        scale = min(1, min(_MAX_TILE_SIDE, max(get_resolution(first))) / max(video.size))
        self._tile_size = [max(1, round(scale * side)) for side in reversed(video.size)]
        self._tiles: dict[int, Tensor] = {}

    @cached_property
    def scan_spans(self) -> list[tuple[int, int]]:
        """The first level's spans. A sparse scan uses nearby keyframes, which are cheaper to decode."""
        timestamps = np.round(1000 * np.array(self._video.list_even_times(self._frame_count)))
        if self.spacing > _TARGET_SPACING_MS:
            keyframes = np.ceil(1000 * np.array([self._video.start, *self._video.list_keyframes()]))
            nearest = np.array([keyframes[abs(keyframes - timestamp).argmin()] for timestamp in timestamps])
            timestamps = np.where(abs(nearest - timestamps) < self.spacing / 2 - 1, nearest, timestamps)
        return [(int(start), int(end)) for start, end in timestamps.reshape(-1, 2)]

    def convert_to_seconds(self, timestamp: int) -> float:
        return min(max(timestamp, self.start), self.end) / 1000

    def add_spans(self, nodes: Sequence[Node]) -> list[Node]:
        """Return a `Timeline`'s nodes with `span` set to their state, in seconds."""
        return [
            replace(n, span=(self.convert_to_seconds(n.state[0]), self.convert_to_seconds(n.state[1])))
            for n in nodes
        ]

    def views(self, spans: Sequence[Sequence[int]]) -> list[View]:
        """Return each span's montage, or its frame if its length is 0. Decoding in order avoids seeks."""
        single_times = {start for start, end, *_ in spans if start == end}
        tiled_times = {timestamp for start, end, *_ in spans if start != end for timestamp in (start, end)}
        frames = {}
        for timestamp in sorted(single_times | (tiled_times - self._tiles.keys())):
            pixels = self._video.frame_at(self.convert_to_seconds(timestamp))
            if timestamp in single_times:
                frames[timestamp] = pixels
            if timestamp in tiled_times:
                box = torch.tensor([[0, 0, *self._video.size]])
                self._tiles[timestamp] = crop_resize(pixels, box, self._tile_size)[0]
        return [
            View.of(frames[start] if start == end else self._build_montage(start, end), self._budget)
            for start, end, *_ in spans
        ]

    def _build_montage(self, start: int, end: int) -> Tensor:
        return torch.cat([self._tiles[start], self._tiles[end]], self._axis)


class Timeline(Task):
    """A state is (first timestamp, last timestamp, level). The last level has single frames."""

    def __init__(self, frames: SampledFrames, target: str) -> None:
        self._frames, self._target = frames, target

    @property
    def depth(self) -> int:
        return 2 + sum(self._frames.spacing / 3**level > _TARGET_SPACING_MS for level in range(2))

    def start(self) -> Tensor:
        return torch.tensor([[self._frames.start, self._frames.end, 0]])

    def _subdivide_span(self, start: int, end: int, level: int) -> list[tuple[int, int]]:
        """Return two spans around each end. Both include that frame, so a detection is never lost."""
        if level == 0:
            return self._frames.scan_spans
        if level == self.depth - 1:
            return [(start, start), (end, end)]
        step = round(self._frames.spacing / 3**level)
        return [
            span
            for timestamp in (start, end)
            for span in ((timestamp - step, timestamp), (timestamp, timestamp + step))
        ]

    def act(self, beam: Tensor) -> Moves:
        states = beam.tolist()
        spans = [self._subdivide_span(*state) for state in states]
        children = [(*span, states[0][2] + 1) for each in spans for span in each]
        return Moves(torch.tensor(children), [[self._format_span(*span) for span in each] for each in spans])

    def _format_span(self, start: int, end: int) -> str:
        first, last = self._frames.convert_to_seconds(start), self._frames.convert_to_seconds(end)
        return f"{first:.1f} s" if start == end else f"{first:.1f}-{last:.1f} s"

    def think(self, beam: Tensor) -> Questions:
        if (level := beam[0, 2]) == 0:  # The first and last frames give no prior for the spans between them.
            return torch.zeros(len(self._frames.scan_spans))
        span_count = 1 if level == self.depth - 1 else 2
        texts = [
            format_region_question(f"the {self._target}", half)
            for half in self._frames.halves
            for _ in range(span_count)
        ]
        return [Prompt((montage, text)) for montage in self._frames.views(beam.tolist()) for text in texts]

    def observe(self, children: Tensor) -> Questions:
        text = format_presence_question(f"there a {self._target}")
        return [Prompt((view, text)) for view in self._frames.views(children.tolist())]

    def solution(self, best: Node | None) -> float:
        assert best is not None
        return self._frames.convert_to_seconds(best.state[0])

    def draw(self, node: Node | None) -> Image.Image:
        return self._frames.views([node.state] if node else self.start().tolist())[0].to_pil()
