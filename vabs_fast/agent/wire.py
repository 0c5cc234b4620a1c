"""Reads and writes the text of the model's turns. It imports no torch, since the rewards use it."""

import json
import re
from typing import Any, NamedTuple

# A turn stops only after a call's JSON, because Qwen3-VL-Instruct may wrap its thought in <tool_call> too.
STOPS = (*(f"}}{space}</tool_call>" for space in ("", " ", "\n")), "</answer>")
_MAX_CALL_CHARACTERS = 10_000

# An action is an answer, or a <tool_call> that holds code or nothing. One that holds prose is a thought.
_ACTION = re.compile(r"<answer>|<tool_call>(?=\s*+(?:[{\[`]|<function|[\w.]++\(|(?:</tool_call>\s*+)?\Z))")
_OPENING_TAG = re.compile(r"\s*+<(\w++)>")
_TAG = re.compile(r"</?(?:think|tool_call|answer)>")


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class CallError(Exception):
    """A call could not be run. The message goes back to the model."""


class TurnReading(NamedTuple):
    """The parts of one turn."""

    thought: str
    call: str | None  # This is the call's text, as it was written.
    answer: str  # If the turn has no answer tags, this is all that follows the thought.
    well_formed: bool  # The turn ends with its only call or answer, and that is closed and not empty.


def read_turn(text: str) -> TurnReading:
    """The thought is what precedes the call or the answer. It may be in any tags, or in none."""
    tag, thought_end = _find_thought(text)
    # A call or an answer that is only talked about inside the thought is not made.
    action = _ACTION.search(text, thought_end)
    thought = text[: action.start() if action else thought_end]
    if tag:
        thought = re.sub(f"</?{tag}>", "", thought)
    if action is None:
        return TurnReading(thought.strip(), None, _TAG.sub("", text[thought_end:]).strip(), False)
    content, closing, after = text[action.end() :].partition(action[0].replace("<", "</"))
    content = content.strip()
    is_only_action = len(_ACTION.findall(text)) == 1
    well_formed = bool(content and closing and is_only_action) and not (after.strip() or _TAG.search(content))
    if action[0] == "<answer>":
        return TurnReading(thought.strip(), None, content, well_formed)
    return TurnReading(thought.strip(), content, "", well_formed)


def _find_thought(text: str) -> tuple[str | None, int]:
    """Returns the name of the thought's tag, and the index after the text that is surely thought."""
    if "</think>" in text:
        return "think", text.index("</think>") + len("</think>")
    opening = _OPENING_TAG.match(text)
    if opening is None or _ACTION.match(text, opening.start(1) - 1):
        return None, 0
    tag, closing = opening[1], f"</{opening[1]}>"
    if tag == "think":  # It was cut off before it was closed.
        return tag, len(text)
    if tag == "tool_call":  # It may be left open, and a closing tag is then that of a real call.
        action = _ACTION.search(text)
        end = action.start() if action else len(text)
        return tag, text.index(closing) + len(closing) if closing in text[:end] else end
    return (tag, text.index(closing) + len(closing)) if closing in text else (None, 0)


def read_call(text: str) -> Call:
    try:
        call = json.loads(text) if len(text) <= _MAX_CALL_CHARACTERS else None
    except (ValueError, RecursionError):
        call = None
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise CallError('a call must be one JSON object with "name" and "arguments"')
    arguments = call.get("arguments")
    if isinstance(arguments, list) and len(arguments) == 1:
        (arguments,) = arguments
    if not isinstance(arguments, dict):
        raise CallError('"arguments" must be a JSON object')
    return Call(call["name"], arguments)


def write_turn(thought: str, action: Call | str) -> str:
    if isinstance(action, Call):
        return f"<think>{thought}</think>\n<tool_call>{json.dumps(action._asdict())}</tool_call>"
    return f"<think>{thought}</think>\n<answer>{action}</answer>"
