"""The regular expression that holds a local model's turn to the format and to the tools' schemas."""

from collections.abc import Iterable
from itertools import permutations

from vabs_fast.agent.tools import TOOLS, Tool
from vabs_fast.parsing.question import LETTERS

# Each of these ends a part of the pattern in which the model writes freely.
CLOSERS = ("</think>", "</answer>")

_TEXT = r"(?:[^<]|<+[^</ta])*<*"  # This text has no tag in it, and can end anywhere.


def build_turn_pattern(images: int, has_video: bool, options: int, may_call: bool, may_answer: bool) -> str:
    """It admits every spelling of every tool, so that it does not hinder a trained model."""
    endings = []
    if may_answer:
        answer = f"[{LETTERS[:options]}]" if options else rf"[^<\s\x00-\x1f]{_TEXT}"
        endings.append(rf"<answer>[ \n]?{answer}[ \n]?</answer>")
    if may_call:
        tools = (tool for tool in TOOLS.values() if has_video or not tool.is_for_video)
        call = _join_alternatives(_build_call_pattern(tool, images) for tool in tools)
        endings.append(rf"<tool_call>\n?{call}\n?</tool_call>")
    return rf"[ \n]?<think>{_TEXT}</think>[ \n]{{0,2}}{_join_alternatives(endings)}"


def _build_call_pattern(tool: Tool, images: int) -> str:
    fields = [f'"{_join_alternatives(each.names)}": {each.type.pattern(images)}' for each in tool.arguments]
    arguments = rf"\{{{_join_alternatives(map(', '.join, permutations(fields)))}\}}"
    return rf'\{{"name": "{_join_alternatives(tool.names)}", "arguments": (?:{arguments}|\[{arguments}\])\}}'


def _join_alternatives(patterns: Iterable[str]) -> str:
    return f"(?:{'|'.join(patterns)})"
