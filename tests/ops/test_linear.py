import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from vabs_fast import InputError, _native
from vabs_fast.ops import precision
from vabs_fast.ops.linear import Float8Linear, Int8Linear, Int16Linear, Linear, OneDnnLinear, WidenedLinear
from vabs_fast.ops.precision import Precision

ACTIVATIONS = ["none", "gelu", "gate"]
needs_int8 = pytest.mark.skipif(not _native.HAS_INT8, reason="needs a CPU with AVX2")
needs_int16 = pytest.mark.skipif(not _native.HAS_INT16, reason="needs a CPU with AVX2")
needs_onednn = pytest.mark.skipif(
    not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="needs oneDNN bf16"
)


def error(kind, x, weight, bias=None, activation="none"):
    exact = F.linear(x.double(), weight.double(), None if bias is None else bias.double())
    if activation == "gate":
        exact = F.silu(exact[:, : len(weight) // 2]) * exact[:, len(weight) // 2 :]
    exact = F.gelu(exact, approximate="tanh") if activation == "gelu" else exact
    result = kind(weight, bias, activation)(x)
    assert result.shape == exact.shape
    return ((result - exact).norm() / exact.norm().clamp(min=1)).item()


def operands(rows, inputs, outputs, dtype, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (
        torch.randn(s, generator=generator) for s in ((rows, inputs), (outputs, inputs), outputs)
    )
    return x.to(device, dtype), (weight / inputs**0.5).to(device, dtype), bias.to(device, dtype)


@pytest.mark.parametrize(
    ("kind", "dtype", "tolerance"),
    [
        (Linear, torch.float32, 2e-6),
        (WidenedLinear, torch.bfloat16, 4e-3),
        pytest.param(OneDnnLinear, torch.bfloat16, 8e-3, marks=needs_onednn),
        pytest.param(Int16Linear, torch.float32, 8e-4, marks=needs_int16),
        pytest.param(Int8Linear, torch.float32, 3e-2, marks=needs_int8),
    ],
)
@given(
    shape=st.tuples(st.integers(1, 200), st.integers(1, 1500), st.integers(1, 100)),
    biased=st.booleans(),
    activation=st.sampled_from(ACTIVATIONS),
)
def test_each_kernel_matches_float64(kind, dtype, tolerance, shape, biased, activation):
    rows, inputs, outputs = shape
    factors = 2 if activation == "gate" else 1
    x, weight, bias = operands(rows, inputs, factors * outputs, dtype)
    assert error(kind, x, weight, bias if biased else None, activation) < factors * tolerance


@needs_int8
@pytest.mark.parametrize("inputs", [128, 768, 960, 2560, 3072])
def test_int8_is_not_spoilt_by_a_large_channel_or_mean(inputs):
    x, weight, _ = operands(50, inputs, 64, torch.float32)
    assert error(Int8Linear, x + 10, weight) < 0.02
    x[:, 5] *= 30
    assert error(Int8Linear, x, weight) < 0.025


@needs_int8
@pytest.mark.parametrize("inputs", [1, 64, 192, 768, 4096])
def test_int8_partial_sums_do_not_overflow_on_parallel_rows(inputs):
    """A row times itself reaches the Cauchy-Schwarz bound. A one-hot row's rotation has equal magnitudes."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.cat([torch.randn(64, inputs, generator=generator), torch.eye(inputs)[:64]])
    rows = F.normalize(torch.cat([rows, -rows]))
    torch.testing.assert_close(Int8Linear(rows, None)(rows), rows @ rows.T, rtol=0.03, atol=0.02)


@needs_int16
@pytest.mark.parametrize("inputs", [768, 12288])
def test_int16_rounds_less_than_bfloat16(inputs):
    x, weight, _ = operands(100, inputs, 64, torch.float32)

    def bfloat16(weight, *_):
        return lambda x: WidenedLinear(weight.bfloat16(), None)(x.bfloat16())

    assert error(Int16Linear, x, weight) < error(bfloat16, x, weight) / 2


@needs_int16
@pytest.mark.parametrize("inputs", [1, 2, 3, 33, 4097, 30000])
def test_int16_cannot_overflow_even_on_parallel_rows(inputs):
    rows = torch.stack(
        [torch.ones(inputs), -torch.ones(inputs), torch.arange(inputs) * 1e6, torch.zeros(inputs)]
    )
    torch.testing.assert_close(Int16Linear(rows, None)(rows), rows @ rows.T, rtol=5e-3, atol=0)


@needs_int16
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("kind", [Int16Linear, pytest.param(Int8Linear, marks=needs_int8)])
def test_integers_hide_no_nan_or_infinity(kind, value, activation):
    x, weight, _ = operands(3, 40, 10 if activation == "gate" else 5, torch.float32)
    x[1, 7] = weight[2, 9] = value
    spoilt = ~kind(weight, None, activation)(x).isfinite()
    assert spoilt.tolist() == [[column == 2 or row == 1 for column in range(5)] for row in range(3)]


def test_gelu_is_the_tanh_form_on_any_device(device):
    x, weight, bias = operands(33, 256, 72, torch.bfloat16, device)
    expected = F.gelu(F.linear(x.double(), weight.double(), bias.double()), approximate="tanh")
    torch.testing.assert_close(Linear(weight, bias, "gelu")(x).double(), expected, rtol=0.02, atol=0.02)


def test_float8_is_close_to_bfloat16(device):
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        pytest.skip("needs FP8 hardware")
    x, weight, bias = operands(32, 256, 64, torch.bfloat16, device)
    assert 0.01 < error(Float8Linear, x, weight, bias) < 0.06
    assert 0.01 < error(Float8Linear, x, weight[:60], bias[:60]) < 0.06  # This layer is padded.


def test_a_card_that_torch_has_no_code_for_is_named(monkeypatch):
    monkeypatch.setattr(precision, "_find_device", torch.device)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert Precision.choose("cuda").name == "float16"
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1))
    with pytest.raises(InputError, match=r"no code for a GPU of compute capability 6\.1"):
        Precision.choose("cuda")


@pytest.mark.parametrize(
    ("features", "default", "bfloat16"),
    [
        ([], "float32", WidenedLinear),
        (["avx2"], "mixed", WidenedLinear),
        (["avx2", "avx512_bf16"], "mixed", OneDnnLinear),
        (["avx2", "avx512_vnni", "avx512_bf16", "amx_bf16"], "bfloat16", OneDnnLinear),
    ],
)
def test_the_cpus_features_choose_the_arithmetic(monkeypatch, features, default, bfloat16):
    monkeypatch.setattr(_native, "HAS_INT16", "avx2" in features)
    monkeypatch.setattr(_native, "HAS_INT8", "avx2" in features)
    monkeypatch.setattr(precision, "_cpu_has", features.__contains__)
    assert Precision.choose("cpu").name == default
    assert Precision.choose("cpu", torch.bfloat16).linear is bfloat16


@needs_int8
def test_int8_language_model_needs_vnni(monkeypatch):
    monkeypatch.setattr(precision, "_cpu_has", {"avx2", "avx512_vnni"}.__contains__)
    assert Precision.choose("cpu", "int8").linear is Int8Linear
    monkeypatch.setattr(precision, "_cpu_has", {"avx2"}.__contains__)
    with pytest.raises(InputError, match="VNNI"):
        Precision.choose("cpu", "int8")


@pytest.mark.parametrize(
    ("place", "dtype", "cause"),
    [
        ("cpu", "int4", "unknown dtype"),
        ("cpu", "float8", "CUDA"),
        ("gpu", None, "gpu"),
        ("cuda:99", None, "cuda:99"),
    ],
)
def test_what_the_machine_cannot_do_is_refused(place, dtype, cause):
    with pytest.raises(InputError, match=cause):
        Precision.choose(place, dtype)
