"""Level policies: each decides which of a level's children the observer scores."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from vabs_fast.backends.base import require_finite
from vabs_fast.config import Config
from vabs_fast.errors import InputError
from vabs_fast.ops import FusedScores, fuse_scores
from vabs_fast.search.task import Guide, Moves, SearchCoroutine, Task

# An unobserved child gets this evidence. It is finite, so that a softmax over only such children is defined.
_UNOBSERVED_EVIDENCE = -1e4


class LevelEvidence(NamedTuple):
    """Each tensor has one value for each child."""

    thinker: Tensor
    observer: Tensor
    is_observed: Tensor
    is_eligible: Tensor | None = None  # if given, the mask of the children that may enter the beam
    has_thinker: bool = True  # False if the model was not called


@dataclass(frozen=True)
class LevelPolicy(ABC):
    config: Config
    uses_heuristic: bool = True
    rounds_per_level: ClassVar[int] = 1  # an estimate of the model calls, for progress

    @abstractmethod
    def collect_evidence(
        self, task: Task, beam: Tensor, moves: Moves, heuristic: Tensor | None
    ) -> SearchCoroutine[LevelEvidence]:
        """Score the beam with the thinker and its children with the observer."""


class AllChildren(LevelPolicy):
    """Observes every child, in the same forward pass as the thinker."""

    def collect_evidence(
        self, task: Task, beam: Tensor, moves: Moves, heuristic: Tensor | None
    ) -> SearchCoroutine[LevelEvidence]:
        thinker, observer = yield task.think(beam), task.observe(moves.children)
        return LevelEvidence(thinker, observer, torch.ones_like(thinker, dtype=torch.bool))


class EntropySkip(LevelPolicy):
    """Asks the thinker first, and skips the children of a parent whose entropy is below `delta`."""

    rounds_per_level = 2

    def collect_evidence(
        self, task: Task, beam: Tensor, moves: Moves, heuristic: Tensor | None
    ) -> SearchCoroutine[LevelEvidence]:
        (thinker,) = yield (task.think(beam),)
        is_observed = fuse_level(self.config, moves, thinker).entropy >= self.config.delta
        (evidence,) = yield (task.observe(moves.children[is_observed]),)
        observer = torch.zeros_like(thinker).masked_scatter(is_observed, evidence)
        return LevelEvidence(thinker, observer, is_observed)


class BestFirst(LevelPolicy):
    """Observes one child at a time until one reaches `sure`: best parent first, in order of prior."""

    rounds_per_level = 4

    def collect_evidence(
        self, task: Task, beam: Tensor, moves: Moves, heuristic: Tensor | None
    ) -> SearchCoroutine[LevelEvidence]:
        sure, margin = self.config.sure, self.config.margin
        assert sure is not None
        thinker, parent = yield task.think(beam), task.observe(beam[:1])
        *priors, parent_evidence = torch.cat([thinker, parent]).tolist()
        require_finite([*priors, parent_evidence])
        # A child with much less evidence than its parent may be a false positive, so its siblings are scored.
        threshold = max(sure, parent_evidence - margin)
        observer = torch.full_like(thinker, _UNOBSERVED_EVIDENCE)
        is_observed = torch.zeros_like(thinker, dtype=torch.bool)
        for start, end in pairwise(accumulate(map(len, moves.actions), initial=0)):
            for child in sorted(range(start, end), key=lambda child: -priors[child]):
                (evidence,) = yield (task.observe(moves.children[child, None]),)
                observer[child], is_observed[child] = evidence[0], True
                value = float(evidence)
                require_finite([value])
                if value >= threshold:
                    break
            if observer.max() >= sure:
                break
        is_eligible = is_observed & (observer >= observer.max() - margin)
        return LevelEvidence(thinker, observer, is_observed, is_eligible)


class HeuristicOnly(LevelPolicy):
    """Keeps the children that the task's heuristic rates highest, and never asks the model."""

    def collect_evidence(
        self, task: Task, beam: Tensor, moves: Moves, heuristic: Tensor | None
    ) -> SearchCoroutine[LevelEvidence]:
        if heuristic is None:
            raise InputError("this task has no heuristic to search by")
        yield from ()  # Every policy is a generator, even one that asks nothing.
        return _build_heuristic_evidence(heuristic >= heuristic.max())


class HeuristicPruning(LevelPolicy):
    """Asks the model only about children that could still win, since its score adds at most 1."""

    def collect_evidence(
        self, task: Task, beam: Tensor, moves: Moves, heuristic: Tensor | None
    ) -> SearchCoroutine[LevelEvidence]:
        if heuristic is None:
            return (yield from select_policy(self.config).collect_evidence(task, beam, moves, None))
        if task.exact:
            return _build_heuristic_evidence(heuristic >= heuristic.max())
        can_win = heuristic >= heuristic.max() - 1
        if can_win.sum() == 1:
            return _build_heuristic_evidence(can_win)
        thinker, evidence = yield task.think(beam), task.observe(moves.children[can_win])
        observer = torch.full_like(heuristic, _UNOBSERVED_EVIDENCE).masked_scatter(can_win, evidence)
        return LevelEvidence(thinker, observer, can_win, is_eligible=can_win)


def _build_heuristic_evidence(is_eligible: Tensor) -> LevelEvidence:
    zeros = torch.zeros_like(is_eligible, dtype=torch.float32)
    return LevelEvidence(zeros, zeros, zeros.bool(), is_eligible, has_thinker=False)


def select_policy(config: Config, guide: Guide = "search") -> LevelPolicy:
    if guide == "heuristic":
        return HeuristicOnly(config)
    if guide == "auto":
        return HeuristicPruning(config)
    uses_heuristic = guide != "model"
    if config.sure is not None:
        return BestFirst(config, uses_heuristic)
    if config.delta > 0:
        return EntropySkip(config, uses_heuristic)
    return AllChildren(config, uses_heuristic)


def fuse_level(
    config: Config,
    moves: Moves,
    thinker: Tensor,
    observer: Tensor | None = None,
    heuristic: Tensor | None = None,
) -> FusedScores:
    return fuse_scores(
        thinker,
        observer,
        [len(actions) for actions in moves.actions],
        heuristic=heuristic,
        temperature=config.temperature,
        beta=config.beta,
        mu=config.mu,
        delta=config.delta,
        level_softmax=config.observer_softmax == "level",
        prior_weight=config.prior_weight,
    )
