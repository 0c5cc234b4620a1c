"""A request's tools, and the calls in its messages and in the plain model's reply."""

import json
import secrets
from typing import TYPE_CHECKING, Annotated, Any

import pydantic
from pydantic import AliasChoices, BaseModel, BeforeValidator, Field

from vabs_fast.backends.base import ToolCall
from vabs_fast.errors import InputError
from vabs_fast.parsing.schema import Schema
from vabs_fast.server.formatters import Choice
from vabs_fast.server.handler import Json, parse_body
from vabs_fast.server.protocol import CompletionBody

if TYPE_CHECKING:
    from vabs_fast.engine.tool_calls import ToolCallParser

_MAX_TOOLS = 512
_NO_PARAMETERS = {"type": "object", "properties": {}}

# A template writes a name between its own delimiters, without quoting it.
_Name = Annotated[str, Field(pattern=r"^[\w.:/-]+$", max_length=256)]


def _flatten_function(entry: Any) -> Any:
    """The chat API nests a function's fields under `function`, and the responses API does not."""
    function = entry.get("function") if isinstance(entry, dict) else None
    return entry | function if isinstance(function, dict) else entry


class _Tool(BaseModel):
    type: str = "function"
    name: _Name | None = None  # A hosted tool has none.
    description: str | None = None
    parameters: Json | None = None


class _ToolFields(BaseModel):
    tools: (
        Annotated[list[Annotated[_Tool, BeforeValidator(_flatten_function)]], Field(max_length=_MAX_TOOLS)]
        | None
    ) = None
    parallel_tool_calls: bool | None = None


class _Call(BaseModel):
    id: str | None = Field(None, validation_alias=AliasChoices("call_id", "id"))
    name: _Name | None = None  # A call of a custom or hosted tool has none.
    arguments: Annotated[pydantic.Json[Json] | Json, BeforeValidator(lambda text: text or "{}")] = {}


class _CallFields(BaseModel):
    tool_calls: Annotated[
        list[Annotated[_Call, BeforeValidator(_flatten_function)]], Field(max_length=_MAX_TOOLS)
    ]


def validate_calls(entries: Any) -> tuple[ToolCall, ...]:
    """Convert a message's `tool_calls`."""
    fields = parse_body(_CallFields, json.dumps({"tool_calls": entries or []}).encode())
    return tuple(
        ToolCall(call.name, json.dumps(call.arguments), call.id or "")
        for call in fields.tool_calls
        if call.name
    )


class ToolUse:
    """As in vLLM, a required call is generated as constrained JSON, and any other in the model's format."""

    def __init__(self, body: CompletionBody, parser: "ToolCallParser | None") -> None:
        """Without a `parser`, tools are ignored, because chat UIs send them to every model."""
        self.is_supported, fields = parser is not None, _ToolFields()
        if self.is_supported:
            fields = parse_body(_ToolFields, json.dumps(body.model_extra or {}).encode())
        else:
            body.reject_required_tool_call()
        functions = [
            tool.model_dump(exclude={"type"}, exclude_none=True)
            for tool in fields.tools or ()
            if tool.type == "function" and tool.name
        ]
        self.definitions = tuple(json.dumps({"type": "function", "function": each}) for each in functions)
        self._max_call_count = 1 if fields.parallel_tool_calls is False else _MAX_TOOLS
        self.schema = self._build_schema(functions, body.tool_choice) if body.requires_tool_call else None
        may_call = bool(functions) and body.tool_choice != "none" and body.get_schema() is None
        self._parser = parser if may_call and not self.schema else None
        self.delimiter_ids = self._parser.delimiter_ids if self._parser else frozenset[int]()

    def _build_schema(self, functions: list[Json], choice: Any) -> Json:
        if choice != "required":
            name = _flatten_function(choice).get("name") if isinstance(choice, dict) else None
            functions, self._max_call_count = [each for each in functions if each["name"] == name], 1
        if not functions:
            raise InputError(
                'tool_choice must be "none", "auto", "required" or one of the functions in tools'
            )
        calls = []
        for index, function in enumerate(functions):
            parameters = function.get("parameters") or _NO_PARAMETERS
            Schema.parse(parameters)
            # `$id` makes each `$ref` relative to the function's own schema.
            arguments = {"type": "object", "$id": f"urn:tool:{index}"} | parameters
            if parameters.get("properties") is not None:
                arguments.setdefault("additionalProperties", False)
            properties = {"name": {"const": function["name"]}, "arguments": arguments}
            calls.append({"properties": properties, "required": [*properties], "additionalProperties": False})
        limit = {"maxItems": 1} if self._max_call_count == 1 else {}
        return {"type": "array", "items": {"type": "object", "anyOf": calls}, "minItems": 1, **limit}

    def get_content(self, text: str) -> str:
        """Return the part of a partial reply that is not part of any call."""
        if self.schema:
            return ""
        return self._parser.get_content(text) if self._parser else text

    def extract_calls(self, choice: Choice) -> Choice:
        """A truncated or malformed reply stays text, so that no client runs a partial call."""
        if choice.is_truncated:
            return choice
        if self.schema:
            calls = list(map(ToolCall.from_function, json.loads(choice.text)))
        else:
            calls = self._parser.parse_calls(choice.text, self.definitions) if self._parser else []
        if not calls:
            return choice
        # Some chat templates require an id of exactly 9 alphanumeric characters.
        calls = [call._replace(id=secrets.token_hex(5)[:9]) for call in calls[: self._max_call_count]]
        return choice._replace(text=self.get_content(choice.text), tool_calls=calls)
