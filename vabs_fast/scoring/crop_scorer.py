"""The observer: one forward pass over a crop gives the log-odds of a target and an attention map."""

import functools
from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from vabs_fast.backends.base import (
    AttentionHead,
    Backend,
    InspectableBackend,
    Prompt,
    ScoringRule,
    View,
    require_finite,
)
from vabs_fast.ops.dispatch import download_all
from vabs_fast.scoring.calibration.profile import Profile
from vabs_fast.scoring.confidence import PresenceFeatures
from vabs_fast.scoring.prompts import format_presence_question

GRID_SIZE = 8  # Maps are reduced to this many cells per side, so that one set of thresholds suits any model.
_EPSILON = 1e-12
_ENDPOINT_BATCH_SIZE = _MAX_GPU_BATCH_SIZE = 4
_GPU_BATCH_PIXELS = 2**20


class CropQuery(NamedTuple):
    target: str  # if empty, only the attention of `question` is meaningful
    question: str = ""  # a question about `target` alone; its attention helps to reject similar objects
    keep_head_maps: bool = False


class CropScore(NamedTuple):
    view: View
    log_odds: float  # that the target is in `view`, uncalibrated
    features: PresenceFeatures
    attention: np.ndarray | None = None  # (rows, columns), summing to 1; None if the profile has no heads
    head_maps: np.ndarray | None = None  # (heads, GRID_SIZE, GRID_SIZE), under `keep_head_maps`


class CropOutput(NamedTuple):
    """The tensors from which a `CropScore` is built. Only `log_odds` is set if the profile has no heads."""

    log_odds: Tensor
    attention: Tensor | None = None
    focus: Tensor | None = None
    head_maps: Tensor | None = None


class AttentionQuery(NamedTuple):
    """The text that follows a view in a prompt, and the phrase in it whose attention is read."""

    text: str
    phrase: str  # if empty, the prompt's last token

    @classmethod
    def from_target(cls, target: str) -> "AttentionQuery":
        # The leading space keeps a short target from matching inside an earlier word.
        return cls(format_presence_question(f"there a {target}"), f" {target}")

    @classmethod
    def from_question(cls, question: str) -> "AttentionQuery":
        """A brief answer starts with the value itself, so the last token attends to that value."""
        return cls(f"{question} Answer briefly.", "")


class CropScorer(NamedTuple):
    backend: Backend
    profile: Profile
    rule: ScoringRule

    def score_crops(self, views: Sequence[View], query: CropQuery) -> list[CropScore]:
        """Score `views` as one batch. Attention is pooled on the device and copied to the host once."""
        outputs = download_all(self.compute_outputs([(view, query) for view in views]))
        return list(map(self.build_score, views, outputs))

    def compute_outputs(self, crops: Sequence[tuple[View, CropQuery]]) -> list[CropOutput]:
        """Run `crops` as one batch, without waiting for the device."""
        if not crops:
            return []
        groups = [[(view, each) for each in self._list_queries(query)] for view, query in crops]
        heads = self.profile.heads
        log_odds, maps = run_queries(self.backend, list(chain(*groups)), heads, self.rule)
        outputs, bounds = [], pairwise(accumulate(map(len, groups), initial=0))
        for (_, query), (start, end) in zip(crops, bounds, strict=True):
            if not heads:
                outputs.append(CropOutput(log_odds[start]))
                continue
            view_maps = torch.stack(maps[start:end]).float()
            head_maps = adaptive_avg_pool2d(view_maps[0], GRID_SIZE) if query.keep_head_maps else None
            outputs.append(
                CropOutput(log_odds[start], pool_attention(view_maps), measure_focus(view_maps), head_maps)
            )
        return outputs

    def _list_queries(self, query: CropQuery) -> list[AttentionQuery]:
        queries = [AttentionQuery.from_target(query.target)] if query.target else []
        if self.profile.heads and query.question:
            queries.append(AttentionQuery.from_question(query.question))
        return queries

    def build_score(self, view: View, output: CropOutput) -> CropScore:
        """`output` must be on the host."""
        profile, log_odds = self.profile, float(output.log_odds)
        require_finite([log_odds])
        features = PresenceFeatures(
            evidence=profile.normalize_evidence(log_odds),
            focus=profile.normalize_focus(float(output.focus or 0)) if profile.focus else None,
            is_calibrated=profile.evidence is not None,
        )
        maps = (None if each is None else each.numpy() for each in (output.attention, output.head_maps))
        return CropScore(view, log_odds, features, *maps)

    def get_batch_size(self, view_pixels: float = 0) -> int:
        """Return how many crops of `view_pixels` cost about as much as one.

        An endpoint serves a few requests in parallel. So does a GPU, until about a megapixel saturates it.
        """
        if not isinstance(self.backend, InspectableBackend):
            return _ENDPOINT_BATCH_SIZE
        if self.backend.device.type == "cpu":
            return 1
        return min(max(1, int(_GPU_BATCH_PIXELS // max(view_pixels, 1))), _MAX_GPU_BATCH_SIZE)


def run_queries(
    backend: Backend,
    queries: Sequence[tuple[View, AttentionQuery]],
    heads: Sequence[AttentionHead],
    rule: ScoringRule,
) -> tuple[Tensor, list[Tensor]]:
    """Run each query on its view, as one batch. Return the scores, and the maps if `heads` is not empty."""
    prompts = [Prompt((view, query.text)) for view, query in queries]
    if not heads:
        return backend.score(prompts, rule), []
    phrases = [query.phrase for _, query in queries]
    return cast(InspectableBackend, backend).score_with_attention(prompts, phrases, heads, rule)


def pool_attention(maps: Tensor) -> Tensor:
    """Reduce (queries, heads, rows, columns) maps to one: the mean over heads, geometric over queries."""
    return normalize_maps(normalize_maps(maps).mean(1).log().mean(0).exp())


def measure_focus(maps: Tensor) -> Tensor:
    """Return the logarithm of the attention on the strongest grid cell, averaged over queries."""
    rows, columns = (_build_binning_matrix(size, maps.dtype, maps.device) for size in maps.shape[2:])
    return ((rows @ maps.mean(1) @ columns.T).amax((1, 2)) + _EPSILON).log().mean()


def normalize_maps[Maps: (Tensor, np.ndarray)](maps: Maps) -> Maps:
    maps = maps + _EPSILON
    return maps / maps.sum((-2, -1))[..., None, None]


@functools.lru_cache(256)
def _build_binning_matrix(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a (GRID_SIZE, size) matrix that sums consecutive cells into bins."""
    bins = (torch.arange(1, size + 1, device=device) * GRID_SIZE - 1) // size
    return (torch.arange(GRID_SIZE, device=device)[:, None] == bins).to(dtype)
