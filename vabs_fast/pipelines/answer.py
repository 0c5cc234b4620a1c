"""The answering steps that pipelines share."""

from collections.abc import Collection

from vabs_fast.backends.base import Parts, Prompt, TextCallback, TokenBudget
from vabs_fast.request import RequestContext
from vabs_fast.scoring.answer import Answer, debias_option_order, generate_answer
from vabs_fast.scoring.prompts import prepend_note
from vabs_fast.scoring.views import LocatedImage, build_whole_views
from vabs_fast.utils.deadline import DeadlineExceededError

MAX_DIRECT_PAGES = 3  # Up to this many pages go into one prompt. With more, the right one is searched for.
MAX_DRAFT_TOKENS = 24
_MIN_TOKENS_PAST_DEADLINE = 8  # A short answer is completed even if the budget is too small for it.


def generate_final_answer(request: RequestContext, parts: Parts, note: str = "") -> Answer:
    """Answer from `parts`, streaming to `on_text`. `note` is a fact that a search established."""
    request.report_progress("Answering")
    return _generate_until_deadline(request, parts, note, request.config.max_new_tokens, request.on_text)


def generate_debiased_answer(request: RequestContext, parts: Parts, note: str = "") -> Answer:
    """Like `generate_final_answer`, but remove the bias of option order."""
    answer = generate_final_answer(request, parts, note)
    return debias_option_order(answer, prepend_note(request.question, note), parts, request.backend)


def generate_draft(request: RequestContext, parts: Parts, note: str = "") -> Answer:
    """Generate a short answer that may be discarded, and so is not streamed."""
    answer = _generate_until_deadline(
        request, parts, note, min(MAX_DRAFT_TOKENS, request.config.max_new_tokens)
    )
    request.draft_texts.append(answer.text)
    question = prepend_note(request.question, note)
    debiased = request.deadline.run(lambda: debias_option_order(answer, question, parts, request.backend))
    return debiased or answer


def finalize_draft(request: RequestContext, draft: Answer, parts: Parts = (), note: str = "") -> Answer:
    """Stream and return `draft`. If the draft limit truncated it, generate a full answer from `parts`."""
    can_continue = (
        request.config.max_new_tokens > MAX_DRAFT_TOKENS and request.deadline.get_remaining_seconds() > 0
    )
    if draft.truncated and can_continue:
        answer = generate_final_answer(request, parts, note)
        if not answer.truncated or len(answer.text) >= len(draft.text):
            return answer
    request.report_progress("Answering")
    if request.on_text and draft.choice is None:
        request.on_text(draft.text)
    return draft


def is_long(answer: Answer) -> bool:
    """A long text, such as a description, is not simply correct or wrong, and so has no confidence."""
    return answer.token_count > MAX_DRAFT_TOKENS


def _generate_until_deadline(
    request: RequestContext, parts: Parts, note: str, max_tokens: int, on_text: TextCallback | None = None
) -> Answer:
    """If the deadline passes while the text is generated, return the text so far."""
    question, deadline, texts = prepend_note(request.question, note), request.deadline, list[str]()

    def receive_text(text: str) -> None:
        texts.append(text)
        if on_text:
            on_text(text)
        if text and deadline.get_remaining_seconds() < 0 and len(texts) >= _MIN_TOKENS_PAST_DEADLINE:
            raise DeadlineExceededError(receive_text)

    try:
        callback = receive_text if deadline.is_set else on_text
        return generate_answer(
            question, parts, request.backend, max_tokens, callback, tuple(request.draft_texts)
        )
    except DeadlineExceededError as error:
        if error.args[0] is not receive_text:
            raise
        deadline.has_limited_work = True
        return Answer(texts[-1], token_count=len(texts), truncated=True)


def build_native_views(
    request: RequestContext, positions: Collection[float] | None = None
) -> list[LocatedImage]:
    """Return each picture at the model's own resolution or tiling, unless that exceeds its context length."""

    def build_views(budget: TokenBudget) -> list[LocatedImage]:
        images = build_whole_views(request.media, request.config, budget)
        return [image for image in images if positions is None or image.position in positions]

    images = build_views(request.direct_budget)
    if len(images) > 1 and request.backend.count_remaining_tokens(Prompt([each.view for each in images])) < 0:
        return build_views(request.config.view_tokens)
    return images
