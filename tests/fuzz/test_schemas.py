"""Fuzzes JSON Schemas, and the values that are validated against them."""

import json
import math
from contextlib import suppress

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.fuzzing import (
    VALUES,
    brief,
    may_refuse,
    spoilt,
)
from vabs_fast import InputError, ModelError
from vabs_fast.parsing.schema import Schema

MONEY = {"type": "number", "minimum": 0, "multipleOf": 0.01}
INVOICE = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "$id": "urn:invoice",
    "$defs": {"Money": MONEY, "Party": {"properties": {"name": {"type": "string", "pattern": "^[A-Z]"}}}},
    "type": "object",
    "properties": {
        "vendor": {"$ref": "#/$defs/Party", "description": "Who sent it."},
        "total": {"anyOf": [{"$ref": "#/$defs/Money"}, {"type": "null"}]},
        "lines": {"type": "array", "items": {"enum": ["a", 1]}, "maxItems": 2},
    },
    "required": ["vendor"],
}
FIELD_VALUES = ["Acme", 19.99, ["a"]]
KEYWORDS = "$schema $id $ref $anchor type const enum required properties patternProperties items allOf oneOf"
KEYWORD_VALUES = [
    *("#", "#/$defs/Money", "#/$defs/Gone", "#/definitions/Money", "#/properties/total", "#money", "null"),
    *("#/required", "#/type", "#/properties", "urn:other"),
    *(f"http://json-schema.org/draft-0{draft}/schema#" for draft in (3, 4, 7)),
    *({"$ref": "#"}, [{"$ref": "#/$defs/Money"}], {"^a": True}, ["vendor"], [True]),
]


@st.composite
def add_random_keyword(draw):
    """Return `INVOICE` with one more keyword in one of its subschemas."""
    schema = json.loads(json.dumps(INVOICE))
    subschema = draw(st.sampled_from([schema, *schema["$defs"].values(), *schema["properties"].values()]))
    subschema[draw(st.sampled_from(KEYWORDS.split()))] = draw(st.sampled_from(KEYWORD_VALUES) | VALUES)
    return schema


def check_values(schema, values):
    """An invalid value must raise only `ModelError`."""
    values = [values[index % len(values)] for index in range(len(schema.fields))]
    for field, value in zip(schema.fields, values, strict=True):
        assert isinstance(field.description, str)
        assert not field.path or field.is_valid(value) in (True, False)
    with suppress(ModelError):
        assert schema.validate(joined := schema.join_values(values)) is joined


@brief
@given(spoilt(INVOICE) | add_random_keyword())
def test_mutated_schemas(document):
    with may_refuse():
        check_values(Schema.parse(document), FIELD_VALUES)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"vendor": "Acme", "total": 5}, "'vendor' is not a JSON Schema keyword"),
        ({"name": "invoice", "schema": INVOICE}, "'name' is not a JSON Schema keyword"),
        ({"type": "object", "Properties": {"total": MONEY}}, "'Properties' is not a JSON Schema keyword"),
        ({"$schema": 5}, "not of type 'string'"),
        ({"$id": []}, "not of type 'string'"),
        ({"anyOf": [MONEY, {"$ref": "#"}]}, "is circular"),
    ],
)
def test_unusable_schema_is_rejected(document, message):
    with pytest.raises(InputError, match=message):
        Schema.parse(document)


def test_exponential_references_are_rejected(monkeypatch):
    monkeypatch.setattr("vabs_fast.parsing.schema_validation._MAX_REFERENCES", 100)
    definitions = {
        str(n): {"$schema": INVOICE["$schema"], "anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(8)
    }
    with pytest.raises(InputError, match="over 100 times"):
        Schema.parse({"$defs": definitions | {"8": MONEY}, "properties": {"total": {"$ref": "#/$defs/0"}}})


def test_field_is_validated_in_schema_dialect():
    pair = {"type": "array", "items": [{"type": "string"}, {"type": "number"}]}
    document = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "properties": {"pair": pair},
        "x-by": "me",
    }
    (field,) = Schema.parse(document).fields
    assert (field.name, field.is_valid(["a", 1]), field.is_valid([1, "a"])) == ("pair", True, False)


def test_pattern_backtracking_times_out():
    schema = Schema.parse({"patternProperties": {"^(a+)+$": MONEY}, "additionalProperties": False})
    assert schema.validate({"aa": 1}) == {"aa": 1}
    for value in ({"aa": -1}, {"a" * 60 + "!": 1}):
        with pytest.raises(ModelError, match="does not fit"):
            schema.validate(value)


def test_mutated_values():
    schema = Schema.parse(INVOICE)
    assert schema.validate(schema.join_values(FIELD_VALUES)) == {
        "vendor": {"name": "Acme"},
        "total": 19.99,
        "lines": ["a"],
    }

    @brief
    @given(st.tuples(*(st.just(value) | VALUES for value in FIELD_VALUES)))
    @example(("Acme", math.inf, []))
    def check(values):
        check_values(schema, values)

    check()
