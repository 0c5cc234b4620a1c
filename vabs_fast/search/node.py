"""One candidate of a finished search, as plain values on the host."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Node:
    """A candidate's score is prior_weight * prior + observer_weight * observation, plus any heuristic."""

    target: str
    depth: int
    path: tuple[str, ...]  # the actions that led here
    state: tuple[int, ...]  # in a search over crops, the box
    prior_evidence: float | None  # None if the heuristic alone decided
    observer_evidence: float | None  # None if the observer was skipped
    prior: float
    observation: float
    entropy: float  # of its own and its siblings' priors, in bits
    prior_weight: float
    observer_weight: float
    score: float
    rank: int | None  # its index in the next beam, or None if it was pruned
    place: float = 0  # for a box, the index of its image or the timestamp of its frame
    # The thinker's attention map of the box, if any: rows of cells, each in percent of the maximum.
    attention: list[list[int]] | None = field(default=None, repr=False, compare=False)
    span: tuple[float, float] | None = None  # in a search over time, its interval in seconds


def get_best_node(nodes: Sequence[Node]) -> Node | None:
    """Return the best node of the last level."""
    return next((node for node in reversed(nodes) if node.rank == 0), None)
