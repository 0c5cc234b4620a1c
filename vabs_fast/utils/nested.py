"""Traverses nested lists, tuples, named tuples and dicts. torch's equivalents are private."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def list_leaves(structure: Any) -> list[Any]:
    """Return the values that are not containers, in the order that `map_tensors` visits them."""
    if isinstance(structure, dict):
        structure = list(structure.values())
    if not isinstance(structure, list | tuple):
        return [structure]
    return [leaf for item in structure for leaf in list_leaves(item)]


def list_tensors(structure: Any) -> list[Tensor]:
    return [leaf for leaf in list_leaves(structure) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Any], structure: Any) -> Any:
    """Return a copy of `structure` with `function` applied to each tensor."""
    if isinstance(structure, Tensor):
        return function(structure)
    if isinstance(structure, dict):
        return {key: map_tensors(function, value) for key, value in structure.items()}
    if isinstance(structure, list | tuple):
        items = [map_tensors(function, item) for item in structure]
        return getattr(structure, "_make", type(structure))(items)
    return structure
