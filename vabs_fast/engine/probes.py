"""Attention maps: from chosen text tokens of a prompt to the cells of its last view."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vabs_fast.backends.base import AttentionHead
from vabs_fast.ops.attention_weights import attention_weights
from vabs_fast.ops.dispatch import upload_all


class Probe(NamedTuple):
    """A request for an attention map. Its tokens are text after the prompt's last view."""

    heads: Sequence[AttentionHead]
    tokens: Sequence[int]  # offsets from the end of the prompt; the last token is 1
    cells: np.ndarray  # (rows, columns): the index in the prompt of the token that shows each cell


def compute_attention_maps(
    probes: Sequence[Probe], slots: Sequence[np.ndarray], queries: Mapping[int, Tensor], keys: Tensor
) -> list[Tensor]:
    """Return each probe's (heads, rows, columns) map, averaged over its tokens.

    `slots` has each probe's prompt. `queries` has the probes' tokens in order, by layer, and `keys` is the
    (layers, slots, heads, dim) pool. Both are after RoPE.
    """
    device, starts = keys.device, np.cumsum([0, *map(len, slots)]).tolist()
    spans = [
        (starts[n], starts[n + 1] - offset + 1) for n, probe in enumerate(probes) for offset in probe.tokens
    ]
    heads = sorted({head for probe in probes for head in probe.heads})
    counts, head_indices = (
        Counter(layer for layer, _ in heads),
        {head: index for index, head in enumerate(heads)},
    )
    # The flat indices of each map's values in the (heads, keys) attention weights.
    max_key_count = max(map(len, slots))
    map_indices = [
        np.add.outer([head_indices[head] * max_key_count for head in probe.heads], probe.cells)
        for probe in probes
    ]
    arrays = [np.concatenate(slots), np.array(spans), np.array([head for _, head in heads]), *map_indices]
    key_rows, key_spans, all_heads, *indices = upload_all(arrays, device)
    by_layer = [
        attention_weights(
            queries[layer][: len(spans)], keys[layer], layer_heads, key_rows, key_spans, max_key_count
        )
        for layer, layer_heads in zip(counts, all_heads.split(list(counts.values())), strict=True)
    ]
    by_probe = torch.cat(by_layer, 1).split([len(probe.tokens) for probe in probes])
    return [weights.mean(0).take(index) for weights, index in zip(by_probe, indices, strict=True)]
