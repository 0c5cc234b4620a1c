"""The scoring ops against the formulas, worked in float64 and in Python."""

import math
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from vabs_fast.ops import dispatch
from vabs_fast.ops.scoring import fuse_scores, positive_logprob

YES, NO = [4999, 1, 2048], [0, 77]
every_evidence = pytest.mark.parametrize(
    "evidence", [{}, {"sum_logs": True}, {"negative": NO}], ids=["logprob", "sum_logs", "log_odds"]
)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def evidence_from(logits, positive, negative=None, sum_logs=False):
    p = logits.double().softmax(1)
    if sum_logs:
        return p[:, positive].prod(1).log().float()
    return (p[:, positive].sum(1) / (1 if negative is None else p[:, negative].sum(1))).log().float()


@every_evidence
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_evidence_is_computed_in_float32(device, dtype, evidence):
    hidden, weight = torch.randn(3, 24).to(device, dtype), torch.randn(5000, 24).to(device, dtype)
    exact = hidden.double() @ weight.double().T
    actual = positive_logprob(hidden, YES, weight=weight, **evidence)
    torch.testing.assert_close(actual, evidence_from(exact, YES, **evidence), rtol=1e-5, atol=5e-5)
    logits = exact.to(dtype)
    actual = positive_logprob(logits, torch.tensor(YES, device=device), **evidence)
    torch.testing.assert_close(actual, evidence_from(logits, YES, **evidence), rtol=1e-5, atol=5e-5)


@every_evidence
def test_masked_and_huge_logits_are_fine(device, evidence):
    logits = torch.randn(2, 5000, device=device) + 200
    logits[:, 2049:4990] = -math.inf
    logits[1, 1] = -math.inf
    actual = positive_logprob(logits, YES, **evidence)
    torch.testing.assert_close(actual, evidence_from(logits, YES, **evidence), rtol=1e-5, atol=1e-4)


@every_evidence
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_broken_logit_shows_if_it_is_read(device, value, evidence):
    logits = torch.randn(4, 5000, device=device)
    logits[0, YES[0]] = logits[1, NO[0]] = logits[2, 3000] = value
    finite = positive_logprob(logits, YES, **evidence).isfinite().tolist()
    assert finite == [False, False, "negative" in evidence, True]


def test_the_logits_are_never_stored_whole():
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                sizes.append(result.numel())
            return result

    hidden, weight = torch.randn(64, 4), torch.randn(151_936, 4)
    with Sizes():
        positive_logprob(hidden, YES, weight=weight)
    assert max(sizes) < 64 * 151_936 / 50


@every_evidence
@pytest.mark.parametrize(("rows", "where"), [(0, "cpu"), (3, "meta")])
def test_evidence_needs_no_values(rows, where, evidence):
    hidden, weight = torch.empty(rows, 5000, device=where), torch.empty(5000, 8, device=where)
    for result in (
        positive_logprob(hidden, YES, **evidence),
        positive_logprob(hidden[:, :8], YES, weight=weight, **evidence),
    ):
        assert (result.shape, result.dtype, result.device.type) == ((rows,), torch.float32, where)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scores": torch.zeros(9)}, r"floating-point \(N, V\)"),
        ({"scores": torch.zeros(2, 9, dtype=torch.int64)}, "floating-point"),
        ({"weight": torch.zeros(9, 4)}, r"weight must have shape \(9, 9\)"),
        ({"weight": torch.zeros(1, 9)}, "outside a vocabulary of 1"),
        ({"weight": torch.zeros(9, 9, device="meta")}, "weight must be on cpu"),
        ({"positive": []}, "at least one"),
        ({"positive": [9]}, "token id 9"),
        ({"positive": [1, 1]}, "repeats"),
        ({"positive": [1.5]}, "integers"),
        ({"positive": torch.tensor([1.0])}, "int64"),
        ({"positive": torch.tensor([[1]])}, "shape"),
        ({"negative": [-1]}, "negative has token id -1"),
        ({"negative": [2], "sum_logs": True}, "pass one"),
    ],
)
def test_bad_evidence_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        positive_logprob(**{"scores": torch.zeros(2, 9), "positive": [1], **change})


def softmax(values):
    masses = [math.exp(value) for value in values]
    return [mass / sum(masses) for mass in masses]


def fused_from(families, temperature, beta, mu, delta, level_softmax, prior_weight):
    """A row of FusedScores for each candidate. A family is a list of (prior, observation, heuristic)."""
    families = [family for family in families if family]
    priors = [softmax([child[0] / temperature for child in family]) for family in families]
    entropies = [-sum(p * math.log2(p) for p in prior) for prior in priors]
    observed = [
        child for family, h in zip(families, entropies, strict=True) if h >= delta for child in family
    ]
    rows = []
    for family, prior, h in zip(families, priors, entropies, strict=True):
        rivals = sum(math.exp(child[1]) for child in (observed if level_softmax else family))
        for (_, observation, heuristic), p in zip(family, prior, strict=True):
            f_pri = p / len(families) if level_softmax else p
            if h < delta:
                w_p, f_obs = 1, 0
            else:
                w_p = 1 / (1 + math.exp(beta * (h - mu))) if prior_weight is None else prior_weight
                f_obs = math.exp(observation) / rivals
            rows.append([w_p * f_pri + (1 - w_p) * f_obs + heuristic, f_pri, f_obs, h, w_p])
    return rows


@given(
    families=st.lists(st.lists(st.tuples(*[st.floats(-8, 8, width=32)] * 3), max_size=5), max_size=4),
    temperature=st.floats(0.25, 2),
    beta=st.floats(0, 4),
    mu=st.floats(0, 2),
    delta=st.sampled_from([0, 0.37, 1.84, 9]),
    level_softmax=st.booleans(),
    prior_weight=st.none() | st.floats(0, 1),
)
def test_fusion_follows_the_formulas(
    device, families, temperature, beta, mu, delta, level_softmax, prior_weight
):
    options = {"temperature": temperature, "beta": beta, "mu": mu, "delta": delta}
    options |= {"level_softmax": level_softmax, "prior_weight": prior_weight}
    children = torch.tensor([child for family in families for child in family], device=device)
    prior, observation, heuristic = children.reshape(-1, 3).T
    actual = fuse_scores(prior, observation, list(map(len, families)), heuristic=heuristic, **options)
    expected = torch.tensor(fused_from(families, **options), dtype=torch.float32, device=device)
    torch.testing.assert_close(torch.stack(actual, 1), expected.reshape(-1, 5), rtol=1e-5, atol=2e-5)


def test_the_defaults_on_a_worked_example(device):
    # At temperature 1/2 these priors are (1/2, 1/2) and (1/2, 1/4, 1/4): 1 bit and 1.5 bits.
    prior = torch.tensor([0, 0, math.log(2) / 2, 0, 0], device=device)
    observation = torch.tensor([1.0, 2, 3, 4, 10], device=device).log()
    fused = fuse_scores(prior, observation, [2, 3])
    assert fused.prior.tolist() == pytest.approx([1 / 4, 1 / 4, 1 / 4, 1 / 8, 1 / 8], abs=1e-6)
    assert fused.observation.tolist() == pytest.approx([0.05, 0.1, 0.15, 0.2, 0.5], abs=1e-6)
    assert fused.entropy.tolist() == pytest.approx([1, 1, 1.5, 1.5, 1.5], abs=1e-6)
    assert fused.prior_weight.tolist() == pytest.approx([0.26894] * 2 + [0.11920] * 3, abs=1e-5)
    assert fused.score[4].item() == pytest.approx(0.11920 / 8 + 0.88080 / 2, abs=1e-5)


@pytest.mark.parametrize("level_softmax", [True, False])
def test_a_skipped_parent_s_observations_are_ignored(device, level_softmax):
    prior = torch.tensor([0, -math.inf, 0, 0], device=device)
    observation = torch.tensor([math.nan, math.inf, 1, 1], device=device)
    fused = fuse_scores(prior, observation, [2, 2], delta=0.5, level_softmax=level_softmax)
    assert fused.observation.tolist() == [0, 0, 0.5, 0.5]
    assert fused.score[:2].tolist() == [0.5 if level_softmax else 1, 0]
    assert fuse_scores(prior, observation, [2, 2], level_softmax=level_softmax).score[:2].isnan().all()


def test_no_observation_skips_every_parent(device):
    prior = torch.randn(303, device=device).bfloat16()
    fused = fuse_scores(prior, None, [3, 0, 300], prior_weight=0.2)
    torch.testing.assert_close(fused, fuse_scores(prior, prior, [3, 0, 300], delta=math.inf))
    assert fused.score.dtype == torch.float32
    assert fused.score.sum().item() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("options", [{}, {"level_softmax": False, "prior_weight": 0.5, "delta": 1}], ids=str)
@pytest.mark.parametrize(("counts", "where"), [([], "cpu"), ([0, 0], "cpu"), ([4, 0, 3], "meta")])
def test_fusion_needs_no_values(counts, where, options):
    evidence = torch.empty(sum(counts), device=where)
    for field in fuse_scores(evidence, evidence, counts, heuristic=evidence, **options):
        assert (field.shape, field.dtype, field.device.type) == (evidence.shape, torch.float32, where)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prior": torch.zeros(4, 1)}, r"floating-point \(N\)"),
        ({"observation": torch.zeros(3)}, "observation must have shape"),
        ({"heuristic": torch.zeros(1)}, "heuristic must have shape"),
        ({"counts": [2, 3]}, "sum to 5"),
        ({"counts": [5, -1]}, "negative"),
        ({"counts": [2.0, 2.0]}, "integers"),
        ({"counts": torch.tensor([2, 2])}, "on the host"),
        ({"temperature": 0}, "temperature"),
        ({"temperature": math.nan}, "temperature"),
        ({"beta": math.inf}, "finite"),
        ({"delta": math.nan}, "delta"),
        ({"prior_weight": 1.1}, "between 0 and 1"),
    ],
)
def test_bad_fusion_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        fuse_scores(**{"prior": torch.zeros(4), "observation": torch.zeros(4), "counts": [2, 2], **change})


@pytest.mark.parametrize(
    ("where", "installed", "capability", "expected"),
    [
        ("cuda", True, (8, 0), True),
        ("cuda", True, (7, 5), False),
        ("cuda", False, (9, 0), False),
        ("cpu", True, (9, 0), False),
        ("meta", True, (9, 0), False),
    ],
)
def test_triton_needs_a_recent_gpu(monkeypatch, where, installed, capability, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(dispatch, "find_spec", lambda _: object() if installed else None)
    assert dispatch.uses_triton.__wrapped__(torch.device(where)) is expected


def test_the_ops_work_without_triton(pytestconfig):
    script = (
        "import sys; sys.modules['triton'] = None\n"
        "import torch; from vabs_fast.ops import layers, scoring\n"
        "x = torch.ones(2, 4); scoring.positive_logprob(layers.gate(x, x), [1])"
    )
    subprocess.run([sys.executable, "-c", script], cwd=pytestconfig.rootpath, check=True)
