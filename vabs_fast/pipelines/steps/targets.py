"""The steps for a question about objects in a photo: an overview, zooms on each target, and tilings."""

import math
from collections.abc import Sequence
from functools import partial

from vabs_fast.backends.base import Parts
from vabs_fast.media import Box
from vabs_fast.media.geometry import build_square_box, find_peak, get_mean_side
from vabs_fast.parsing.planner import Plan
from vabs_fast.pipelines.answer import build_native_views, finalize_draft, generate_draft
from vabs_fast.pipelines.steps.drafts import (
    DRAFT_COST,
    MAX_SHOWN_IMAGES,
    Draft,
    build_coarse_tiling,
    build_step,
    estimate_cost,
    has_more_detail,
    measure_downscale,
    normalize_probability,
    observe_draft,
    reuse_overview,
)
from vabs_fast.pipelines.steps.photo_text import generate_grounded_draft
from vabs_fast.pipelines.steps.target_search import TargetSearches
from vabs_fast.request import RequestContext
from vabs_fast.result import PipelineOutput
from vabs_fast.scoring.confidence import UNVERIFIED_FACTOR
from vabs_fast.scoring.views import LocatedImage, build_image_parts, describe_layout
from vabs_fast.search.anytime import FALLBACK_STEP, Action, Observation, Outcome, SearchResult, Step
from vabs_fast.search.crop_node import CropNode

# Below this presence probability, no answer is drafted from a crop, and a target is reported missing.
_MIN_PRESENCE = 0.15


class TargetPipeline:
    def __init__(self, request: RequestContext, images: Sequence[LocatedImage], plan: Plan) -> None:
        self._request, self._images = request, images
        # With several images, the answer may have to say which one shows the target.
        self._is_local = plan.is_local and len(images) == 1
        self._searches = TargetSearches(request, images, plan)
        self._searched_targets: set[str] = set()
        self._drafted_parts: set[Parts] = set()

    def build_first_step(self) -> Step[Draft]:
        cost = len(self._searches.roots) + DRAFT_COST
        return build_step(self._request, Action("target", "overview", cost), self._read_overview)

    def _read_overview(self) -> Outcome[Draft]:
        request = self._request
        self._searches.score_roots()
        best = self._searches.get_best_nodes()
        shown = self._list_shown_images(best)
        steps, outcome = self._list_zoom_steps(), self._draft(best)
        if steps and request.policy is None:
            # A borrowed policy cannot tell when this model can read an overview, so a crop must confirm it.
            outcome = outcome._replace(observation=Observation(outcome.observation.answer_key))
        if len(shown) == 1 and (tiled := build_coarse_tiling(request, shown[0])):
            steps.append(self._build_tiling_step("tiling", [tiled]))
        if has_more_detail(request, native := build_native_views(request, [each.position for each in shown])):
            steps.append(self._build_tiling_step(FALLBACK_STEP, native))
        return outcome._replace(next_steps=steps)

    def _build_tiling_step(self, name: str, images: Sequence[LocatedImage]) -> Step[Draft]:
        def read_tiling() -> Outcome[Draft]:
            tiled = list(map(reuse_overview, images))
            parts = build_image_parts(tiled)
            if len(images) > 1:
                return observe_draft(Draft(generate_draft(self._request, parts), parts), {})
            return observe_draft(generate_grounded_draft(self._request, tiled[0].view), {})

        cost = estimate_cost(self._request, images) + DRAFT_COST
        return build_step(self._request, Action("target", name, cost), read_tiling)

    def _list_zoom_steps(self) -> list[Step[Draft]]:
        if not (upcoming := self._searches.select_target()):
            return []
        target, features = upcoming
        action = Action(
            "target",
            "zoom",
            self._searches.zoom_cost * max(1, len(self._list_unsearched_targets())) + DRAFT_COST,
            features,
        )
        return [build_step(self._request, action, partial(self._zoom, target))]

    def _list_unsearched_targets(self) -> list[str]:
        best = self._searches.get_best_nodes()
        return [name for name, node in best.items() if not node.parent and name not in self._searched_targets]

    def _zoom(self, target: str) -> Outcome[Draft]:
        batch = self._searches.score_next_batch(target)
        self._searched_targets.add(target)
        # A comparison needs a crop of each target, so the first zoom covers them all.
        while unsearched := self._list_unsearched_targets():
            self._searches.score_next_batch(unsearched[0])
            self._searched_targets.add(unsearched[0])
        nodes = self._searches.get_best_nodes()
        if self._is_local and batch:
            nodes = {target: max(batch, key=lambda node: node.presence_probability)}
        is_found = all(node.presence_probability >= _MIN_PRESENCE for node in nodes.values())
        outcome = self._draft(nodes) if is_found else Outcome()
        return outcome._replace(next_steps=self._list_zoom_steps())

    def _draft(self, nodes: dict[str, CropNode]) -> Outcome[Draft]:
        """Answer from one node for each target, unless an earlier step has used the same prompt."""
        request, (node, *_) = self._request, nodes.values()
        crops = {
            name: each
            for name, each in nodes.items()
            if each.parent or each.view.box != each.view.picture.box
        }
        shown = self._attach_boxes(self._list_shown_images(nodes), crops)
        parts = (node.view,) if self._is_local else build_image_parts(shown)
        if parts in self._drafted_parts:
            return Outcome()
        self._drafted_parts.add(parts)
        if self._is_local:
            draft = generate_grounded_draft(request, node.view)._replace(node=node)
        else:
            note = describe_layout(
                *({name: _estimate_box(crops[name]) for name in each.boxes} for each in shown)
            )
            draft = Draft(generate_draft(request, parts, note), parts, note)
        features = {
            "presence": min(each.presence_probability for each in nodes.values()),
            "log_downscale": max(
                math.log(max(1, measure_downscale(request, each.view))) for each in nodes.values()
            ),
        }
        # A model reads the wrong object as confidently as the right one.
        features["verified_probability"] = features["presence"] * normalize_probability(draft.answer)
        return observe_draft(draft, features)

    def _list_shown_images(self, nodes: dict[str, CropNode]) -> list[LocatedImage]:
        positions = {node.position for node in nodes.values()}
        shows_all = len(self._images) <= MAX_SHOWN_IMAGES
        return [image for image in self._images if shows_all or image.position in positions]

    def _attach_boxes(self, images: Sequence[LocatedImage], nodes: dict[str, CropNode]) -> list[LocatedImage]:
        return [
            image._replace(
                boxes={name: n.view.box for name, n in nodes.items() if n.position == image.position}
            )
            for image in images
        ]

    def build_output(self, result: SearchResult[Draft]) -> PipelineOutput:
        request, draft, confidence = self._request, result.draft, result.belief.confidence
        nodes = self._searches.get_best_nodes()
        if draft.node and draft.node.parent:
            nodes = dict.fromkeys(nodes, draft.node)
        found = {name: node for name, node in nodes.items() if node.presence_probability >= _MIN_PRESENCE}
        missing = [name for name in nodes if name not in found]
        if missing:  # The training data has no absent target, so the policy is overconfident of one.
            confidence *= UNVERIFIED_FACTOR
        images = [
            image._replace(boxes={name: _get_evidence_box(found[name], draft) for name in image.boxes})
            for image in self._attach_boxes(self._images, found)
        ]
        answer = finalize_draft(request, draft.answer, draft.parts, draft.note)
        return PipelineOutput(answer, confidence, images, missing, self._searches.build_trace(nodes))


def _get_evidence_box(node: CropNode, draft: Draft) -> Box:
    if node is draft.node and draft.evidence:
        return draft.evidence[1]
    return node.view.box if node.parent else _estimate_box(node, 0.45)


def _estimate_box(node: CropNode, scale: float = 0.25) -> Box:
    """Return a box around the attention peak, or the whole crop if there is no attention map."""
    box, attention = node.view.box, node.crop_score.attention
    if attention is None:
        return box
    return build_square_box(find_peak(attention, box), scale * get_mean_side(box), box)
