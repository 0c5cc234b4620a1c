"""Linear layers whose weights are laid out once for the kernel that will multiply them."""

from collections.abc import Callable, Sequence
from typing import Literal, Self, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from vabs_fast import _native
from vabs_fast.ops.float8 import ALIGNMENT, QuantizedRows, multiply_quantized, quantize_rows
from vabs_fast.ops.layers import gate

Activation = Literal["none", "gelu", "gate"]
"""GELU is its tanh form. A gate is silu of the first half of the outputs, times the second half."""


class Linear:
    """The plain definition: (rows, inputs) to (rows, outputs), then the activation."""

    path = "torch"

    def __init__(self, weight: Tensor, bias: Tensor | None, activation: Activation = "none") -> None:
        self.weight, self.bias, self.activation = weight, bias, activation

    @classmethod
    def stacked(cls, weights: Sequence[Tensor], bias: Tensor | None, activation: Activation) -> Self:
        """One layer with the outputs of several."""
        return cls(torch.cat(list(weights)), bias, activation)

    def __call__(self, x: Tensor) -> Tensor:
        if self.activation == "gelu" and self.bias is not None and x.is_cuda:
            # cuBLAS applies the same tanh form as the product leaves the registers.
            return torch._addmm_activation(self.bias, x, self.weight.T, use_gelu=True)
        return self._activated(F.linear(x, self.weight, self.bias))

    def _activated(self, y: Tensor) -> Tensor:
        if self.activation == "gate":
            return gate(*y.chunk(2, 1))
        return F.gelu(y, approximate="tanh") if self.activation == "gelu" else y


class WidenedLinear(Linear):
    """16-bit weights multiplied in float32, for CPUs on which torch would emulate the narrow type."""

    path = "torch, in float32"

    def __call__(self, x: Tensor) -> Tensor:
        wide = F.linear(x.float(), self.weight.float(), None if self.bias is None else self.bias.float())
        return self._activated(wide).to(x.dtype)


class OneDnnLinear(Linear):
    path = "oneDNN, pre-packed"

    def __init__(self, weight: Tensor, bias: Tensor | None, activation: Activation = "none") -> None:
        super().__init__(torch.ops.mkldnn._reorder_linear_weight(weight, 1024), bias, activation)

    def __call__(self, x: Tensor) -> Tensor:
        if self.activation == "gelu":
            return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "gelu", [], "tanh")
        return self._activated(torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], ""))


class Int16Linear(Linear):
    """float32 in and out, with the products in integers (see csrc/gemm/integer.h)."""

    path = "C++ int16"
    _BITS = 16
    _PANEL, _RUN_BITS = 32, 512

    def __init__(
        self, weight: Tensor | Sequence[Tensor], bias: Tensor | None, activation: Activation = "none"
    ) -> None:
        parts = [part.float().contiguous() for part in ([weight] if isinstance(weight, Tensor) else weight)]
        self._inputs = parts[0].shape[1]
        if not (_native.HAS_INT8 if self._BITS == 8 else _native.HAS_INT16) or not all(
            part.is_cpu and part.shape[1:] == (self._inputs,) for part in parts
        ):
            raise ValueError(
                "integer linears need matrices of one width, on a CPU that has their instructions"
            )
        # Packed from each row's address: copying the rows into order first would take longer than packing.
        rows = torch.cat(
            [part.data_ptr() + part[0].nbytes * torch.arange(len(part), device="cpu") for part in parts]
        )
        self._width = len(rows) // (2 if activation == "gate" else 1)
        bias = parts[0].new_zeros(len(rows)) if bias is None else bias.float().cpu()
        source, bias = (self._in_panels(values, activation) for values in (rows, bias))
        runs = -(-self._inputs * self._BITS // self._RUN_BITS)
        super().__init__(
            source.new_empty(len(source), runs, self._RUN_BITS // 8, dtype=torch.uint8), bias, activation
        )
        self._steps = bias.new_zeros(2, len(source))
        _native.integer_pack(source.data_ptr(), self._packed(), torch.get_num_threads())

    @classmethod
    def stacked(cls, weights: Sequence[Tensor], bias: Tensor | None, activation: Activation) -> Self:
        return cls(weights, bias, activation)

    def _in_panels(self, values: Tensor, activation: Activation) -> Tensor:
        """One value an output, padded to whole panels. Under a gate, a panel has both factors of each."""
        halves = values.reshape(2 if activation == "gate" else 1, self._width)
        share = self._PANEL // len(halves)
        halves = torch.cat([halves, halves[:, -1:].expand(-1, -self._width % share)], 1)
        return halves.unflatten(1, (-1, share)).transpose(0, 1).flatten().contiguous()

    def _packed(self) -> tuple[int, int, int, int, int]:
        return self.weight.data_ptr(), self._steps.data_ptr(), len(self.weight), self._inputs, self._BITS

    def __call__(self, x: Tensor) -> Tensor:
        if x.shape[1:] != (self._inputs,) or not x.is_cpu:
            raise ValueError(f"expected CPU rows of {self._inputs} values, got {tuple(x.shape)}")
        assert self.bias is not None
        x = x.float().contiguous()
        out = x.new_empty(len(x), self._width)
        layer = self._packed(), self.bias.data_ptr(), get_args(Activation).index(self.activation)
        _native.integer_linear(
            x.data_ptr(), len(x), *layer, out.data_ptr(), self._width, torch.get_num_threads()
        )
        return out


class Int8Linear(Int16Linear):
    """Up to twice as fast, and rounds more than bfloat16 (see csrc/gemm/hadamard.h)."""

    path = "C++ int8"
    _BITS = 8


class Float8Linear(Linear):
    """bfloat16 in and out, with weights and activations scaled row by row to FP8."""

    path = "FP8"

    def __init__(self, weight: Tensor, bias: Tensor | None, activation: Activation = "none") -> None:
        self._width, padding = len(weight), -len(weight) % ALIGNMENT
        weight, self._scales, *_ = quantize_rows(F.pad(weight, (0, 0, 0, padding)))
        super().__init__(weight, None if bias is None else F.pad(bias, (0, padding)), activation)

    def __call__(self, x: Tensor | QuantizedRows) -> Tensor:
        return self._activated(self._multiply(x))

    def compute_quantized(self, x: Tensor | QuantizedRows) -> QuantizedRows:
        """Return the output as the input of another FP8 layer. Activation and quantization are one kernel."""
        return quantize_rows(self._multiply(x), self.activation)

    def _multiply(self, x: Tensor | QuantizedRows) -> Tensor:
        rows = x if isinstance(x, QuantizedRows) else quantize_rows(x)
        return multiply_quantized(rows, self.weight, self._scales, self.bias)[:, : self._width]


def chain_linears(first: Callable[[Tensor], Tensor], second: Linear) -> Callable[[Tensor], Tensor]:
    """Return `second(first(x))` as a function. Two FP8 layers exchange quantized rows."""
    if isinstance(first, Float8Linear) and isinstance(second, Float8Linear):
        return lambda x: second(first.compute_quantized(x))
    return lambda x: second(first(x))
