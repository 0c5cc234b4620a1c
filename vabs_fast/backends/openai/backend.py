"""`Backend` for an OpenAI-compatible endpoint."""

import hashlib
import json
import math
import threading
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import batched
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor

from vabs_fast.backends.base import (
    Generation,
    Message,
    Parts,
    Prompt,
    SamplingParams,
    ScoringRule,
    TokenLogprob,
    View,
    require_finite,
)
from vabs_fast.backends.box_format import infer_box_format
from vabs_fast.backends.escaping import escape_controls
from vabs_fast.backends.openai.endpoint import Endpoint, Messages
from vabs_fast.backends.openai.logprobs import (
    TokenLogprobs,
    compute_probabilities,
    compute_score,
    has_probability_mass,
    parse_choice,
    parse_scored_word,
)
from vabs_fast.backends.openai.request_group import RequestGroup
from vabs_fast.backends.openai.thinking import THINK_END, THINK_START, skip_thinking
from vabs_fast.errors import InputError, ModelError
from vabs_fast.media.drawing import encode_data_url, shrink_picture
from vabs_fast.utils.cancellation import check_interrupt
from vabs_fast.utils.profiling import Usage, time_stage

type _Prediction = TokenLogprobs | str
"""The first token's `top_logprobs`, or the start of a greedy reply if the server returns none."""

_NATIVE_TOKEN_BUDGET = 4096  # An 8K frame exceeds some services' image limits.
_UNLISTED_LOGPROB = -9999  # OpenAI's sentinel for a token outside the top 20.
_MAX_PREDICTION_TOKENS = 16  # Enough for "The correct answer is **B**".
_PROBE = Prompt(("Is snow white? Answer Yes or No.",))
_MAX_PROBE_TOKENS = 1024  # Enough for a reasoning model to close its think block.
_SEQUENTIAL_REQUEST_COUNT = 5  # Requests for one view run in order, so the first fills the prefix cache.


def _get_required_fields(params: SamplingParams) -> dict[str, Any]:
    """Return the sampling fields that the caller has changed, and that therefore must not be omitted."""
    names = ["repetition_penalty", "frequency_penalty", "presence_penalty"]
    if params.temperature:
        # Our own pipelines also run on a model whose temperature is fixed.
        names += ["top_p", "top_k", "min_p", *(["temperature"] if params.verbatim else [])]
    defaults = SamplingParams(params.max_tokens)
    fields = {name: value for name in names if (value := getattr(params, name)) != getattr(defaults, name)}
    if params.logit_bias:
        fields["logit_bias"] = {str(token): bias for token, bias in params.logit_bias}
    return fields


class OpenAIBackend:
    device = torch.device("cpu")
    supports_reply_prefix = False

    def __init__(
        self,
        url: str,
        model: str | None,
        concurrency: int,
        timeout: float,
        cache_bytes: int,
        extra_body: Mapping[str, Any] | None = None,
    ) -> None:
        if not 1 <= concurrency <= 256 or not timeout > 0:
            raise InputError(
                f"concurrency must be from 1 to 256 and timeout positive, got {concurrency} and {timeout}"
            )
        self._extra_body = _validate_extra_body({} if extra_body is None else extra_body)
        self._endpoint = Endpoint(url, model, concurrency, timeout, self._extra_body)
        self.name, self.usage = self._endpoint.model, Usage()
        self.box_format = infer_box_format(self.name)
        self.box_scale = self.box_format.scale if self.box_format else None
        self._opens_think_block: bool | None = None  # unknown until the first reply
        self._probe_lock = threading.Lock()
        self._has_logprobs: bool | None = None  # unknown until the first score
        self._semaphore = threading.Semaphore(concurrency)
        self._cache_lock = threading.Lock()
        self._image_cache: LRUCache[Hashable, str] = LRUCache(cache_bytes, len)
        self._prediction_cache: LRUCache[Hashable, _Prediction] = LRUCache(4096)

    @property
    def has_logprobs(self) -> bool:
        """Whether the server returns log-probabilities. If not, scores are parsed from generated text.

        Reading this before the first score sends one request.
        """
        if self._has_logprobs is None:
            request = partial(self._fetch_top_logprobs, self._convert_prompt(_PROBE))
            RequestGroup(self._semaphore).run_requests([request])
        return bool(self._has_logprobs)

    def describe(self) -> str:
        description = f"{self._endpoint.model} at {self._endpoint.url}"
        if not self._extra_body:
            return description
        # `extra_body` affects the answers, so results must identify it, but its values may be secrets.
        digest = hashlib.sha256(json.dumps(self._extra_body, sort_keys=True).encode()).hexdigest()[:6]
        return f"{description} with {', '.join(sorted(self._extra_body))} ({digest})"

    def get_resolution(self, view: View) -> tuple[int, int]:
        return (
            view._replace(budget=_NATIVE_TOKEN_BUDGET) if view.budget == "native" else view
        ).fit_to_budget()

    def count_remaining_tokens(self, prompt: Prompt) -> float:
        return math.inf

    def clear_cache(self) -> None:
        with self._cache_lock:
            self._image_cache.clear()
            self._prediction_cache.clear()

    def score(self, prompts: Sequence[Prompt], rule: ScoringRule) -> Tensor:
        scores = []
        for prediction in self._predict_batch(prompts):
            top_logprobs = parse_scored_word(prediction, rule) if isinstance(prediction, str) else prediction
            self._require_probability_mass(top_logprobs, (*rule.positive, *rule.negative))
            scores.append(compute_score(top_logprobs, rule))
        self.usage.scores += len(prompts)
        return torch.tensor(scores, dtype=torch.float32)

    def score_choices(self, prompts: Sequence[Prompt], choices: Sequence[str]) -> list[list[float]]:
        distributions = []
        for prediction in self._predict_batch(prompts):
            top_logprobs = parse_choice(prediction, choices) if isinstance(prediction, str) else prediction
            if not top_logprobs:
                raise ModelError(
                    f"{self.describe()} generated {prediction!r}, which is not one of {', '.join(choices)}: "
                    "use an instruction-tuned model, or a server that returns log-probabilities"
                )
            self._require_probability_mass(top_logprobs, choices)
            distributions.append(compute_probabilities(top_logprobs, choices))
        return distributions

    def _require_probability_mass(self, top_logprobs: TokenLogprobs, words: Sequence[str]) -> None:
        if not has_probability_mass(top_logprobs, words):
            top_token, _ = max(top_logprobs, key=lambda entry: entry[1])
            raise ModelError(
                f"{self.describe()} starts its reply with {top_token!r} and assigns almost no probability to "
                f"{', '.join(words)}: use a model that answers without thinking"
            )

    @time_stage("waiting")
    def generate(
        self, prompts: Sequence[Prompt], sampling_params: Sequence[SamplingParams]
    ) -> list[Generation]:
        group, requests = RequestGroup(self._semaphore), []
        for prompt, params in zip(prompts, sampling_params, strict=True):
            worker_params = params._replace(
                on_text=group.wrap_callback(params.on_text),
                on_logprobs=group.wrap_callback(params.on_logprobs),
            )
            requests.append(partial(self._stream_reply, self._convert_prompt(prompt), worker_params))
        replies = group.run_requests(requests)
        generations = []
        for prompt, params, reply in zip(prompts, sampling_params, replies, strict=True):
            self.usage.tokens += reply.prompt_token_count + reply.token_count
            text = params.trim_text(reply.text.removeprefix(prompt.reply_prefix), params.include_stop)
            generations.append(reply._replace(text=text))
        return generations

    def _stream_reply(self, messages: Messages, params: SamplingParams) -> Generation:
        # vLLM and SGLang take any sampling field that a request omits from the checkpoint's own settings.
        fields: dict[str, Any] = {"repetition_penalty": 1}
        if params.temperature:
            fields |= {"temperature": params.temperature, "seed": params.seed}
            fields |= {"top_p": params.top_p, "top_k": -1, "min_p": 0}
        required = _get_required_fields(params)
        if params.top_logprobs is not None:
            fields |= {"logprobs": True}
        if params.schema:
            fields |= {"response_format": json.loads(params.schema), "logprobs": True}
        text, chunk_count, usage, finish_reason = "", 0, None, None
        logprobs: list[TokenLogprob] = []

        def has_stop() -> bool:
            return any(stop in text for stop in params.stop)

        starts_in_thought = not params.allow_thinking and self._detect_open_think_block()
        with closing(self._endpoint.stream_reply(messages, params.max_tokens, fields, required)) as chunks:
            for chunk in chunks if params.allow_thinking else skip_thinking(chunks, starts_in_thought):
                check_interrupt()
                finish_reason = chunk.finish_reason
                if chunk.text and (chunk_count >= params.max_tokens or has_stop()):
                    break
                text, usage = text + chunk.text, chunk.usage or usage
                text = text if params.verbatim else text.lstrip()
                chunk_count += bool(chunk.text)
                entries = [
                    entry._replace(top_logprobs=entry.top_logprobs[: params.top_logprobs or 0])
                    for entry in chunk.logprobs
                ]
                logprobs += entries
                if params.on_logprobs and params.top_logprobs is not None:
                    params.on_logprobs(entries)
                if params.on_text and chunk.text:
                    params.on_text(params.trim_text(text))
        if logprobs and self._has_logprobs is None:
            self._has_logprobs = True
        if params.top_logprobs is not None and text and not logprobs:
            raise InputError(f"logprobs were requested, and {self.describe()} returns none")
        # A list that a stop string delimits is validly empty if the model ended the reply itself.
        if not (text or params.verbatim or (params.stop and finish_reason == "stop")):
            raise self._build_empty_reply_error(finish_reason)
        token_count = (usage and usage.completion_tokens) or chunk_count
        is_at_limit = finish_reason == "length" or token_count >= params.max_tokens
        return Generation(
            text=text,
            finish_reason="length" if is_at_limit and not has_stop() else "stop",
            prompt_token_count=(usage and usage.prompt_tokens) or 0,
            token_count=token_count,
            tokens=tuple(entry.token for entry in logprobs),
            logprobs=tuple(entry.logprob for entry in logprobs),
            token_logprobs=() if params.top_logprobs is None else tuple(logprobs),
        )

    def _detect_open_think_block(self) -> bool:
        """Return whether the server's template opens a think block, so that a reply only closes it.

        A reply that is streamed or truncated does not reveal that in time, so the first call sends a probe.
        """
        with self._probe_lock:
            if self._opens_think_block is None:
                params = SamplingParams(_MAX_PROBE_TOKENS, allow_thinking=True, verbatim=True)
                text = self._stream_reply(self._convert_prompt(_PROBE), params).text
                self._opens_think_block = THINK_END in text and THINK_START not in text
            return self._opens_think_block

    def _build_empty_reply_error(self, finish_reason: str | None) -> ModelError:
        return ModelError(
            f"{self.describe()} returned an empty answer (finish_reason {finish_reason}): for a reasoning "
            "model, disable thinking or raise max_completion_tokens in extra_body"
        )

    @time_stage("waiting")
    def _predict_batch(self, prompts: Sequence[Prompt]) -> list[_Prediction]:
        keys = [
            (
                tuple(map(self._build_cache_key, prompt.parts)),
                tuple((message.role, len(message.parts)) for message in prompt.messages),
                prompt.reply_prefix,
            )
            for prompt in prompts
        ]
        with self._cache_lock:
            predictions: dict[Hashable, _Prediction] = {
                key: cached for key in keys if (cached := self._prediction_cache.get(key))
            }
        requests_by_view: dict[Hashable, list[tuple[Hashable, Messages]]] = defaultdict(list)
        for key, prompt in dict(zip(keys, prompts, strict=True)).items():
            if key not in predictions:
                requests_by_view[key[0][:1]].append((key, self._convert_prompt(prompt)))
        requests = [
            partial(self._predict_sequentially, batch)
            for view_requests in requests_by_view.values()
            for batch in batched(view_requests, _SEQUENTIAL_REQUEST_COUNT)
        ]
        for fetched, token_count in RequestGroup(self._semaphore).run_requests(requests):
            predictions |= fetched
            self.usage.tokens += token_count
        return [predictions[key] for key in keys]

    def _predict_sequentially(
        self, requests: Sequence[tuple[Hashable, Messages]]
    ) -> tuple[dict[Hashable, _Prediction], int]:
        """Each prediction is cached as it arrives, so that an interrupt does not discard it."""
        predictions, total_token_count = {}, 0
        for key, messages in requests:
            check_interrupt()
            predictions[key], token_count = self._predict_one(messages)
            total_token_count += token_count
            with self._cache_lock:
                self._prediction_cache[key] = predictions[key]
        return predictions, total_token_count

    def _predict_one(self, messages: Messages) -> tuple[_Prediction, int]:
        """Return the prediction and the number of tokens that it used."""
        top_logprobs, token_count = (
            ([], 0) if self._has_logprobs is False else self._fetch_top_logprobs(messages)
        )
        if top_logprobs:
            return top_logprobs, token_count
        reply = self._stream_reply(messages, SamplingParams(_MAX_PREDICTION_TOKENS))
        return reply.text, token_count + reply.prompt_token_count + reply.token_count

    def _fetch_top_logprobs(self, messages: Messages) -> tuple[TokenLogprobs, int]:
        top_logprobs, prompt_token_count = self._endpoint.fetch_top_logprobs(messages)
        require_finite(logprob for _, logprob in top_logprobs if logprob != -math.inf)
        # Equal entries are one token listed twice. Distinct tokens with equal text differ in probability.
        top_logprobs = [entry for entry in dict.fromkeys(top_logprobs) if entry[1] > _UNLISTED_LOGPROB]
        # One response without log-probabilities does not disable them if the server returned some before.
        if top_logprobs or self._has_logprobs is None or self._endpoint.dialect.rejects_logprobs:
            self._has_logprobs = bool(top_logprobs)
        return top_logprobs, prompt_token_count

    def _build_cache_key(self, part: str | View) -> Hashable:
        if isinstance(part, str):
            return part
        return part.picture.size, part.picture.digest, part.box, self.get_resolution(part)

    def _convert_prompt(self, prompt: Prompt) -> Messages:
        """Few services support prefilling a reply, so `reply_prefix` is appended to the last message."""
        *earlier, last = prompt.messages
        parts = list(last.parts)
        if prefix := prompt.reply_prefix:
            parts += [f"{parts.pop()}\n{prefix}" if isinstance(parts[-1], str) else prefix]
        return list(map(self._convert_message, [*earlier, last._replace(parts=tuple(parts))]))

    def _convert_message(self, message: Message) -> dict[str, Any]:
        if message.role == "user" or any(isinstance(part, View) for part in message.parts):
            return {"role": message.role, "content": self._convert_parts(message.parts)}
        is_generated = message.token_ids is not None  # Its tags, such as <think>, must stay tags.
        is_trusted = is_generated or message.role == "system"
        return {
            "role": message.role,
            "content": message.text if is_trusted else escape_controls(message.text),
        }

    def _convert_parts(self, parts: Parts) -> list[dict[str, Any]]:
        return [
            # The server tokenizes, so a zero-width space keeps it from parsing a control token in the text.
            {"type": "text", "text": escape_controls(part)}
            if isinstance(part, str)
            else {"type": "image_url", "image_url": {"url": self._encode_view(part)}}
            for part in parts
        ]

    @time_stage("preprocessing")
    def _encode_view(self, view: View) -> str:
        with self._cache_lock:
            if url := self._image_cache.get(key := self._build_cache_key(view)):
                return url
            self.usage.views += 1
            self.usage.tiles += 1  # The server's tiling is unknown.
            url = encode_data_url(shrink_picture(view.picture, max(self.get_resolution(view)), view.box))
            if len(url) <= self._image_cache.maxsize:
                self._image_cache[key] = url
            return url


def _validate_extra_body(extra_body: object) -> dict[str, Any]:
    try:
        fields = json.loads(json.dumps(extra_body, allow_nan=False))
    except (TypeError, ValueError):
        fields = None
    if not isinstance(fields, dict) or fields.keys() & {"messages", "model", "stream"}:
        raise InputError("extra_body must be a JSON object without the keys messages, model and stream")
    return fields
