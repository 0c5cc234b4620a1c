"""Formats a completion for each of OpenAI's two APIs, as a response body or as a stream's events."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

from vabs_fast.backends.base import TokenLogprob, ToolCall
from vabs_fast.server.handler import Json, build_error_body

_MIN_LOGPROB = -9999.0  # OpenAI's substitute for minus infinity, which JSON cannot represent

type Logprobs = Sequence[TokenLogprob] | None
"""None if the request did not ask for them."""


class Choice(NamedTuple):
    text: str
    is_truncated: bool
    logprobs: Logprobs = None
    tool_calls: Sequence[ToolCall] = ()

    @property
    def finish_reason(self) -> str:
        return "length" if self.is_truncated else "tool_calls" if self.tool_calls else "stop"


class Completion(NamedTuple):
    choices: Sequence[Choice]
    prompt_token_count: int  # for a search, all computed tokens except the answer's
    token_count: int  # of all choices
    vabs: Json | None = None  # the fields of a search's result


class Formatter(ABC):
    """Formats the response to one request."""

    supports_progress = False

    def __init__(self, model_name: str, choice_count: int) -> None:
        self._model_name, self._choice_indices = model_name, range(choice_count)
        self._id, self._created = uuid.uuid4().hex, int(time.time())

    @abstractmethod
    def format_response(self, completion: Completion) -> Json: ...

    @abstractmethod
    def format_start(self, vabs: Json | None) -> list[Json]: ...

    @abstractmethod
    def format_delta(self, index: int, text: str, logprobs: Logprobs) -> Json: ...

    @abstractmethod
    def format_end(self, completion: Completion) -> list[Json]: ...

    def format_progress(self, vabs: Json) -> list[Json]:
        """Return the events that report the search, if this API `supports_progress`."""
        return []

    def format_error(self, status: int, message: str) -> Json:
        return build_error_body(status, message)


class ChatFormatter(Formatter):
    supports_progress = True

    def __init__(self, model_name: str, choice_count: int, include_usage: bool) -> None:
        super().__init__(model_name, choice_count)
        self._include_usage = include_usage

    def format_response(self, completion: Completion) -> Json:
        choices = [
            _build_choice(index, each.logprobs, each, message=self._build_message(each))
            for index, each in enumerate(completion.choices)
        ]
        usage = self._format_usage(completion)
        return self._build_object("chat.completion", choices, usage=usage, vabs=completion.vabs)

    def format_start(self, vabs: Json | None) -> list[Json]:
        delta = {"role": "assistant", "content": ""}
        return [
            self._build_chunk(_build_choice(index, delta=delta), vabs=vabs) for index in self._choice_indices
        ]

    def format_delta(self, index: int, text: str, logprobs: Logprobs) -> Json:
        return self._build_chunk(_build_choice(index, logprobs, delta={"content": text}))

    def format_progress(self, vabs: Json) -> list[Json]:
        return [self._build_chunk(_build_choice(0, delta={}), vabs=vabs)]

    def format_end(self, completion: Completion) -> list[Json]:
        chunks = [
            self._build_chunk(
                _build_choice(index, delta={"tool_calls": [{"index": call_index} | _format_call(call)]})
            )
            for index, choice in enumerate(completion.choices)
            for call_index, call in enumerate(choice.tool_calls)
        ]
        chunks += [
            self._build_chunk(_build_choice(index, finished=choice, delta={}), vabs=completion.vabs)
            for index, choice in enumerate(completion.choices)
        ]
        if self._include_usage:
            chunks.append(self._build_chunk(usage=self._format_usage(completion)))
        return chunks

    def _build_chunk(self, *choices: Json, **fields: Any) -> Json:
        return self._build_object("chat.completion.chunk", choices, **fields)

    def _build_object(self, object_type: str, choices: Sequence[Json], **fields: Any) -> Json:
        header = {"id": f"chatcmpl-{self._id}", "created": self._created, "model": self._model_name}
        return {**header, "object": object_type, "choices": choices, **fields}

    @staticmethod
    def _build_message(choice: Choice) -> Json:
        if not choice.tool_calls:
            return {"role": "assistant", "content": choice.text}
        calls = list(map(_format_call, choice.tool_calls))
        return {"role": "assistant", "content": choice.text or None, "tool_calls": calls}

    @staticmethod
    def _format_usage(completion: Completion) -> Json:
        return {
            "prompt_tokens": completion.prompt_token_count,
            "completion_tokens": completion.token_count,
            "total_tokens": completion.prompt_token_count + completion.token_count,
        }


class ResponsesFormatter(Formatter):
    """Each choice is one output item: a message with one content part. Each tool call is a further item."""

    def __init__(self, model_name: str, choice_count: int) -> None:
        super().__init__(model_name, choice_count)
        self._sequence_numbers = count()

    def format_response(self, completion: Completion, keeps_empty_messages: bool = False) -> Json:
        """A stream has announced each message before it is known whether the reply has only calls."""
        messages = [
            self._build_message(index, choice)
            for index, choice in enumerate(completion.choices)
            if choice.text or not choice.tool_calls or keeps_empty_messages
        ]
        calls = [_build_call_item(call) for choice in completion.choices for call in choice.tool_calls]
        is_truncated = any(choice.is_truncated for choice in completion.choices)
        usage = {
            "input_tokens": completion.prompt_token_count,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": completion.token_count,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": completion.prompt_token_count + completion.token_count,
        }
        return self._build_response("incomplete" if is_truncated else "completed") | {
            "output": messages + calls,
            "incomplete_details": {"reason": "max_output_tokens"} if is_truncated else None,
            "usage": usage,
            "vabs": completion.vabs,
        }

    def format_start(self, vabs: Json | None) -> list[Json]:
        response = self._build_response("in_progress")
        events = [
            self._build_event(f"response.{name}", response=response) for name in ("created", "in_progress")
        ]
        for index in self._choice_indices:
            item = self._build_message(index, None)
            events += [
                self._build_event("response.output_item.added", output_index=index, item=item),
                self._build_part_event("content_part.added", index, part=_build_part(Choice("", False))),
            ]
        return events

    def format_delta(self, index: int, text: str, logprobs: Logprobs) -> Json:
        return self._build_part_event(
            "output_text.delta", index, delta=text, logprobs=_format_logprobs(logprobs)
        )

    def format_end(self, completion: Completion) -> list[Json]:
        response, events = self.format_response(completion, keeps_empty_messages=True), []
        for index, item in enumerate(response["output"]):
            if item["type"] == "function_call":
                events += self._build_call_events(index, item)
                continue
            (part,) = item["content"]
            events += [
                self._build_part_event(
                    "output_text.done", index, text=part["text"], logprobs=part["logprobs"]
                ),
                self._build_part_event("content_part.done", index, part=part),
                self._build_event("response.output_item.done", output_index=index, item=item),
            ]
        return [*events, self._build_event(f"response.{response['status']}", response=response)]

    def format_error(self, status: int, message: str) -> Json:
        """The API documents the flat fields, and the official client raises on the nested `error`."""
        event = self._build_event("error", code=None, message=message, param=None)
        return event | build_error_body(status, message)

    def _build_event(self, event_type: str, **fields: Any) -> Json:
        return {"type": event_type, "sequence_number": next(self._sequence_numbers), **fields}

    def _build_call_events(self, index: int, item: Json) -> list[Json]:
        started, arguments = item | {"status": "in_progress", "arguments": ""}, item["arguments"]
        events = {
            "output_item.added": {"item": started},
            "function_call_arguments.delta": {"item_id": item["id"], "delta": arguments},
            "function_call_arguments.done": {
                "item_id": item["id"],
                "name": item["name"],
                "arguments": arguments,
            },
            "output_item.done": {"item": item},
        }
        return [
            self._build_event(f"response.{name}", output_index=index, **fields)
            for name, fields in events.items()
        ]

    def _build_part_event(self, name: str, index: int, **fields: Any) -> Json:
        location = {"item_id": self._get_item_id(index), "output_index": index, "content_index": 0}
        return self._build_event(f"response.{name}", **location, **fields)

    def _get_item_id(self, index: int) -> str:
        return f"msg_{self._id}_{index}"

    def _build_response(self, status: str) -> Json:
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self._model_name,
            "status": status,
            "error": None,
            "output": [],
            "tools": [],
            "tool_choice": "none",
            "parallel_tool_calls": False,
        }

    def _build_message(self, index: int, choice: Choice | None) -> Json:
        """`choice` is None until the message is finished."""
        message = {"id": self._get_item_id(index), "type": "message", "role": "assistant"}
        if choice is None:
            return message | {"status": "in_progress", "content": []}
        status = "incomplete" if choice.is_truncated else "completed"
        return message | {"status": status, "content": [_build_part(choice)]}


def _build_choice(
    index: int, logprobs: Logprobs = None, finished: Choice | None = None, **fields: Any
) -> Json:
    return {
        "index": index,
        **fields,
        "logprobs": None if logprobs is None else {"content": _format_logprobs(logprobs), "refusal": None},
        "finish_reason": finished and finished.finish_reason,
    }


def _format_call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _build_call_item(call: ToolCall) -> Json:
    fields = {"id": f"fc_{call.id}", "call_id": call.id, "name": call.name, "arguments": call.arguments}
    return {"type": "function_call", "status": "completed"} | fields


def _build_part(choice: Choice) -> Json:
    logprobs = _format_logprobs(choice.logprobs)
    return {"type": "output_text", "text": choice.text, "annotations": [], "logprobs": logprobs}


def _format_logprobs(logprobs: Logprobs) -> list[Json]:
    def format_token(entry: TokenLogprob) -> Json:
        return {"token": entry.token, "logprob": max(entry.logprob, _MIN_LOGPROB), "bytes": list(entry.data)}

    return [
        format_token(entry) | {"top_logprobs": list(map(format_token, entry.top_logprobs))}
        for entry in logprobs or ()
    ]
