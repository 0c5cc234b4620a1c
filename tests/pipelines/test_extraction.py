import json
from decimal import Decimal
from typing import Literal

import jsonschema
import numpy as np
import pytest
from pydantic import BaseModel, Field, field_validator

from tests.support.disc_clips import build_footage
from tests.support.scenes import photo
from tests.support.scripted import AttentionBackend, build_generation, build_reasoner, contains_centre
from vabs_fast import Config, InputError, ModelError
from vabs_fast.backends.base import View
from vabs_fast.parsing.schema import Schema
from vabs_fast.parsing.values.conventions import Conventions
from vabs_fast.pipelines.extraction.fields import list_valid_values
from vabs_fast.scoring.calibration.profile import Profile

PAGE = np.zeros((1000, 1000, 3), np.uint8)
FIELD_BOXES = {"vendor name": (100, 50, 400, 90), "total": (800, 900, 840, 920)}


class Vendor(BaseModel):
    name: str


class Invoice(BaseModel):
    vendor: Vendor
    total: Decimal
    iban: str | None = Field(None, description="The account to pay into.")


class InvoiceBackend(AttentionBackend):
    """Reads a value that is large enough in a view, and otherwise generates an improbable wrong one."""

    def __init__(self, **values):
        super().__init__(FIELD_BOXES)
        self.values = {"name": "Acme", "total": 12.5} | values

    def generate_reply(self, prompt, params):
        if not prompt.parts[-1].endswith(("Answer briefly.", "Answer in JSON.")):
            return super().generate_reply(prompt, params)
        key = next((key for key in self.values if key in prompt.parts[-1]), None)
        value, logprob = (self.values[key], -0.01) if self.can_read(prompt) else (7, -4.0)
        return build_generation([json.dumps({key: value}) if params.schema else f"{value}."], logprob)


def list_view_boxes(prompt):
    return [part.box for part in prompt.parts if isinstance(part, View)]


def test_fields_share_one_prompt_and_only_an_uncertain_one_is_read_again():
    model, streamed = InvoiceBackend(), []
    result = build_reasoner(model).ask(PAGE, "Read this.", schema=Invoice, on_text=streamed.append)
    assert result.data == Invoice(vendor=Vendor(name="Acme"), total=Decimal("12.5"))
    assert json.loads(result.answer) == {"vendor": {"name": "Acme"}, "total": 12.5, "iban": None}
    assert streamed == [result.answer]
    whole = [(0, 0, 1000, 1000)]
    assert [list_view_boxes(prompt) == whole for prompt in model.asked] == [True, True, True, False]
    assert contains_centre(result.fields["total"].box, FIELD_BOXES["total"])
    assert contains_centre(result.fields["vendor.name"].box, FIELD_BOXES["vendor name"])
    assert result.fields["total"].confidence > 0.9
    assert (result.missing, result.fields["iban"].box) == (["iban"], None)
    assert list(result.boxes) == ["vendor.name", "total"]
    stored = json.loads(json.dumps(result.to_dict()))
    assert (stored["data"]["total"], stored["fields"]["total"]["value"]) == (12.5, 12.5)


@pytest.mark.parametrize(
    ("declared", "written", "expected"),
    [
        ({"type": "number"}, "$1,234.50", 1234.5),
        ({"type": "number"}, "-3 kg", -3),
        ({"type": "string"}, "007", "007"),
        ({"type": "boolean"}, "No", False),
        ({"type": ["string", "null"]}, "N/A", None),
        ({"type": "number"}, "1.234,50", 1234.5),
        ({"type": "number"}, "($12.00)", -12),
        ({"type": "number"}, "12 or 13", None),
        ({"type": "integer"}, "1.250", 1250),
        ({"type": "string"}, "The total is due.", "due"),
        ({"type": "string"}, "The total is not stated.", None),
        ({"type": "string"}, "N/A", None),
        ({"enum": ["none", "mild", None]}, "none", "none"),
        ({"type": "string", "format": "date"}, "25/2/24", "2024-02-25"),
        ({"type": "string", "format": "date-time"}, "Feb 25, 2024 3:05 PM", "2024-02-25T15:05:00"),
        ({"type": "string", "format": "email"}, "nobody", None),
    ],
)
def test_draft_is_accepted_only_if_it_is_a_valid_value(declared, written, expected):
    (field,) = Schema.parse({"properties": {"total": declared}}).fields
    assert next(iter(list_valid_values(field, written, Conventions())), None) == expected


def test_an_absent_field_that_cannot_be_null_is_left_out():
    schema = {"type": "object", "properties": {"total": {"type": "number"}, "tip": {"type": "number"}}}
    assert build_reasoner(InvoiceBackend()).ask(PAGE, "Read this.", schema=schema).data == {"total": 12.5}


def test_a_field_with_no_value_has_no_box():
    schema = {"properties": {"total": {"type": ["number", "null"]}}, "required": ["total"]}
    result = build_reasoner(InvoiceBackend(total=None)).ask([PAGE] * 5, "Read this.", schema=schema)
    assert (result.missing, result.boxes, result.fields["total"].box) == (["total"], {}, None)


def test_among_many_photos_each_field_is_read_from_the_best_one():
    result = build_reasoner(InvoiceBackend()).ask([PAGE] * 5, "Read this.", schema=Invoice)
    assert (result.data.total, result.data.vendor.name, result.data.iban) == (Decimal("12.5"), "Acme", None)
    assert contains_centre(result.fields["total"].box, FIELD_BOXES["total"])


def test_a_value_that_breaks_the_schema_is_an_error():
    class Positive(BaseModel):
        total: float

        @field_validator("total")
        @classmethod
        def is_positive(cls, total):
            assert total > 0
            return total

    with pytest.raises(ModelError, match=r"does not fit the schema at \$.total"):
        build_reasoner(InvoiceBackend(total="much")).ask(PAGE, "Read this.", schema=Positive)
    with pytest.raises(ModelError, match="validators"):
        build_reasoner(InvoiceBackend(total=-1)).ask(PAGE, "Read this.", schema=Positive)


class Line(BaseModel):
    kind: Literal["food", "drink"]
    count: int = Field(ge=1, le=9)


class Order(BaseModel):
    note: str
    is_paid: bool
    first: Line
    lines: list[Line]


@pytest.mark.parametrize("mode", ["auto", "direct", "search"])
def test_random_weights_are_constrained_to_the_schema_even_when_truncated(loaded, mode):
    reasoner = build_reasoner(loaded("smolvlm").backend, Profile(((0, 0),)))
    config = Config(max_new_tokens=24, depth=1, beam_width=1)
    result = reasoner.ask(photo(96, 64), "Read this.", schema=Order, mode=mode, config=config)
    assert result.data == Order.model_validate_json(result.answer)
    assert list(result.fields) == ["note", "is_paid", "first.kind", "first.count", "lines"]
    assert 0 <= result.confidence <= 1


def test_a_video_is_read_once_for_all_the_fields(loaded):
    reasoner, stages = build_reasoner(loaded("smolvlm").backend, Profile()), []
    schema = {"type": "object", "properties": {name: {"type": "boolean"} for name in ("van", "dog")}}
    result = reasoner.ask(
        build_footage([], seconds=2).draw(),
        "Read this.",
        schema=schema | {"required": ["van", "dog"]},
        config=Config(max_new_tokens=8, depth=0),
        progress=lambda stage, done, _: stages.append((stage, done)),
    )
    assert list(result.fields) == ["van", "dog"]
    assert stages.count(("Reading the video", 0)) == 1


@pytest.mark.parametrize(
    "schema",
    [
        {"enum": ["red", "white"]},
        {"type": "array", "items": {"type": "boolean"}, "maxItems": 3},
        {"properties": {"a": {"type": "boolean"}, "b": {"$ref": "#/properties/a"}}, "type": "object"}
        | {"required": ["a", "b"], "additionalProperties": False},
    ],
)
def test_a_schema_that_cannot_be_split_is_read_whole(loaded, schema):
    result = build_reasoner(loaded("smolvlm").backend, Profile()).ask(photo(96, 64), "Which?", schema=schema)
    jsonschema.validate(result.data, schema)
    assert list(result.fields) == ["value"]


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ('{"type": "object"}', "a pydantic model's class or a dict"),
        (Vendor(name="an instance"), "a pydantic model's class or a dict"),
        ({"type": "text"}, r"at \$.type"),
        ({"properties": {"a": {"$ref": "other.json"}}}, "not fetched"),
        ({"properties": {"a": {"$ref": "#/$defs/gone"}}}, "cannot be used"),
        ({"properties": {"a": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
        ({"properties": {f"f{n}": {} for n in range(300)}}, "more than 256 fields"),
        ({"properties": {"a.b": {}, "a": {"properties": {"b": {}}}}, "required": ["a"]}, "both called a.b"),
        ({"const": {1, 2}}, "not JSON serializable"),
    ],
)
def test_a_bad_schema_is_refused_with_its_cause(schema, cause):
    with pytest.raises(InputError, match=cause):
        Schema.parse(schema)


def test_multiple_of_accepts_cents_and_patterns_do_not_backtrack_unboundedly():
    properties = {"total": {"type": "number", "multipleOf": 0.01}, "name": {"pattern": "^([a-z]+ ?)+$"}}
    total, name = Schema.parse({"type": "object", "properties": properties}).fields
    assert (total.is_valid(19.99), total.is_valid(19.995)) == (True, False)
    assert (name.is_valid("corner shop"), name.is_valid("a" * 200 + "!")) == (True, False)
