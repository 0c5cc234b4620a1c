"""Best-first V-ABS: the thinker proposes crops, and the observer scores the most probable one next."""

import heapq
import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import count

from vabs_fast.config import Config
from vabs_fast.media.geometry import get_mean_side
from vabs_fast.scoring.crop_scorer import CropQuery, CropScorer
from vabs_fast.search.crop_node import CropNode, ScoringRequest, expand_node, score_round
from vabs_fast.search.proposers.registry import select_proposer
from vabs_fast.search.proposers.shared import propose_shared

# A crop is expanded only while its side exceeds this fraction of the model's input side.
_MIN_EXPANDED_SCALE = 0.75


class BestFirstSearch:
    """The crops for one target: enough to cover the best roots and to zoom on `beam_width` more.

    The caller passes one batch at a time to `score_batches`, and decides when to stop.
    """

    def __init__(self, scorer: CropScorer, query: CropQuery, config: Config, view_pixels: int) -> None:
        self.nodes: list[CropNode] = []  # in the order in which they were scored
        self.batch_size = scorer.get_batch_size(view_pixels)
        self._query, self._config = query, config
        self._proposer = select_proposer(scorer, query.target, config.beam_width)
        self._remaining_zooms = self._proposer.max_zoom_count
        self._view_side = math.sqrt(view_pixels)
        # An entry is a node to score, or a scored one to expand, keyed by its negated probability.
        self._frontier: list[tuple[float, int, CropNode, bool]] = []
        self._insertion_order = count()
        self._children: dict[CropNode, list[CropNode]] = {}  # those that were proposed on the device

    def build_request(self, node: CropNode) -> ScoringRequest:
        may_expand = self._can_expand(node) and (self._remaining_zooms or not node.parent)
        return ScoringRequest(node, self._query, self._proposer if may_expand else None)

    def add_scored(self, batch: Sequence[CropNode], children: Mapping[CropNode, list[CropNode]]) -> None:
        self._children |= {node: children[node] for node in batch if node in children}
        self.nodes += batch
        for node in batch:
            if node.parent and self._can_expand(node):
                self._push(node.fused_score, node, is_scored=True)

    def queue_roots(self) -> None:
        """Queue the most probable of the roots, which must be the only nodes scored so far."""
        roots = sorted(self.nodes, key=lambda node: -node.presence_probability)[: self._config.beam_width]
        total = sum(root.presence_probability + 1e-9 for root in roots)
        for root in filter(self._can_expand, roots):
            self._push((root.presence_probability + 1e-9) / total, root, is_scored=True)

    def build_shared_batch(self, encoded: Sequence[CropNode]) -> list[CropNode]:
        """Return this search's nodes for the first-level crops of another target's batch."""
        roots = {node.view: node for node in self.nodes if not node.parent}
        scored_views = {node.view for node in self.nodes}
        shared = []
        for other in encoded:
            if (
                (root := roots.get(other.path[0].view))
                and other.depth == 1
                and other.view not in scored_views
            ):
                shared.append(expand_node(root, partial(propose_shared, other.view.box), 1, self._config)[0])
        return shared

    def get_next_probability(self) -> float | None:
        """Return the probability of the next entry of the frontier, or None if the search is exhausted."""
        while self._frontier:
            negated_probability, _, node, is_scored = self._frontier[0]
            is_repeated = not is_scored and any(node.view == other.view for other in self.nodes)
            if not is_repeated and (node.depth + is_scored <= 1 or self._remaining_zooms):
                return -negated_probability
            heapq.heappop(self._frontier)
        return None

    def pop_batch(self) -> list[CropNode]:
        """Return the next nodes to score, expanding any scored nodes that precede them in the frontier."""
        batch: list[CropNode] = []
        while len(batch) < self.batch_size and (probability := self.get_next_probability()) is not None:
            _, _, node, is_scored = heapq.heappop(self._frontier)
            if is_scored:
                for child in self._pop_children(node):
                    self._push(probability * child.prior, child)
            else:
                batch.append(node)
                self._remaining_zooms -= node.depth > 1
        return batch

    def _pop_children(self, node: CropNode) -> list[CropNode]:
        if node in self._children:
            return self._children.pop(node)
        return expand_node(node, self._proposer.propose, self._proposer.crop_scale, self._config)

    def _can_expand(self, node: CropNode) -> bool:
        if self._config.depth is not None:
            return node.depth < self._config.depth
        # A picture that one view shows in full needs no crop.
        return get_mean_side(node.view.box) > self._view_side * (_MIN_EXPANDED_SCALE if node.parent else 1)

    def _push(self, probability: float, node: CropNode, is_scored: bool = False) -> None:
        heapq.heappush(self._frontier, (-probability, next(self._insertion_order), node, is_scored))


def score_batches(
    batches: Mapping[BestFirstSearch, Sequence[CropNode]], scorer: CropScorer, config: Config
) -> None:
    """Score a batch of each search, with one model call and one synchronization for all."""
    requests = [search.build_request(node) for search, batch in batches.items() for node in batch]
    children = score_round(requests, scorer, config)
    for search, batch in batches.items():
        search.add_scored(batch, children)
