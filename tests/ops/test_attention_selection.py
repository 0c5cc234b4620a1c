"""The FlashAttention adapters and the backend selection. On a CPU, the libraries and the timer are fakes."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import varlen

from tests.ops.test_attention import inputs
from tests.support.oracle import dense_attention
from vabs_fast.errors import InputError
from vabs_fast.ops import attention_selection as selection
from vabs_fast.ops.attention import Segments, attend, attend_plain
from vabs_fast.ops.flash import TORCH_FLASH, load_flash_backend

CPU_WORKLOAD = selection.Workload("decode", 2, 1, 8, torch.float16, torch.float16, torch.device("cpu"))
CASES = {
    "encoder": ([(130, 0), (9, 0)], (2, 2), 72, False, False),
    "prefill": ([(70, 0), (5, 85), (0, 0)], (8, 2), 64, True, True),
    "decode": ([(1, 200), (1, 63), (0, 0)], (8, 2), 128, True, True),
}


@pytest.fixture(autouse=True)
def clear_selections():
    caches = selection.select_backend, selection.run_trial, selection.load_backend
    for cached in caches:
        cached.cache_clear()
    yield
    for cached in caches:
        cached.cache_clear()


def run_fake_varlen(q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal):
    assert max_seqlen_q >= cu_seqlens_q.diff().max()
    assert v.isfinite().all()
    assert max_seqlen_k >= cu_seqlens_k.diff().max()
    return attend_plain(q, k, v, Segments(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, None, causal))


@pytest.mark.parametrize("phase", CASES)
@pytest.mark.parametrize(
    ("backend", "module", "function"),
    [
        ("flash-attn-3", "flash_attn_interface", run_fake_varlen),
        ("flash-attn-4", "flash_attn.cute", lambda **arguments: (run_fake_varlen(**arguments), None)),
    ],
)
def test_package_adapter_matches_dense_attention(monkeypatch, backend, module, function, phase):
    monkeypatch.setitem(sys.modules, module, SimpleNamespace(flash_attn_varlen_func=function))
    arguments = inputs(*CASES[phase])
    torch.testing.assert_close(load_flash_backend(backend)(*arguments), dense_attention(*arguments))


def test_padding_slots_are_not_passed_to_the_library(monkeypatch):
    package = SimpleNamespace(flash_attn_varlen_func=run_fake_varlen)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", package)
    q, k, v, segments = inputs(*CASES["decode"])
    padded = segments._replace(key_rows=torch.cat([segments.key_rows, torch.full((5,), len(k))]))
    pools = (torch.cat([pool, pool[:1] * torch.nan]) for pool in (k, v))
    output = load_flash_backend("flash-attn-3")(q, *pools, padded)
    torch.testing.assert_close(output, dense_attention(q, k, v, segments))


@pytest.mark.parametrize("phase", CASES)
def test_torch_adapter_matches_dense_attention(monkeypatch, device, phase):
    def run_fake_operator(q, k, v, query_starts, key_starts, max_queries, _, causal, *options):
        return (
            attend_plain(q, k, v, Segments(query_starts, key_starts, max_queries, None, causal)),
            None,
            None,
        )

    if device.type == "cpu":  # `varlen_attn` itself still validates the arguments.
        monkeypatch.setattr(varlen.torch.ops.torch_attn, "_varlen_attn", run_fake_operator)
    q, *others = inputs(*CASES[phase], device, torch.float16)
    output = load_flash_backend(TORCH_FLASH)(torch.cat([q, q[:3]]), *others)  # with padding tokens
    torch.testing.assert_close(output[: len(q)], dense_attention(q, *others), atol=4e-3, rtol=0)


@pytest.mark.parametrize("phase", CASES)
def test_phase_is_inferred_from_shapes(phase):
    q, k, _, segments = inputs(*CASES[phase])
    assert selection.Workload.from_inputs(q, k, segments).phase == phase


@pytest.mark.parametrize(
    ("kernel", "seconds", "expected"),
    [
        (attend_plain, 0.5, TORCH_FLASH),
        (attend_plain, 0.99, "triton"),
        (lambda *arguments: attend_plain(*arguments) * 1.1, 0.5, "triton"),
        (lambda q, *_: q * torch.nan, 0.5, "triton"),
        (lambda *_: 1 / 0, 0.5, "triton"),
    ],
    ids=["faster", "within noise", "inaccurate", "nan", "raises"],
)
def test_fastest_correct_backend_is_selected_once(monkeypatch, kernel, seconds, expected):
    timings = iter([1, seconds])
    monkeypatch.setenv(selection.BACKEND_VARIABLE, "fastest")
    monkeypatch.setattr(selection, "BACKENDS", ("triton", TORCH_FLASH))
    monkeypatch.setattr(selection, "load_backend", {"triton": attend_plain, TORCH_FLASH: kernel}.get)
    monkeypatch.setattr(selection, "measure_seconds", lambda *_: next(timings))
    assert [selection.select_backend(CPU_WORKLOAD) for _ in range(2)] == [expected] * 2


def test_missing_package_is_not_used(monkeypatch, caplog):
    monkeypatch.setenv(selection.BACKEND_VARIABLE, "flash-attn-3")
    monkeypatch.setitem(sys.modules, "flash_attn_interface", None)
    assert selection.select_backend(CPU_WORKLOAD) == "triton"
    assert "not installed" in caplog.text


def test_unknown_backend_is_rejected(monkeypatch):
    monkeypatch.setenv(selection.BACKEND_VARIABLE, "flash")
    with pytest.raises(InputError, match="VABS_ATTENTION='flash'"):
        selection.select_backend(CPU_WORKLOAD)


@pytest.mark.gpu
@pytest.mark.parametrize("phase", CASES)
@pytest.mark.parametrize("backend", ["triton", TORCH_FLASH])
@torch.inference_mode()
def test_selected_backend_replays_in_a_cuda_graph(monkeypatch, backend, phase):
    monkeypatch.setenv(selection.BACKEND_VARIABLE, backend)
    q, k, v, segments = inputs(*CASES[phase], "cuda", torch.bfloat16)
    workload = selection.Workload.from_inputs(q, k, segments)
    assert selection.run_trial(backend, workload).failure is None
    attend(q, k, v, segments)
    assert selection.select_backend(workload) == backend
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = attend(q, k, v, segments)
    q.normal_()
    graph.replay()
    torch.testing.assert_close(output, dense_attention(q, k, v, segments), atol=3e-2, rtol=0)
