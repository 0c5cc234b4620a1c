"""Drafts an answer from a view of a photo, and checks it against the text that is printed there."""

from functools import partial, reduce

from vabs_fast.backends.base import View
from vabs_fast.media.geometry import compute_overlap, expand_box, get_union_box
from vabs_fast.ocr import PageText, read_text
from vabs_fast.pipelines.answer import generate_draft
from vabs_fast.pipelines.steps.drafts import Draft
from vabs_fast.pipelines.steps.grounding import correct_answer, extract_value, is_code, locate_answer
from vabs_fast.request import RequestContext

_OCR_MARGIN = 0.4  # of the crop's size on each side, so that a line that its edge cuts is read whole
_LINE_MARGIN = 0.1
_MAX_GUESS_PROBABILITY = 0.3  # An answer below it may be a guess at printed words.
_MAX_SHOWN_LINE_COUNT = 20


def generate_grounded_draft(request: RequestContext, view: View) -> Draft:
    """OCR runs only for an open answer that looks printed or is a guess."""
    answer = generate_draft(request, (view,))
    draft = Draft(answer, (view,))
    is_guess = answer.probability is not None and answer.probability < _MAX_GUESS_PROBABILITY
    is_quoted = '"' in answer.text
    value = extract_value(answer.text, request.question.text)
    if answer.choice is not None or not (is_guess or is_quoted or is_code(value)):
        return draft
    return request.deadline.run(partial(_ground_draft, request, view, draft)) or draft


def _ground_draft(request: RequestContext, view: View, draft: Draft) -> Draft:
    question, bounds = request.question.text, view.picture.box
    page = read_text(view.picture, expand_box(view.box, _OCR_MARGIN, bounds))
    page = PageText.from_lines(
        (line for line in page.lines if compute_overlap(line.box, view.box)), page.quarter_turns
    )
    span = locate_answer(draft.answer, question, page, view.box)
    cut_boxes = [line.box for line in span.lines if compute_overlap(line.box, view.box) < 0.9] if span else []
    if cut_boxes:
        view = view._replace(
            box=reduce(get_union_box, (expand_box(box, _LINE_MARGIN, bounds) for box in cut_boxes), view.box)
        )
    is_misread = not span or span.similarity < 1
    if cut_boxes or (
        is_misread
        and 0 < len(page.lines) <= _MAX_SHOWN_LINE_COUNT
        and view.budget == request.config.view_tokens
    ):
        parts = (view, f"Text in the image:\n{page.text}\n\n")
        draft = Draft(generate_draft(request, parts), parts, evidence=(0, view.box) if cut_boxes else None)
        span = locate_answer(draft.answer, question, page, view.box)
    answer = correct_answer(draft.answer, question, span, completes_codes=True)
    is_printed = span and (answer is not draft.answer or span.similarity == 1)
    return draft._replace(answer=answer, span=span if is_printed else None)
