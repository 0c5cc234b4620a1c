"""The pre-norm transformer block of every vision encoder and decoder, and shared-prefix attention."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vabs_fast.models.weights import Norm, Weights
from vabs_fast.ops.float8 import add_norm_quantized
from vabs_fast.ops.layers import rotate
from vabs_fast.ops.linear import Float8Linear, Linear, chain_linears

type Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
type Rope = tuple[Tensor, Tensor]  # cos and sin, float32, (tokens, head_dim / 2)

_MIN_BRANCH_COUNT = 3


@dataclass
class Block:
    norm1: Norm
    qkv: Callable[[Tensor], Sequence[Tensor]]
    head_dim: int
    out: Linear
    norm2: Norm
    mlp: Callable[[Tensor], Tensor]
    qk_norms: tuple[Norm, Norm] | None = None  # over each head, before RoPE

    def __call__(
        self,
        x: Tensor,
        residual: Tensor | None,
        attention: Attention,
        rope: Rope | None = None,
        output_rows: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Take and return the hidden state as `x` and `residual`, which the next norm adds.

        With `output_rows`, only those rows are returned.
        """
        x, residual = self._add_norm(self.norm1, x, residual)
        q, k, v = (part.unflatten(1, (-1, self.head_dim)) for part in self.qkv(x))
        if rope and self.qk_norms:
            q, k = (rotate(y, *rope, n.weight, n.eps) for y, n in zip((q, k), self.qk_norms, strict=True))
        elif rope:
            q, k = rotate(q, *rope), rotate(k, *rope)
        x = attention(q, k, v).flatten(1)
        del q, k, v  # Memory peaks in the MLP.
        if output_rows is not None:
            x, residual = x[output_rows], residual[output_rows]
        x, residual = self._add_norm(self.norm2, self.out(x), residual)
        return self.mlp(x), residual

    def _add_norm(self, norm: Norm, x: Tensor, residual: Tensor | None) -> tuple[Any, Tensor]:
        """In FP8, the normalized rows are `QuantizedRows`, which only a linear layer accepts."""
        if isinstance(self.out, Float8Linear):
            return add_norm_quantized(x, residual, *norm)
        return norm.add(x, residual)


def build_mlp(
    weights: Weights, first: Any, activation: Any, second: Any, scale: Tensor | None = None
) -> Callable[[Tensor], Tensor]:
    is_fused = type(activation).__name__ in ("GELUTanh", "NewGELUActivation")
    up, down = (
        weights.build_linear(first, activation="gelu" if is_fused else "none"),
        weights.build_linear(second, scale),
    )
    return chain_linears(up if is_fused else lambda x: activation(up(x)), down)


def build_clip_block(weights: Weights, layer: Any, mlp: Callable[[Tensor], Tensor]) -> Block:
    """Convert an encoder layer that has CLIP's module names, as those of SigLIP and OWL-ViT do."""
    attention = layer.self_attn
    return Block(
        norm1=weights.build_norm(layer.layer_norm1),
        qkv=weights.build_fused_linears(attention.q_proj, attention.k_proj, attention.v_proj),
        head_dim=attention.head_dim,
        out=weights.build_linear(attention.out_proj),
        norm2=weights.build_norm(layer.layer_norm2),
        mlp=mlp,
    )


def build_gated_mlp(weights: Weights, module: Any) -> Callable[[Tensor], Tensor]:
    up, down = (
        weights.build_gated_linear(module.gate_proj, module.up_proj),
        weights.build_linear(module.down_proj),
    )
    return chain_linears(up, down)


class Branches(NamedTuple):
    prefix_slots: Tensor  # (prefix length,): shared by all tokens
    suffix_slots: Tensor  # (tokens, suffix length), padded
    is_padding: Tensor  # (tokens, suffix length)


def find_branches(key_slots: Sequence[np.ndarray], query_counts: Sequence[int]) -> Branches | None:
    """Split the sequences' slots into a shared prefix and a suffix for each query.

    Return None if attending sequence by sequence is faster.
    """
    if len(key_slots) < _MIN_BRANCH_COUNT or sum(query_counts) > 2 * len(key_slots):
        return None
    rows = [
        slots[: len(slots) - offset]
        for slots, n in zip(key_slots, query_counts, strict=True)
        for offset in range(n)[::-1]
    ]
    lengths = np.array([len(row) for row in rows])
    padded = np.zeros((len(rows), lengths.max()), np.int64)
    for out, row in zip(padded, rows, strict=True):
        out[: len(row)], out[len(row) :] = row, row[-1]
    prefix_length = min(lengths.min() - 1, np.cumprod((padded == padded[0]).all(0)).sum())
    if 3 * prefix_length < lengths.max():
        return None
    is_padding = np.arange(prefix_length, lengths.max()) >= lengths[:, None]
    return Branches(
        *map(torch.from_numpy, (padded[0, :prefix_length], padded[:, prefix_length:], is_padding))
    )


def build_branch_attention(branches: Branches, kv_head_count: int, group_size: int) -> Attention:
    """Return CPU attention that reads the shared prefix once for all queries."""
    (token_count, suffix_length), prefix_length = branches.suffix_slots.shape, len(branches.prefix_slots)
    # Row indices into the pool viewed as (slots * heads, dim), in head-major order.
    prefix_slots, suffix_slots = (
        (slots.flatten() * kv_head_count + torch.arange(kv_head_count)[:, None]).flatten()
        for slots in branches[:2]
    )
    bags = suffix_slots.view(-1, suffix_length).repeat_interleave(group_size, 0)
    bias = torch.where(branches.is_padding, -torch.inf, 0).repeat(kv_head_count, 1)[:, None]

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        dim = q.shape[2]
        k, v = k.flatten(0, 1), v.flatten(0, 1)
        q = q.unflatten(1, (kv_head_count, group_size)).transpose(0, 1).contiguous().flatten(1, 2) * dim**-0.5
        prefix_scores = q @ k.index_select(0, prefix_slots).view(kv_head_count, prefix_length, dim).mT
        suffix_scores = bias.baddbmm(
            q.view(-1, group_size, dim), k.index_select(0, suffix_slots).view(-1, suffix_length, dim).mT
        )
        weights = torch.cat([prefix_scores, suffix_scores.view(kv_head_count, -1, suffix_length)], 2).softmax(
            2
        )
        out = F.embedding_bag(
            bags, v, mode="sum", per_sample_weights=weights[..., prefix_length:].reshape(bags.shape)
        )
        out = out.view(q.shape).baddbmm_(
            weights[..., :prefix_length],
            v.index_select(0, prefix_slots).view(kv_head_count, prefix_length, dim),
        )
        return out.view(kv_head_count, token_count, group_size, dim).transpose(0, 1).flatten(1, 2)

    return attend
