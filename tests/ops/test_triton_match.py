"""Each Triton kernel against its plain definition: on CUDA, and on the CPU in Triton's interpreter.

The interpreter must be chosen before Triton is imported, so one test runs this file again in a subprocess.
"""

import math
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.oracle import dense_attention
from vabs_fast.ops import attention, cascade, dispatch, float8, layers, scoring
from vabs_fast.ops.attention_weights import attention_weights

pytest.importorskip("triton")

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
VOCABULARY = 151_936
FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
every_dtype = pytest.mark.parametrize("dtype", [FP32, FP16, BF16], ids=str)
every_evidence = pytest.mark.parametrize(
    "evidence", [{}, {"sum_logs": True}, {"negative": [3, 0]}], ids=["logprob", "sum_logs", "log_odds"]
)


if not INTERPRETED:

    def test_kernels_match_in_the_interpreter(pytestconfig):
        run = subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-Wignore", __file__],
            env={**os.environ, "TRITON_INTERPRET": "1", "PYTEST_ADDOPTS": ""},
            cwd=pytestconfig.rootpath,
            capture_output=True,
            text=True,
            check=False,
        )
        assert run.returncode == 0, run.stdout + run.stderr
        assert "skipped" not in run.stdout


@pytest.fixture(
    scope="module", params=["cpu" if INTERPRETED else pytest.param("cuda", marks=pytest.mark.gpu)]
)
def device(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "uses_triton", lambda _: True)
        patch.setattr("vabs_fast.ops.layers.takes_native", lambda *_: False)
        yield torch.device(request.param)


def noise(device, *shape, dtype=FP32):
    return torch.randn(shape, device=device).to(dtype)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def agree(op, *args, **kwargs):
    """Runs `op` on its kernel and as defined, and checks that they agree and that no input changed."""
    module = sys.modules[op.__module__]
    plain = getattr(module, f"{op.__name__}_plain")
    inputs = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
    before = [tensor.clone() for tensor in inputs]
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(module, plain.__name__)  # a fall back to the definition would prove nothing
        actual = op(*args, **kwargs)
    torch.testing.assert_close(inputs, before, rtol=0, atol=0, equal_nan=True)
    # Two units in the last place: the interpreter truncates to bfloat16 where a GPU rounds.
    dtype = args[0].dtype if module is layers else FP32
    tolerance = max(2 * torch.finfo(dtype).eps, 5e-5)
    torch.testing.assert_close(actual, plain(*args, **kwargs), rtol=tolerance, atol=tolerance, equal_nan=True)
    return actual


@every_dtype
@pytest.mark.parametrize("size", [64, 72])
def test_attention_weights_over_scattered_keys(device, dtype, size):
    q, k = 3 * noise(device, 3, 6, size, dtype=dtype), noise(device, 300, 2, size, dtype=dtype)
    heads, spans = (torch.tensor(x, device=device) for x in ([5, 0, 3], [[0, 1], [0, 130], [130, 194]]))
    agree(attention_weights, q, k, heads, torch.randperm(300, device=device), spans, 150)


@every_dtype
@every_evidence
def test_logits_at_a_real_vocabulary(device, dtype, evidence):
    logits = (4 * noise(device, 2, VOCABULARY + 3, dtype=dtype))[:, 3:]
    logits[0, -1] = 25  # the ragged last slice holds this row's mass
    logits[1, 4000:9000] = -math.inf
    agree(scoring.positive_logprob, logits, [VOCABULARY - 1, 9454, 1], **evidence)


@every_evidence
@pytest.mark.parametrize(
    ("states", "head"),
    # The interpreter's dot is wrong for bfloat16 operands, but right once the kernel has upcast them.
    [(FP32, FP32), (FP16, FP16), (FP32, BF16), (BF16, FP16), *([] if INTERPRETED else [(BF16, BF16)])],
    ids=str,
)
def test_hidden_states(device, states, head, evidence):
    hidden = noise(device, 2, 600, dtype=states)[:, 8:588]
    weight = (noise(device, 300, 584, dtype=head) / 8)[:, :580]
    agree(scoring.positive_logprob, hidden, [299, 7, 130], weight=weight, **evidence)


def test_hidden_states_at_a_real_vocabulary(device):
    hidden, weight = noise(device, 2, 16, dtype=FP16), noise(device, VOCABULARY, 16, dtype=FP16)
    weight[-1] = 2 * hidden[0]
    agree(scoring.positive_logprob, hidden, [VOCABULARY - 1, 9454], weight=weight)


@pytest.mark.parametrize(("dtype", "rows"), [(FP32, 17), (FP16, 65)], ids=str)
def test_more_rows_than_a_tile(device, dtype, rows):
    hidden, weight = noise(device, rows, 8, dtype=dtype), noise(device, 130, 8, dtype=dtype)
    agree(scoring.positive_logprob, hidden, [5], weight=weight)


def test_log_odds_separates_logits_that_tie_in_bfloat16(device):
    hidden = torch.tensor([[32, 0.01]], dtype=BF16, device=device)
    weight = torch.tensor([[1, 1], [1, 0]], dtype=BF16, device=device)
    assert agree(scoring.positive_logprob, hidden, [0], weight=weight, negative=[1]).item() > 0.009


@every_evidence
def test_long_strided_token_sets_and_transposed_inputs(device, evidence):
    ids = torch.arange(80, device=device)[5::2]
    agree(scoring.positive_logprob, noise(device, 90, 2).T, ids, **evidence)
    agree(scoring.positive_logprob, noise(device, 8, 2).T, ids, weight=noise(device, 8, 90).T, **evidence)


@every_evidence
def test_non_finite_logits(device, evidence):
    logits = noise(device, 8, 50)
    for row, (token, value) in enumerate((t, v) for v in (math.nan, math.inf) for t in (1, 3, 40)):
        logits[row, token] = value
    logits[6, 1:3] = -math.inf
    logits[7] = -math.inf
    agree(scoring.positive_logprob, logits, [1, 2], **evidence)


@every_evidence
@pytest.mark.parametrize("dtype", [FP32, FP16], ids=str)
def test_non_finite_states_and_heads(device, dtype, evidence):
    hidden, weight = noise(device, 3, 8, dtype=dtype), noise(device, 200, 8, dtype=dtype)
    hidden[0, 2], hidden[1, 2] = math.nan, math.inf
    result = agree(scoring.positive_logprob, hidden, [1, 2], weight=weight, **evidence)
    assert result.isfinite().tolist() == [False, False, True]
    weight[150, 0] = math.nan
    agree(scoring.positive_logprob, hidden, [1, 2], weight=weight, **evidence)


@pytest.mark.parametrize("bad", [-1, 20, 2**40])
def test_a_bad_id_on_the_device_gives_nan(device, bad):
    ids = torch.tensor([1, bad], device=device)
    assert scoring.positive_logprob(noise(device, 1, 20), ids).isnan()
    assert scoring.positive_logprob(
        noise(device, 1, 8), [2], weight=noise(device, 20, 8), negative=ids
    ).isnan()


def test_offsets_past_int32(device):
    # Three rows 2^30 elements apart. The pages between them are never touched.
    rows = torch.empty_strided((3, 16), (2**30, 1), dtype=FP16, device=device).copy_(noise(device, 3, 16))
    table = noise(device, 3, 8)
    agree(scoring.positive_logprob, rows, [2])
    agree(scoring.positive_logprob, rows, [2], weight=rows)
    agree(layers.add_norm, rows, rows, rows[0], None, 1e-6)
    agree(layers.rotate, rows[:, None], table, table)
    agree(layers.gate, rows, rows)


@pytest.mark.parametrize("level_softmax", [True, False])
@pytest.mark.parametrize(
    "options",
    [{}, {"delta": 1.0}, {"delta": math.inf}, {"delta": 1, "prior_weight": 0.25}, {"prior_weight": 0}],
    ids=str,
)
def test_fusion_of_ragged_levels(device, level_softmax, options):
    counts = [4, 0, 1, 70, 2, 3, 4, 0, 32, 5, 33]
    prior, observation, heuristic = noise(device, sum(counts), 3).T
    observation[-1] = 6  # the level's peak is in the second tile of parents
    options = {**options, "level_softmax": level_softmax, "temperature": 0.7, "beta": 3, "mu": 1}
    agree(scoring.fuse_scores, prior, observation, counts, heuristic=heuristic, **options)


@every_dtype
@pytest.mark.parametrize("level_softmax", [True, False])
def test_fusion_without_an_observer(device, dtype, level_softmax):
    prior = noise(device, 304, dtype=dtype) - 200
    agree(scoring.fuse_scores, prior, None, [4, 300], level_softmax=level_softmax, prior_weight=0.5)


@pytest.mark.parametrize("level_softmax", [True, False])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("where", [(0, 2), (1, 0), (1, 2), (0, slice(2, 4)), (1, slice(2, 4))], ids=str)
def test_fusion_of_non_finite_evidence(device, level_softmax, value, where):
    evidence = torch.tensor([[9, 0, 0.1, 0, 0, 0.2], [1, 2, 3, 4, 5, 6]], device=device)
    evidence[where] = value
    agree(scoring.fuse_scores, *evidence, [2, 2, 2], delta=0.5, level_softmax=level_softmax)


@settings(max_examples=8)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=12).filter(any), st.booleans(), st.floats(0.1, 3))
def test_fusion_of_any_level(device, counts, level_softmax, delta):
    torch.manual_seed(sum(counts))
    evidence = 2 * noise(device, 2, sum(counts))
    agree(scoring.fuse_scores, *evidence, counts, delta=delta, level_softmax=level_softmax)


@every_dtype
@pytest.mark.parametrize("layer_norm", [True, False])
@pytest.mark.parametrize(("width", "with_residual"), [(1152, True), (3584, False), (18944, True), (7, True)])
def test_add_norm(device, dtype, layer_norm, width, with_residual):
    x = noise(device, 2, width + 16, dtype=dtype)[:, 16:]
    residual = noise(device, 2, width, dtype=dtype) + 1 if with_residual else None
    weight, bias = noise(device, width, 2, dtype=dtype).T / 2
    normed, total = agree(layers.add_norm, x, residual, weight, bias if layer_norm else None, 0.1)
    assert normed.is_contiguous()
    assert (total is x) != with_residual


def test_add_norm_normalises_the_rounded_sum(device):
    x = torch.full((1, 8), 2048, dtype=FP16, device=device)
    residual = torch.arange(8, dtype=FP16, device=device)[None] / 10
    normed, _ = agree(layers.add_norm, x, residual, torch.ones_like(x[0]), torch.zeros_like(x[0]), 1e-6)
    assert not normed.any()


@every_dtype
@pytest.mark.parametrize("normed", [True, False])
@pytest.mark.parametrize("size", [64, 72, 80, 128])
def test_rotate(device, dtype, normed, size):
    keys = noise(device, 7, 3, 5, size, dtype=dtype)[:, 1]
    angles = noise(device, 7, size)
    cos, sin = angles.cos()[:, : size // 2], angles[:, : size // 2].sin()
    weight = noise(device, size, dtype=dtype) if normed else None
    assert agree(layers.rotate, keys, cos, sin, weight, 0.1).is_contiguous()


@every_dtype
@pytest.mark.parametrize("width", [5, 3420, 4304])
def test_gate(device, dtype, width):
    a, b = (3 * noise(device, 2, 2 * width, dtype=dtype)).chunk(2, 1)
    a[0, :2] = torch.tensor([-1000, 1000])
    agree(layers.gate, a, b.contiguous())


def test_layers_take_transposed_inputs(device):
    x, table = noise(device, 6, 3).T, noise(device, 3, 3).T
    agree(layers.add_norm, x, x, x[0], x[1], 1e-6)
    agree(layers.gate, x, x)
    agree(layers.rotate, noise(device, 2, 3, 6).transpose(0, 1), table, table, x[0])
    agree(layers.rotate, noise(device, 3, 6, 2).transpose(1, 2), table, table)


def test_what_the_kernels_cannot_do_goes_to_torch(device):
    x = noise(device, 2, 8).requires_grad_()
    assert layers.gate(x, x).requires_grad
    assert scoring.positive_logprob(x.detach(), [1], weight=x).requires_grad
    assert scoring.fuse_scores(noise(device, 0), None, [0]).score.shape == (0,)
    assert scoring.positive_logprob(noise(device, 0, 8), [1]).shape == (0,)


def test_the_kernel_path_checks_its_arguments(device):
    x = noise(device, 2, 8)
    with pytest.raises(ValueError, match="outside a vocabulary"):
        scoring.positive_logprob(x, [8])
    with pytest.raises(ValueError, match="counts sum to 9"):
        scoring.fuse_scores(x[0], x[1], [9])
    with pytest.raises(ValueError, match="residual must have shape"):
        layers.add_norm(x, x[:1], x[0], None, 1e-6)
    with pytest.raises(ValueError, match="cos must have shape"):
        layers.rotate(x[:, None], x, x)
    with pytest.raises(ValueError, match="b must have shape"):
        layers.gate(x, x[:1])


if not INTERPRETED:

    def test_scoring_replays_as_a_cuda_graph(device):
        hidden, weight = noise(device, 8, 64), noise(device, 500, 64)

        def level():
            prior = scoring.positive_logprob(hidden, [1, 2], weight=weight)
            observation = scoring.positive_logprob(hidden, [1, 2], weight=weight, negative=[3])
            return scoring.fuse_scores(prior, observation, [3, 5])

        level()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replayed = level()
        hidden.normal_()
        expected = level()
        graph.replay()
        torch.testing.assert_close(replayed, expected)


@pytest.mark.parametrize(
    ("lengths", "heads", "dim", "is_decoder"),
    [
        ([(1, 200), (1, 0), (1, 63), (0, 0)], (8, 2), 128, True),
        ([(5, 85), (1, 132), (70, 0)], (7, 1), 24, True),
        ([(200, 30), (9, 0)], (6, 2), 64, True),
        ([(130, 0), (9, 0)], (2, 2), 72, False),
        ([(64, 0)] * 9, (2, 2), 80, False),
    ],
)
def test_attention(device, lengths, heads, dim, is_decoder):
    """`lengths` are each segment's new and cached tokens. A decoder's keys are scattered over a pool."""
    queries, keys = [new for new, _ in lengths], list(map(sum, lengths))
    q = noise(device, sum(queries), 2, heads[0], dim, dtype=FP16)[:, 1]
    k, v = noise(device, sum(keys), 2, heads[1], dim, dtype=FP16).unbind(1)
    starts = [torch.tensor([0, *counts], device=device).cumsum(0).int() for counts in (queries, keys)]
    rows = torch.randperm(sum(keys), device=device) if is_decoder else None
    segments = attention.Segments(*starts, max(queries), rows, is_decoder)
    assert attention.attention_path(device, FP16) == "Triton"
    expected = dense_attention(q, k, v, segments)
    torch.testing.assert_close(attention.attend(q, k, v, segments), expected, atol=4e-3, rtol=0)


@pytest.mark.parametrize("shape", [(5, 64), (8, 128), (3, 24)])
def test_store_kv(device, shape):
    pool, new = noise(device, 2, 50, *shape, dtype=FP16), noise(device, 2, 7, 3, *shape, dtype=FP16)[:, :, 1]
    slots, expected = torch.randperm(50, device=device)[:7], pool.clone()
    expected[:, slots] = new
    layers.store_kv(*pool, slots, *new)
    assert torch.equal(pool, expected)


def test_cascade_attention(device, monkeypatch):
    """Two groups share prefixes, one sequence shares nothing, and the last two segments are padding."""
    monkeypatch.setattr(cascade, "MIN_SAVED_KEY_COUNT", 0)
    first, second, rest = np.split(np.random.default_rng(0).permutation(400), [150, 220])
    slots = [np.r_[first, rest[:9]], np.r_[first, rest[9:10]], rest[10:13], *[np.r_[second, rest[20:40]]] * 2]
    query_counts = [5, 1, 3, 2, 1]
    plan = cascade.Cascade(*dispatch.upload_all(cascade.plan_cascade(slots, query_counts, 7), device))
    assert plan.query_starts.tolist() == [0, 6, 9, 12, 12]
    q, (k, v) = noise(device, 12, 8, 64, dtype=FP16), noise(device, 2, 400, 2, 64, dtype=FP16)
    starts = [
        torch.tensor([0, *n, 0, 0], device=device).cumsum(0).int() for n in (query_counts, map(len, slots))
    ]
    segments = attention.Segments(*starts, 5, torch.tensor(np.concatenate(slots), device=device), True, plan)
    expected = dense_attention(q, k, v, segments)
    torch.testing.assert_close(attention.attend(q, k, v, segments), expected, atol=4e-3, rtol=0)


@pytest.fixture
def assert_rows_close(device, monkeypatch):
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        pytest.skip("needs FP8 hardware")
    if INTERPRETED:  # The interpreter's FP8 drops the carry when it rounds up to a power of two.
        monkeypatch.setattr(float8, "FLOAT8", FP16)

    def assert_close(actual, expected):
        assert actual[2:] == expected[2:]
        torch.testing.assert_close(actual.scales, expected.scales, rtol=2e-3, atol=0)
        # A value between two FP8 values may round to either.
        rtol, atol = (4e-3, 1) if INTERPRETED else (0.13, 0.02)
        torch.testing.assert_close(actual.values.float(), expected.values.float(), rtol=rtol, atol=atol)

    return assert_close


@pytest.mark.parametrize("activation", ["none", "gelu", "gate"])
@pytest.mark.parametrize("width", [10, 48, 6840])
def test_quantize_rows(device, assert_rows_close, width, activation):
    magnitudes = torch.tensor([[0], [1e-3], [1], [9], [900]]).to(device, FP16)
    x = (noise(device, 5, 2, width, dtype=FP16) * magnitudes[:, None])[:, 1]
    assert_rows_close(float8.quantize_rows(x, activation), float8.quantize_rows_plain(x, activation))


@pytest.mark.parametrize("is_layer_norm", [False, True])
@pytest.mark.parametrize("width", [24, 1152])
def test_add_norm_quantized(device, assert_rows_close, width, is_layer_norm):
    (x, residual), (weight, bias) = noise(device, 2, 5, width), noise(device, 2, width)
    arguments = x, residual, weight, bias if is_layer_norm else None, 1e-6
    (rows, total), (expected, _) = (
        float8.add_norm_quantized(*arguments),
        float8.add_norm_quantized_plain(*arguments),
    )
    assert_rows_close(rows, expected)
    assert torch.equal(total, x + residual)
