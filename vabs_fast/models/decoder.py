"""The language model of every architecture: a packed forward pass over a preallocated KV pool."""

from functools import cached_property, partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vabs_fast.models.layers import Attention, Block, Branches, build_branch_attention, build_gated_mlp
from vabs_fast.models.weights import Weights
from vabs_fast.ops.attention import Segments
from vabs_fast.ops.layers import rotate, store_kv
from vabs_fast.ops.linear import Int16Linear, Linear


class Batch(NamedTuple):
    """The packed tokens of several sequences, one segment for each sequence."""

    ids: Tensor  # (T,)
    positions: Tensor  # (T, 3): time, row and column, which are all equal for text
    writes: Tensor  # (T,): each token's slot in the pool
    segments: Segments  # Keys are slots: the sequence's cached prefix, then its new tokens.
    visual_rows: Tensor  # (V,): the indices of the visual tokens
    features: Tensor | None  # (V, 1 + deepstack layers, width)
    output_rows: Tensor | None = (
        None  # the tokens whose hidden states are returned; None for each segment's last
    )
    probe_rows: Tensor | None = None  # the tokens whose queries are returned for each of `probe_layers`
    probe_layers: tuple[int, ...] = ()
    branches: Branches | None = None  # the keys of `segments`, split at their shared prefix


class Decoder:
    def __init__(self, model: Any, weights: Weights, axes: list[int] | None) -> None:
        """`axes` maps each RoPE frequency to one of a token's three position axes."""
        text_model, head = model.get_decoder(), model.get_output_embeddings().weight
        self._precision, self.device = weights.precision, weights.precision.device
        is_tied = head.data_ptr() == text_model.embed_tokens.weight.data_ptr()
        self._embeddings = weights.convert_embeddings(text_model.embed_tokens.weight)
        self._head = self._embeddings if is_tied else weights.convert_embeddings(head)
        self.max_positions: int = text_model.config.max_position_embeddings
        self._blocks = [_build_block(layer, weights) for layer in text_model.layers]
        self._norm = weights.build_norm(text_model.norm)
        self.heads = list(product(range(len(self._blocks)), range(text_model.config.num_attention_heads)))
        self._group_size = text_model.config.num_attention_heads // text_model.config.num_key_value_heads
        self._slot_shape = (text_model.config.num_key_value_heads, self._blocks[0].head_dim)

        # Rebuilt, because casting a model to 16 bits also rounds its `inv_freq` buffer.
        rotary = type(text_model.rotary_emb)(text_model.config)
        self._frequencies = rotary.inv_freq.to(self.device)
        self._rope_scale = rotary.attention_scaling
        self._axes = torch.tensor(axes or [0] * len(self._frequencies), device=self.device)

    @staticmethod
    def supports_config(config: Any) -> bool:
        return (
            config.model_type in ("llama", "qwen2", "qwen3", "qwen2_5_vl_text", "qwen3_vl_text")
            and config.hidden_act == "silu"
            and not getattr(config, "use_sliding_window", False)
            and config.rope_parameters["rope_type"] != "longrope"
        )

    @property
    def slot_bytes(self) -> int:
        heads, dim = self._slot_shape
        return len(self._blocks) * 2 * heads * dim * self._precision.kv_dtype.itemsize

    @cached_property
    def head(self) -> Tensor:
        return self._head.to(self._precision.dtype)

    @cached_property
    def compute_logits(self) -> Linear:
        """The full output head, packed on first use. int8 is too imprecise for it."""
        if issubclass(self._precision.linear, Int16Linear):
            return Int16Linear(self._head, None)
        return Linear(self.head, None)

    def allocate(self, slots: int) -> None:
        shape = len(self._blocks), 2, slots, *self._slot_shape
        self._pool = self._head.new_empty(shape, dtype=self._precision.kv_dtype)

    @property
    def keys(self) -> Tensor:
        """(layers, slots, heads, dim), after RoPE."""
        return self._pool[:, 0]

    @property
    def values(self) -> Tensor:
        return self._pool[:, 1]

    def shift_keys(self, keys: Tensor, offset: int) -> Tensor:
        """Return (tokens, heads, dim) `keys` as they would be with `offset` added to their positions."""
        angles = (offset * self._frequencies).repeat(len(keys), 1)
        return rotate(keys, angles.cos(), angles.sin()) if offset else keys

    def forward(self, batch: Batch) -> list[Tensor]:
        """Return the final hidden states of `output_rows`, then the queries of each probed layer.

        There is no host synchronization.
        """
        x, residual = self._embeddings[batch.ids].to(self._precision.dtype), None
        deepstack: tuple[Tensor, ...] = ()
        if batch.features is not None:
            x.index_copy_(0, batch.visual_rows, batch.features[:, 0])
            deepstack = batch.features.unbind(1)[1:]
        angles = batch.positions[:, self._axes] * self._frequencies
        rope = angles.cos() * self._rope_scale, angles.sin() * self._rope_scale
        attention, queries = self._select_attention(batch), []

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            # Writes precede reads, so a prefix can be shared in the pass that computes it.
            keys, values = self._pool[layer]
            store_kv(keys, values, batch.writes, k, v)
            if layer in batch.probe_layers:
                queries.append(q[batch.probe_rows])
            return attention(q, keys, values)

        output_rows = batch.segments.query_starts[1:] - 1 if batch.output_rows is None else batch.output_rows
        for layer, block in enumerate(self._blocks):
            is_last = block is self._blocks[-1]
            x, residual = block(x, residual, partial(attend, layer), rope, output_rows if is_last else None)
            if layer < len(deepstack) and not is_last:
                x.index_add_(0, batch.visual_rows, deepstack[layer])
        return [self._norm(x, residual), *queries]

    def _select_attention(self, batch: Batch) -> Attention:
        if batch.branches and self._pool.dtype == torch.float32:
            return build_branch_attention(batch.branches, self._slot_shape[0], self._group_size)
        return lambda q, k, v: self._precision.attend(q, k, v, batch.segments)


def _build_block(layer: Any, weights: Weights) -> Block:
    attention = layer.self_attn
    has_qk_norm = hasattr(attention, "q_norm")
    return Block(
        norm1=weights.build_norm(layer.input_layernorm),
        qkv=weights.build_fused_linears(attention.q_proj, attention.k_proj, attention.v_proj),
        head_dim=attention.head_dim,
        out=weights.build_linear(attention.o_proj),
        norm2=weights.build_norm(layer.post_attention_layernorm),
        mlp=build_gated_mlp(weights, layer.mlp),
        qk_norms=(weights.build_norm(attention.q_norm), weights.build_norm(attention.k_norm))
        if has_qk_norm
        else None,
    )
