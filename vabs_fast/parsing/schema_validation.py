"""JSON Schema validation by jsonschema, with limits on the time that a schema can consume."""

import json
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from functools import cached_property
from itertools import count
from typing import Any

import regex
from jsonschema import SchemaError, ValidationError, exceptions, validators  # type: ignore[import-untyped]
from referencing import Registry
from referencing.exceptions import Unresolvable

from vabs_fast.errors import InputError

_PATTERN_TIMEOUT_SECONDS = 0.25
_MAX_REFERENCES = 20_000  # Each definition that references the next one twice doubles the work.


class Validator:
    """Single-use: all checks of an instance count toward one `_MAX_REFERENCES`."""

    def __init__(self, document: dict[str, Any], dialect: str) -> None:
        self._document, self._reference_counter = document, count()
        self._base_class = validators.validator_for({"$schema": dialect}, validators.Draft202012Validator)

    @cached_property
    def _validator(self) -> Any:
        """Built lazily, since it fails on some documents for which `check_document` has a better error."""
        keywords = {
            "$ref": self._follow_reference,
            "additionalProperties": self._check_additional_properties,
            "multipleOf": _check_multiple,
            "pattern": _check_pattern,
            "patternProperties": _check_pattern_properties,
        }
        # With an empty registry, no reference is ever fetched from the network.
        return validators.extend(self._base_class, keywords)(
            _strip_dialect(self._document), registry=Registry()
        )

    def check_document(self) -> None:
        try:
            self._base_class.check_schema(self._document)
        except SchemaError as error:
            raise ValueError(f"at {error.json_path}, {error.message}") from None

    def find_error(self, value: Any, subschema: dict[str, Any] | None = None) -> str | None:
        """Return the path and cause of a violation of `subschema`, by default the document, or None."""
        validator = (
            self._validator if subschema is None else self._validator.evolve(schema=_strip_dialect(subschema))
        )
        try:
            error = exceptions.best_match(validator.iter_errors(value))
        except RecursionError:
            raise InputError("a $ref in the schema is circular") from None
        except Unresolvable as unresolvable:
            raise InputError(f"a $ref in the schema cannot be resolved: {unresolvable.ref:.100}") from None
        return f"at {error.json_path}: {error.message:.200}" if error else None

    def _follow_reference(self, *arguments: Any) -> Iterator[Exception]:
        if next(self._reference_counter) > _MAX_REFERENCES:
            raise InputError(f"the schema's references would be followed over {_MAX_REFERENCES} times")
        return self._base_class.VALIDATORS["$ref"](*arguments)

    def _check_additional_properties(
        self, validator: Any, subschema: Any, value: Any, node: Any
    ) -> Iterator[Exception]:
        patterns, keys = node.get("patternProperties", ()), value if isinstance(value, dict) else ()
        matching = {key: True for key in keys if any(_matches_pattern(pattern, key) for pattern in patterns)}
        expanded = {"properties": node.get("properties", {}) | matching}
        return self._base_class.VALIDATORS["additionalProperties"](validator, subschema, value, expanded)


def get_constraint_keywords(node: dict[str, Any]) -> set[str]:
    """Return the keywords that constrain a value: not annotations, definitions or unknown keys."""
    drafts = validators.Draft202012Validator, validators.Draft7Validator
    return {key for key in node if any(key in draft.VALIDATORS for draft in drafts)}


def _strip_dialect(node: dict[str, Any]) -> dict[str, Any]:
    """Remove every `$schema`, at which jsonschema would revert to its built-in keyword checks."""

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {key: value for key, value in pairs if key != "$schema" or isinstance(value, dict)}

    return json.loads(json.dumps(node), object_pairs_hook=build_object)


def _matches_pattern(pattern: str, text: str) -> bool:
    """Match with a timeout: `re` can backtrack for minutes on an ordinary pattern, holding the GIL."""
    with suppress(TimeoutError):
        return bool(regex.search(pattern, text, timeout=_PATTERN_TIMEOUT_SECONDS))
    return False


def _check_pattern(validator: Any, pattern: str, value: Any, _: Any) -> Iterator[Exception]:
    if isinstance(value, str) and not _matches_pattern(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _check_pattern_properties(
    validator: Any, subschemas: dict[str, Any], value: Any, _: Any
) -> Iterator[Exception]:
    for key in value if isinstance(value, dict) else ():
        for pattern, subschema in subschemas.items():
            if _matches_pattern(pattern, key):
                yield from validator.descend(value[key], subschema, path=key)


def _check_multiple(validator: Any, divisor: float, value: Any, _: Any) -> Iterator[Exception]:
    """Compare decimal values, since in binary floating point 19.99 is not a multiple of 0.01."""
    with suppress(ValueError):  # JSON's 1e999 parses as infinity, which `Fraction` rejects.
        if not validator.is_type(value, "number") or not Fraction(str(value)) % Fraction(str(divisor)):
            return
    yield ValidationError(f"{value!r} is not a multiple of {divisor}")
