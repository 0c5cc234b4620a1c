"""Applies a user's settings, given by name, to a dataclass."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

from vabs_fast.errors import InputError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance


def override_fields[T: DataclassInstance](instance: T, overrides: Mapping[str, Any]) -> T:
    """Like `dataclasses.replace`, but an unknown name raises an `InputError` that lists the valid ones."""
    names = [field.name for field in fields(instance)]
    if unknown_names := [name for name in overrides if name not in names]:
        raise InputError(f"unknown setting {unknown_names[0]!r}: use one of {', '.join(names)}")
    return replace(instance, **overrides)
