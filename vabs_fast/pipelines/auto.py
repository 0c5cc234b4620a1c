"""`mode="auto"`: an anytime search, over the steps that suit the question and the picture."""

from collections.abc import Sequence
from dataclasses import replace

from vabs_fast.parsing.page_references import parse_page_references
from vabs_fast.parsing.planner import Plan, is_comparison, plan_question
from vabs_fast.pipelines import direct
from vabs_fast.pipelines.answer import is_long
from vabs_fast.pipelines.document.mentions import find_mention
from vabs_fast.pipelines.document.sections import is_document
from vabs_fast.pipelines.steps.drafts import MAX_SHOWN_IMAGES, Pipeline
from vabs_fast.pipelines.steps.presence import PresencePipeline
from vabs_fast.pipelines.steps.reading import ReadingPipeline
from vabs_fast.pipelines.steps.targets import TargetPipeline
from vabs_fast.request import RequestContext
from vabs_fast.result import PipelineOutput, Result
from vabs_fast.scoring.calibration.policy import Policy, load_default_policy
from vabs_fast.scoring.views import LocatedImage, build_whole_views
from vabs_fast.search.anytime import CONFIDENT_PROBABILITY, run_anytime_search


def run(request: RequestContext) -> Result:
    return Result.from_output(request, answer_question(request))


def answer_question(request: RequestContext) -> PipelineOutput:
    output = _search(request)
    is_confident = (output.confidence or 0) >= CONFIDENT_PROBABILITY
    return output._replace(stop_reason="confident" if is_confident else "exhausted")


def _search(request: RequestContext) -> PipelineOutput:
    policy = request.policy or replace(load_default_policy(), presence_threshold=0.5)
    images = list_images(request)
    plan = plan_question(request.question, request.targets, request.backend)
    is_text = is_document(images)
    if is_text and plan.asks_presence and (output := find_mention(request, images, plan.targets[0])):
        return output
    if not (plan.targets or is_text) and (direct_request := _resolve_direct_request(request, len(images))):
        return direct.answer_question(direct_request)
    pipeline = select_pipeline(request, images, plan, is_text, policy)
    result = run_anytime_search(
        pipeline.build_first_step(), policy, request.effort, request.deadline, request.needs_fallback
    )
    output = pipeline.build_output(result)
    if is_long(output.answer) or (output.answer.probability is None and not plan.asks_presence):
        return output._replace(confidence=None)
    _, last_observation = result.history[-1]
    has_fitted_confidence = not (last_observation.is_final if plan.asks_presence else output.missing)
    is_fitted = request.policy is not None and has_fitted_confidence
    return output._replace(is_confidence_fitted=is_fitted and output.confidence is not None)


def list_images(request: RequestContext) -> list[LocatedImage]:
    """Return the overview of each page that the question is confined to, or else of every page."""
    images, text = (
        build_whole_views(request.media, request.config, request.config.view_tokens),
        request.question.text,
    )
    indices = (
        parse_page_references(text, len(images)) if len(images) > 1 and not is_comparison(text) else None
    )
    return [images[index] for index in indices] if indices else images


def select_pipeline(
    request: RequestContext, images: Sequence[LocatedImage], plan: Plan, is_text: bool, policy: Policy
) -> Pipeline:
    if plan.asks_presence:
        return PresencePipeline(request, images, plan, policy, is_text)
    if plan.targets and not is_text:
        return TargetPipeline(request, images, plan)
    return ReadingPipeline(request, images, plan.targets, is_text)


def _resolve_direct_request(request: RequestContext, image_count: int) -> RequestContext | None:
    """For a question about whole photos, return the request for direct inference, or None to search."""
    if request.deadline.is_set or request.effort == "low":
        if image_count <= MAX_SHOWN_IMAGES:
            return None
        # One prompt of many images cannot be interrupted with an answer, so it gets only their overviews.
        request.deadline.has_limited_work = request.deadline.is_set
        return replace(request, direct_budget=request.config.view_tokens)
    # Only a policy of the model's own can tell when an overview is enough.
    return None if request.policy and image_count == 1 else request
