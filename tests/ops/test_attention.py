from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.oracle import dense_attention
from vabs_fast import _native
from vabs_fast.ops.attention import Segments, attend, attend_int8, attend_int16, attend_plain

needs_int16 = pytest.mark.skipif(not _native.HAS_INT16, reason="needs a CPU with AVX2")
needs_int8 = pytest.mark.skipif(not _native.HAS_INT8, reason="needs a CPU with AVX2")

CASES = st.fixed_dictionaries(
    {
        "lengths": st.lists(st.tuples(st.integers(1, 70), st.integers(0, 150)), min_size=1, max_size=4),
        "heads": st.sampled_from([(1, 1), (4, 2), (15, 5), (7, 1)]),
        "dim": st.sampled_from([8, 24, 64, 72, 80, 128]),
        "causal": st.booleans(),
        "indexed": st.booleans(),
    }
)
BRANCHES = {
    "lengths": [(40, 0), (9, 40), (1, 48)],
    "heads": (4, 2),
    "dim": 64,
    "causal": True,
    "indexed": True,
}


def inputs(lengths, heads, dim, causal, indexed, device="cpu", dtype=torch.float32):
    """`lengths` are (new, cached) tokens. Like a fused projection's outputs, the tensors are strided."""
    generator = torch.Generator().manual_seed(0)
    queries, keys = [new for new, _ in lengths], [new + cached for new, cached in lengths]
    q = torch.randn(sum(queries), 2, heads[0], dim, generator=generator).to(device, dtype)[:, 1]
    k, v = torch.randn(sum(keys), 2, heads[1], dim, generator=generator).to(device, dtype).unbind(1)
    rows = torch.randint(sum(keys), (sum(keys) + 5,), generator=generator).to(device) if indexed else None
    starts = [torch.tensor([0, *accumulate(n)], dtype=torch.int32, device=device) for n in (queries, keys)]
    return q, k, v, Segments(*starts, max(queries), rows, causal)


@given(case=CASES, dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
def test_attend_and_its_plain_definition_match_dense_attention(device, case, dtype):
    args = inputs(**case, device=device, dtype=dtype)
    tolerance = {torch.float32: 1e-5, torch.bfloat16: 3e-2, torch.float16: 4e-3}[dtype]
    for op in (attend, attend_plain):
        torch.testing.assert_close(op(*args), dense_attention(*args), atol=tolerance, rtol=0)


@pytest.mark.parametrize("dim", [64, 72, 80])
def test_a_towers_long_segments(device, dim):
    args = inputs([(300, 0), (1025, 0), (4, 0)], (4, 4), dim, False, False, device, torch.bfloat16)
    torch.testing.assert_close(attend(*args), dense_attention(*args), atol=3e-2, rtol=0)


@needs_int16
@given(case=CASES, sharpness=st.sampled_from([0.0, 1.0, 8.0]))
def test_int16_attention_matches_dense_attention(case, sharpness):
    q, *rest = inputs(**case)
    args = q * sharpness, *rest
    torch.testing.assert_close(
        attend_int16(*args), dense_attention(*args), atol=6e-4 * (1 + sharpness), rtol=0
    )


@needs_int16
def test_int16_attention_does_not_overflow_on_many_equal_keys():
    x = torch.full((20000, 1, 32), 3.0)
    segments = Segments(torch.tensor([0, 2]).int(), torch.tensor([0, 20000]).int(), 2)
    torch.testing.assert_close(attend_int16(x[:2], x, x, segments), x[:2], atol=0, rtol=5e-3)


@needs_int8
@given(case=CASES, sharpness=st.sampled_from([0.0, 1.0, 4.0]))
def test_int8_attention_matches_dense_attention(case, sharpness):
    q, *rest = inputs(**case)
    args = q * sharpness, *rest
    error = attend_int8(*args) - dense_attention(*args)
    assert error.square().mean().sqrt() < 6e-4 + 6e-3 * sharpness


@pytest.mark.parametrize(
    "op", [pytest.param(attend_int16, marks=needs_int16), pytest.param(attend_int8, marks=needs_int8)]
)
@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_integer_attention_hides_no_nan_or_infinity(op, which, value):
    args = inputs([(20, 0)], (2, 2), 32, causal=False, indexed=False)
    args[which][3, 0, 5] = value
    assert not op(*args)[3, 0].isfinite().all()
