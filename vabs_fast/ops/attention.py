"""Attention over sequences packed end to end, with no padding."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vabs_fast import _native
from vabs_fast.ops import dispatch
from vabs_fast.ops.cascade import Cascade


class Segments(NamedTuple):
    """Segment s has queries `query_starts[s]:query_starts[s + 1]`, and keys likewise (both int32).

    With `key_rows` (int64), key i is row `key_rows[i]` of k and v, so segments can share a prefix that
    is stored once. Under a causal mask a segment's queries are its last keys. `cascade` changes only the
    speed, so a kernel may ignore it.
    """

    query_starts: Tensor
    key_starts: Tensor
    max_queries: int
    key_rows: Tensor | None = None
    causal: bool = False
    cascade: Cascade | None = None

    @classmethod
    def equal(cls, count: int, length: int, device: torch.device) -> "Segments":
        starts = torch.arange(count + 1, dtype=torch.int32, device=device) * length
        return cls(starts, starts, length)


type AttentionKernel = Callable[[Tensor, Tensor, Tensor, Segments], Tensor]


def attend(q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> Tensor:
    """(tokens, heads, dim) in and out. k and v may have fewer heads than q, and a narrower type."""
    path = attention_path(q.device, q.dtype)
    if path == "Triton":
        from vabs_fast.ops.attention_selection import Workload, load_backend, select_backend

        if segments.cascade or not q.is_cuda:
            return attend_triton(q, k, v, segments)
        return load_backend(select_backend(Workload.from_inputs(q, k, segments)))(q, k, v, segments)
    if path == "C++ int16":
        return attend_int16(q.float(), k, v, segments).to(q.dtype)
    return attend_plain(q, k, v, segments)


def attention_path(device: torch.device, dtype: torch.dtype) -> str:
    """The kernel that `attend` takes. Only "torch" reads the segments on the host."""
    if dtype not in (torch.bfloat16, torch.float16):
        return "torch"
    if dispatch.uses_triton(device):
        return "Triton"
    return "C++ int16" if device.type == "cpu" and _native.HAS_INT16 else "torch"


def attend_triton(q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> Tensor:
    from vabs_fast.kernels import attention as kernel

    return kernel.attend(q, k, v, *segments)


def attend_plain(q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> Tensor:
    spans = zip(pairwise(segments.query_starts.tolist()), pairwise(segments.key_starts.tolist()), strict=True)
    out = q.new_zeros(q.shape)
    for (q0, q1), (k0, k1) in spans:
        if q0 < q1:
            rows = slice(k0, k1) if segments.key_rows is None else segments.key_rows[k0:k1]
            out[q0:q1] = _attend_one(q[q0:q1], k[rows].to(q.dtype), v[rows].to(q.dtype), segments.causal)
    return out


def _attend_one(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    if not q.is_cpu:
        # Without FlashAttention, a GPU would take grouped heads to the kernel that stores every score.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    # torch aligns its own causal mask top-left, which is right only when nothing is cached.
    cached, mask = len(k) - len(q), None
    if causal and cached:
        mask = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril(cached)
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal and not cached, enable_gqa=q.is_cpu)
    return out[0].transpose(0, 1)


def attend_int16(q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> Tensor:
    """`attend` for float32 CPU queries, with both products in 16-bit integers (see csrc/gemm/integer.h)."""
    return _attend_in_integers(q, k, v, segments, 16)


def attend_int8(q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> Tensor:
    """`attend_int16` with queries and keys in 8 bits. The softmax's weights keep 16, for their long tail."""
    return _attend_in_integers(q, k, v, segments, 8)


def _attend_in_integers(q: Tensor, k: Tensor, v: Tensor, segments: Segments, score_bits: int) -> Tensor:
    rows, dim = segments.key_rows, q.shape[2]
    if k.dtype != torch.float32 and rows is not None:  # Only the rows that are read are widened.
        k, v, rows = k[rows], v[rows], None
    k, v = k.float(), v.float()
    if not _native.HAS_INT16 or any(x.dtype != torch.float32 or not x.is_cpu for x in (q, k, v)):
        raise ValueError("int16 attention needs float32 tensors on a CPU with AVX2")
    q, k, v = (x if x.stride()[1:] == (dim, 1) else x.contiguous() for x in (q, k, v))
    out = q.new_empty(q.shape)
    heads = [(x.data_ptr(), x.stride(0), x.shape[1]) for x in (q, k, v)]
    _native.integer_attend(
        heads[0],
        heads[1],
        heads[2],
        dim,
        segments.query_starts.data_ptr(),
        segments.key_starts.data_ptr(),
        len(segments.query_starts) - 1,
        0 if rows is None else rows.data_ptr(),
        segments.causal,
        score_bits,
        out.data_ptr(),
        torch.get_num_threads(),
    )
    return out
