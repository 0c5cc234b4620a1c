"""Matrix products in FP8, with a scale for each row of activations and of weights.

Quantization is fused into the op that produces the rows, so they are never stored in 16 bits.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .dispatch import takes_kernel
from .layers import WIDEST_FUSED_NORM, add_norm_plain

FLOAT8 = torch.float8_e4m3fn
ALIGNMENT = 16  # cuBLAS requires both sides of an FP8 weight to be multiples of this.


class QuantizedRows(NamedTuple):
    """(T, `width`) rows that were `dtype`. A layer with no FP8 kernel reads them through `dtype` and `to`."""

    values: Tensor  # FP8, with zero columns up to a multiple of `ALIGNMENT`
    scales: Tensor  # (T, 1), float32
    width: int
    dtype: torch.dtype

    def to(self, dtype: torch.dtype) -> Tensor:
        return (self.values[:, : self.width].float() * self.scales).to(dtype)


def quantize_rows(x: Tensor, activation: str = "none") -> QuantizedRows:
    """Apply a `Linear` activation to (T, D) rows, and quantize the result."""
    if not takes_kernel(x):
        return quantize_rows_plain(x, activation)
    from ..kernels import float8

    output = _allocate_rows(x, x.shape[1] // (2 if activation == "gate" else 1))
    float8.quantize_rows(x, activation, output.values, output.scales, output.width)
    return output


def quantize_rows_plain(x: Tensor, activation: str = "none") -> QuantizedRows:
    """`quantize_rows` in plain torch."""
    rows = x.float()
    if activation == "gate":
        gates, values = rows.chunk(2, 1)
        rows = F.silu(gates) * values
    elif activation == "gelu":
        rows = F.gelu(rows, approximate="tanh")
    scales = rows.abs().amax(1, keepdim=True).clamp(min=1e-12) / torch.finfo(FLOAT8).max
    width = rows.shape[1]
    return QuantizedRows(F.pad(rows / scales, (0, -width % ALIGNMENT)).to(FLOAT8), scales, width, x.dtype)


def add_norm_quantized(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[QuantizedRows, Tensor]:
    """`add_norm`, with the normalized rows quantized."""
    if not takes_kernel(x, residual, weight, bias) or x.shape[1] > WIDEST_FUSED_NORM:
        return add_norm_quantized_plain(x, residual, weight, bias, eps)
    from ..kernels import layers

    output = _allocate_rows(x, x.shape[1])
    return output, layers.add_norm(x, residual, weight, bias, eps, (output.values, output.scales))[1]


def add_norm_quantized_plain(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[QuantizedRows, Tensor]:
    """`add_norm_quantized` in plain torch."""
    normed, total = add_norm_plain(x, residual, weight, bias, eps)
    return quantize_rows_plain(normed), total


def _allocate_rows(x: Tensor, width: int) -> QuantizedRows:
    values = x.new_empty(len(x), width + -width % ALIGNMENT, dtype=FLOAT8)
    return QuantizedRows(values, x.new_empty(len(x), 1, dtype=torch.float32), width, x.dtype)


def multiply_quantized(
    x: QuantizedRows, weight: Tensor, weight_scales: Tensor, bias: Tensor | None
) -> Tensor:
    """Return `x @ weight.T + bias` in `x.dtype`, for the values and scales of a quantized weight."""
    if weight.is_cuda:
        return torch._scaled_mm(
            x.values, weight.T, x.scales, weight_scales.T, bias, out_dtype=x.dtype, use_fast_accum=True
        )
    y = x.values.float() @ weight.float().T * x.scales * weight_scales.T
    return (y if bias is None else y + bias).to(x.dtype)
