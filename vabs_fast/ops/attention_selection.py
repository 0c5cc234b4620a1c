"""Selects a GPU's attention backend: each candidate is checked against the reference, then timed."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from vabs_fast.errors import InputError
from vabs_fast.ops.attention import AttentionKernel, Segments, attend_plain, attend_triton
from vabs_fast.ops.flash import FLASH_BACKENDS, load_flash_backend

log = logging.getLogger(__name__)

type Phase = Literal["encoder", "prefill", "decode"]

PHASES: tuple[Phase, ...] = ("encoder", "prefill", "decode")
BACKEND_VARIABLE = "VABS_ATTENTION"
TRITON = "triton"
BACKENDS = (TRITON, *FLASH_BACKENDS)
_DEFAULT_CANDIDATES = (TRITON,)
_MAX_ERROR = 0.02  # relative, in the L2 norm
_MIN_SPEEDUP = 1.05  # Timing noise must not change the selection between processes.
_MAX_PREFILL_KEYS_PER_QUERY = 8
_MAX_POOL_SLOTS = 16384
# Each segment's query count and key count. The check has a partial tile, and an empty segment as padding.
_CHECKED_LENGTHS: dict[Phase, list[tuple[int, int]]] = {
    "encoder": [(1100, 1100), (36, 36)],
    "prefill": [(1100, 1100), (9, 200), (0, 0)],
    "decode": [(1, 300), (1, 1), (1, 77), (0, 0)],
}
_TIMED_LENGTHS: dict[Phase, list[tuple[int, int]]] = {
    "encoder": [(4096, 4096)] * 2,
    "prefill": [(2048, 2048)] * 2,
    "decode": [(1, 2048)] * 32,
}


class Workload(NamedTuple):
    """The properties of an attention call that the selection depends on."""

    phase: Phase
    head_count: int
    kv_head_count: int
    head_dim: int
    dtype: torch.dtype
    kv_dtype: torch.dtype
    device: torch.device

    @classmethod
    def from_inputs(cls, q: Tensor, k: Tensor, segments: Segments) -> "Workload":
        """`decode` is any call with few queries for its keys, such as short questions on cached images."""
        phase: Phase = "prefill" if segments.causal else "encoder"
        if segments.key_rows is not None:
            phase = "prefill" if len(segments.key_rows) <= _MAX_PREFILL_KEYS_PER_QUERY * len(q) else "decode"
        return cls(phase, q.shape[1], k.shape[1], q.shape[2], q.dtype, k.dtype, q.device)

    def build_inputs(self, lengths: list[tuple[int, int]]) -> tuple[Tensor, Tensor, Tensor, Segments]:
        """Return random arguments for `attend`. A decoder's keys are scattered over a pool."""
        generator = torch.Generator(self.device).manual_seed(0)
        query_counts, key_counts = zip(*lengths, strict=True)
        slot_count, key_rows = sum(key_counts), None
        if self.phase != "encoder":
            slot_count = min(slot_count, _MAX_POOL_SLOTS)
            key_rows = torch.randint(slot_count, (sum(key_counts),), generator=generator, device=self.device)
        q, k, v = (
            torch.randn(*shape, self.head_dim, generator=generator, device=self.device).to(dtype)
            for shape, dtype in [
                ((sum(query_counts), self.head_count), self.dtype),
                *[((slot_count, self.kv_head_count), self.kv_dtype)] * 2,
            ]
        )
        query_starts, key_starts = (
            torch.tensor([0, *accumulate(counts)], dtype=torch.int32, device=self.device)
            for counts in (query_counts, key_counts)
        )
        return q, k, v, Segments(query_starts, key_starts, max(query_counts), key_rows, key_rows is not None)


@dataclass(frozen=True)
class Trial:
    """A backend's time on a workload, or the reason why it cannot be used."""

    backend: str
    seconds: float | None
    failure: str | None = None


def get_candidates() -> tuple[str, ...]:
    """Return the backends that VABS_ATTENTION allows."""
    name = os.environ.get(BACKEND_VARIABLE)
    if name and name not in ("fastest", *BACKENDS):
        raise InputError(f"{BACKEND_VARIABLE}={name!r} is not one of fastest, {', '.join(BACKENDS)}")
    return BACKENDS if name == "fastest" else (name,) if name else _DEFAULT_CANDIDATES


@cache
def load_backend(name: str) -> AttentionKernel:
    return attend_triton if name == TRITON else load_flash_backend(name)


@cache
def select_backend(workload: Workload) -> str:
    """Return the fastest candidate that passes its check, or the Triton kernel if none does."""
    candidates = get_candidates()
    if candidates == (TRITON,):
        return TRITON
    costs = {
        trial.backend: trial.seconds * (1 if trial.backend == TRITON else _MIN_SPEEDUP)
        for trial in (run_trial(name, workload) for name in candidates)
        if trial.seconds is not None
    }
    if not costs:
        failure = run_trial(candidates[0], workload).failure
        log.warning(
            "Using %s for %s attention, since %s failed: %s", TRITON, workload.phase, candidates[0], failure
        )
    return min(costs, key=costs.__getitem__, default=TRITON)


@cache
@torch.inference_mode()
def run_trial(backend: str, workload: Workload) -> Trial:
    try:
        kernel = load_backend(backend)
        q, k, v, segments = workload.build_inputs(_CHECKED_LENGTHS[workload.phase])
        expected = attend_plain(q.float(), k, v, segments)
        error = float((kernel(q, k, v, segments) - expected).norm() / expected.norm())
        if not error <= _MAX_ERROR:  # NaN also fails.
            return Trial(backend, None, f"relative error {error:.1e} exceeds {_MAX_ERROR}")
        inputs = workload.build_inputs(_TIMED_LENGTHS[workload.phase])
        return Trial(backend, measure_seconds(lambda: kernel(*inputs), workload.device))
    except ModuleNotFoundError as failure:
        return Trial(backend, None, f"module {failure.name} is not installed")
    except Exception as failure:  # Each library has its own exception for an unsupported GPU or shape.
        return Trial(backend, None, f"{type(failure).__name__}: {failure}".splitlines()[0])


def measure_seconds(launch: Callable[[], object], device: torch.device) -> float:
    """Return the median device time of `launch` with a cold L2 cache. Its first call may compile it."""
    from triton.testing import do_bench

    with torch.cuda.device(device):
        return (
            do_bench(launch, warmup=5, rep=20, return_mode="median") / 1000
        )  # All three are in milliseconds.
