"""The nodes of the default mode's searches: how they are expanded, scored and traced."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from vabs_fast.backends.base import View
from vabs_fast.config import Config
from vabs_fast.media.geometry import get_mean_side
from vabs_fast.ops import fuse_scores
from vabs_fast.ops.dispatch import download_all
from vabs_fast.scoring.confidence import SEARCH_PRESENCE, PresenceFeatures, estimate_presence
from vabs_fast.scoring.crop_scorer import CropQuery, CropScore, CropScorer
from vabs_fast.search.node import Node
from vabs_fast.search.proposers import Proposal, ProposalTensors, ProposeFunction, Proposer


@dataclass(eq=False)
class CropNode:
    """A crop with the thinker's prior for it and, after `score_nodes`, the observer's result."""

    view: View
    position: float  # as in `LocatedImage`
    action: str
    parent: "CropNode | None" = None
    prior_evidence: float | None = None
    prior: float = 1
    entropy: float = 0  # of its own and its siblings' priors, in bits
    prior_weight: float = 0
    is_observed: bool = False  # whether `crop_score` has the log-odds of a target
    presence_probability: float = 1
    crop_score: CropScore = field(init=False)

    def __post_init__(self) -> None:
        self.crop_score = CropScore(self.view, 0, PresenceFeatures(0))

    @property
    def path(self) -> list["CropNode"]:
        """The nodes from the root to this one."""
        return [*(self.parent.path if self.parent else ()), self]

    @property
    def depth(self) -> int:
        return len(self.path) - 1

    @property
    def fused_score(self) -> float:
        return self.prior_weight * self.prior + (1 - self.prior_weight) * self.presence_probability

    def to_trace_node(self, target: str, rank: int | None = None) -> Node:
        attention = self.crop_score.attention
        percent = None if attention is None else (100 * attention / attention.max()).round().astype(int)
        return Node(
            target=target,
            depth=self.depth,
            path=tuple(node.action for node in self.path),
            state=self.view.box,
            prior_evidence=self.prior_evidence,
            observer_evidence=self.crop_score.log_odds if self.is_observed else None,
            prior=self.prior,
            observation=self.presence_probability,
            entropy=self.entropy,
            prior_weight=self.prior_weight,
            observer_weight=1 - self.prior_weight,
            score=self.fused_score,
            rank=rank,
            place=self.position,
            attention=None if percent is None else percent.tolist(),
        )


class ScoringRequest(NamedTuple):
    node: CropNode
    query: CropQuery
    proposer: Proposer | None = None  # that of a search which may expand `node`


class _Expansion(NamedTuple):
    proposals: ProposalTensors
    priors: Tensor  # as `_fuse_priors` returns them


def expand_node(
    parent: CropNode, propose: ProposeFunction, crop_scale: float, config: Config
) -> list[CropNode]:
    """Return the proposed children of a scored node, with the paper's priors and entropy weight."""
    proposals = propose(parent.crop_score, _get_crop_side(parent.view, crop_scale))
    weights = torch.tensor([proposal.weight for proposal in proposals], dtype=torch.float64)
    return _build_children(parent, proposals, _fuse_priors(weights, weights >= 0, config))


def _get_crop_side(view: View, crop_scale: float) -> float:
    # The mean side of a thin strip is so small that covering it would take dozens of crops.
    return crop_scale * max(get_mean_side(view.box), max(view.size) / 2)


def _fuse_priors(weights: Tensor, is_valid: Tensor, config: Config) -> Tensor:
    """Return a row for each proposal: its `prior_evidence`, `prior`, `entropy` and `prior_weight`."""
    # With half the logarithm, the priors equal the normalized weights at the paper's temperature of 0.5.
    logits = torch.where(is_valid, 0.5 * (weights + 1e-9).log(), -math.inf).float()
    fused = fuse_scores(
        logits, logits, [len(logits)], temperature=config.temperature, beta=config.beta, mu=config.mu
    )
    return torch.stack([logits, fused.prior, fused.entropy, fused.prior_weight], 1)


def _build_children(parent: CropNode, proposals: Sequence[Proposal], priors: Tensor) -> list[CropNode]:
    return [
        CropNode(parent.view._replace(box=proposal.box), parent.position, proposal.action, parent, *row)
        for proposal, row in zip(proposals, priors.tolist(), strict=True)
    ]


def score_round(
    requests: Sequence[ScoringRequest], scorer: CropScorer, config: Config
) -> dict[CropNode, list[CropNode]]:
    """Score the nodes in one batch, and return the children of those whose proposer runs on the device.

    Pooling, peak finding, proposals and fusion are queued behind the forward pass, so the host waits once.
    For any other proposer, `expand_node` does the last three on the host, when the node is expanded.
    """
    outputs = scorer.compute_outputs([(node.view, query) for node, query, _ in requests])
    expansions = {}
    for (node, _, proposer), output in zip(requests, outputs, strict=True):
        if proposer and proposer.propose_on_device and output.attention is not None:
            side = _get_crop_side(node.view, proposer.crop_scale)
            proposals = proposer.propose_on_device(output.attention, node.view, side)
            priors = _fuse_priors(proposals.weights, proposals.is_valid, config)
            expansions[node] = _Expansion(proposals, priors)
    outputs, expansions = download_all((outputs, expansions))
    for (node, query, _), output in zip(requests, outputs, strict=True):
        _set_score(node, scorer.build_score(node.view, output), query)
    return {
        node: _build_children(node, proposals.to_list(), priors[proposals.is_valid])
        for node, (proposals, priors) in expansions.items()
    }


def score_nodes(nodes: Sequence[CropNode], scorer: CropScorer, query: CropQuery) -> None:
    """Set each node's `crop_score` and `presence_probability`, in one batch."""
    for node, score in zip(nodes, scorer.score_crops([node.view for node in nodes], query), strict=True):
        _set_score(node, score, query)


def _set_score(node: CropNode, score: CropScore, query: CropQuery) -> None:
    node.crop_score, node.is_observed = score, bool(query.target)
    if node.is_observed:
        overview_evidence = node.path[0].crop_score.features.evidence
        node.presence_probability = estimate_presence(SEARCH_PRESENCE, score.features, overview_evidence)


def build_trace(target: str, nodes: Sequence[CropNode], best: CropNode) -> list[Node]:
    """Return the nodes in order of depth. `best` and its ancestors have rank 0, and other parents rank 1."""
    ranks = {node.parent: 1 for node in nodes} | dict.fromkeys(best.path, 0)
    return [node.to_trace_node(target, ranks.get(node)) for node in sorted(nodes, key=lambda n: n.depth)]
