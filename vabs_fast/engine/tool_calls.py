"""Finds the tool calls in a reply, with transformers' response parser."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from vabs_fast.backends.base import Message, Prompt, ToolCall
from vabs_fast.engine.chat_template import VerbatimRenderer, opens_think_block
from vabs_fast.errors import InputError

_JSON_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
    type(None): "null",
}
# The `tool_calls` fields of response templates, for tokenizers that have no `response_template`.
_NAMED_CALL = {"function": {"name": "{name}", "arguments": "{content}"}}
_CALL_FORMATS: tuple[dict[str, Any], ...] = (
    {
        "open": "<tool_call>",
        "close": "</tool_call>",
        "content": "json",
        "transform": {"function": "{content}"},
    },
    {
        "open_pattern": r"<tool_call>\s*<function=(?P<name>[^<>\s]+)>",
        "close": "</tool_call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>[^<>]+)>\n?(?P<value>.*?)\n?</parameter>"},
        "transform": _NAMED_CALL,
    },
    {
        "open_pattern": r"<\|tool_call>call:(?P<name>[^{\s]+)(?=\{)",
        "close": "<tool_call|>",
        "content": "json",
        "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        "transform": _NAMED_CALL,
    },
)


class ToolCallParser:
    def __init__(self, call_format: dict[str, Any], tokenizer: Any, opens_thought: bool) -> None:
        """If `opens_thought`, the chat template may start the reply inside a think block."""
        self._opens_thought, self._is_xml = opens_thought, call_format.get("content") == "xml-inline"
        fields = {"tool_calls": {"repeats": True} | call_format}
        self._template = load_response_template({"start_anchor": "unused", "fields": fields})
        self._opening = self._template.fields["tool_calls"].open_re
        markup = repr(call_format).replace("\\", "")
        added = tokenizer.added_tokens_decoder.items()
        # The special tokens that delimit a call, which the reply's text must keep.
        self.delimiter_ids = frozenset(id for id, token in added if token.special and token.content in markup)

    def get_content(self, text: str) -> str:
        """Return the text before the first call. In a partial reply, omit what may start one."""
        return text[: self._find_first_call(text)].rstrip()

    def parse_calls(self, text: str, tools: Sequence[str]) -> list[ToolCall]:
        """Return [] if any call is malformed. The schemas in `tools` give the types of unquoted arguments."""
        text = text[self._find_first_call(text) :]
        try:
            typed_tools: list[Any] = [_resolve_parameter_types(json.loads(tool)) for tool in tools]
            message = parse_response(text, self._template, prefix="", tools=typed_tools)
            functions = [call["function"] for call in message.get("tool_calls", ())]
            # The parser drops an XML parameter whose value contains the call's closing tag.
            if self._is_xml and text.count("<parameter=") > sum(len(each["arguments"]) for each in functions):
                return []
            return list(map(ToolCall.from_function, functions))
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            return []

    def _find_first_call(self, text: str) -> int:
        """A call that the model only mentions while it thinks is not made."""
        thought, closer, _ = text.partition("</think>")
        has_thought = text.lstrip().startswith("<think>") or (self._opens_thought and closer)
        match = self._opening.search(text, len(thought) if has_thought else 0, partial=True)
        return match.start() if match else len(text)


def _resolve_parameter_types(tool: dict[str, Any]) -> dict[str, Any]:
    """Give each parameter a `type`, since the parser reads no `$ref`, `allOf`, `enum` or `const`."""
    root = tool["function"].get("parameters") or {}
    properties = {
        name: {"type": list(_iterate_types(schema, root, set()))}
        for name, schema in (root.get("properties") or {}).items()
    }
    return tool | {"function": tool["function"] | {"parameters": {"properties": properties}}}


def _iterate_types(schema: Any, root: dict[str, Any], visited_references: set[str]) -> Iterator[str]:
    if not isinstance(schema, dict):
        return
    declared = schema.get("type", [])
    yield from [declared] if isinstance(declared, str) else declared
    yield from ["null"] if schema.get("nullable") else []
    values = [schema["const"]] if "const" in schema else schema.get("enum", ())
    yield from (_JSON_TYPES[type(value)] for value in values)
    children = [child for keyword in ("anyOf", "oneOf", "allOf") for child in schema.get(keyword, ())]
    if (reference := schema.get("$ref")) and reference not in visited_references:
        visited_references.add(reference)
        children.append(reduce(lambda node, key: node.get(key, {}), reference.split("/")[1:], root))
    for child in children:
        yield from _iterate_types(child, root, visited_references)


def create_tool_call_parser(processor: Any) -> ToolCallParser | None:
    """Return a parser that reads back a call as the chat template writes it, or None if there is none."""
    call = ToolCall("get_probe", '{"key": "value"}', "123456789")
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
    function = {"name": call.name, "description": "Probe description.", "parameters": parameters}
    tools = (json.dumps({"type": "function", "function": function}),)
    messages = [
        Message("user", ("Probe question.",)),
        Message("assistant", (), tool_calls=(call,)),
        Message("tool", ("Probe result.",), tool_call_id=call.id),
    ]
    try:
        text = VerbatimRenderer(processor, "").render(Prompt(messages, verbatim=True, tools=tools))
    except InputError:
        return None
    if "Probe description." not in text or "Probe result." not in text:
        return None
    reply = text.partition("Probe question.")[2].partition("Probe result.")[0]
    fields = (getattr(processor.tokenizer, "response_template", None) or {}).get("fields", {})
    for call_format in filter(None, (fields.get("tool_calls"), *_CALL_FORMATS)):
        with suppress(ValueError):  # The checkpoint's format may need a later transformers.
            parser = ToolCallParser(call_format, processor.tokenizer, opens_think_block(text))
            if parser.parse_calls(reply, tools) == [call._replace(id="")]:
                return parser
    return None
