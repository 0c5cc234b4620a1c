"""The steps for a question on whether an object is present: more crops, or the object detector."""

import math
from collections.abc import Sequence
from functools import partial

from scipy.special import expit, logit

from vabs_fast.parsing.planner import Plan
from vabs_fast.parsing.targets import strip_article
from vabs_fast.pipelines.answer import finalize_draft, generate_debiased_answer
from vabs_fast.pipelines.detection.candidates import list_regions
from vabs_fast.pipelines.detection.pipeline import is_detector_suitable, rate_boxes, select_detector
from vabs_fast.pipelines.detection.search import MIN_MATCH_EVIDENCE
from vabs_fast.pipelines.detection.verification import build_crop_box
from vabs_fast.pipelines.steps.drafts import MAX_SHOWN_IMAGES, Draft, build_step, measure_downscale
from vabs_fast.pipelines.steps.target_search import TargetSearches
from vabs_fast.request import RequestContext
from vabs_fast.result import PipelineOutput
from vabs_fast.scoring.answer import Answer
from vabs_fast.scoring.calibration.policy import Features, Policy
from vabs_fast.scoring.views import LocatedImage, build_image_parts
from vabs_fast.search.anytime import (
    CLEAR_PRESENCE_PROBABILITY,
    DETECTION_STEP,
    LOSSY_DOWNSCALE,
    Action,
    Observation,
    Outcome,
    SearchResult,
    Step,
)
from vabs_fast.search.crop_node import CropNode

_REGION_COST = 0.21  # of the default detector on one region, in the time of one view
_TYPICAL_VERIFICATION_COUNT = 3
_MIN_PROBABILITY = 0.01  # This keeps the log-odds finite if there is no candidate.


class PresencePipeline:
    def __init__(
        self,
        request: RequestContext,
        images: Sequence[LocatedImage],
        plan: Plan,
        policy: Policy,
        is_text: bool,
    ) -> None:
        self._request, self._images, self._threshold = request, images, policy.presence_threshold
        (self._target,), self._is_text = plan.targets, is_text
        self._searches = TargetSearches(request, images, plan)

    def build_first_step(self) -> Step[Draft]:
        def score_roots() -> Outcome[Draft]:
            self._searches.score_roots()
            outcome = self._observe()
            return outcome._replace(next_steps=[*outcome.next_steps, *self._list_detection_steps()])

        return build_step(
            self._request, Action("presence", "overview", 1.1 * len(self._searches.roots)), score_roots
        )

    def _zoom(self) -> Outcome[Draft]:
        self._searches.score_next_batch(self._target)
        return self._observe()

    def _list_detection_steps(self) -> list[Step[Draft]]:
        """The object detector is offered for one photo whose overview may hide an object."""
        request, (root, *other_roots) = self._request, self._searches.roots
        if other_roots or measure_downscale(request, root.view) < LOSSY_DOWNSCALE:
            return []
        phrase = strip_article(self._target)
        if not is_detector_suitable(phrase, request.scorer, request.config, lambda: self._is_text):
            return []
        region_count = len(list_regions(root.view.box, request.config.depth))
        cost = _REGION_COST * region_count + _TYPICAL_VERIFICATION_COUNT
        return [Step(Action("presence", DETECTION_STEP, cost), partial(self._detect, root, phrase))]

    def _detect(self, root: CropNode, phrase: str) -> Outcome[Draft]:
        """Observe the probability that at least one of the detector's boxes is a match."""
        request = self._request
        with request.profiler.pause():
            detector = select_detector(phrase, request.scorer, request.config)
        unchanged = self._observe()._replace(next_steps=(), is_time_typical=False)
        if not detector:
            return unchanged
        view, rated, probability = root.view, [], 0.0
        for each in rate_boxes(
            view, phrase, detector, request.scorer, request.config, request.profiler.report_progress
        ):
            rated.append(each)
            probability += (1 - probability) * each.confidence
            if probability >= CLEAR_PRESENCE_PROBABILITY:
                break
        node = self._get_best_node()
        if not rated and node.crop_score.features.evidence >= MIN_MATCH_EVIDENCE:
            return unchanged  # The model sees the target, and the detector may not know the word.
        box = max(rated, key=lambda each: each.confidence).box if rated else view.box
        crop = view._replace(box=build_crop_box(box, view.box))
        draft = Draft(Answer(""), (crop,), node=node, evidence=(root.position, box))
        observation = Observation("", max(probability, _MIN_PROBABILITY), is_final=True)
        # Its time includes any loading, and depends on the detector's cache.
        return Outcome(observation, draft, is_time_typical=False)

    def _get_best_node(self) -> CropNode:
        return max(self._searches.get_nodes(self._target), key=_rate_node)

    def _observe(self) -> Outcome[Draft]:
        best, steps = self._get_best_node(), []
        if upcoming := self._searches.select_target():
            _, features = upcoming
            action = Action("presence", "zoom", self._searches.zoom_cost, features)
            steps.append(build_step(self._request, action, self._zoom))
        observation = Observation("", features=self._build_features(best))
        return Outcome(observation, Draft(Answer(""), (best.view,), node=best), steps)

    def _build_features(self, best: CropNode) -> Features:
        """Among many crops one scores high by chance, so its parent's score and their number count too."""
        evidence, focus = _get_signals(best)
        downscale = math.log(max(1, measure_downscale(self._request, best.path[0].view)))
        return {
            "bias": 1,
            "evidence": evidence,
            "focus": focus,
            "nested_evidence": _get_nested_evidence(best),
            "overview_evidence": _get_signals(best.path[0])[0],
            "log_node_count": math.log(len(self._searches.get_nodes(self._target))),
            "log_downscale": downscale,
        }

    def build_output(self, result: SearchResult[Draft]) -> PipelineOutput:
        request, target, node = self._request, self._target, result.draft.node
        probability = result.belief.presence_probability
        assert node
        assert probability is not None
        is_found = probability >= self._threshold
        position, box = result.draft.evidence or (node.position, node.view.box)
        images = [
            image._replace(boxes={target: box} if is_found and image.position == position else {})
            for image in self._images
        ]
        # The log-odds are shifted, so that the chosen option is the more probable one.
        answer = _select_yes_or_no(request, float(expit(logit(probability) - logit(self._threshold))))
        if answer is None:
            shown = [each for each in images if len(images) <= MAX_SHOWN_IMAGES or each.position == position]
            parts = result.draft.parts if is_found and len(images) == 1 else build_image_parts(shown)
            note = f"A close search found {'a' if is_found else 'no'} {strip_article(target)}."
            answer = generate_debiased_answer(request, parts, note)
        trace = self._searches.build_trace({target: node})
        return PipelineOutput(answer, result.belief.confidence, images, () if is_found else [target], trace)


def _select_yes_or_no(request: RequestContext, yes_probability: float) -> Answer | None:
    """Return None unless the question's options are Yes and No."""
    words = [option.casefold().strip(" .") for option in request.question.options]
    if sorted(words) != ["no", "yes"]:
        return None
    probabilities = [yes_probability if word == "yes" else 1 - yes_probability for word in words]
    choice = words.index("yes" if yes_probability >= 0.5 else "no")
    return finalize_draft(
        request, Answer(request.question.options[choice], choice, probabilities, probabilities[choice])
    )


def _get_signals(node: CropNode) -> tuple[float, float]:
    """Return the normalized evidence and focus. Without attention, the evidence stands for both."""
    features = node.crop_score.features
    evidence = min(max(features.evidence, -2), 2)
    return evidence, evidence if features.focus is None else features.focus


def _get_nested_evidence(node: CropNode) -> float:
    return min(_get_signals(each)[0] for each in node.path[-2:])


def _rate_node(node: CropNode) -> float:
    return sum(_get_signals(node)) + _get_nested_evidence(node)
