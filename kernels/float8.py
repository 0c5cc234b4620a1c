"""The Triton kernels for `vabs_fast.ops.float8`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .strides import dense_rows, in_units


@triton.jit
def store_quantized(
    values: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    MAX_VALUE: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Store one row and its scale. `values` must be zero past the row's width."""
    columns = tl.arange(0, BLOCK)
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-12) / MAX_VALUE
    tl.store(scales + row, scale)
    tl.store(out + row * OUT_WIDTH + columns, values * (1 / scale), columns < OUT_WIDTH)


@triton.jit(do_not_specialize=["stride"])
def _quantize_rows(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    stride: tl.tensor,
    ACTIVATION: tl.constexpr,
    MAX_VALUE: tl.constexpr,
    UNIT: tl.constexpr,
    WIDTH: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    pointers, inside = x + row * stride * UNIT + columns, columns < WIDTH
    values = tl.load(pointers, inside, other=0.0).to(tl.float32)
    if ACTIVATION == "gate":
        values *= tl.sigmoid(values) * tl.load(pointers + WIDTH, inside, other=0.0).to(tl.float32)
    elif ACTIVATION == "gelu":  # (1 + tanh(u)) / 2 = sigmoid(2u), and the constant is 2 * sqrt(2 / pi).
        values *= tl.sigmoid(1.5957691216 * values * (1 + 0.044715 * values * values))
    store_quantized(values, out, scales, row, MAX_VALUE, OUT_WIDTH, BLOCK)


def quantize_rows(x: Tensor, activation: str, out: Tensor, scales: Tensor, width: int) -> None:
    """Fill `out` and `scales` with one program for each row. `width` is that of the activation's output."""
    x, block = dense_rows(x), triton.next_power_of_2(out.shape[1])
    strides, unit = in_units(x.stride(0))
    with torch.cuda.device_of(x):
        _quantize_rows[(len(x),)](
            x,
            out,
            scales,
            *strides,
            ACTIVATION=activation,
            MAX_VALUE=torch.finfo(out.dtype).max,
            UNIT=unit,
            WIDTH=width,
            OUT_WIDTH=out.shape[1],
            BLOCK=block,
            num_warps=min(max(block // 1024, 1), 16),
        )
