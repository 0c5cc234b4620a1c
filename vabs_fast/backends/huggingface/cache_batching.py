"""Merges transformers caches of different lengths into one left-padded batch, and splits it again."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vabs_fast.utils.nested import list_tensors, map_tensors

# Other layers, such as compressed ones, have state that depends on a token's index in the padded batch.
_MERGEABLE_LAYERS = {
    "DummyLayer",
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}
_TOKEN_STATES = ("keys", "values")  # (batch, heads, tokens, dim)
_FIXED_STATES = ("conv_states", "recurrent_states")  # (batch, ...), or a dict of those


def can_merge_cache(cache: Any) -> bool:
    return type(cache).__name__ == "DynamicCache" and all(
        type(layer).__name__ in _MERGEABLE_LAYERS for layer in cache.layers
    )


def count_cache_bytes(cache: Any) -> int:
    """Return the size of a copy of `cache`, whose tensors may be views of a larger batch."""
    return sum(tensor.nbytes for tensor in list_tensors([vars(layer) for layer in cache.layers]))


def merge_caches(caches: Sequence[Any], length: int) -> Any:
    """Return a new cache with one row for each of `caches`. The longest of them has `length` tokens."""
    merged = _copy_structure(caches[0], length)
    for layer, *rows in zip(merged.layers, *(cache.layers for cache in caches), strict=True):
        for name in _list_states(layer, _TOKEN_STATES):
            setattr(layer, name, _concatenate_left_padded([getattr(row, name) for row in rows]))
        for name in _list_states(layer, _FIXED_STATES):
            setattr(layer, name, _concatenate_states([getattr(row, name) for row in rows]))
    return merged


def select_cache_row(cache: Any, row: int, length: int) -> Any:
    """Return a cache that views the last `length` tokens of one row of `cache`."""
    selected = _copy_structure(cache, length)
    for layer in selected.layers:
        for name in _list_states(layer, _TOKEN_STATES):
            setattr(layer, name, getattr(layer, name)[row : row + 1, :, -length:])
        for name in _list_states(layer, _FIXED_STATES):
            states = getattr(layer, name)
            setattr(layer, name, map_tensors(lambda x: x[row : row + 1], states))
    return selected


def _concatenate_states(states: Sequence[Any]) -> Any:
    """Concatenate the corresponding tensors of equally nested `states`."""
    columns = zip(*map(list_tensors, states), strict=True)
    return map_tensors(lambda _: torch.cat(next(columns)), states[0])


def _copy_structure(cache: Any, length: int) -> Any:
    """Copy `cache` and its layers but not their states, and set their token counters to `length`."""
    result = copy.copy(cache)
    result.layers = [copy.copy(layer) for layer in cache.layers]
    for layer in result.layers:
        if hasattr(layer, "cumulative_length"):
            layer.cumulative_length = length
        if hasattr(layer, "cumulative_length_linear"):
            layer.cumulative_length_linear = torch.full_like(layer.cumulative_length_linear, length)
    return result


def _list_states(layer: Any, names: Sequence[str]) -> list[str]:
    return [name for name in names if getattr(layer, name, None) is not None]


def _concatenate_left_padded(rows: Sequence[Tensor]) -> Tensor:
    _, head_count, _, dim = rows[0].shape
    length = max(row.shape[2] for row in rows)
    batch = rows[0].new_zeros(len(rows), head_count, length, dim)
    for index, row in enumerate(rows):
        batch[index, :, length - row.shape[2] :] = row[0]
    return batch
