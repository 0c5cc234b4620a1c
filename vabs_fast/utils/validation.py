"""Validates arguments, and reports a bad one as an `InputError` that names it."""

import functools
from numbers import Number
from typing import Any

from vabs_fast.errors import InputError


def validate_value(name: str, value: object, annotation: Any) -> Any:
    """Return `value` if it matches `annotation`, which may carry constraints such as `Interval`.

    A NumPy scalar becomes a Python one, which JSON can store, and a list becomes a tuple.
    """
    if isinstance(value, Number) and hasattr(value, "item"):
        value = value.item()
    adapter = _get_adapter(annotation)
    try:
        return adapter.validate_python(tuple(value) if isinstance(value, list) else value, strict=True)
    except ValueError as error:
        details: Any = error
        reason = details.errors()[0]["msg"].removeprefix("Value error, ")
        # `repr` refuses an integer of over 4,300 digits.
        shown = "" if isinstance(value, int) and value.bit_length() > 64 else f"={value!r:.200}"
        raise InputError(f"invalid {name}{shown}: {reason[0].lower()}{reason[1:]}") from None


@functools.cache
def _get_adapter(annotation: Any) -> Any:
    # Importing pydantic takes 0.1 s, which a call with default settings does not pay.
    from pydantic import TypeAdapter

    return TypeAdapter(annotation)


def check_type(name: str, value: object, allowed_types: Any, description: str) -> None:
    if not isinstance(value, allowed_types):
        raise InputError(f"{name} must be {description}, not a {type(value).__name__}")
