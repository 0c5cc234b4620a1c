"""Whole models in FP8. A CPU emulates the products, with the same rounding."""

import pytest
import torch
import torch.nn.functional as F

import vabs_fast
from tests.support.checkpoints import NATIVE_ARCHITECTURES
from tests.support.scenes import photo
from vabs_fast.backends.base import Prompt, View
from vabs_fast.models.weights import ModuleLinear
from vabs_fast.ops import precision
from vabs_fast.ops.float8 import quantize_rows
from vabs_fast.ops.linear import Float8Linear, chain_linears


@pytest.fixture(autouse=True)
def allow_float8(monkeypatch, device):
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        pytest.skip("needs FP8 hardware")
    monkeypatch.setattr(precision, "supports_float8", lambda _: True)
    torch.manual_seed(0)


def compute_error(actual, expected):
    return (actual.double() - expected).norm() / expected.norm()


@pytest.mark.parametrize("activation", ["none", "gelu", "gate"])
@pytest.mark.parametrize(("width", "hidden_width"), [(64, 128), (72, 108)])
def test_chained_layers_match_float64(device, activation, width, hidden_width):
    up_width = hidden_width * (2 if activation == "gate" else 1)
    shapes = (33, width), (up_width, width), (up_width,), (width, hidden_width)
    x, up, bias, down = (torch.randn(shape, device=device).bfloat16() / 3 for shape in shapes)
    hidden = F.linear(x.double(), up.double(), bias.double())
    if activation == "gate":
        hidden = F.silu(hidden[:, :hidden_width]) * hidden[:, hidden_width:]
    elif activation == "gelu":
        hidden = F.gelu(hidden, approximate="tanh")
    mlp = chain_linears(Float8Linear(up, bias, activation), Float8Linear(down, None))
    assert 0.01 < compute_error(mlp(x), hidden @ down.double().T) < 0.09


def test_checkpoints_own_layer_accepts_quantized_rows(device):
    module, x = torch.nn.Linear(24, 8, device=device), torch.randn(5, 24, device=device).bfloat16()
    output = ModuleLinear(module)(quantize_rows(x))
    assert output.dtype == torch.bfloat16
    assert compute_error(output, module(x.float())) < 0.05


@pytest.mark.parametrize("architecture", NATIVE_ARCHITECTURES)
def test_model_is_close_to_float32(checkpoint, loaded, device, architecture):
    prompts = [Prompt((View.of(photo(120, 90)), text)) for text in ("Is there a dog?", "Red?")]
    expected = loaded(architecture).backend.engine.prefill(prompts).to(device)
    reasoner = vabs_fast.load(checkpoint(architecture), device=device, dtype="float8")
    for _ in range(3 if device.type == "cuda" else 1):  # eager, captured and replayed
        reasoner.clear_cache()
        assert 0.01 < compute_error(reasoner.backend.engine.prefill(prompts), expected) < 0.3
