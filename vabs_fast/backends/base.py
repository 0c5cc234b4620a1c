"""The interface between pipelines and models."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Protocol, cast, runtime_checkable

import torch
from PIL import Image
from torch import Tensor

from vabs_fast.errors import ModelError
from vabs_fast.media import Box, ImageSource, Picture, read_image
from vabs_fast.media.geometry import rotate_box
from vabs_fast.utils.profiling import Usage

UNLIMITED_TOKENS = 2**31 - 1
"""As `max_tokens`, it leaves only the limit of the context length."""

type TokenBudget = int | Literal["native"] | None
"""The maximum visual tokens of a view: a number, the model's own limit, or its architecture's default."""

type TextCallback = Callable[[str], None]
"""Receives the whole text generated so far. It may raise to abort the generation."""

type AttentionHead = tuple[int, int]
"""A decoder layer's index, and a query head's index in it."""


class View(NamedTuple):
    """A region of a picture as a model input. Equal views share cached features, keys and values."""

    picture: Picture
    box: Box
    budget: TokenBudget = None
    # If True, a tiling's thumbnail is the view at the default budget, whose features may be cached.
    reuses_overview: bool = False

    @property
    def size(self) -> tuple[int, int]:
        x0, y0, x1, y1 = self.box
        return x1 - x0, y1 - y0

    @classmethod
    def of(cls, image: ImageSource, budget: TokenBudget = None) -> "View":
        """Return a view of the whole image."""
        picture = read_image(image)
        return cls(picture, picture.box, budget)

    def rotate(self, quarter_turns: int) -> "View":
        """Return the same region of a copy of the picture that is rotated counterclockwise."""
        picture = read_image(self.picture.pixels.rot90(quarter_turns).contiguous())
        return self._replace(picture=picture, box=rotate_box(self.box, quarter_turns, self.picture.size))

    def fit_to_budget(self) -> tuple[int, int]:
        """Return the input size for an unknown model, assuming 32x32 pixels per token, as in Qwen3-VL."""
        width, height = self.size
        tokens = math.inf if isinstance(self.budget, str) else self.budget or 1024
        scale = min(1, math.sqrt(tokens * 32 * 32 / (width * height)))
        return max(1, round(width * scale)), max(1, round(height * scale))

    def to_pil(self, size: tuple[int, int] | None = None) -> Image.Image:
        return self.picture.to_pil(self.box, size)


type Parts = tuple[str | View, ...]


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object
    id: str = ""

    @classmethod
    def from_function(cls, function: Any) -> "ToolCall":
        """Convert a generated `{"name": ..., "arguments": {...}}`, or raise ValueError."""
        match {"arguments": {}} | function if isinstance(function, dict) else None:
            case {"name": str(name), "arguments": dict(arguments)}:
                return cls(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
        raise ValueError("a tool call must have a string as name and an object as arguments")


class Message(NamedTuple):
    """One turn of a conversation."""

    role: Literal["system", "user", "assistant", "tool"]
    parts: Parts
    # Set by `Generation.to_message`. Such a turn bypasses the chat template, which might rewrite it, so that
    # each prompt of a conversation is a prefix of the next. If it is empty, the text is tokenized.
    token_ids: tuple[int, ...] | None = None
    # These, and the role "tool", require a verbatim prompt and a backend with a `tool_call_parser`.
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))


@dataclass(frozen=True, init=False)
class Prompt:
    """A conversation for the model to continue. Its text is never parsed as control tokens."""

    messages: tuple[Message, ...]
    reply_prefix: str  # the start of the model's reply; it is trusted, and may hold control tokens
    # If True, the chat template gets the texts themselves and its own defaults, such as for thinking.
    verbatim: bool
    tools: tuple[str, ...]  # for a verbatim prompt: each tool's definition in OpenAI's format, as JSON
    disables_thinking: bool  # for a verbatim prompt: overrides the chat template's default

    def __init__(
        self,
        messages: Sequence[Message] | Sequence[str | View],
        reply_prefix: str = "",
        verbatim: bool = False,
        tools: tuple[str, ...] = (),
        disables_thinking: bool = False,
    ) -> None:
        """A sequence of texts and views stands for one user message."""
        if not (messages and isinstance(messages[0], Message)):
            messages = [Message("user", cast(Parts, tuple(messages)))]
        vars(self).update(messages=tuple(messages), reply_prefix=reply_prefix, verbatim=verbatim)
        vars(self).update(tools=tools, disables_thinking=disables_thinking)

    @property
    def parts(self) -> Parts:
        """The texts and views of all messages, in order."""
        return tuple(part for message in self.messages for part in message.parts)

    def add_messages(self, *messages: Message) -> "Prompt":
        """Return a copy that ends with `messages`."""
        return replace(self, messages=(*self.messages, *messages))


def build_prompt(system_text: str, user_parts: Parts) -> Prompt:
    """Return a prompt of one user message, after a system message unless `system_text` is empty."""
    system = [Message("system", (system_text,))] if system_text else []
    return Prompt([*system, Message("user", user_parts)])


class TokenLogprob(NamedTuple):
    """A token's log-probability under the model, before penalties, temperature and any grammar."""

    token: str  # its text, or a special token's name
    logprob: float
    data: bytes  # its part of the reply's UTF-8, which may be a partial character; empty for a special token
    top_logprobs: tuple["TokenLogprob", ...] = ()  # the most probable tokens at its position, in order


class SamplingParams(NamedTuple):
    """How one reply is generated."""

    max_tokens: int  # completing a `pattern` may take a few more
    stop: tuple[str, ...] = ()
    include_stop: bool = False  # whether the text keeps the stop string that ended it
    temperature: float = 0
    seed: int = 0
    pattern: str | None = None  # a regular expression that a local model's reply must match
    closers: tuple[str, ...] = ()  # each ends a free-text section of `pattern` when the model stops in it
    schema: str | None = None  # a JSON Schema, as JSON; `max_tokens` may truncate the reply
    allow_thinking: bool = False  # if False, a reasoning model's think block is closed or removed
    on_text: TextCallback | None = None
    top_p: float = 1
    # If True, the text is not stripped and may be empty, and a schema never overruns `max_tokens`.
    verbatim: bool = False
    top_logprobs: int | None = None  # unless None, `token_logprobs` is filled, with this many alternatives
    on_logprobs: Callable[[Sequence[TokenLogprob]], None] | None = None  # gets new entries before `on_text`
    # Texts that the reply may copy, the most likely last. They only speed up greedy decoding.
    predictions: tuple[str, ...] = ()
    top_k: int = 0  # 0 keeps every token
    min_p: float = 0  # relative to the most probable token
    logit_bias: tuple[tuple[int, float], ...] = ()  # pairs of a token id and an offset
    repetition_penalty: float = 1  # scales the logits of the tokens in the prompt or the reply
    frequency_penalty: float = 0  # subtracted for each occurrence of a token in the reply
    presence_penalty: float = 0  # subtracted once for a token in the reply
    kept_special_ids: frozenset[int] = frozenset()  # the special tokens that the text includes

    @property
    def has_penalties(self) -> bool:
        """Whether a token's logit depends on the earlier tokens."""
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)

    @property
    def truncates_distribution(self) -> bool:
        return bool(self.temperature and (self.top_p < 1 or self.top_k or self.min_p))

    def trim_text(self, text: str, include_stop: bool = False) -> str:
        """Return `text` up to the first stop string."""
        return truncate_at_stop(text, self.stop, include_stop, strip=not self.verbatim)


class Generation(NamedTuple):
    """One generated reply."""

    text: str
    finish_reason: Literal["stop", "length"] = "stop"
    prompt_token_count: int = 0  # including cached tokens
    token_count: int = 0  # excluding the end-of-sequence token
    token_ids: tuple[int, ...] = ()  # empty for an endpoint
    tokens: tuple[str, ...] = ()  # each token's text; empty if the backend gives no log-probabilities
    logprobs: tuple[float, ...] = ()  # one for each of `tokens`; 0 where a grammar forced the token
    token_logprobs: tuple[TokenLogprob, ...] = ()  # see `SamplingParams.top_logprobs`

    def to_message(self) -> Message:
        return Message("assistant", (self.text,), self.token_ids)


class ScoringRule(NamedTuple):
    """How the next token's distribution is reduced to one score."""

    reduction: Literal["log_odds", "positive", "sum_logs"]
    positive: tuple[str, ...]
    negative: tuple[str, ...]


class Backend(Protocol):
    """A model. Every method is thread-safe."""

    @property
    def usage(self) -> Usage: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def supports_reply_prefix(self) -> bool:
        """Whether the model continues `Prompt.reply_prefix` as its own text."""

    @property
    def box_scale(self) -> int | None:
        """The length of an image's side in the model's box coordinates, or None if they are pixels."""

    def describe(self) -> str:
        """Return the model's name, device and dtype in one line."""

    def get_resolution(self, view: View) -> tuple[int, int]:
        """Return the width and height to which `view` is resized for the model."""

    def score(self, prompts: Sequence[Prompt], rule: ScoringRule) -> Tensor:
        """Return one float32 score for each prompt, on the device."""

    def score_choices(self, prompts: Sequence[Prompt], choices: Sequence[str]) -> list[list[float]]:
        """Return each prompt's next-token distribution, normalized over `choices`."""

    def generate(
        self, prompts: Sequence[Prompt], sampling_params: Sequence[SamplingParams]
    ) -> list[Generation]:
        """Generate a reply to each prompt with its entry of `sampling_params`, as one batch."""

    def count_remaining_tokens(self, prompt: Prompt) -> float:
        """Return the context length left after `prompt`, or infinity if it is unknown."""

    def clear_cache(self) -> None: ...


@runtime_checkable
class InspectableBackend(Backend, Protocol):
    """A local model, which also exposes its attention."""

    @property
    def heads(self) -> Sequence[AttentionHead]:
        """The heads that `score_with_attention` can read. Empty if visual tokens have no known grid."""

    @property
    def fingerprint(self) -> str:
        """A digest of the weights, independent of their source and dtype."""

    def score_with_attention(
        self,
        prompts: Sequence[Prompt],
        phrases: Sequence[str],
        heads: Sequence[AttentionHead],
        rule: ScoringRule,
    ) -> tuple[Tensor, list[Tensor]]:
        """Return `score`'s result, and the (heads, rows, columns) attention on each prompt's last view.

        The queries are the tokens of the prompt's phrase, or its last token if the phrase is empty.
        """


class NamedBackend(Backend, Protocol):
    """Every backend that `load` returns."""

    @property
    def name(self) -> str:
        """The checkpoint's hub name or directory, or the endpoint's model name."""


def generate_one(backend: Backend, prompt: Prompt, sampling_params: SamplingParams) -> Generation:
    (generation,) = backend.generate([prompt], [sampling_params])
    return generation


def require_finite(values: Iterable[float]) -> None:
    """Check scores on the host. Checking them on the device would force a synchronization."""
    if not all(map(math.isfinite, values)):
        raise ModelError(
            "the model's logits are NaN or infinite: check its weights, or load it with dtype float32"
        )


def truncate_at_stop(text: str, stop: Iterable[str], include_stop: bool = False, strip: bool = True) -> str:
    """Return `text` up to the first stop string, and with `strip`, without surrounding whitespace."""
    kept_pieces = 2 if include_stop else 1
    candidates = ("".join(text.partition(string)[:kept_pieces]) for string in stop if string)
    text = min(candidates, key=len, default=text)
    return text.strip() if strip else text
