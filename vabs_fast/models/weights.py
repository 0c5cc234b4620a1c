"""Converts a transformers model's parameters to the kernels' device, dtype and layout."""

import copy
import ctypes
import mmap
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from blake3 import blake3
from torch import Tensor, nn

from vabs_fast.models.weight_cache import WeightCache
from vabs_fast.ops.layers import add_norm, gate
from vabs_fast.ops.linear import Activation, Linear, WidenedLinear
from vabs_fast.ops.precision import Precision

_SAMPLE_SIZE = 256
_REPACKED_ROWS = 32
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_PLAIN_LAYERS = (nn.Linear, nn.Conv2d, nn.Conv3d, nn.Embedding)


class Norm(NamedTuple):
    """LayerNorm, or RMSNorm when there is no bias."""

    weight: Tensor
    bias: Tensor | None
    eps: float

    def add(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        return add_norm(x, residual, *self)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.add(x, residual)[0]


def compute_fingerprint(parameters: Iterable[Tensor]) -> str:
    """Return a digest of a sample of every parameter.

    Samples are rounded to bfloat16 and names are omitted, so the digest depends on neither the load dtype
    nor the transformers version.
    """
    digests = set()
    for parameter in parameters:
        if parameter.is_meta or type(parameter.data) is not Tensor:  # offloaded, or packed by a library
            continue
        values = parameter.data.flatten()
        middle = len(values) // 2  # A contiguous sample reads one page of a mapped checkpoint.
        # Without the copy, `numpy` could export the parameter's storage, which would then be hashed.
        sample = values[middle : middle + _SAMPLE_SIZE].to("cpu", torch.bfloat16).clone()
        digests.add(blake3(sample.view(torch.uint8).numpy().tobytes()).digest())
    return blake3(b"".join(sorted(digests))).hexdigest()[:16]


def cast_weights(model: Any, dtype: torch.dtype) -> None:
    """Cast the tensors of `state_dict`. `model.to` would also round buffers such as RoPE's frequencies."""
    stored_dtype = model.dtype
    for tensor in model.state_dict(keep_vars=True).values():
        if tensor.dtype == stored_dtype:  # A tensor of another dtype is kept in it deliberately.
            tensor.data = tensor.data.to(dtype)


def is_quantized(model: Any) -> bool:
    return getattr(model.config, "quantization_config", None) is not None


def has_plain_weight(module: Any) -> bool:
    """Return whether `module.weight` is an unquantized tensor, which can be repacked.

    Quantization libraries replace the class of the layer or of its weight, or add a scheme to the layer.
    """
    weight = getattr(module, "weight", None)
    is_ordinary = type(weight) is nn.Parameter and weight.dtype in _FLOATS
    return is_ordinary and type(module) in _PLAIN_LAYERS and not hasattr(module, "quantization_scheme")


def disable_unaligned_repacking(model: Any) -> None:
    """Stop bitsandbytes from repacking 4-bit layers whose shapes are not multiples of its block size.

    It repacks on CPUs with bfloat16 instructions, and crashes on such layers, as in vision encoders' MLPs.
    """
    for module in model.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            is_unaligned = (
                module.out_features % _REPACKED_ROWS or module.in_features % module.weight.blocksize
            )
            module.support_avx512bf16_for_cpu = not is_unaligned


class ModuleLinear(Linear):
    """Calls a quantized or adapted module, with inputs and outputs in the engine's dtype."""

    path = "the checkpoint's own layers"

    def __init__(self, module: Any, scale: Tensor | None = None, activation: Activation = "none") -> None:
        self._module, self._scale, self.activation = module, scale, activation
        # A tensor subclass that reports a float dtype accepts only inputs of that dtype.
        dtype = getattr(getattr(module, "weight", None), "dtype", None)
        self._input_dtype = dtype if dtype in _FLOATS else None

    def __call__(self, x: Tensor) -> Tensor:
        y = self._module(x.to(self._input_dtype or x.dtype)).to(x.dtype)
        return self._activated(y if self._scale is None else y * self._scale)


class Weights:
    """Builds the engine's layers from a model's modules.

    A caller's model is not modified, and its weights are shared unless they need conversion. If the model is
    `disposable`, each weight is freed once it is converted, so two copies never coexist.
    """

    def __init__(self, precision: Precision, disposable: bool, cache: WeightCache | None = None) -> None:
        self.precision, self._disposable, self._cache = precision, disposable, cache
        self._model_precision = precision

    def select_vision_precision(self) -> "Weights":
        weights = copy.copy(self)
        weights.precision = self.precision.of_tower
        return weights

    def select_model_precision(self) -> "Weights":
        """Undo `select_vision_precision`, for a vision encoder's patch embedding and projector.

        In 8 bits, these cause about a third of its squared error, and take 1% of its time.
        """
        precision = self._model_precision
        if precision.name == "float8":
            precision = Precision(precision.device, "bfloat16")
        return Weights(precision, self._disposable, self._cache)

    def convert_tensor(self, parameter: Tensor) -> Tensor:
        return parameter.detach().to(self.precision.device, self.precision.dtype)

    def convert_embeddings(self, parameter: Tensor) -> Tensor:
        """A caller's table is shared in any dtype, since only the rows that are read need conversion."""
        is_shared = not self._disposable and parameter.device == self.precision.device
        return parameter.detach() if is_shared else self.convert_tensor(parameter)

    def build_norm(self, module: Any) -> Norm:
        bias = getattr(module, "bias", None)
        eps = module.eps if hasattr(module, "eps") else module.variance_epsilon
        return Norm(
            self.convert_tensor(module.weight), None if bias is None else self.convert_tensor(bias), eps
        )

    def pack_matrix(self, weight: Tensor, bias: Tensor | None, activation: Activation = "none") -> Linear:
        return self.precision.linear(
            self.convert_tensor(weight), None if bias is None else self.convert_tensor(bias), activation
        )

    def build_linear(
        self, module: Any, scale: Tensor | None = None, activation: Activation = "none"
    ) -> Linear:
        """Convert a linear layer or a patch convolution, with its outputs multiplied by `scale`."""
        if not has_plain_weight(module):
            scale = None if scale is None else self.convert_tensor(scale)
            return ModuleLinear(module, scale, activation)
        weight, bias = module.weight.flatten(1), module.bias
        if scale is None and self._is_shared(weight):
            return self.pack_matrix(weight, bias, activation)

        def pack() -> Linear:
            if scale is None:
                return self.pack_matrix(weight, bias, activation)
            return self.pack_matrix(weight.float() * scale[:, None], bias.float() * scale, activation)

        return self._convert([module], activation, pack)

    def build_fused_linears(self, *modules: Any) -> Callable[[Tensor], Sequence[Tensor]]:
        """Convert layers with a common input, into one matrix product if their weights can be stacked."""
        if not self._can_stack(modules):
            layers = [self.build_linear(module) for module in modules]
            return lambda x: [layer(x) for layer in layers]
        widths = [len(module.weight) for module in modules]
        layer = self._stack(modules, "none")
        return lambda x: layer(x).split(widths, dim=1)

    def build_gated_linear(self, first: Any, second: Any) -> Callable[[Tensor], Tensor]:
        """Return silu(first(x)) * second(x), as one matrix product if the weights can be stacked."""
        if not self._can_stack((first, second)):
            linears = self.build_fused_linears(first, second)
            return lambda x: gate(*linears(x))
        return self._stack((first, second), "gate")

    def _can_stack(self, modules: Sequence[Any]) -> bool:
        """Stacking copies the weights, so it is done only if they need conversion anyway."""
        return all(map(has_plain_weight, modules)) and not all(
            self._is_shared(module.weight) for module in modules
        )

    def _stack(self, modules: Sequence[Any], activation: Activation) -> Linear:
        def pack() -> Linear:
            bias = (
                None if modules[0].bias is None else self.convert_tensor(torch.cat([m.bias for m in modules]))
            )
            return self.precision.linear.stacked(
                [self.convert_tensor(m.weight) for m in modules], bias, activation
            )

        return self._convert(modules, activation, pack)

    def _convert(self, modules: Sequence[Any], activation: Activation, pack: Callable[[], Linear]) -> Linear:
        """Return the cached or newly packed layer, and release the weights of `modules`."""
        linear_class = self.precision.linear
        layer = self._cache.get_or_pack(modules, activation, linear_class, pack) if self._cache else pack()
        for module in modules:
            self._release(module)
        return layer

    def _is_shared(self, weight: Tensor) -> bool:
        """Return whether the kernels can read `weight` in place."""
        is_unconverted = (weight.device, weight.dtype) == (self.precision.device, self.precision.dtype)
        return is_unconverted and self.precision.linear in (Linear, WidenedLinear)

    def _release(self, module: Any) -> None:
        if not self._disposable:
            return
        weight, module.weight = module.weight, None
        if sys.platform == "linux" and weight.is_cpu and weight.is_contiguous():
            # Pages of a mapped checkpoint stay resident until all of its tensors are gone.
            start = -(-weight.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
            length = max(0, weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
