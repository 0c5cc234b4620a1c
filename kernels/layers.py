"""Triton kernels for `vabs_fast.ops.layers`. Each reads its inputs once and computes in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .float8 import store_quantized
from .strides import dense_rows, in_units

# Elements that one program of an elementwise kernel loads from each operand.
TILE = 1024


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["x_stride", "residual_stride"])
def _add_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    normed: tl.tensor,
    scales: tl.tensor,
    total: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    eps: tl.tensor,
    MAX_VALUE: tl.constexpr,
    UNIT: tl.constexpr,
    WIDTH: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    values = _load(x + row * x_stride * UNIT + columns, inside)
    if residual is not None:
        values += _load(residual + row * residual_stride * UNIT + columns, inside)
        # The norm sees the rounded sum, as it would if the add were its own op.
        rounded = values.to(total.dtype.element_ty)
        tl.store(total + row * WIDTH + columns, rounded, inside)
        values = rounded.to(tl.float32)
    if bias is not None:
        # LayerNorm is RMSNorm of the centred row. E[x^2] - E[x]^2 would cancel when the mean is large.
        values = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    values *= _load(weight + columns, inside)
    if bias is not None:
        values += _load(bias + columns, inside)
    if scales is None:
        tl.store(normed + row * WIDTH + columns, values, inside)
    else:
        store_quantized(values, normed, scales, row, MAX_VALUE, OUT_WIDTH, BLOCK)


def add_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    quantized_output: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """One program a row. `quantized_output` receives the normalized rows in FP8, and their scales."""
    rows, width = x.shape
    normed, scales = quantized_output or (x.new_empty(x.shape), None)
    total = x if residual is None else x.new_empty(x.shape)
    x = dense_rows(x)
    residual = None if residual is None else dense_rows(residual)
    strides, unit = in_units(x.stride(0), 0 if residual is None else residual.stride(0))
    block = triton.next_power_of_2(normed.shape[1])
    with torch.cuda.device_of(x):
        _add_norm[(rows,)](
            x,
            residual,
            weight.contiguous(),
            None if bias is None else bias.contiguous(),
            normed,
            scales,
            total,
            *strides,
            float(eps),
            MAX_VALUE=None if scales is None else torch.finfo(normed.dtype).max,
            UNIT=unit,
            WIDTH=width,
            OUT_WIDTH=normed.shape[1],
            BLOCK=block,
            num_warps=min(max(block // 512, 1), 16),
        )
    return normed, total


@triton.jit(do_not_specialize=["rows", "token_stride", "head_stride", "cos_stride", "sin_stride"])
def _rotate(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    cos_stride: tl.tensor,
    sin_stride: tl.tensor,
    eps: tl.tensor,
    UNIT: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    # A row is one head of one token.
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    token = row // HEADS
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    inside = (row < rows) & (pair < HALF)
    source = x + (token * token_stride + row % HEADS * head_stride) * UNIT + pair
    low = _load(source, inside)
    high = _load(source + HALF, inside)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)[:, None]
        low *= scale * _load(weight + pair, pair < HALF)
        high *= scale * _load(weight + HALF + pair, pair < HALF)
    c = _load(cos + token * cos_stride * UNIT + pair, inside)
    s = _load(sin + token * sin_stride * UNIT + pair, inside)
    target = out + row * (2 * HALF) + pair
    tl.store(target, low * c - high * s, inside)
    tl.store(target + HALF, high * c + low * s, inside)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """One program for a few whole heads."""
    tokens, heads, size = x.shape
    out = x.new_empty(x.shape)
    x, cos, sin = dense_rows(x), dense_rows(cos), dense_rows(sin)
    strides, unit = in_units(x.stride(0), x.stride(1), cos.stride(0), sin.stride(0))
    block_half = triton.next_power_of_2(size // 2)
    block_rows = max(TILE // block_half, 1)
    with torch.cuda.device_of(x):
        _rotate[(triton.cdiv(tokens * heads, block_rows),)](
            x,
            cos,
            sin,
            None if weight is None else weight.contiguous(),
            out,
            tokens * heads,
            *strides,
            float(eps),
            UNIT=unit,
            HEADS=heads,
            HALF=size // 2,
            BLOCK_ROWS=block_rows,
            BLOCK_HALF=block_half,
        )
    return out


@triton.jit(do_not_specialize=["k_stride", "v_stride"], do_not_specialize_on_alignment=["slots"])
def _store_kv(
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    UNIT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside, targets = columns < WIDTH, tl.load(slots + token) * WIDTH + columns
    tl.store(keys + targets, _load(k + token * k_stride * UNIT + columns, inside), inside)
    tl.store(values + targets, _load(v + token * v_stride * UNIT + columns, inside), inside)


def store_kv(keys: Tensor, values: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
    """One program a token."""
    k, v = dense_rows(k.flatten(1)), dense_rows(v.flatten(1))
    (tokens, width), (strides, unit) = k.shape, in_units(k.stride(0), v.stride(0))
    with torch.cuda.device_of(k):
        _store_kv[(tokens,)](
            keys, values, slots, k, v, *strides, UNIT=unit, WIDTH=width, BLOCK=triton.next_power_of_2(width)
        )


@triton.jit(do_not_specialize=["a_stride", "b_stride"])
def _gate(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    UNIT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    switch = _load(a + row * a_stride * UNIT + columns, inside)
    values = _load(b + row * b_stride * UNIT + columns, inside)
    tl.store(out + row * WIDTH + columns, switch * tl.sigmoid(switch) * values, inside)


def gate(a: Tensor, b: Tensor) -> Tensor:
    """One program for each tile of a row."""
    rows, width = a.shape
    out = a.new_empty(a.shape)
    a, b = dense_rows(a), dense_rows(b)
    strides, unit = in_units(a.stride(0), b.stride(0))
    with torch.cuda.device_of(a):
        _gate[(rows, triton.cdiv(width, TILE))](a, b, out, *strides, UNIT=unit, WIDTH=width, BLOCK=TILE)
    return out
