"""Converts a prompt to a processor's inputs: whole, or as segments that other prompts can share.

A tokenizer encodes the text between two added tokens independently. So a prompt that is split just after an
added token, such as the one that closes an image, has the same tokens as the whole.
"""

import math
from collections.abc import Hashable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from PIL import Image

from vabs_fast.backends.base import Message, Prompt, View
from vabs_fast.backends.escaping import ZERO_WIDTH_SPACE, escape_controls
from vabs_fast.engine.chat_template import (
    OMITTED_IMAGE_MESSAGE,
    TemplateMessage,
    VerbatimRenderer,
    format_reply,
    render_after_reply,
    render_messages,
)
from vabs_fast.errors import InputError
from vabs_fast.utils.profiling import time_stage

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_MAX_ASPECT = 150  # Qwen's processors refuse images that are 200 times as long as they are wide.

type Inputs = dict[str, Any]
"""The arguments of a model's forward pass, for a batch of one."""


class Segment(NamedTuple):
    """A part of a rendered prompt that ends with a view."""

    text: str
    views: tuple[View, ...]

    @property
    def view_keys(self) -> Hashable:
        """A cache key for the views. It holds no pixels, so that a cache keeps no picture alive."""
        return tuple((v.picture.size, v.picture.digest, v.box, get_input_size(v)) for v in self.views)


def get_input_size(view: View) -> tuple[int, int]:
    """Return the width and height at which `view` is passed to the processor."""
    width, height = view.fit_to_budget()
    min_side = math.ceil(max(width, height) / _MAX_ASPECT)
    return max(width, min_side), max(height, min_side)


class PromptProcessor:
    def __init__(self, processor: Any) -> None:
        self._processor, self._tokenizer = processor, processor.tokenizer
        self._added_ids = set(self._tokenizer.added_tokens_decoder)
        self._verbatim_renderer = VerbatimRenderer(processor, ZERO_WIDTH_SPACE)
        self._specials, self._controls = self._verbatim_renderer.specials, self._verbatim_renderer.controls
        with_image, without = (
            self._controls.findall(render_messages(processor, ("user", parts)))
            for parts in ([None, "?"], ["?"])
        )
        # The last control token that the chat template writes for an image, and for nothing else.
        self.image_end: str | None = next((t for t in reversed(with_image) if t not in without), None)

    def process_prompt(self, prompt: Prompt) -> Inputs:
        return self._process(self._render(prompt), get_views(prompt), is_start=True)

    def split(self, prompt: Prompt, by_view: bool) -> tuple[list[Segment], str]:
        """Return the segments, and the text after the last view. Unless `by_view`, there is at most one."""
        assert self.image_end
        *pieces, rest = self._render(prompt).split(self.image_end)
        texts, views = [piece + self.image_end for piece in pieces], get_views(prompt)
        if by_view or not views:
            return [Segment(text, (view,)) for text, view in zip(texts, views, strict=True)], rest
        return [Segment("".join(texts), views)], rest

    def process(self, segment: Segment, carry: str | None) -> tuple[Inputs, str]:
        """Return the inputs up to the segment's last added token, and the text that follows that token.

        That text is the next call's `carry`, because it may merge with what follows it. `carry` is None at
        the start of a prompt.
        """
        if carry is None:
            inputs, start = self._process(segment.text, segment.views, is_start=True), 0
        else:
            text = self._tokenizer.eos_token + carry + segment.text
            inputs = self._process(text, segment.views, is_start=False)
            start = inputs["input_ids"][0].tolist().index(self._tokenizer.eos_token_id) + 1
        ids = inputs["input_ids"][0].tolist()
        end = len(ids) - len(list(takewhile(lambda token: token not in self._added_ids, reversed(ids))))
        inputs.pop("attention_mask", None)  # Nothing is padded.
        for name in inputs.keys() & {"input_ids", *TOKEN_TYPES}:
            inputs[name] = inputs[name][:, start:end]
        return inputs, self._tokenizer.decode(ids[end:], clean_up_tokenization_spaces=False)

    def tokenize(self, text: str, carry: str | None) -> list[int]:
        """Tokenize the text after a prompt's last segment."""
        if carry is None:
            return self._tokenizer.encode(text, add_special_tokens=self._needs_bos(text))
        # A leading added token stops the tokenizer from treating this as the start of a text.
        return self._tokenizer.encode(self._tokenizer.eos_token + carry + text, add_special_tokens=False)[1:]

    def process_image(self, image: Image.Image) -> Inputs:
        """Return the inputs of a minimal prompt with `image`."""
        text = render_messages(self._processor, ("user", [None, "?"]))
        return dict(self._processor(text=[text], images=[[image]], return_tensors="pt"))

    def _render(self, prompt: Prompt) -> str:
        """Generated turns bypass the template, which might drop or repeat their think blocks."""
        reply_prefix = escape_controls(prompt.reply_prefix, self._specials)
        if prompt.verbatim:
            text = self._verbatim_renderer.render(prompt)
            if self.image_end and text.count(self.image_end) < len(get_views(prompt)):
                raise InputError(OMITTED_IMAGE_MESSAGE)
            return text + reply_prefix
        replies: list[str] = []
        groups: list[list[TemplateMessage]] = [[]]  # the messages before, between and after them
        for message in prompt.messages:
            if message.token_ids is None:
                groups[-1].append((message.role, self._escape_parts(message)))
            else:
                replies.append(escape_controls(message.text, self._specials))
                groups.append([])
        text = render_messages(self._processor, *groups[0])
        for reply, following in zip(replies, groups[1:], strict=True):
            text += format_reply(reply, text) + render_after_reply(self._processor, *following)
        return text + reply_prefix

    def _escape_parts(self, message: Message) -> list[str | None]:
        # Tags such as <think> stay tokens in a system message.
        controls = self._specials if message.role == "system" else self._controls
        return [escape_controls(part, controls) if isinstance(part, str) else None for part in message.parts]

    def _needs_bos(self, text: str) -> bool:
        """Return whether the chat template has omitted the BOS token."""
        return not (self._tokenizer.bos_token and text.startswith(self._tokenizer.bos_token))

    @time_stage("preprocessing")
    def _process(self, text: str, views: Sequence[View], is_start: bool) -> Inputs:
        images = [view.to_pil(get_input_size(view)) for view in views]
        inputs = self._processor(
            text=[text],
            images=[images] if images else None,
            add_special_tokens=is_start and self._needs_bos(text),
            padding=False,  # A tokenizer's padding is state that all threads share.
            return_tensors="pt",
        )
        return dict(inputs)


def count_tiles(inputs: Inputs, view_count: int) -> int:
    """Count the vision encoder's inputs. A model that packs all patches into one matrix has one per view."""
    shape = getattr(inputs.get("pixel_values"), "shape", ())
    return view_count if len(shape) < 3 else math.prod(shape[:-3] or shape[:1])


def get_views(prompt: Prompt) -> tuple[View, ...]:
    return tuple(part for part in prompt.parts if isinstance(part, View))
