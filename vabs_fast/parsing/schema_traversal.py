"""Rewrites a subschema so that a model copies printed text, and walks a value together with its subschema."""

from collections.abc import Callable
from typing import Any

from vabs_fast.parsing.schema import Json
from vabs_fast.parsing.values.conversion import PARSED_TYPES, ValueType, get_value_type

type Node = dict[str, Any]
type LeafConverter = Callable[[str, ValueType, bool], Json]
"""Receives a string, its type and whether it is optional. For an optional one it may return None."""

_SUBSCHEMA_KEYWORDS = ("items", "prefixItems", "anyOf", "additionalProperties")
_SUBSCHEMA_MAP_KEYWORDS = ("properties", "$defs", "definitions")


def relax_schema(node: Json, as_printed: bool = True) -> Json:
    """Allow arrays of any length and, with `as_printed`, also a string for each number, date and time."""
    if isinstance(node, list):
        return [relax_schema(each, as_printed) for each in node]
    if not isinstance(node, dict):
        return node
    if as_printed and get_value_type(node) in PARSED_TYPES:
        # A small model that must quote a number often writes "" instead.
        return {"type": ["string", *(each for each in ("number", "integer", "null") if each in node["type"])]}
    if (
        as_printed
        and get_value_type(node) == "text"
        and node.keys().isdisjoint(("pattern", "minLength", "maxLength"))
    ):
        return node | {"minLength": 1}  # A small model often closes the first string of a list at once.
    removed = () if "prefixItems" in node else ("minItems", "maxItems")
    relaxed = {key: value for key, value in node.items() if key not in removed}
    relaxed |= {key: relax_schema(node[key], as_printed) for key in _SUBSCHEMA_KEYWORDS if key in node}
    for key in filter(node.__contains__, _SUBSCHEMA_MAP_KEYWORDS):
        relaxed[key] = {name: relax_schema(child, as_printed) for name, child in node[key].items()}
    return relaxed


def list_alternatives(node: Json, root: Node) -> list[Node]:
    """Return the subschemas that `node` stands for, after following references to `root`'s definitions."""
    alternatives, pending, visited = [], [node], set()
    while pending:
        if not isinstance(current := pending.pop(0), dict):
            continue
        if (reference := current.get("$ref")) and reference not in visited:
            visited.add(reference)
            section, _, name = reference.removeprefix("#/").partition("/")
            pending.append(root if reference == "#" else name and _get_child(root.get(section), name))
        elif choices := current.get("anyOf") or current.get("oneOf"):
            pending += choices
        else:
            alternatives.append(current)
    return alternatives


def select_alternative(node: Json, root: Node, *keywords: str) -> Node:
    """Return the first non-null alternative that has one of `keywords`."""
    alternatives = (each for each in list_alternatives(node, root) if each.get("type") != "null")
    return next((each for each in alternatives if not each.keys().isdisjoint(keywords)), {})


def convert_leaves(
    value: Json, node: Json, root: Node, convert: LeafConverter, is_optional: bool = False
) -> Json:
    """Return `value` with each number, and each string but a choice, replaced by `convert`'s result."""
    if isinstance(value, list):
        array = select_alternative(node, root, "items", "prefixItems")
        positional = array.get("prefixItems", [])
        nodes = positional + [array.get("items")] * len(value)
        return [convert_leaves(each, child, root, convert) for each, child in zip(value, nodes, strict=False)]
    if isinstance(value, dict):
        parent, converted = select_alternative(node, root, "properties", "additionalProperties"), {}
        for key, each in value.items():
            child = parent.get("properties", {}).get(key, parent.get("additionalProperties"))
            is_nullable = any("null" in other.get("type", ()) for other in list_alternatives(child, root))
            is_required = key in parent.get("required", ())
            converted[key] = convert_leaves(each, child, root, convert, is_nullable or not is_required)
            if converted[key] is None and not (is_nullable or is_required):
                del converted[key]
        return converted
    value_type = get_value_type(select_alternative(node, root, "type", "enum", "const"))
    is_printed = (
        value_type != "choice" if isinstance(value, str) else value_type == "number" and value is not None
    )
    return convert(str(value), value_type, is_optional) if is_printed else value


def _get_child(section: Json, name: str) -> Json:
    return section.get(name) if isinstance(section, dict) else None
