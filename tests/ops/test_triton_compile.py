"""Compiles what the real launchers would launch, at real models' sizes, for an A100 and an H100.

The tensors are on the meta device and a stand-in driver names the target, so this needs no GPU.
"""

import re
import subprocess
from types import SimpleNamespace

import pytest
import torch

from vabs_fast.ops import dispatch
from vabs_fast.ops.attention import Segments, attend
from vabs_fast.ops.attention_weights import attention_weights
from vabs_fast.ops.cascade import Cascade
from vabs_fast.ops.float8 import FLOAT8, add_norm_quantized, quantize_rows
from vabs_fast.ops.layers import WIDEST_FUSED_NORM, add_norm, gate, rotate, store_kv
from vabs_fast.ops.scoring import fuse_scores, positive_logprob

triton = pytest.importorskip("triton")

# The least that a block may use on any supported card (sm_86 and sm_89).
SHARED_MEMORY = 99 * 1024
FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
YES, NO = range(12), range(100, 112)


def blank(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def logits(**evidence):
    return lambda rows: positive_logprob(blank(rows, 151_936), YES, **evidence)


def head(states=BF16, weights=BF16, vocabulary=151_936, width=4096, **evidence):
    weight = blank(vocabulary, width, dtype=weights)
    return lambda rows: positive_logprob(blank(rows, width, dtype=states), YES, weight=weight, **evidence)


def level(observed=True, guided=False, **options):
    def call(parents):
        evidence = blank(parents * 5, dtype=FP32)
        heuristic = evidence if guided else None
        fuse_scores(evidence, evidence if observed else None, [5] * parents, heuristic=heuristic, **options)

    return call


def norm(width, residual, bias, dtype=BF16):
    def call(rows):
        x, weight = blank(rows, width, dtype=dtype), blank(width, dtype=dtype)
        add_norm(x, x if residual else None, weight, weight if bias else None, 1e-6)

    return call


def heads(count, size, normed=False):
    def call(rows):
        table = blank(rows, size // 2, dtype=FP32)
        rotate(blank(rows, 3, count, size)[:, 0], table, table, blank(size) if normed else None)

    return call


def gated(width):
    return lambda rows: gate(blank(rows, 2 * width)[:, :width], blank(rows, width))


def probed(count, key_heads, size):
    def call(rows):
        chosen, key_rows, spans = (
            blank(*shape, dtype=torch.int64) for shape in [(rows % 5 + 1,), (9000,), (rows, 2)]
        )
        attention_weights(
            blank(rows, count, size), blank(65_537, key_heads, size), chosen, key_rows, spans, 256 + rows
        )

    return call


def attention(count, key_heads, size, queries, paged=True):
    def call(rows):
        segments = 1 if queries == 1 else rows  # More of them would not be split, which is another kernel.
        starts = blank(segments + 1, dtype=torch.int32)
        key_rows = blank(9000 + rows, dtype=torch.int64) if paged else None
        k, v = blank(65_537, 2, key_heads, size).unbind(1)
        attend(
            blank(segments * queries, count, size), k, v, Segments(starts, starts, queries, key_rows, paged)
        )

    return call


def attend_cascade(rows):
    starts, pool = blank(17, dtype=torch.int32), blank(65_537, 8, 128)
    cascade = Cascade(starts[:2], starts[:1], starts[:1], starts[:16])
    segments = Segments(starts, starts, 1, blank(9000 + rows, dtype=torch.int64), True, cascade)
    attend(blank(16, 32, 128), pool, pool, segments)


def stored(rows):
    pool, new = blank(65_537, 8, 128), blank(rows, 6, 8, 128)[:, 0]
    store_kv(pool, pool, blank(rows, dtype=torch.int64), new, new)


CALLS = {
    "attend-decode": attention(32, 8, 128, 1),
    "attend-prefill": attention(32, 8, 128, 3300),
    "attend-tower-72": attention(16, 16, 72, 4096, paged=False),
    "attend-cascade": attend_cascade,
    "store_kv": stored,
    "attention_weights-64": probed(15, 5, 64),
    "attention_weights-128": probed(32, 8, 128),
    "logits": logits(),
    "logits-sum_logs": logits(sum_logs=True),
    "logits-log_odds": logits(negative=NO),
    "head": head(),
    "head-sum_logs": head(sum_logs=True),
    "head-log_odds": head(negative=NO),
    "head-narrow-log_odds": head(vocabulary=49_280, width=960, negative=NO),
    "head-ragged-fp16": head(FP16, FP16, vocabulary=151_674, width=3584),
    "head-fp32": head(FP32, FP32),
    "head-mixed": head(FP32, BF16),
    "fuse": level(),
    "fuse-siblings-fixed": level(guided=True, level_softmax=False, prior_weight=0.5),
    "fuse-unobserved": level(observed=False),
    "rms_norm": norm(3584, residual=False, bias=False),
    "add-rms_norm": norm(4096, residual=True, bias=False),
    "layer_norm": norm(1280, residual=False, bias=True),
    "add-layer_norm": norm(1152, residual=True, bias=True),
    "add-layer_norm-widest": norm(WIDEST_FUSED_NORM, residual=True, bias=True, dtype=FP32),
    "rotate-64": heads(15, 64),
    "rotate-72": heads(16, 72),
    "rotate-80": heads(16, 80),
    "rotate-128-normed": heads(32, 128, normed=True),
    "gate-3420": gated(3420),
    "gate-18944": gated(18944),
}


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def launched(request, monkeypatch):
    """The compiled kernels that ops on meta tensors would have launched, in order."""
    target = triton.backends.compiler.GPUTarget("cuda", request.param, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: target,  # keys Triton's cache, apart from any real device
        get_current_stream=lambda _: None,
        get_current_target=lambda: target,
    )
    kernels = []
    run = triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernels.append(run(self, *args, warmup=True, **kwargs))

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    monkeypatch.setattr(dispatch, "uses_triton", lambda _: True)
    return kernels


def stack_bytes(kernel, folder):
    """Each thread's stack frame, which is where ptxas puts spilled registers."""
    cubin = folder / "kernel.cubin"
    cubin.write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


@pytest.mark.parametrize("name", CALLS)
def test_fits_the_card_and_compiles_once(launched, name, tmp_path):
    CALLS[name](24)
    kernels = launched.copy()
    assert kernels
    for kernel in kernels:
        assert stack_bytes(kernel, tmp_path) == 0, f"{kernel.name} spills registers"
        assert kernel.metadata.shared <= SHARED_MEMORY, kernel.name
    for rows in (1, 7, 64, 100_000):
        launched.clear()
        CALLS[name](rows)
        assert launched == kernels


@pytest.mark.parametrize("name", ["head-log_odds", "logits-log_odds", "fuse"])
def test_takes_one_launch(launched, name):
    CALLS[name](24)
    assert len(launched) == 1


def test_the_head_streams_through_tensor_cores(launched):
    CALLS["head"](24)
    assert "mma" in launched[0].asm["ptx"]
    assert "cp.async" in launched[0].asm["ptx"]


def test_float32_is_not_rounded_to_tf32(launched):
    CALLS["head-fp32"](24)
    assert "mma" not in launched[0].asm["ptx"]


@pytest.mark.parametrize("name", ["logits", "add-layer_norm", "rotate-72", "gate-3420"])
def test_loads_are_vectorised(launched, name):
    CALLS[name](24)
    assert all(".v" in load for load in re.findall(r"ld\.global\S*", launched[0].asm["ptx"]))


def test_the_float8_kernels_compile_where_there_is_float8(launched):
    if triton.runtime.driver.active.get_current_target().arch < 89:
        pytest.skip("needs FP8 hardware")
    pool, new, slots = blank(999, 8, 128, dtype=FLOAT8), blank(3, 8, 128), blank(3, dtype=torch.int64)
    starts = blank(2, dtype=torch.int32)
    quantize_rows(blank(3, 12288))
    store_kv(pool, pool, slots, new, new)
    attend(blank(3, 32, 128), pool, pool, Segments(starts, starts, 3, slots, causal=True))
    assert all("e4m3" in kernel.asm["ptx"] for kernel in launched[:3])
    assert "satfinite" in launched[1].asm["ptx"]


def test_fused_quantization_does_not_spill(launched, tmp_path):
    if triton.runtime.driver.active.get_current_target().arch < 89:
        pytest.skip("needs FP8 hardware")
    quantize_rows(blank(3, 2 * 18944), "gate")
    quantize_rows(blank(3, 4304), "gelu")
    add_norm_quantized(blank(3, 4096), blank(3, 4096), blank(4096), None, 1e-6)
    assert ["satfinite.e4m3" in kernel.asm["ptx"] for kernel in launched] == [True] * 3
    assert [stack_bytes(kernel, tmp_path) for kernel in launched] == [0] * 3


@pytest.mark.parametrize("name", ["attend-prefill", "attend-tower-72"])
def test_hoppers_tilings_fit_its_shared_memory(launched, monkeypatch, name):
    from vabs_fast.kernels import attention as kernel

    monkeypatch.setattr(kernel, "_card", lambda _: kernel.Card(132, 227 * 1024))
    CALLS[name](24)
    assert launched[0].metadata.shared <= 227 * 1024


def test_a_row_too_wide_for_registers_goes_to_torch(launched):
    norm(WIDEST_FUSED_NORM + 1, residual=True, bias=True)(24)
    assert not launched
