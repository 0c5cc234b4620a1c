"""The FlashAttention libraries, behind the signature of `attend`."""

import inspect
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from vabs_fast.ops.attention import AttentionKernel, Segments

TORCH_FLASH = "torch-flash"
_PACKAGE_MODULES = {
    "flash-attn-2": "flash_attn.flash_attn_interface",
    "flash-attn-3": "flash_attn_interface",
    "flash-attn-4": "flash_attn.cute",
}
FLASH_BACKENDS = (TORCH_FLASH, *_PACKAGE_MODULES)


def load_flash_backend(name: str) -> AttentionKernel:
    """Import one of `FLASH_BACKENDS`. Raise ModuleNotFoundError if its package is not installed."""
    if name != TORCH_FLASH:
        return partial(_attend_with_package, import_module(_PACKAGE_MODULES[name]).flash_attn_varlen_func)
    from torch.nn.attention.varlen import varlen_attn

    # torch 2.11 has neither option. `num_splits` excludes cuDNN, which builds a plan for every new shape.
    parameters = inspect.signature(varlen_attn).parameters
    options: Any = {
        key: value for key, value in (("enable_gqa", True), ("num_splits", 1)) if key in parameters
    }
    return partial(_attend_with_torch, partial(varlen_attn, **options))


def _attend_with_torch(
    varlen_attn: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, segments: Segments
) -> Tensor:
    arguments = _build_arguments(q, k, v, segments).values()
    return varlen_attn(*arguments, window_size=(-1, 0 if segments.causal else -1))


def _attend_with_package(
    varlen_function: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, segments: Segments
) -> Tensor:
    output = varlen_function(**_build_arguments(q, k, v, segments), causal=segments.causal)
    return output[0] if isinstance(output, tuple) else output  # Version 4 also returns the log-sum-exp.


def _build_arguments(q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> dict[str, Any]:
    """Gather the keys, since the KV pool's page size is 1. No tensor is read on the host."""
    if (rows := segments.key_rows) is not None:
        # Versions 3 and 4 multiply values past the last segment by zero, and a padding slot may hold NaN.
        is_padding = torch.arange(len(rows), device=rows.device) >= segments.key_starts[-1]
        rows = torch.where(is_padding, rows[0], rows)
        k, v = k[rows], v[rows]
    q, k, v = (x.to(q.dtype) if x.stride(-1) == 1 else x.to(q.dtype).contiguous() for x in (q, k, v))
    return {
        "q": q,
        "k": k,
        "v": v,
        "cu_seqlens_q": segments.query_starts,
        "cu_seqlens_k": segments.key_starts,
        # With max_seqlen_q=1, version 2 assumes one query for each segment, which padding violates.
        "max_seqlen_q": max(segments.max_queries, 2),
        "max_seqlen_k": len(k),
    }
