"""The fused steps between a transformer block's matrix products.

Arithmetic is float32 and results have the input's dtype. Inputs may be strided views and are never modified.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _native
from .dispatch import check_floats, check_tensor, takes_kernel, takes_native

# The norm kernel holds a whole row in registers.
WIDEST_FUSED_NORM = 32768


def add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """Returns (norm(total), total) for (T, D) rows, where total = x + residual, rounded to x's dtype.

    The norm is LayerNorm if `bias` is a tensor and RMSNorm if it is None. With no residual, total is `x`.
    """
    if takes_native(x, residual, weight, bias):
        _check_add_norm(x, residual, weight, bias)
        normed, total = x.new_empty(x.shape), x if residual is None else x.new_empty(x.shape)
        held = _dense(x, residual, weight, bias)
        _native.add_norm(_addresses(*held, normed, total), x.shape, eps, torch.get_num_threads())
        return normed, total
    if not takes_kernel(x, residual, weight, bias) or x.size(-1) > WIDEST_FUSED_NORM:
        return add_norm_plain(x, residual, weight, bias, eps)
    from ..kernels import layers

    _check_add_norm(x, residual, weight, bias)
    return layers.add_norm(x, residual, weight, bias, eps)


def add_norm_plain(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """`add_norm` in plain torch."""
    _check_add_norm(x, residual, weight, bias)
    total = x if residual is None else x + residual
    if bias is None:
        return F.rms_norm(total, weight.shape, weight, eps), total
    return F.layer_norm(total, weight.shape, weight, bias, eps), total


def _check_add_norm(x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None) -> None:
    check_floats("x", x, "T", "D")
    check_tensor("residual", residual, x.shape, x.device, x.dtype)
    check_tensor("weight", weight, x.shape[1:], x.device, x.dtype)
    check_tensor("bias", bias, x.shape[1:], x.device, x.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """Rotate-half RoPE of (T, H, Dh) heads by float32 (T, Dh/2) tables. The result is contiguous.

    With `weight` (Dh,), each head is RMS-normalised first, as Qwen3 does to queries and keys.
    """
    if takes_native(x, cos, sin, weight):
        _check_rotate(x, cos, sin, weight)
        x, out = x if x[0].is_contiguous() else x.contiguous(), x.new_empty(x.shape)
        held = _dense(cos, sin, weight)
        _native.rotate(_addresses(x, *held, out), x.shape, x.stride(0), eps, torch.get_num_threads())
        return out
    if not takes_kernel(x, cos, sin, weight):
        return rotate_plain(x, cos, sin, weight, eps)
    from ..kernels import layers

    _check_rotate(x, cos, sin, weight)
    return layers.rotate(x, cos, sin, weight, eps)


def rotate_plain(
    x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None = None, eps: float = 1e-6
) -> Tensor:
    """`rotate` in plain torch."""
    _check_rotate(x, cos, sin, weight)
    heads = x.float()
    if weight is not None:
        heads = F.rms_norm(heads, weight.shape, weight.float(), eps)
    # (low, high) becomes (low cos - high sin, high cos + low sin).
    halves = heads.unflatten(2, (2, x.shape[2] // 2))
    turned = halves * cos[:, None, None]
    turned[:, :, 0].addcmul_(halves[:, :, 1], sin[:, None], value=-1)
    turned[:, :, 1].addcmul_(halves[:, :, 0], sin[:, None])
    return turned.flatten(2).to(x.dtype).contiguous()


def _check_rotate(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None) -> None:
    check_floats("x", x, "T", "H", "Dh")
    tokens, _, size = x.shape
    if size % 2:
        raise ValueError(f"the head size must be even, not {size}")
    check_tensor("cos", cos, (tokens, size // 2), x.device, torch.float32)
    check_tensor("sin", sin, (tokens, size // 2), x.device, torch.float32)
    check_tensor("weight", weight, (size,), x.device, x.dtype)


def store_kv(keys: Tensor, values: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
    """Writes (T, H, Dh) k and v into those slots of two contiguous (S, H, Dh) pools of any float type."""
    if takes_kernel(k, v):
        from ..kernels import layers

        layers.store_kv(keys, values, slots, k, v)
    else:
        for pool, new in ((keys, k), (values, v)):
            if pool.dtype != new.dtype:  # It saturates, as the kernel's conversion to FP8 does.
                largest = min(torch.finfo(pool.dtype).max, torch.finfo(new.dtype).max)
                new = new.clamp(-largest, largest).to(pool.dtype)
            pool[slots] = new


def gate(a: Tensor, b: Tensor) -> Tensor:
    """silu(a) * b for (T, D) rows."""
    if not takes_kernel(a, b):
        return gate_plain(a, b)
    from ..kernels import layers

    _check_gate(a, b)
    return layers.gate(a, b)


def gate_plain(a: Tensor, b: Tensor) -> Tensor:
    """`gate` in plain torch. Like transformers, it rounds silu(a) to a's dtype, which spares two copies."""
    _check_gate(a, b)
    return F.silu(a).mul_(b)


def _check_gate(a: Tensor, b: Tensor) -> None:
    check_floats("a", a, "T", "D")
    check_tensor("b", b, a.shape, a.device, a.dtype)


def _dense(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
