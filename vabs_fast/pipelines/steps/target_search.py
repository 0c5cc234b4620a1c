"""One best-first search for each of a question's targets, advanced a batch at a time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import batched, count

from vabs_fast.media.geometry import split_elongated_box
from vabs_fast.parsing.planner import Plan
from vabs_fast.parsing.targets import strip_article
from vabs_fast.request import RequestContext
from vabs_fast.scoring.calibration.policy import Features
from vabs_fast.scoring.crop_scorer import CropQuery
from vabs_fast.scoring.views import LocatedImage
from vabs_fast.search.best_first import BestFirstSearch, score_batches
from vabs_fast.search.crop_node import CropNode, build_trace
from vabs_fast.search.node import Node

_SCORE_COST = 0.1  # of one more prompt on an encoded view


class TargetSearches:
    def __init__(self, request: RequestContext, images: Sequence[LocatedImage], plan: Plan) -> None:
        self._request, self._batch_numbers = request, count(1)
        self.roots = [root for image in images for root in _iterate_roots(request, image)]
        view_pixels = math.prod(request.backend.get_resolution(self.roots[0].view))
        question = request.question.text if len(plan.targets) == 1 and not plan.asks_presence else ""
        self._searches = {
            target: BestFirstSearch(
                request.scorer, CropQuery(strip_article(target), question), request.config, view_pixels
            )
            for target in plan.targets
        }
        self._batch_size = request.scorer.get_batch_size(view_pixels)
        self.zoom_cost = 1 + _SCORE_COST * len(plan.targets)  # A batch takes about as long as one crop.

    def get_nodes(self, target: str) -> list[CropNode]:
        return self._searches[target].nodes

    def score_roots(self) -> None:
        """Score every overview, or as many as leave time for an answer."""
        for roots in self._request.deadline.limit(batched(self.roots, self._batch_size), "zoom", 2):
            self._score_round(
                {
                    target: [CropNode(root.view, root.position, root.action) for root in roots]
                    for target in self._searches
                }
            )
        for search in self._searches.values():
            search.queue_roots()

    def select_target(self) -> tuple[str, Features] | None:
        """Return the least certain target that has crops left, and the policy's features of its next one."""
        best = self.get_best_nodes()
        for target in sorted(
            best, key=lambda name: (bool(best[name].parent), best[name].presence_probability)
        ):
            if (probability := self._searches[target].get_next_probability()) is not None:
                return target, {"log_prior": math.log(max(probability, 0.01)) / 2}
        return None

    def score_next_batch(self, target: str) -> list[CropNode]:
        """Score the next crops of `target`. They are encoded then, so the other targets get them too."""
        batch = self._searches[target].pop_batch()
        others = {name: search for name, search in self._searches.items() if name != target}
        self._score_round(
            {target: batch} | {name: each.build_shared_batch(batch) for name, each in others.items()}
        )
        return batch

    def get_best_nodes(self) -> dict[str, CropNode]:
        """Return each target's most probable crop, or an overview if that is over twice as probable."""
        return {
            target: max(search.nodes, key=lambda node: node.presence_probability * (2 if node.parent else 1))
            for target, search in self._searches.items()
        }

    def build_trace(self, best: Mapping[str, CropNode]) -> list[Node]:
        return [
            node
            for name, each in self._searches.items()
            for node in build_trace(name, each.nodes, best[name])
        ]

    def _score_round(self, batches: Mapping[str, Sequence[CropNode]]) -> None:
        request = self._request
        score_batches(
            {self._searches[name]: batches[name] for name in batches}, request.scorer, request.config
        )
        for target, batch in batches.items():
            if batch:
                request.report_nodes(
                    [node.to_trace_node(target) for node in batch], next(self._batch_numbers)
                )


def _iterate_roots(request: RequestContext, image: LocatedImage) -> Iterator[CropNode]:
    """Yield the whole image, or its sections if it is too elongated for one view."""
    view = image.view._replace(picture=image.view.picture.to(request.backend.device))
    # The lower bound keeps a strip that is a few pixels wide from making thousands of sections.
    side = max(2 * min(view.size), min(request.backend.get_resolution(view)))
    boxes = split_elongated_box(view.box, side)
    for number, box in enumerate(boxes, 1):
        name = f"{image.label} section {number}".strip() if len(boxes) > 1 else image.label.rstrip(":")
        yield CropNode(view._replace(box=box), image.position, name or "overview")
