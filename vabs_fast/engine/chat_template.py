"""Tokenizes prompts through the chat template, without parsing control tokens in users' text."""

import functools
import json
import re
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer

from vabs_fast.backends.base import Message, Prompt, ToolCall, View
from vabs_fast.backends.escaping import escape_controls
from vabs_fast.errors import InputError, ModelError

type Atom = int | View
"""A token id, or a view that stands for all of its tokens."""

# Private-use characters that mark where the template inserts a text and a generated reply.
_TEXT_PLACEHOLDER, _REPLY_PLACEHOLDER = "\ue000", "\ue001"
_SEPARATOR = "\uffff"  # a noncharacter that hides a special token's name until the template has been split
THINK_CLOSER = "\n</think>\n\n"
OMITTED_IMAGE_MESSAGE = "the model's chat template leaves out an image: put each in a user message"


type TemplateMessage = tuple[str, Sequence[str | None]]
"""A role and its parts, in which None is an image."""


def render_messages(processor: Any, *messages: TemplateMessage) -> str:
    """Apply the chat template, up to the start of the model's reply, with thinking disabled."""
    return _apply_template(processor, [_build_turn(role, parts) for role, parts in messages], True)


def _apply_template(processor: Any, chat: list[Any], disables_thinking: bool, **options: Any) -> str:
    if disables_thinking := disables_thinking and "enable_thinking" in str(processor.chat_template):
        options["enable_thinking"] = False
    text = processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False, **options)
    # The backend closes the block again unless the reply may think, as the agent's does.
    is_closed = disables_thinking and text.endswith("<think>\n" + THINK_CLOSER)
    return text.removesuffix(THINK_CLOSER) if is_closed else text


def _build_turn(role: str, parts: Sequence[str | None]) -> dict[str, Any]:
    content = [{"type": "image"} if part is None else {"type": "text", "text": part} for part in parts]
    return {"role": role, "content": content}


class VerbatimRenderer:
    """Renders the texts themselves, since a template may trim them or remove earlier thinking.

    `separator` is inserted into each special token that a text spells. Tags such as `<think>` stay tokens in
    a message, but not in a tool's definition, arguments or result.
    """

    def __init__(self, processor: Any, separator: str) -> None:
        self._processor, self._separator = processor, separator
        added = processor.tokenizer.added_tokens_decoder.values()
        self.specials = compile_token_pattern(token.content for token in added if token.special)
        self.controls = compile_token_pattern(
            token.content for token in added if token.special or token.content.startswith("<")
        )

    def render(self, prompt: Prompt) -> str:
        chat = list(map(self._convert_message, prompt.messages))
        options = {"tools": [self._escape_json(json.loads(t)) for t in prompt.tools]} if prompt.tools else {}
        try:
            return _apply_template(self._processor, chat, prompt.disables_thinking, **options)
        except (TemplateError, TypeError) as error:
            raise InputError(f"the model's chat template rejects these messages: {error}") from None

    def _convert_message(self, message: Message) -> dict[str, Any]:
        pattern = self.controls if message.role == "tool" else self.specials
        parts = [self._escape(part, pattern) if isinstance(part, str) else None for part in message.parts]
        texts = [part for part in parts if part]
        if any(pattern.search("".join(each)) for each in (texts, map(str.strip, texts))):
            # Adjacent texts would spell a token together.
            parts = [part and re.sub(r"(?=\S)", self._separator, part, count=1) for part in parts]
        turn = _build_turn(message.role, parts)
        if message.role == "tool":
            turn["tool_call_id"] = self._escape_json(message.tool_call_id)
            if None not in parts:  # Some templates accept only a string here.
                turn["content"] = "\n".join(filter(None, parts))
        if message.tool_calls:
            turn["tool_calls"] = [self._escape_json(_build_call(call)) for call in message.tool_calls]
        return turn

    def _escape(self, text: str, pattern: re.Pattern[str]) -> str:
        return escape_controls(text, pattern, self._separator)

    def _escape_json(self, value: Any) -> Any:
        if isinstance(value, dict):
            # A template may write ">" after a key, which would complete a token.
            return {self._escape_json(key + ">")[:-1]: self._escape_json(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._escape_json, value))
        return self._escape(value, self.controls) if isinstance(value, str) else value


def _build_call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.loads(call.arguments)}
    return {"id": call.id, "type": "function", "function": function}


def opens_think_block(opening: str) -> bool:
    """Return whether the generation prompt ends with `<think>`."""
    return opening.rstrip().endswith("<think>")


def format_reply(text: str, opening: str) -> str:
    """Return a generated reply as the text that followed the generation prompt `opening`."""
    text = text.removeprefix("<think>") if opens_think_block(opening) else text
    return text if opening[-1:].isspace() else " " + text


def get_end_token_ids(model: Any, processor: Any) -> frozenset[int]:
    """Return the end-of-sequence ids of the generation config, the tokenizer and the template."""
    tokenizer, configured_ids = processor.tokenizer, model.generation_config.eos_token_id
    end_ids = {*configured_ids} if isinstance(configured_ids, list) else {configured_ids}
    end_ids.add(tokenizer.eos_token_id)
    after = render_after_reply(processor, ("user", ["?"])).lstrip()
    added = tokenizer.added_tokens_decoder.items()
    end_ids.update(id for id, token in added if token.special and after.startswith(token.content))
    return frozenset(end_ids - {None})


def render_after_reply(processor: Any, *messages: TemplateMessage) -> str:
    """Return the template's text after an assistant turn's content, when `messages` follow it."""
    return render_messages(
        processor, ("user", ["?"]), ("assistant", [_REPLY_PLACEHOLDER]), *messages
    ).partition(_REPLY_PLACEHOLDER)[2]


def compile_token_pattern(tokens: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern for any of `tokens`, longest first. It is one group, so `split` keeps them."""
    return re.compile("(" + "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) + ")")


def build_plain_tokenizer(tokenizer: Any) -> Tokenizer:
    """Return `tokenizer` without its added tokens, so that no text encodes to a control token."""
    backend = tokenizer.backend_tokenizer
    plain = Tokenizer(backend.model)
    if backend.normalizer is not None:
        plain.normalizer = backend.normalizer
    plain.pre_tokenizer = backend.pre_tokenizer
    return plain


def get_spelling_token_ids(tokenizer: Any, words: Sequence[str]) -> list[int]:
    """Return the distinct ids of the single-token case and leading-space variants of `words`."""
    forms = [
        space + form
        for word in words
        # A lower-case option letter is usually an article.
        for form in ([word] if len(word) == 1 else [word, word.lower(), word.capitalize(), word.upper()])
        for space in ("", " ")
    ]
    encoded = tokenizer(forms, add_special_tokens=False).input_ids
    return sorted({ids[0] for ids in encoded if len(ids) == 1} - {tokenizer.unk_token_id})


def find_phrase(tokenizer: Any, phrase: str, tokens: Sequence[int]) -> list[int]:
    """Return the indices of the tokens of the first occurrence of `phrase`, or [] if there is none."""
    if not phrase or (start := tokenizer.decode(tokens).find(phrase)) < 0:
        return []
    # Decode whole prefixes, because a single token may be a partial character or lose its space.
    indices = range(len(tokens))
    first, last = (
        bisect_right(indices, character_index, key=lambda index: len(tokenizer.decode(tokens[: index + 1])))
        for character_index in (start, start + len(phrase) - 1)
    )
    return list(range(first, last + 1))


class ChatTemplate:
    """Tokenizes the template and the texts separately, so that no text becomes a control token."""

    def __init__(self, processor: Any, image_token_id: int) -> None:
        self._processor, self._image_token_id = processor, image_token_id
        self._controls: dict[str, int] = processor.tokenizer.get_added_vocab()
        self._pattern = compile_token_pattern([*self._controls, _TEXT_PLACEHOLDER])
        self._added_tokens = compile_token_pattern(self._controls)
        added = processor.tokenizer.added_tokens_decoder.values()
        self._verbatim_renderer = VerbatimRenderer(processor, _SEPARATOR)
        self._specials = self._verbatim_renderer.specials
        self._tags = compile_token_pattern(
            [_TEXT_PLACEHOLDER, *(token.content for token in added if not token.special)]
        )
        self._plain_tokenizer = build_plain_tokenizer(processor.tokenizer)
        self._template = functools.lru_cache(64)(self._split_template)
        self.opening = render_messages(processor, ("user", [""]))

    def _split_template(
        self, messages: tuple[TemplateMessage, ...], reply_prefix: str, is_first: bool
    ) -> list[str | int]:
        """Render `messages` as control token ids, the template's own text, and a slot for each user text.

        Unless `is_first`, the result starts after the last word of a preceding assistant turn.
        """
        text = (render_messages if is_first else render_after_reply)(
            self._processor, *messages
        ) + reply_prefix
        template = [self._controls.get(piece, piece) for piece in self._pattern.split(text) if piece]
        parts = [part for _, parts in messages for part in parts]
        if (template.count(self._image_token_id), template.count(_TEXT_PLACEHOLDER)) != (
            parts.count(None),
            parts.count(_TEXT_PLACEHOLDER),
        ):
            raise ModelError("the model's chat template leaves out an image or a text of the prompt")
        return template

    def encode(self, prompt: Prompt) -> list[Atom]:
        if prompt.verbatim:
            return self._encode_verbatim(prompt)
        return [atom for piece in self.encode_turns(prompt) for atom in piece]

    def _encode_verbatim(self, prompt: Prompt) -> list[Atom]:
        text = self._verbatim_renderer.render(prompt) + prompt.reply_prefix
        atoms: list[Atom] = []
        for piece in self._added_tokens.split(text):
            if piece in self._controls:
                atoms.append(self._controls[piece])
            else:
                atoms += self._plain_tokenizer.encode(
                    piece.replace(_SEPARATOR, ""), add_special_tokens=False
                ).ids
        views = deque(part for part in prompt.parts if isinstance(part, View))
        if atoms.count(self._image_token_id) != len(views):
            raise InputError(OMITTED_IMAGE_MESSAGE)
        return [views.popleft() if atom == self._image_token_id else atom for atom in atoms]

    def encode_turns(self, prompt: Prompt) -> list[list[Atom]]:
        """Return the input tokens and the generated tokens, alternately.

        Generated tokens are kept verbatim, so each prompt of a conversation is a prefix of the next.
        """
        generated: list[Message] = []
        groups: list[list[Message]] = [[]]  # the messages before, between and after the generated ones
        for message in prompt.messages:
            if message.token_ids is None:
                groups[-1].append(message)
            else:
                generated.append(message)
                groups.append([])
        turns = [self._encode_messages(groups[0], "" if generated else prompt.reply_prefix, is_first=True)]
        for message, following in zip(generated, groups[1:], strict=True):
            reply_prefix = prompt.reply_prefix if following is groups[-1] else ""
            end, *after = self._encode_messages(following or [Message("user", ("",))], reply_prefix)
            generated_ids: list[Atom] = list(message.token_ids or [*self._tokenize_reply(message.text), end])
            if generated_ids[-1] != end:  # The reply was truncated, so the next turn closes it.
                after.insert(0, end)
            turns += [generated_ids, after if following else []]
        return turns

    def _tokenize_reply(self, text: str) -> list[int]:
        """Tokenize a reply as the model would: `<think>` may be one token, but special tokens stay text."""
        tokens: list[int] = []
        for piece in self._tags.split(format_reply(text, self.opening)):
            if piece in self._controls and self._tags.fullmatch(piece):
                tokens.append(self._controls[piece])
            else:
                tokens += self._plain_tokenizer.encode(piece, add_special_tokens=False).ids
        return tokens

    def _build_template_message(self, message: Message) -> TemplateMessage:
        def convert_text(text: str) -> str:
            if message.role != "system":
                return _TEXT_PLACEHOLDER
            # It may come from a training set. Tags such as <think> stay tokens, and controls become text.
            return escape_controls(text.replace(_TEXT_PLACEHOLDER, ""), self._specials)

        return message.role, tuple(convert_text(p) if isinstance(p, str) else None for p in message.parts)

    def _encode_messages(
        self, messages: Sequence[Message], reply_prefix: str, is_first: bool = False
    ) -> list[Atom]:
        texts = (
            p for message in messages if message.role != "system" for p in message.parts if isinstance(p, str)
        )
        views = (part for message in messages for part in message.parts if isinstance(part, View))
        template = self._template(tuple(map(self._build_template_message, messages)), reply_prefix, is_first)
        atoms: list[Atom] = []
        # Text between two control tokens is tokenized as one run, as the stock tokenizer does.
        for is_text, run in groupby(template, lambda p: isinstance(p, str)):
            if is_text:
                text = "".join(next(texts) if piece == _TEXT_PLACEHOLDER else str(piece) for piece in run)
                atoms += self._plain_tokenizer.encode(text, add_special_tokens=False).ids
            else:
                atoms += [next(views) if piece == self._image_token_id else int(piece) for piece in run]
        return atoms
