"""Plans cascade attention, which reads a prefix once for all the sequences that share it."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

CASCADE_VARIABLE = "VABS_CASCADE"
MAX_QUERY_COUNT = 16  # A segment with more queries is compute-bound, so sharing its reads saves nothing.
MIN_SAVED_KEY_COUNT = 16384  # Below this, the additional launch costs more than the reads that it saves.


class Cascade(NamedTuple):
    """Groups of consecutive segments, each with a common prefix. All tensors are int32.

    Group g has queries `query_starts[g]:query_starts[g + 1]`, which all attend to keys
    `prefix_starts[g]:prefix_ends[g]`. The remaining keys of segment s begin at `suffix_starts[s]`.
    """

    query_starts: Tensor
    prefix_starts: Tensor
    prefix_ends: Tensor
    suffix_starts: Tensor


def uses_cascade(device: torch.device) -> bool:
    return device.type == "cuda" and os.environ.get(CASCADE_VARIABLE) == "1"


def plan_cascade(
    key_slots: Sequence[np.ndarray], query_counts: Sequence[int], segment_count: int
) -> list[np.ndarray]:
    """Return the fields of a `Cascade` for causal segments, or no arrays if it would not be faster.

    `segment_count` includes empty padding segments. The group count is padded to a power of 4, so that
    CUDA graphs are reused.
    """
    if max(query_counts) > MAX_QUERY_COUNT or sum(map(len, key_slots[1:])) < MIN_SAVED_KEY_COUNT:
        return []
    # A prefix needs no mask, so it must end before each segment's first query.
    cached_slots = [slots[: len(slots) - count] for slots, count in zip(key_slots, query_counts, strict=True)]
    group_sizes, prefix_lengths = np.array(_group_by_prefix(cached_slots)).T
    if (group_sizes - 1) @ prefix_lengths < MIN_SAVED_KEY_COUNT:
        return []
    query_starts, key_starts = (np.cumsum([0, *counts]) for counts in (query_counts, map(len, key_slots)))
    first_segments = np.cumsum([0, *group_sizes])
    prefix_starts = key_starts[first_segments[:-1]]
    group_count = 4 ** (((len(group_sizes) - 1).bit_length() + 1) // 2)
    fields = [
        (query_starts[first_segments], group_count + 1),
        (prefix_starts, group_count),
        (prefix_starts + prefix_lengths, group_count),
        (key_starts[:-1] + prefix_lengths.repeat(group_sizes), segment_count),
    ]
    return [np.pad(field, (0, size - len(field)), "edge").astype(np.int32) for field, size in fields]


def _group_by_prefix(sequences: Sequence[np.ndarray]) -> list[tuple[int, int]]:
    """Return each group's size and prefix length. A sequence joins the last group if that saves reads."""
    groups: list[tuple[int, int]] = []
    prefix, size = sequences[0], 1
    for slots in sequences[1:]:
        length = min(len(prefix), len(slots))
        differences = np.flatnonzero(prefix[:length] != slots[:length])
        length = int(differences[0]) if len(differences) else length
        # Without the second test, a short system prompt would join sequences that have different images.
        if size * length > (size - 1) * len(prefix) and 2 * length >= len(slots):
            prefix, size = prefix[:length], size + 1
        else:
            groups.append((size, len(prefix)))
            prefix, size = slots, 1
    return [*groups, (size, len(prefix))]
