"""Reads a search's levels off the device, as a list of nodes."""

from collections.abc import Sequence

import torch

from vabs_fast.backends.base import require_finite
from vabs_fast.search.beam import Level
from vabs_fast.search.node import Node


def read_trace(target: str, levels: Sequence[Level]) -> list[Node]:
    nodes: list[Node] = []
    beam: list[tuple[str, ...]] = [()]
    for depth, level in enumerate(levels, 1):
        parents = zip(beam, level.moves.actions, strict=True)
        paths = [(*path, action) for path, actions in parents for action in actions]
        evidence = level.evidence
        columns = [evidence.is_observed, evidence.thinker, evidence.observer, *level.scores]
        rows = torch.stack(columns, 1).tolist()
        states, kept = level.moves.children.tolist(), level.kept.tolist()
        for index, (path, state, row) in enumerate(zip(paths, states, rows, strict=True)):
            is_observed, thinker, observer, score, prior, observation, entropy, weight = row
            require_finite([thinker, observer])
            node = Node(
                target=target,
                depth=depth,
                path=path,
                state=tuple(state),
                prior_evidence=thinker if evidence.has_thinker else None,
                observer_evidence=observer if is_observed else None,
                prior=prior,
                observation=observation,
                entropy=entropy,
                prior_weight=weight,
                observer_weight=1 - weight,
                score=score,
                rank=kept.index(index) if index in kept else None,
            )
            nodes.append(node)
        beam = [paths[index] for index in kept]
    return nodes
