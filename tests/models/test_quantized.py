"""Real quantized checkpoints, saved to disk and read by `load`, against stock transformers.

The libraries are not in the main environment: `make test-quantized` runs these tests.
"""

import functools
import importlib.util

import pytest
import torch
import transformers as hf

import vabs_fast
from tests.support.checkpoints import NATIVE_ARCHITECTURES
from tests.support.oracle import Stock
from tests.support.quantizing import (
    compressed_int4,
    load_model,
    nf4,
    nf4_with_its_head,
    save_quantized,
    torchao_int8,
)
from tests.support.scenes import photo
from vabs_fast import Config
from vabs_fast.backends.base import Prompt, View
from vabs_fast.engine.engine import PrefixEngine

IMAGE, TEXTS = photo(333, 217), ["Is there a dog in this image? Answer Yes or No.", "Red?"]


@pytest.fixture(scope="module")
def quantized(checkpoint, tmp_path_factory):
    @functools.cache
    def save(architecture, method):
        return save_quantized(method, checkpoint(architecture), tmp_path_factory.mktemp(method.__name__))

    return save


@pytest.fixture(autouse=True)
def no_repacking(monkeypatch):
    """On some CPUs bitsandbytes would repack its layers, which rounds them and crashes stock."""
    if importlib.util.find_spec("bitsandbytes"):
        monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)


@torch.inference_mode()
def compute_logits(reasoner):
    engine = reasoner.backend.engine
    states = engine.prefill([Prompt((View.of(IMAGE, "native"), text)) for text in TEXTS])
    return (states if engine.head is None else states @ engine.head.T).float().cpu()


def compute_stock_logits(oracle):
    return torch.stack([oracle.logits(IMAGE, text) for text in TEXTS]).cpu()


CASES = [
    *((architecture, nf4) for architecture in NATIVE_ARCHITECTURES),
    ("qwen3_vl", torchao_int8),
    ("qwen3_vl", compressed_int4),
]


@pytest.mark.parametrize(("architecture", "method"), CASES)
def test_native_architecture_stays_native_and_matches_stock_logits(
    quantized, stock, architecture, method, device
):
    directory = quantized(architecture, method)
    oracle = Stock(load_model(directory, device_map=device), stock(architecture).processor)
    reasoner = vabs_fast.load(directory, device=device, dtype="float32")
    assert isinstance(reasoner.backend.engine, PrefixEngine)
    assert "quantized weights" in reasoner.backend.describe()

    expected, tolerance = compute_stock_logits(oracle), 1e-4 if device.type == "cpu" else 2e-2
    torch.testing.assert_close(compute_logits(reasoner), expected, atol=tolerance, rtol=0)
    assert reasoner.backend.usage.views == 1
    assert (
        expected - compute_stock_logits(stock(architecture))
    ).abs().max() > 1e-2  # The quantization error is measurable.
    result = reasoner.ask(IMAGE, "What colour?", mode="direct", config=Config(max_new_tokens=8))
    assert result.answer == oracle.generate(IMAGE, "What colour?", tokens=8)


@pytest.mark.parametrize("method", [nf4, torchao_int8, compressed_int4])
@pytest.mark.parametrize("dtype", [None, "bfloat16", "float16"])
def test_activation_dtype_is_independent_of_quantization(quantized, method, dtype, device):
    exact, actual = (
        vabs_fast.load(quantized("qwen3_vl", method), device=device, dtype=d) for d in ("float32", dtype)
    )
    torch.testing.assert_close(compute_logits(actual), compute_logits(exact), atol=0.15, rtol=0)


@pytest.mark.parametrize("method", [nf4, torchao_int8, compressed_int4])
def test_callers_quantized_model_still_works_after_load(quantized, stock, method, device):
    model, processor = (
        load_model(quantized("qwen3_vl", method), device_map=device),
        stock("qwen3_vl").processor,
    )
    actual = compute_logits(vabs_fast.load((model, processor)))
    tolerance = 1e-4 if device.type == "cpu" else 2e-2
    torch.testing.assert_close(actual, compute_stock_logits(Stock(model, processor)), atol=tolerance, rtol=0)


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx512_bf16"), reason="needs bfloat16 instructions")
def test_layers_that_bitsandbytes_cannot_repack_still_run(quantized, monkeypatch):
    expected = compute_logits(
        vabs_fast.load(directory := quantized("qwen3_vl", nf4), device="cpu", dtype="float32")
    )
    monkeypatch.undo()
    repacked = compute_logits(vabs_fast.load(directory, device="cpu", dtype="float32"))
    torch.testing.assert_close(repacked, expected, atol=0.15, rtol=0)


@pytest.mark.parametrize(("architecture", "method"), [("internvl", nf4_with_its_head), ("gemma3", nf4)])
def test_a_quantized_head_or_another_architecture_takes_the_generic_path(
    quantized, architecture, method, device
):
    directory = quantized(architecture, method)
    oracle = Stock(load_model(directory, device_map=device), hf.AutoProcessor.from_pretrained(directory))
    reasoner = vabs_fast.load(directory, device=device)
    assert reasoner.backend.describe().endswith("generic path")
    tolerance = 1e-4 if device.type == "cpu" else 2e-2
    torch.testing.assert_close(compute_logits(reasoner), compute_stock_logits(oracle), atol=tolerance, rtol=0)
