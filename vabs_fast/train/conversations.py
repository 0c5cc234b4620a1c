"""Agent episodes as ShareGPT records, the form in which AdaTooler-V's cold-start data is published."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from vabs_fast.agent.protocols import keeps_size
from vabs_fast.backends.base import Generation, Message, Parts, Prompt, TokenBudget, View, build_prompt
from vabs_fast.backends.escaping import escape_controls
from vabs_fast.errors import InputError
from vabs_fast.evaluate.records import locate_errors
from vabs_fast.train.sets import SetWriter, read_records, require_image
from vabs_fast.train.student import Student

_STORED_ROLES = {"system": "system", "user": "human", "assistant": "gpt"}
_IMAGE = "<image>"
_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user", "observation", "tool"), "human"),
    **dict.fromkeys(("gpt", "assistant"), "gpt"),
}


class Conversation(NamedTuple):
    location: str
    system: str
    texts: list[str]  # The user's and the model's texts alternate.
    images: list[Path]
    budgets: list[TokenBudget] | None

    def prompt(self, student: Student) -> Prompt:
        """If the record has no budgets, each image gets the one that the agent would give it."""
        views = [View.of(image) for image in self.images]
        native = views and keeps_size(views[0], student.get_resolution)
        budgets: list[TokenBudget] = self.budgets or ["native" if native else None] * len(views)
        waiting = (view._replace(budget=budget) for view, budget in zip(views, budgets, strict=True))

        def parts(text: str) -> Parts:
            first, *rest = text.split(_IMAGE)
            return tuple(filter(None, [first, *(part for piece in rest for part in (next(waiting), piece))]))

        prompt = build_prompt(self.system, parts(self.texts[0]))
        later = [
            Message("user", parts(text)) if index % 2 else Generation(text).to_message()
            for index, text in enumerate(self.texts[1:])
        ]
        return prompt.add_messages(*later)


def read_conversations(path: Path) -> Iterator[Conversation]:
    is_empty = True
    for location, record in read_records(path):
        with locate_errors(location):
            conversation, is_empty = _parse_conversation(location, record, path.parent), False
        yield conversation
    if is_empty:
        raise InputError(f"{path} has no conversations")


def _parse_conversation(location: str, record: dict[str, Any], directory: Path) -> Conversation:
    roles, texts = [], []
    for message in record["messages" if "messages" in record else "conversations"]:
        role, text = (
            (message["role"], message["content"])
            if "role" in message
            else (message["from"], message["value"])
        )
        if role not in _ROLES or not isinstance(text, str) or not text.strip():
            raise ValueError(f"a turn needs text, and one of the roles {', '.join(_ROLES)}")
        roles.append(_ROLES[role])
        texts.append(text)
    system = record.get("system") or ""
    if roles[:1] == ["system"]:
        system, roles = texts.pop(0), roles[1:]
    if not roles or roles != ["human", "gpt"] * (len(roles) // 2):
        raise ValueError("its turns must go from the user to the model and back, and end with the model")
    if record.get("videos") or record.get("video"):
        raise ValueError("it has a video: give its frames as images")
    names, budgets = record.get("images") or [], record.get("budgets")
    images = [require_image(directory, name) for name in ([names] if isinstance(names, str) else names)]
    if (places := sum(text.count(_IMAGE) for text in texts[::2])) != len(images):
        raise ValueError(f"it has {len(images)} images, and {places} places marked {_IMAGE} for them")
    if budgets is not None and (len(budgets) != places or not all(map(_is_budget, budgets))):
        raise ValueError('its budgets must give each image a number of tokens, "native" or null')
    return Conversation(location, system.strip(), texts, images, budgets)


def _is_budget(value: Any) -> bool:
    return value in (None, "native") or int(value) == value > 0


def serialize_prompt(prompt: Prompt, writer: SetWriter) -> dict[str, Any]:
    views: list[View] = []

    def text(parts: Parts) -> str:
        views.extend(part for part in parts if isinstance(part, View))
        # Where a user has typed the mark, it must not stand for an image.
        return "".join(
            escape_controls(p, re.compile(_IMAGE)) if isinstance(p, str) else _IMAGE for p in parts
        )

    turns = [
        (_STORED_ROLES[each.role], text(each.parts) if each.role == "user" else each.text)
        for each in prompt.messages
    ]
    record: dict[str, Any] = {
        "conversations": [{"from": role, "value": value} for role, value in turns if value],
        "images": [writer.write_image(view.to_pil()) for view in views],
    }
    if any(view.budget for view in views):
        record["budgets"] = [view.budget for view in views]
    return record
