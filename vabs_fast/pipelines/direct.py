"""Answers without a search: by direct inference, or from the caller's boxes."""

from vabs_fast.backends.base import TokenBudget
from vabs_fast.parsing.question import validate_text
from vabs_fast.pipelines.answer import build_native_views, generate_final_answer, is_long
from vabs_fast.request import RequestContext
from vabs_fast.result import PipelineOutput, Result
from vabs_fast.scoring.views import build_image_parts, build_whole_views, describe_layout


def run(request: RequestContext) -> Result:
    return Result.from_output(request, answer_question(request))


def answer_question(request: RequestContext) -> PipelineOutput:
    if request.boxes:
        budget: TokenBudget = "native" if request.mode == "direct" else request.config.view_tokens
        (image,) = build_whole_views(request.media, request.config, budget)
        picture = image.view.picture
        boxes = {
            validate_text("a target", name): picture.validate_box(box) for name, box in request.boxes.items()
        }
        images, note = [image._replace(boxes=boxes)], describe_layout(boxes)
    else:
        images, note = build_native_views(request), ""
    answer = generate_final_answer(request, build_image_parts(images), note)
    return PipelineOutput(answer, None if is_long(answer) else answer.probability, images)
