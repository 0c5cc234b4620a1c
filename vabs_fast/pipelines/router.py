"""Selects the pipeline for a request."""

from collections.abc import Callable
from dataclasses import replace

from vabs_fast.media import Video
from vabs_fast.pipelines import agent, auto, beam, direct
from vabs_fast.pipelines.answer import MAX_DIRECT_PAGES
from vabs_fast.pipelines.detection import counting
from vabs_fast.pipelines.extraction import pipeline as extraction
from vabs_fast.pipelines.video import pipeline as video
from vabs_fast.request import RequestContext
from vabs_fast.result import Result

type Pipeline = Callable[[RequestContext], Result]


def run_pipeline(request: RequestContext) -> Result:
    pipeline = _select_pipeline(request)
    if not request.deadline.is_set or pipeline is auto.run:
        return pipeline(request)
    # The other pipelines have no answer until they finish, so a cheap one is computed first.
    quiet_request = replace(request, on_text=None)
    config = replace(request.config, frames=1)
    cheap_request = replace(quiet_request, mode="direct", config=config, direct_budget=config.view_tokens)
    if isinstance(request.media, tuple):
        cheap_request = replace(cheap_request, media=request.media[:MAX_DIRECT_PAGES])
    result = _select_pipeline(cheap_request)(cheap_request)
    if complete_result := request.deadline.run(lambda: pipeline(quiet_request)):
        result = complete_result
    else:
        result = replace(
            result, mode="auto", stop_reason="latency_budget", stats=request.profiler.get_stats()
        )
    if request.on_text and result.choice is None:
        request.on_text(result.answer)
    return result


def _select_pipeline(request: RequestContext) -> Pipeline:
    if request.mode == "agent":
        return agent.run
    if request.schema:
        return extraction.run
    if request.mode == "direct" or request.boxes is not None:
        return direct.run
    if request.mode == "search":
        return beam.run
    if isinstance(request.media, Video):
        return video.run
    return counting.run if counting.is_counting_request(request) else auto.run
