"""The models that lmms-eval runs for `--model vabs`."""

import logging
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from importlib.metadata import version
from itertools import count
from typing import Annotated, Any

from annotated_types import Interval
from lmms_eval.api.instance import GenerationResult
from lmms_eval.api.model import lmms
from tqdm import tqdm

from vabs_fast.config import Config
from vabs_fast.errors import InputError
from vabs_fast.integrations.lmms_requests import Conversation, RawMessages, build_messages
from vabs_fast.integrations.lmms_responder import Responder
from vabs_fast.media import Media, Video
from vabs_fast.reasoner import load
from vabs_fast.request import Request
from vabs_fast.utils.cancellation import run_in_threads
from vabs_fast.utils.overrides import override_fields
from vabs_fast.utils.validation import validate_value

log = logging.getLogger(__name__)


class _Loglikelihood(tuple, GenerationResult):
    """A (value, is_greedy) pair. lmms-eval 0.7.3 converts a plain one to a string, and then fails on it.

    Its evaluator takes the `text` of a `GenerationResult` unchanged, and here that is the plain pair.
    """


class Vabs(lmms):
    """The chat model. It also takes simple requests, which tasks with a class of their own always send."""

    is_simple = False

    def __init__(
        self,
        pretrained: str | None = None,
        mode: str = "auto",
        effort: str = "medium",
        latency_budget: float | None = None,
        preset: str = "default",
        device: str | None = None,
        dtype: str | None = None,
        base_url: str | None = None,
        concurrency: int = 4,
        batch_size: object = None,
        max_batch_size: object = None,
        **settings: object,
    ) -> None:
        """`settings` are fields of `Config`. The batch sizes are ignored: the scheduler forms the batches."""
        super().__init__()
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise InputError(
                "the vabs plug-in runs in one process; for several GPUs, use vabs eval --workers"
            )
        config = override_fields(Config.preset(preset), settings)
        Request.parse("?", mode=mode, config=config, effort=effort, latency_budget=latency_budget)
        self._concurrency = validate_value("concurrency", concurrency, Annotated[int, Interval(ge=1, le=256)])
        self._reasoner = load(pretrained, device=device, dtype=dtype, base_url=base_url)
        self._responder = Responder(self._reasoner, mode, config, effort, latency_budget)

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        return self._map_concurrently(lambda request: self._generate_rounds(request.args, 1)[0], requests)

    def generate_until_multi_round(self, requests: Sequence[Any]) -> list[list[str]]:
        return self._map_concurrently(lambda request: self._generate_rounds(request.args, math.inf), requests)

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        # The options of one question arrive as separate requests, and share one search and one prefix.
        groups = defaultdict(list)
        for request in requests:
            text, _, *document = request.args
            groups[text, *document[1:]].append(request)
        scores: dict[int, tuple[float, bool]] = {}
        for group, group_scores in zip(
            groups.values(), self._map_concurrently(self._score_group, groups.values()), strict=True
        ):
            scores.update(zip(map(id, group), group_scores, strict=True))
        return [scores[id(request)] for request in requests]

    def _map_concurrently[Input, Output](
        self, function: Callable[[Input], Output], items: Iterable[Input]
    ) -> list[Output]:
        indexed_items = list(enumerate(items))
        completed = run_in_threads(function, indexed_items, self._concurrency)
        results = dict(tqdm(completed, "Answering", len(indexed_items)))
        return [results[index] for index, _ in indexed_items]

    def _generate_rounds(self, arguments: Sequence[Any], max_rounds: float) -> list[str]:
        """Return the reply of each round. The task builds every round's prompt from the earlier replies."""
        *request, doc_id, task, split = arguments
        document = self.task_dict[task][split][doc_id]
        if callable(request[1]):
            _, doc_to_messages, generation_kwargs = request
            messages, build_round = doc_to_messages(document), partial(doc_to_messages, document)
        else:
            # Only a multi-round request has `doc_to_text`.
            text, generation_kwargs, doc_to_visual, doc_to_text, *_ = *request, None
            messages = build_messages(doc_to_visual(document), text)
            build_round = partial(_build_simple_round, doc_to_text, document)
        replies, round_info = [], None
        for round_index in count(1):
            replies.append(self._generate_reply(messages, generation_kwargs, f"Item {doc_id} of {task}"))
            if round_index >= max_rounds:
                break
            step = build_round(round_idx=round_index, previous_output=replies, previous_round_info=round_info)
            if not isinstance(step, tuple):  # The task has only one round.
                break
            messages, is_finished, edited_replies, round_info = step
            replies = list(edited_replies or replies)
            if is_finished:
                break
        return replies

    def _generate_reply(self, messages: RawMessages, generation_kwargs: Mapping[str, Any], label: str) -> str:
        if not (inputs := _read_inputs(messages, label)):
            return ""
        stop = generation_kwargs.get("until") or []
        return self._responder.generate_reply(
            *inputs, generation_kwargs.get("max_new_tokens"), [stop] if isinstance(stop, str) else stop
        )

    def _score_group(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        text, first_target, *source = requests[0].args
        document, visuals = None, None
        if source:  # The unconditional requests of acc_mutual_info have no document.
            doc_to_visual, doc_id, task, split = source
            visuals = doc_to_visual(document := self.task_dict[task][split][doc_id])
        targets = [request.args[1] for request in requests]
        continuations = [str(target(document) if callable(target) else target).strip() for target in targets]
        scores = [(-math.inf, False)] * len(requests)
        label = f"Item {requests[0].doc_id} of {requests[0].task_name}"
        if inputs := _read_inputs(build_messages(visuals, text), label):
            scores = self._responder.score_continuations(*inputs, continuations)
        # A multiple_choice task, whose targets are strings, selects the option with the lowest value.
        sign = 1 if callable(first_target) else -1
        return [_Loglikelihood((sign * logprob, is_greedy)) for logprob, is_greedy in scores]


class SimpleVabs(Vabs):
    """The model for `--force_simple`. lmms-eval builds loglikelihood requests only for a simple model."""

    is_simple = True


def _build_simple_round(doc_to_text: Callable[..., Any], document: Any, **round_arguments: Any) -> Any:
    """Return a simple task's next round in the form that a chat task's `doc_to_messages` returns."""
    visuals, text, is_finished, replies, round_info = doc_to_text(document, **round_arguments)
    return build_messages(visuals, text), is_finished, replies, round_info


def _read_inputs(messages: RawMessages, label: str) -> tuple[Conversation, Media] | None:
    """Return None if the media cannot be read, because one missing file must not end a long run."""
    try:
        conversation = Conversation.parse(messages)
        media = conversation.read_media()
    except InputError as error:
        log.warning("%s gets no answer: %s", label, error)
        return None
    if isinstance(media, Video) and int(version("av").partition(".")[0]) < 19:
        raise InputError("lmms-eval installs a PyAV that is too old for videos: pip install 'av>=19.2'")
    return conversation, media
