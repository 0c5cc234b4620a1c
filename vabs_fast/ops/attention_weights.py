"""The attention weights of a few queries, which fused attention kernels never write out.

Each query reads its keys in place from the KV cache, so the work and the memory grow with the number of
keys and not with its square.
"""

import torch
from torch import Tensor

from .dispatch import check_floats, check_tensor, takes_kernel


def attention_weights(
    q: Tensor, k: Tensor, heads: Tensor, key_rows: Tensor, spans: Tensor, max_keys: int
) -> Tensor:
    """softmax(q . k / sqrt(dim)) in the chosen query heads, as float32 (queries, heads, max_keys).

    q is (queries, query heads, dim) and k is (slots, key heads, dim). Query i attends to the rows
    `key_rows[spans[i, 0]:spans[i, 1]]` of k, and its weights are zero past them. Indices are int64.
    """
    _check(q, k, heads, key_rows, spans)
    if takes_kernel(q, k):
        from ..kernels import attention_weights as kernel

        return kernel.attention_weights(q, k, heads, key_rows, spans, max_keys)
    # Only the chosen heads' keys are gathered, and all the queries share one product.
    places = spans[:, :1] + torch.arange(max_keys, device=q.device)
    is_padding = places >= spans[:, 1:]
    rows = key_rows[places.masked_fill(is_padding, 0)]
    keys = k[rows[:, None, :], (heads // (q.shape[1] // k.shape[1]))[None, :, None]]
    scores = (keys.float() @ q[:, heads, :, None].float())[..., 0] * q.shape[2] ** -0.5
    return scores.masked_fill(is_padding[:, None], -torch.inf).softmax(2)


def attention_weights_plain(
    q: Tensor, k: Tensor, heads: Tensor, key_rows: Tensor, spans: Tensor, max_keys: int
) -> Tensor:
    """`attention_weights`, one query and one head at a time."""
    _check(q, k, heads, key_rows, spans)
    weights = q.new_zeros(len(q), len(heads), max_keys, dtype=torch.float32)
    group = q.shape[1] // k.shape[1]
    for query, (start, end) in enumerate(spans.tolist()):
        for index, head in enumerate(heads.tolist()):
            scores = k[key_rows[start:end], head // group].float() @ q[query, head].float()
            weights[query, index, : end - start] = (scores / q.shape[2] ** 0.5).softmax(0)
    return weights


def _check(q: Tensor, k: Tensor, heads: Tensor, key_rows: Tensor, spans: Tensor) -> None:
    check_floats("q", q, "queries", "heads", "dim")
    check_floats("k", k, "slots", "heads", "dim")
    check_tensor("k", k, (*k.shape[:2], q.shape[2]), q.device, None)
    check_tensor("heads", heads, (len(heads),), q.device, torch.int64)
    check_tensor("key_rows", key_rows, (len(key_rows),), q.device, torch.int64)
    check_tensor("spans", spans, (len(q), 2), q.device, torch.int64)
    if q.shape[1] % k.shape[1]:
        raise ValueError(f"{q.shape[1]} query heads cannot share {k.shape[1]} key heads evenly")
