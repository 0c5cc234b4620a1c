"""A step's answer with its evidence, and the features by which the policy rates it."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from vabs_fast.backends.base import InspectableBackend, Parts, Prompt, View
from vabs_fast.media import Box
from vabs_fast.ocr import Span, normalize_text
from vabs_fast.request import RequestContext
from vabs_fast.result import PipelineOutput
from vabs_fast.scoring.answer import Answer
from vabs_fast.scoring.calibration.policy import Features
from vabs_fast.scoring.views import LocatedImage
from vabs_fast.search.anytime import Action, Observation, Outcome, SearchResult, Step
from vabs_fast.search.crop_node import CropNode

DRAFT_COST = 0.35  # of a question's tokens and a short answer, in the time of one view
MAX_SHOWN_IMAGES = 8  # With more, a prompt has only those that the search selects.
_TILING_VIEW_COUNT = 5  # The coarse tiling has the tokens of this many views.
_REUSED_VIEW_COST = 0.25  # of the prefill of a view that is already encoded
_DEFAULT_PROBABILITY = 0.55  # for an endpoint that gives no log-probabilities


class Draft(NamedTuple):
    answer: Answer
    parts: Parts
    note: str = ""
    node: CropNode | None = None  # the crop that it was read from
    span: Span | None = None  # where it is printed
    evidence: tuple[float, Box] | None = None  # an image's position and a box, if more exact than `node`


class Pipeline(Protocol):
    def build_first_step(self) -> Step[Draft]: ...

    def build_output(self, result: SearchResult[Draft]) -> PipelineOutput:
        """Generate the final answer, and attach its evidence."""


def build_step(request: RequestContext, action: Action, run: Callable[[], Outcome[Draft]]) -> Step[Draft]:
    def run_and_classify_time() -> Outcome[Draft]:
        usage = request.backend.usage
        view_count = usage.views
        outcome = run()
        # Two steps encode no view, and the time of the pages step depends on their number.
        is_typical = action.name in ("text", "excerpt") or (
            usage.views > view_count and action.name != "pages"
        )
        return outcome._replace(is_time_typical=is_typical)

    return Step(action, run_and_classify_time)


def observe_draft(draft: Draft, features: Features) -> Outcome[Draft]:
    answer = draft.answer
    if answer.probabilities:
        key, features = str(answer.choice), {**features, "chance": 1 / len(answer.probabilities)}
    else:
        key = normalize_text(answer.text)
        features = {**features, "printed": draft.span.similarity**4 if draft.span else 0}
    return Outcome(Observation(key, normalize_probability(answer), features), draft)


def normalize_probability(answer: Answer) -> float:
    """Return the answer's probability, rescaled for a choice so that 0 is chance."""
    probability = _DEFAULT_PROBABILITY if answer.probability is None else answer.probability
    chance = 1 / len(answer.probabilities) if answer.probabilities else 0
    return (probability - chance) / (1 - chance)


def measure_downscale(request: RequestContext, view: View) -> float:
    """Return the ratio of the view's side in the picture to its side in the model's input."""
    return math.sqrt(math.prod(view.size) / math.prod(request.backend.get_resolution(view)))


def estimate_cost(request: RequestContext, images: Sequence[LocatedImage]) -> float:
    """Return the cost of encoding `images`. A tiling also has a thumbnail, which may be the overview."""
    views = [image.view for image in images]
    ratios = [_measure_pixel_ratio(request, view) for view in views]
    return sum(
        ratio + (ratio > 1) * (_REUSED_VIEW_COST if view.reuses_overview else 1)
        for view, ratio in zip(views, ratios, strict=True)
    )


def has_more_detail(request: RequestContext, images: Sequence[LocatedImage]) -> bool:
    return any(_measure_pixel_ratio(request, image.view) > 1 for image in images)


def _measure_pixel_ratio(request: RequestContext, view: View) -> float:
    """Return the view's input pixels, relative to those of its overview."""
    overview = view._replace(budget=request.config.view_tokens)
    return math.prod(request.backend.get_resolution(view)) / math.prod(
        request.backend.get_resolution(overview)
    )


def build_coarse_tiling(request: RequestContext, image: LocatedImage) -> LocatedImage | None:
    """Return `image` at a resolution between its own and the native one, or None if there is none."""
    backend, view = request.backend, image.view
    if not isinstance(backend, InspectableBackend) or measure_downscale(request, view) <= 1:
        return None
    empty, filled = (backend.count_remaining_tokens(Prompt(parts)) for parts in (("",), (view,)))
    if not math.isfinite(empty):
        return None
    tiled = view._replace(budget=_TILING_VIEW_COUNT * int(empty - filled))
    resolutions = {backend.get_resolution(each) for each in (view, tiled, view._replace(budget="native"))}
    return reuse_overview(image._replace(view=tiled)) if len(resolutions) == 3 else None


def reuse_overview(image: LocatedImage) -> LocatedImage:
    return image._replace(view=image.view._replace(reuses_overview=True))
