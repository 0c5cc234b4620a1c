"""The plain model: generates from the messages as they are, with no search and no option parsing."""

import json
import secrets
from itertools import chain

from vabs_fast.backends.base import (
    UNLIMITED_TOKENS,
    Message,
    Parts,
    Prompt,
    SamplingParams,
    TokenLogprob,
    View,
)
from vabs_fast.errors import InputError
from vabs_fast.media import Picture
from vabs_fast.parsing.schema import Schema
from vabs_fast.server.completions import CompletionHandler
from vabs_fast.server.formatters import Choice, Completion, Formatter
from vabs_fast.server.handler import ServerState, parse_body
from vabs_fast.server.protocol import ChatMessage, CompletionBody, PlainModelFields
from vabs_fast.server.tools import ToolUse, validate_calls
from vabs_fast.server.unsupported_fields import reject_unsupported_fields
from vabs_fast.server.uploads import Upload, check_total_pixels

_MAX_PROMPT_CHARACTERS = 2_000_000  # Longer text takes seconds to tokenize, and exceeds any context length.
_MAX_PICTURES = 256
_MIN_TEMPERATURE = 1e-5  # Dividing by a lower one could overflow, so it means greedy decoding.


class PassthroughHandler(CompletionHandler):
    pool_name = "passthrough"

    def __init__(self, state: ServerState, body: CompletionBody, formatter: Formatter) -> None:
        super().__init__(state, body, formatter)
        self._tools = ToolUse(body, getattr(state.reasoner.backend, "tool_call_parser", None))
        self._calls = [
            validate_calls(each.tool_calls) if self._tools.is_supported else () for each in self._messages
        ]
        texts = chain(
            (message.text for message in self._messages), self._tools.definitions, *chain(*self._calls)
        )
        if (length := sum(map(len, texts))) > _MAX_PROMPT_CHARACTERS:
            raise InputError(f"the messages have {length} characters; the limit is {_MAX_PROMPT_CHARACTERS}")
        if self._schema is not None:
            Schema.parse(self._schema)
        schema = self._tools.schema or self._schema
        fields = parse_body(PlainModelFields, json.dumps(body.model_extra or {}).encode())
        template_arguments = fields.chat_template_kwargs or {}
        reject_unsupported_fields(body.model_extra or {}, template_arguments)
        disables_thinking = body.get_reasoning_effort() == "none" or False in template_arguments.values()
        temperature = body.temperature or 0
        params = SamplingParams(
            max_tokens=min(self._token_limit or UNLIMITED_TOKENS, UNLIMITED_TOKENS),
            stop=self._stop,
            temperature=temperature if temperature >= _MIN_TEMPERATURE else 0,
            top_p=1 if body.top_p is None else body.top_p,
            top_k=max(0, fields.top_k or 0),
            min_p=fields.min_p or 0,
            logit_bias=tuple((fields.logit_bias or {}).items()),
            repetition_penalty=fields.repetition_penalty or 1,
            frequency_penalty=fields.frequency_penalty or 0,
            presence_penalty=fields.presence_penalty or 0,
            schema=None if schema is None else json.dumps(schema),
            allow_thinking=schema is None and not disables_thinking,
            verbatim=True,
            kept_special_ids=self._tools.delimiter_ids,
            top_logprobs=(body.top_logprobs or 0) if body.includes_logprobs else None,
        )
        seed = secrets.randbits(31) if body.seed is None else body.seed
        self._sampling_params = [params._replace(seed=seed + index) for index in range(body.n or 1)]

    def _create_completion(self) -> Completion:
        prompt, sampling_params = self._build_prompt(), self._sampling_params
        if self._is_streaming:
            self._prepare_stream()
            sampling_params = [self._add_callbacks(*entry) for entry in enumerate(sampling_params)]
        generations = self._generate_replies(prompt, sampling_params)
        has_logprobs = sampling_params[0].top_logprobs is not None
        choices = (
            Choice(each.text, each.finish_reason == "length", each.token_logprobs if has_logprobs else None)
            for each in generations
        )
        return Completion(
            list(map(self._tools.extract_calls, choices)),
            prompt_token_count=generations[0].prompt_token_count,
            token_count=sum(generation.token_count for generation in generations),
        )

    def _add_callbacks(self, index: int, params: SamplingParams) -> SamplingParams:
        logprobs: list[TokenLogprob] = []

        def stream_text(text: str) -> None:
            self._stream_choice(index, self._tools.get_content(self._withhold_suffix(text)), logprobs or None)

        return params._replace(on_text=stream_text, on_logprobs=logprobs.extend)

    def _build_prompt(self) -> Prompt:
        pictures: dict[Upload, tuple[Picture, ...]] = {}
        picture_count = 0
        for upload in chain(*(message.uploads for message in self._messages)):
            if upload not in pictures:
                pictures[upload] = self._state.image_cache.read_pictures(upload)
                check_total_pixels(chain(*pictures.values()), self._state.settings.max_pixels)
            if (picture_count := picture_count + len(pictures[upload])) > _MAX_PICTURES:
                raise InputError(f"the messages have more than {_MAX_PICTURES} images and pages")
        messages: list[Message] = []
        for message, calls in zip(self._messages, self._calls, strict=True):
            parts = _convert_parts(message, pictures)
            if calls:
                # In the responses API, a turn's text and each of its calls are separate items.
                is_continued = message.role != "assistant" and messages and messages[-1].role == "assistant"
                turn = messages.pop() if is_continued else Message("assistant", parts)
                messages.append(
                    Message("assistant", tuple(filter(None, turn.parts)), None, turn.tool_calls + calls)
                )
            elif not message.uploads and _answers_last_call(message, messages):
                messages.append(Message("tool", parts, tool_call_id=message.tool_call_id or ""))
            elif message.role in ("system", "assistant"):
                messages.append(Message("system" if message.role == "system" else "assistant", parts))
            elif message.role != "tool" or message.text or message.uploads:
                messages.append(Message("user", parts))  # Any other tool result is a user turn too.
        return Prompt(messages, verbatim=True, tools=self._tools.definitions)


def _answers_last_call(message: ChatMessage, previous_messages: list[Message]) -> bool:
    """Some templates omit or reject a result that does not follow its call, or that has an image."""
    turn = next((each for each in reversed(previous_messages) if each.role != "tool"), None)
    return turn is not None and any(call.id == message.tool_call_id for call in turn.tool_calls)


def _convert_parts(message: ChatMessage, pictures: dict[Upload, tuple[Picture, ...]]) -> Parts:
    parts: list[str | View] = []
    for part in message.parts:
        parts += [part] if isinstance(part, str) else [View.of(each, "native") for each in pictures[part]]
    return tuple(parts)
