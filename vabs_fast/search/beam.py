"""The beam loop: Algorithm 1 of the V-ABS paper. In a full search, nothing here leaves the model's device."""

from typing import NamedTuple

from torch import Tensor

from vabs_fast.config import Config
from vabs_fast.ops import FusedScores
from vabs_fast.search.policies import LevelEvidence, LevelPolicy, fuse_level
from vabs_fast.search.task import Moves, SearchCoroutine, Task


class Level(NamedTuple):
    """One finished level of a search. Its tensors are still on the device."""

    moves: Moves
    evidence: LevelEvidence
    scores: FusedScores
    kept: Tensor  # the indices of the children that form the next beam, best first


def beam_search(
    task: Task, config: Config, levels: list[Level], policy: LevelPolicy
) -> SearchCoroutine[None]:
    """Search `task`, and append each level to `levels` as soon as it is complete."""
    beam, max_depth = task.start(), get_search_depth(task, config)
    for depth in range(1, max_depth + 1):
        moves = task.act(beam)
        if not len(moves.children):
            break
        heuristic = task.heuristic(moves.children, depth) if policy.uses_heuristic else None
        evidence = yield from policy.collect_evidence(task, beam, moves, heuristic)
        scores = fuse_level(config, moves, evidence.thinker, evidence.observer, heuristic)
        ranked = scores.score.argsort(descending=True, stable=True)
        if evidence.is_eligible is not None:
            ranked = ranked[evidence.is_eligible[ranked]]
        kept = ranked[: config.beam_width]
        levels.append(Level(moves, evidence, scores, kept))
        beam = moves.children[kept]
        if depth == max_depth or task.done(beam):
            break


def get_search_depth(task: Task, config: Config) -> int:
    return task.depth if config.depth is None else config.depth
