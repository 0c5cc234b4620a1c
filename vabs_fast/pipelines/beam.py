"""`mode="search"`: V-ABS as published, in each target's image or frame."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from vabs_fast.backends.base import View
from vabs_fast.config import Config
from vabs_fast.media import Box, Video
from vabs_fast.parsing.targets import extract_targets, strip_article
from vabs_fast.pipelines.answer import generate_final_answer
from vabs_fast.pipelines.video.timeline import SampledFrames, Timeline
from vabs_fast.request import RequestContext
from vabs_fast.result import PipelineOutput, Result
from vabs_fast.scoring.crop_scorer import CropQuery
from vabs_fast.scoring.views import (
    LocatedImage,
    build_frame_view,
    build_image_parts,
    build_whole_views,
    describe_layout,
)
from vabs_fast.search.driver import run_searches
from vabs_fast.search.node import Node, get_best_node
from vabs_fast.search.stopping import AnswerGate
from vabs_fast.search.trace import read_trace
from vabs_fast.search.zoom_task import ZoomTask, compute_max_useful_depth

# The score below which the observer prefers No, by `Config.evidence`. A sum of logarithms has no such value.
_REJECTION_THRESHOLDS = {"log_odds": 0.0, "positive": math.log(0.5), "sum_logs": -math.inf}


def run(request: RequestContext) -> Result:
    return Result.from_output(request, answer_question(request))


def answer_question(request: RequestContext) -> PipelineOutput:
    """The prompt has every best crop, but one that the observer rejected is reported as missing."""
    images, trace = _locate_targets(request)
    missing = [name for image in images for name in image.boxes if _is_rejected(name, trace, request.config)]
    verified = [
        image._replace(boxes={name: box for name, box in image.boxes.items() if name not in missing})
        for image in images
    ]
    note = describe_layout(*(image.boxes for image in verified))
    answer = generate_final_answer(request, build_image_parts(images), note)
    return PipelineOutput(answer, answer.probability, verified, missing, trace)


def _is_rejected(target: str, trace: Sequence[Node], config: Config) -> bool:
    best = get_best_node([node for node in trace if node.target == target])
    evidence = best.observer_evidence if best else None
    return evidence is not None and evidence < _REJECTION_THRESHOLDS[config.evidence]


def _locate_targets(request: RequestContext) -> tuple[list[LocatedImage], list[Node]]:
    """Select each target's image or frame, and then its crop."""
    media, targets, config = request.media, request.targets, request.config
    if not targets:
        request.report_progress("Naming targets")
        targets = extract_targets(request.question.text, request.backend)
    trace: list[Node] = []
    if isinstance(media, Video) and targets:
        positions, trace = search_timestamps(request, media, targets)
        images = [build_frame_view(media, t, config.view_tokens) for t in sorted(set(positions.values()))]
    else:
        images = build_whole_views(media, config, config.view_tokens)
        if not targets and (len(images) > 1 or isinstance(media, Video)):
            return images, []
        positions = {target: _select_image(request, images, target).position for target in targets}
    if len(set(positions.values())) > 1:  # No single crop can decide the answer.
        request = replace(request, config=replace(config, settled=None))
    for index, image in enumerate(images):
        image_targets = [target for target in targets if positions[target] == image.position]
        if image_targets or not targets:
            view = image.view._replace(picture=image.view.picture.to(request.backend.device))
            boxes, nodes = _search_crops(request, view, image_targets)
            images[index] = image._replace(view=view, boxes=boxes)
            trace += [replace(node, place=image.position) for node in nodes]
    return images, trace


def _select_image(request: RequestContext, images: Sequence[LocatedImage], target: str) -> LocatedImage:
    if len(images) == 1:
        return images[0]
    scores = request.scorer.score_crops([image.view for image in images], CropQuery(strip_article(target)))
    return max(zip(images, scores, strict=True), key=lambda pair: pair[1].log_odds)[0]


def _search_crops(
    request: RequestContext, view: View, targets: Sequence[str]
) -> tuple[dict[str, Box], list[Node]]:
    """Return each target's best crop and the trace. Without `targets`, search for the question itself."""
    question, backend, config = request.question, request.backend, request.config
    create_task = partial(
        ZoomTask,
        view.picture,
        levels=compute_max_useful_depth(view, config.zoom, backend),
        crop_scale=config.zoom,
        budget=view.budget,
        use_heuristic=config.heuristic,
    )
    tasks = {target: create_task(strip_article(target)) for target in targets}
    tasks = tasks or {question.text: create_task(question.text, is_question=True)}
    if config.settled is not None and question.options and len(tasks) == 1:
        ((name, task),) = tasks.items()
        gate = AnswerGate(question, view, task.presence_question, backend, config)
        tasks[name] = replace(task, should_stop=gate.should_stop)
    boxes, trace = {}, []
    searched = run_searches(tasks, backend, config, request.report_progress, on_level=request.on_level)
    for target, levels in searched.items():
        nodes = read_trace(target, levels)
        x0, y0, x1, y1 = best.state if (best := get_best_node(nodes)) else view.box
        # Part of the target is enough to choose an option. An open answer needs all of it.
        boxes[target] = (x0, y0, x1, y1) if question.options else tasks[target].pad_box((x0, y0, x1, y1))
        trace += nodes
    return boxes, trace


def search_timestamps(
    request: RequestContext, video: Video, targets: Sequence[str]
) -> tuple[dict[str, float], list[Node]]:
    """Return the timestamp at which each target is clearest, and the trace."""
    backend, config, on_level = request.backend, request.config, request.on_level
    request.report_progress("Reading the video")
    frames = SampledFrames(video, config.frames, config.view_tokens, backend.get_resolution)
    tasks = {f"{target}, over time": Timeline(frames, strip_article(target)) for target in targets}
    # The thinker has no information at the first level, so every span must be scored.
    exhaustive = replace(
        config, strategy="beam", depth=None, delta=0.0, sure=None, settled=None, margin=Config.margin
    )
    report_level = (lambda nodes: on_level(frames.add_spans(nodes))) if on_level else None
    searched = run_searches(tasks, backend, exhaustive, request.report_progress, on_level=report_level)
    traces = {name: frames.add_spans(read_trace(name, levels)) for name, levels in searched.items()}
    timestamps = [task.solution(get_best_node(traces[name])) for name, task in tasks.items()]
    return dict(zip(targets, timestamps, strict=True)), [node for nodes in traces.values() for node in nodes]
