"""Generates and scores replies to a conversation, from the crops that a search finds."""

import re
from collections.abc import Sequence
from functools import partial
from typing import cast

from vabs_fast.backends.base import Message, Parts, Prompt, SamplingParams, generate_one, truncate_at_stop
from vabs_fast.backends.local import LocalBackend
from vabs_fast.config import Config
from vabs_fast.errors import InputError
from vabs_fast.integrations.lmms_requests import Attachment, Conversation
from vabs_fast.media import Media, Video
from vabs_fast.parsing.question import LETTERS, Question, match_option, parse_multiple_choice, parse_question
from vabs_fast.pipelines.answer import build_native_views
from vabs_fast.reasoner import Reasoner
from vabs_fast.request import RequestContext
from vabs_fast.result import Result
from vabs_fast.scoring.views import LocatedImage, build_frame_view, build_image_parts, build_whole_views
from vabs_fast.utils.profiling import Profiler

_FORMAT_REQUEST = re.compile(r"<(answer|think|analysis)>|\\boxed|\bJSON\b|step[- ]by[- ]step", re.IGNORECASE)
# A task reads the final answer from between these delimiters, if its prompt has the key.
_ANSWER_DELIMITERS = {"<answer>": ("<answer>", "</answer>"), "\\boxed": ("\\boxed{", "}")}
_DEFAULT_STOP = "\n\n"  # lmms-eval adds this to a task that has no `until`.
_FOLLOW_UP_TOKENS = 128  # The context length that is reserved for a request for the final answer.
_MAX_FINAL_ANSWER_TOKENS = 64
_MAX_SEARCH_ANSWER_TOKENS = 24  # A search needs a draft answer only to decide when to stop.


class Responder:
    """Every method is thread-safe, and concurrent calls share forward passes."""

    def __init__(
        self,
        reasoner: Reasoner,
        mode: str,
        config: Config,
        effort: str = "medium",
        latency_budget: float | None = None,
    ) -> None:
        self._backend, self._mode, self._config = reasoner.backend, mode, config
        self._ask = partial(reasoner.ask, mode=mode, effort=effort, latency_budget=latency_budget)

    def generate_reply(
        self, conversation: Conversation, media: Media, max_tokens: int | None, stop: Sequence[str]
    ) -> str:
        instructions = f"{conversation.system_text}\n{conversation.question}"
        has_format = _has_format_request(instructions)
        if media and conversation.question and conversation.is_single_question and not has_format:
            result = self._ask(
                media,
                conversation.question,
                context=conversation.system_text,
                config=self._config.limit_tokens(max_tokens),
            )
            return result.letter or truncate_at_stop(result.answer, stop)

        prompt = self._build_prompt(conversation, media)
        # `direct` is the baseline, so its reply is the model's own, as in lmms-eval's other models.
        delimiters = None if self._mode == "direct" else _find_answer_delimiters(instructions)
        reserved_tokens = _FOLLOW_UP_TOKENS if delimiters else 0
        remaining_tokens = max(1, self._backend.count_remaining_tokens(prompt) - reserved_tokens)
        sampling_params = SamplingParams(
            int(min(max_tokens or self._config.max_new_tokens, remaining_tokens)),
            # A blank line would end the reasoning before its answer.
            tuple(string for string in stop if not (has_format and string == _DEFAULT_STOP)),
            allow_thinking=has_format,
        )
        reply = generate_one(self._backend, prompt, sampling_params).text
        if not delimiters or _has_delimited_answer(reply):
            return reply
        opening, closing = delimiters
        answer = self._request_final_answer(prompt, reply, _parse_quoted_question(conversation.question))
        # An unclosed delimiter would become part of the answer that the task extracts.
        return f"{reply.replace(opening, '')}\n{opening}{answer}{closing}".lstrip()

    def _request_final_answer(self, prompt: Prompt, reply: str, question: Question) -> str:
        """Return the conclusion of `reply`, as the model states it in one more turn."""
        if (choice := match_option(reply, question.options)) is not None:
            return LETTERS[choice]
        letters = LETTERS[: len(question.options)]
        request = f"Give only your final answer{', as the letter of its option' if letters else ''}."
        prompt = prompt.add_messages(Message("assistant", (reply,)), Message("user", (request,)))
        if not letters:
            return generate_one(self._backend, prompt, SamplingParams(_MAX_FINAL_ANSWER_TOKENS)).text
        (probabilities,) = self._backend.score_choices([prompt], letters)
        return letters[probabilities.index(max(probabilities))]

    def score_continuations(
        self, conversation: Conversation, media: Media, continuations: Sequence[str]
    ) -> list[tuple[float, bool]]:
        """Return each continuation's log-probability as the reply, and whether it is the greedy text."""
        if not isinstance(self._backend, LocalBackend):
            raise InputError("loglikelihood needs a local model, not base_url")
        prompt = self._build_prompt(conversation, media)
        return self._backend.score_continuations([prompt] * len(continuations), continuations)

    def _search(self, text: str, media: Media) -> Result | None:
        """Ask the question without its format instructions. Return None if that would add nothing."""
        text, options, _ = _parse_quoted_question(text)
        if not (media and text) or self._mode == "direct":
            return None
        config = self._config.limit_tokens(_MAX_SEARCH_ANSWER_TOKENS)
        return self._ask(media, text, options=options, config=config)

    def _build_prompt(self, conversation: Conversation, media: Media) -> Prompt:
        """Replace each attachment by its view and the crops that a search finds in it."""
        images = self._build_views(media, self._search(conversation.question, media)) if media else []
        groups: list[Parts] = [build_image_parts(images)]  # the frames of a video, or a document's pages
        if not isinstance(media, Video) and len(images) == len(conversation.attachments):
            groups = [build_image_parts([image._replace(label="")]) for image in images]
        remaining_groups, messages = iter(groups), []
        for turn in conversation.turns:
            expanded = (next(remaining_groups, ()) if isinstance(p, Attachment) else (p,) for p in turn.parts)
            messages.append(Message(turn.role, tuple(part for parts in expanded for part in parts)))
        return Prompt(messages)

    def _build_views(self, media: Media, result: Result | None) -> list[LocatedImage]:
        config, backend = self._config, self._backend
        if not (result and result.boxes):
            request = RequestContext(
                question=Question(""),
                config=config,
                mode="direct",
                media=media,
                backend=backend,
                profiler=Profiler(backend.usage),
            )
            return build_native_views(request)
        images = {image.position: image for image in build_whole_views(media, config, config.view_tokens)}
        for name, box in result.boxes.items():
            position = result.found_in[name]
            image = images.get(position) or build_frame_view(cast(Video, media), position, config.view_tokens)
            images[position] = image._replace(boxes={**image.boxes, name: box})
        return [images[position] for position in sorted(images)]


def _parse_quoted_question(text: str) -> Question:
    """Return the lettered question in `text`, whatever else `text` asks for, or else all of `text`."""
    try:
        return parse_multiple_choice(text)
    except InputError:
        return Question(text)


def _has_format_request(instructions: str) -> bool:
    """Return whether `instructions` ask for more than a letter or a plain answer."""
    if _parse_quoted_question(instructions).options:
        return not parse_question(instructions).options
    return bool(_FORMAT_REQUEST.search(instructions))


def _find_answer_delimiters(instructions: str) -> tuple[str, str] | None:
    return next((pair for marker, pair in _ANSWER_DELIMITERS.items() if marker in instructions), None)


def _has_delimited_answer(reply: str) -> bool:
    """lmms-eval's reasoning tasks accept either pair of delimiters."""
    return any(closing in reply.partition(opening)[2] for opening, closing in _ANSWER_DELIMITERS.values())
