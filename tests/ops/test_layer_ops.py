"""The layer ops against float64 arithmetic and transformers' own modules."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm, apply_rotary_pos_emb

from vabs_fast.ops.layers import add_norm, gate, rotate

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_rounds_to(actual, exact, dtype, roundings=1):
    """`actual` is `exact` but for so many roundings to `dtype`, and float32's own noise."""
    assert actual.dtype == dtype
    rtol = roundings * torch.finfo(dtype).eps / 2 + 1e-5
    torch.testing.assert_close(actual.double(), exact.double(), rtol=rtol, atol=1e-5)


@given(
    rows=st.integers(0, 5),
    width=st.sampled_from([1, 7, 1152, 3584]),
    dtype=st.sampled_from(DTYPES),
    with_residual=st.booleans(),
    with_bias=st.booleans(),
)
def test_add_norm(device, rows, width, dtype, with_residual, with_bias):
    torch.manual_seed(rows)
    inputs = (torch.randn(rows, 2, width) + 1).to(device, dtype)
    before = inputs.clone()
    x, residual = inputs.unbind(1)
    weight, bias = torch.randn(2, width).to(device, dtype)
    normed, total = add_norm(x, residual if with_residual else None, weight, bias if with_bias else None, 0.1)

    assert torch.equal(inputs, before)
    assert torch.equal(total, x + residual) if with_residual else total is x
    exact = total.double() - (total.double().mean(1, keepdim=True) if with_bias else 0)
    exact = exact / (exact.square().mean(1, keepdim=True) + 0.1).sqrt() * weight + (bias if with_bias else 0)
    assert_rounds_to(normed, exact, dtype)


def test_rms_norm_does_not_overflow_float16(device):
    x = torch.full((1, 8), 3000, dtype=torch.float16, device=device)
    assert add_norm(x, None, torch.ones_like(x[0]), None, 1e-6)[0].tolist() == [[1] * 8]


@every_dtype
@pytest.mark.parametrize("normed", [True, False])
@pytest.mark.parametrize("size", [64, 72, 80, 128])
@torch.no_grad()
def test_rotate_matches_transformers(device, dtype, normed, size):
    x = torch.randn(3, 5, size).to(device, dtype).transpose(0, 1)
    before = x.clone()
    angles = 10 * torch.randn(5, size // 2, device=device)
    norm = Qwen3RMSNorm(size, eps=0.1).to(device, dtype)
    norm.weight.normal_()
    actual = rotate(x, angles.cos(), angles.sin(), norm.weight if normed else None, 0.1)

    heads = norm(x.float()) if normed else x.float()
    expected, _ = apply_rotary_pos_emb(heads, heads, angles.cos().repeat(1, 2), angles.sin().repeat(1, 2))
    assert_rounds_to(actual, expected, dtype)
    assert actual.is_contiguous()
    assert torch.equal(x, before)


@every_dtype
def test_gate(device, dtype):
    inputs = (2 * torch.randn(3, 2 * 4304)).to(device, dtype)
    a, b = inputs.double().chunk(2, 1)
    assert_rounds_to(gate(*inputs.chunk(2, 1)), a / (1 + (-a).exp()) * b, dtype, roundings=2)
    assert torch.equal(inputs.double(), torch.cat([a, b], 1))


@pytest.mark.parametrize(("rows", "where"), [(0, "cpu"), (3, "meta")])
def test_layers_need_no_values(rows, where):
    x, weight = torch.empty(rows, 8, device=where), torch.empty(8, device=where)
    heads = rotate(x[:, None], x[:, :4], x[:, 4:], weight)
    for result in (*add_norm(x, x, weight, weight, 1e-6), *add_norm(x, None, weight, None, 1e-6), gate(x, x)):
        assert (result.shape, result.device.type) == ((rows, 8), where)
    assert (heads.shape, heads.device.type) == ((rows, 1, 8), where)


X, HEADS, TABLE, WEIGHT = torch.ones(2, 8), torch.ones(2, 3, 8), torch.ones(2, 4), torch.ones(8)


@pytest.mark.parametrize(
    ("op", "args", "message"),
    [
        (add_norm, (HEADS, None, WEIGHT, None, 1e-6), r"floating-point \(T, D\)"),
        (add_norm, (X, X[:1], WEIGHT, None, 1e-6), "residual must have shape"),
        (add_norm, (X, None, WEIGHT.half(), None, 1e-6), "weight must be torch.float32"),
        (add_norm, (X, None, WEIGHT, WEIGHT[:4], 1e-6), "bias must have shape"),
        (rotate, (X, TABLE, TABLE), r"\(T, H, Dh\)"),
        (rotate, (HEADS[..., :7], TABLE, TABLE), "even"),
        (rotate, (HEADS, X, X), r"cos must have shape \(2, 4\)"),
        (rotate, (HEADS, TABLE, TABLE.half()), "sin must be torch.float32"),
        (rotate, (HEADS, TABLE, TABLE, WEIGHT[:4]), "weight must have shape"),
        (gate, (X.long(), X.long()), "floating-point"),
        (gate, (X, X.to("meta")), "b must be on cpu"),
    ],
)
def test_bad_arguments(op, args, message):
    with pytest.raises(ValueError, match=message):
        op(*args)
