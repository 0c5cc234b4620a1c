"""Validates a caller's schema, splits it into separately extracted fields, and joins their values."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from vabs_fast.errors import InputError, ModelError
from vabs_fast.parsing.question import validate_text
from vabs_fast.parsing.values.conversion import ValueType, get_value_type

if TYPE_CHECKING:
    from vabs_fast.parsing.schema_validation import Validator

type Json = Any
type SchemaSource = Mapping[str, Any] | type
"""A JSON Schema, or a pydantic model's class."""

MAX_FIELDS = 256
_DEFINITION_KEYWORDS = ("$defs", "definitions")
_ANNOTATION_KEYWORDS = {
    "title",
    "description",
    "default",
    "examples",
    "$comment",
    "$schema",
    "$id",
    *_DEFINITION_KEYWORDS,
}
# Any other constraint, such as oneOf, couples an object's properties, so the object is one field.
_SPLITTABLE_KEYWORDS = {"type", "properties", "required", "additionalProperties"}


class Field(NamedTuple):
    """A subschema whose value is generated with its own prompt."""

    path: tuple[str, ...]  # its keys from the root; empty if it is the whole schema
    description: str
    reply_schema: str  # as JSON: an object with only this field, so that the key precedes the value
    is_required: bool = True
    is_nullable: bool = False
    is_list: bool = False
    is_scalar: bool = False  # whether it is known to be neither a list nor an object
    dialect: str = ""  # the root's `$schema`, which defines the keywords
    value_type: ValueType = "other"

    @property
    def name(self) -> str:
        return ".".join(self.path) or "value"

    @property
    def label(self) -> str:
        """The path as words: "invoice number" for invoiceNumber or invoice_number."""
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", " ".join(self.path))
        return spaced.replace("_", " ").lower().strip()

    @property
    def is_optional(self) -> bool:
        return self.is_nullable or not self.is_required

    def is_valid(self, value: Json) -> bool:
        """Return whether `value` is known to be valid. Only the grammar checks most formats."""
        if isinstance(value, str) and self.value_type == "other" and '"format":' in self.reply_schema:
            return False
        return self.matches_schema(value)

    def matches_schema(self, value: Json) -> bool:
        """Like `is_valid`, but ignore `format`."""
        validator = _build_validator(json.loads(self.reply_schema), self.dialect)
        return not validator.find_error({self.path[-1]: value} if self.path else value)


class Schema(NamedTuple):
    document: dict[str, Any]
    fields: tuple[Field, ...]
    model: Any = None  # the pydantic class, if the source was one

    @classmethod
    def parse(cls, source: SchemaSource) -> "Schema":
        model = source if isinstance(source, type) and hasattr(source, "model_json_schema") else None
        if model is None and not isinstance(source, Mapping):
            raise InputError(f"schema must be a pydantic model's class or a dict, not {source!r:.60}")
        try:
            text = json.dumps(_convert_pydantic_model(model) if model else source, allow_nan=False)
            document = json.loads(validate_text("it", text))
            fields = _extract_fields(document)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"the schema cannot be used: {_get_first_line(error)}") from None
        return cls(document, fields, model)

    def join_values(self, values: Sequence[Json]) -> Json:
        """Assemble the fields' values. None becomes null, or is omitted if the field is not nullable."""
        if not self.fields[0].path:
            return values[0]
        joined: dict[str, Json] = {}
        for field, value in zip(self.fields, values, strict=True):
            parent = joined
            for key in field.path[:-1]:
                parent = parent.setdefault(key, {})
            if value is not None or field.is_nullable:
                parent[field.path[-1]] = value
        return joined

    def validate(self, value: Json) -> Any:
        """Validate `value`, since an endpoint may ignore the schema. Return it, or its pydantic instance."""
        if message := _build_validator(self.document).find_error(value):
            raise ModelError(f"the reply does not fit the schema {message}")
        if self.model is None:
            return value
        try:
            return self.model.model_validate_json(json.dumps(value))
        except ValueError as error:
            cause = " ".join(str(error).split())
            raise ModelError(f"the pydantic model's validators reject the reply: {cause:.300}") from None


def _convert_pydantic_model(model: Any) -> dict[str, Any]:
    from pydantic.json_schema import GenerateJsonSchema

    class NumericDecimalGenerator(GenerateJsonSchema):
        """Pydantic's pattern for a decimal in a string has a lookahead, which no grammar can enforce."""

        def decimal_schema(self, schema: Any) -> dict[str, Any]:
            return super().decimal_schema(schema)["anyOf"][0]

    return model.model_json_schema(schema_generator=NumericDecimalGenerator)


def _build_validator(document: dict[str, Any], dialect: str | None = None) -> "Validator":
    from vabs_fast.parsing.schema_validation import Validator

    return Validator(document, str(document.get("$schema", "")) if dialect is None else dialect)


def _get_constraint_keywords(node: dict[str, Any]) -> set[str]:
    from vabs_fast.parsing.schema_validation import get_constraint_keywords

    return get_constraint_keywords(node)


def find_grammar_error(document: dict[str, Any]) -> str:
    """Return why a reply cannot be constrained by `document`, or an empty string."""
    from llguidance import LLMatcher

    return LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(document))


def _extract_fields(document: dict[str, Any]) -> tuple[Field, ...]:
    validator = _build_validator(document)
    validator.check_document()
    _reject_sample_data(document)
    references = list(_iter_references(document))
    if external := [reference for reference in references if not reference.startswith("#")]:
        raise ValueError(f"it refers to {external[0]}, which is not fetched: put that under $defs")
    if message := find_grammar_error(document):
        raise ValueError(message)
    validator.find_error(None)  # This detects most invalid references before the model runs.
    # A field's schema includes the definitions, but not the rest of the document.
    is_portable = all(re.fullmatch(r"#/(\$defs|definitions)/[^/]+", each) for each in references)
    if not (is_portable and _is_splittable(document)):
        description, dialect = document.get("description", ""), document.get("$schema", "")
        is_list = document.get("type") == "array"
        return (Field((), description, json.dumps(document), is_list=is_list, dialect=dialect),)
    fields: list[Field] = []
    for field in _split_object(document, (), document, validator):
        if any(field.name == other.name for other in fields):
            raise ValueError(f"two of its fields are both called {field.name}")
        fields.append(field)
        if len(fields) > MAX_FIELDS:
            raise ValueError(f"it has more than {MAX_FIELDS} fields")
    return tuple(fields)


def _reject_sample_data(document: dict[str, Any]) -> None:
    """JSON Schema ignores unknown keys, so sample data or a wrapped schema would allow any value."""
    unknown = [
        key for key in document if key not in {"type", *_ANNOTATION_KEYWORDS} and not key.startswith("x-")
    ]
    if (
        unknown
        and document.get("type", "object") == "object"
        and _get_constraint_keywords(document) <= {"type"}
    ):
        example = '{"properties": {"total": {"type": "number"}}}'
        raise ValueError(f"{unknown[0]!r:.60} is not a JSON Schema keyword; a schema has the form {example}")


def _iter_references(node: Json) -> Iterator[str]:
    if isinstance(node, dict) and isinstance(node.get("$ref"), str):
        yield node["$ref"]
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _iter_references(child)


def _is_splittable(node: dict[str, Any]) -> bool:
    properties = node.get("properties")
    return (
        node.get("type", "object") == "object"
        and bool(properties)
        and _get_constraint_keywords(node) <= _SPLITTABLE_KEYWORDS
        and set(node.get("required", ())) <= node["properties"].keys()
        and all(isinstance(each, dict) for each in node["properties"].values())
    )


def _split_object(
    node: dict[str, Any], path: tuple[str, ...], document: dict[str, Any], validator: "Validator"
) -> Iterator[Field]:
    """Split required objects recursively. An array or an optional object is one field."""
    for key, declared in node["properties"].items():
        resolved, is_required = _resolve_reference(declared, document), key in node.get("required", ())
        if is_required and _is_splittable(resolved):
            yield from _split_object(resolved, (*path, key), document, validator)
            continue
        wrapper = {
            "type": "object",
            "properties": {key: declared},
            "required": [key],
            "additionalProperties": False,
        }
        if any(_iter_references(declared)):
            wrapper |= {name: document[name] for name in _DEFINITION_KEYWORDS if name in document}
        alternatives = [_resolve_reference(each, document) for each in resolved.get("anyOf", [resolved])]
        json_types = {json_type for alternative in alternatives for json_type in _list_types(alternative)}
        value_types = {get_value_type(each) for each in alternatives if each.get("type") != "null"}
        yield Field(
            path=(*path, key),
            description=declared.get("description", ""),
            reply_schema=json.dumps(wrapper),
            is_required=is_required,
            is_nullable=not validator.find_error(None, declared),
            is_list="array" in json_types,
            is_scalar=not json_types & {"array", "object"},
            dialect=document.get("$schema", ""),
            value_type=value_types.pop() if len(value_types) == 1 else "other",
        )


def _list_types(node: dict[str, Any]) -> list[str]:
    """Return the JSON types that `node` declares. An untyped node may be an object."""
    json_type = node.get("type", "string" if "enum" in node else "object")
    return [json_type] if isinstance(json_type, str) else json_type


def _resolve_reference(node: Json, document: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(node, dict):  # `true` is a schema too.
        return {}
    if "$ref" not in node:
        return node
    _, section, name = node["$ref"].split("/")
    target = document[section].get(name)
    return target | {k: v for k, v in node.items() if k != "$ref"} if isinstance(target, dict) else node


def _get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]
