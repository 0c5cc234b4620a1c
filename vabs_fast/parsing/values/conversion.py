"""Converts printed text to the JSON values that a subschema's type and format call for."""

from collections.abc import Mapping
from datetime import datetime, time
from typing import Any, Literal

from vabs_fast.parsing.values.conventions import Conventions
from vabs_fast.parsing.values.dates import find_dates, find_times
from vabs_fast.parsing.values.numbers import find_numbers

type ValueType = Literal["text", "number", "date", "date-time", "time", "choice", "other"]
"""A choice is a boolean or an enum's member, which a page need not print. Only a grammar checks "other"."""

PARSED_TYPES = ("number", "date", "date-time", "time")


def get_value_type(node: Mapping[str, Any]) -> ValueType:
    declared = node.get("type", [])
    json_types = {declared} if isinstance(declared, str) else set(declared)
    json_types -= {"null"}
    if "enum" in node or "const" in node or json_types == {"boolean"}:
        return "choice"
    if json_types and json_types <= {"number", "integer"}:
        return "number"
    if json_types == {"string"}:
        return (
            node["format"]
            if node.get("format") in PARSED_TYPES[1:]
            else "other"
            if "format" in node
            else "text"
        )
    return "other"


def convert_text(text: str, value_type: ValueType, conventions: Conventions) -> list[Any]:
    """Return the readings of `text`, most probable first, or none unless it holds one value of that type."""
    if value_type == "number":
        numbers = list(find_numbers(text))
        decimals = conventions.resolve_number(numbers[0]) if len(numbers) == 1 else []
        return [int(value) if value == int(value) else float(value) for value in decimals]
    if value_type not in PARSED_TYPES:
        return [text]
    dates = list(find_dates(text))
    remainder = f"{text[: dates[0].start]} {text[dates[0].end :]}" if dates else text
    times = [each.value for each in find_times(remainder)]
    if value_type == "time":
        return [times[0].isoformat()] if len(times) == 1 else []
    days = conventions.resolve_date(dates[0]) if len(dates) == 1 else []
    if value_type == "date":
        return [day.isoformat() for day in days]
    return [datetime.combine(day, times[0] if times else time()).isoformat() for day in days]
