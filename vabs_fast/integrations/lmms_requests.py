"""Converts lmms-eval's requests, in its chat and its simple form, to conversations."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from vabs_fast.errors import InputError
from vabs_fast.evaluate.readers.adatooler import remove_placeholders
from vabs_fast.media import Media, read_media
from vabs_fast.request import trim_video

type RawMessages = Sequence[Mapping[str, Any]]


class Attachment(NamedTuple):
    """An image or a video in a message. `start` and `end` limit a video, in seconds."""

    source: Any
    start: float | None = None
    end: float | None = None


class Turn(NamedTuple):
    role: Literal["system", "user", "assistant"]
    parts: tuple[str | Attachment, ...]

    @property
    def texts(self) -> list[str]:
        return [part for part in self.parts if isinstance(part, str)]


class Conversation(NamedTuple):
    turns: tuple[Turn, ...]

    @classmethod
    def parse(cls, messages: RawMessages) -> "Conversation":
        turns = (Turn(message["role"], _parse_content(message["content"])) for message in messages)
        return cls(tuple(turn for turn in turns if turn.parts or turn.role != "system"))

    @property
    def attachments(self) -> list[Attachment]:
        return [part for turn in self.turns for part in turn.parts if isinstance(part, Attachment)]

    @property
    def system_text(self) -> str:
        return "\n".join(text for turn in self.turns if turn.role == "system" for text in turn.texts)

    @property
    def question(self) -> str:
        """The text of the last user turn."""
        return next(("\n".join(turn.texts) for turn in reversed(self.turns) if turn.role == "user"), "")

    @property
    def is_single_question(self) -> bool:
        """Whether it has no earlier turns and no media between texts, which `Reasoner.ask` cannot express."""
        return [len(turn.texts) for turn in self.turns if turn.role != "system"] == [1]

    def read_media(self) -> Media:
        """Return the attachments of all turns, in order."""
        if not (attachments := self.attachments):
            return ()
        media = read_media([attachment.source for attachment in attachments])
        return trim_video(media, attachments[0].start, attachments[0].end)


def build_messages(visuals: Sequence[Any] | None, text: str) -> RawMessages:
    """Return the chat form of a simple request."""
    content = [{"type": "image", "url": visual} for visual in visuals or ()]
    return [{"role": "user", "content": [*content, {"type": "text", "text": text}]}]


def _parse_content(content: str | Sequence[Mapping[str, Any]]) -> tuple[str | Attachment, ...]:
    items = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return tuple(filter(None, map(_parse_item, items)))


def _parse_item(item: Mapping[str, Any]) -> str | Attachment:
    if item["type"] == "text":
        return remove_placeholders(item["text"])
    if item["type"] not in ("image", "video"):
        raise InputError(f"content of type {item['type']!r} is not supported")
    if isinstance(source := item["url"], Mapping):
        return Attachment(
            source.get("path") or source.get("url"), source.get("video_start"), source.get("video_end")
        )
    return Attachment(source, item.get("start_time"), item.get("end_time"))
