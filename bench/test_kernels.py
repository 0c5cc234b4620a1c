"""Each scoring and layer op beside its usual torch or transformers form.

Sizes are Qwen3-VL-8B's on CUDA and SmolVLM2-500M's on a CPU.
"""

import math
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm, apply_rotary_pos_emb

from vabs_fast.ops.layers import add_norm, gate, rotate
from vabs_fast.ops.scoring import fuse_scores, positive_logprob


class Sizes(NamedTuple):
    tokens: int
    width: int
    tower_width: int
    mlp: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int


GPU = Sizes(8192, 4096, 1152, 12288, 32, 8, 128, 151_936)
CPU = Sizes(256, 960, 768, 2560, 15, 5, 64, 49_280)
QUESTIONS = 24

pytestmark = pytest.mark.benchmark(max_time=0.2)
against_torch = pytest.mark.parametrize("form", ["ours", "torch"])
against_transformers = pytest.mark.parametrize("form", ["ours", "transformers"])


@pytest.fixture
def sizes(device):
    return GPU if device.type == "cuda" else CPU


@pytest.fixture
def noise(device):
    return lambda *shape, dtype=torch.bfloat16: torch.randn(shape, dtype=dtype, device=device)


@pytest.fixture
def compare(benchmark, device, form):
    """Times whichever of the named calls this test's `form` is."""

    def measure(group, **calls):
        def finished():
            calls[form]()
            if device.type == "cuda":
                torch.cuda.synchronize(device)

        benchmark.group = group
        with torch.inference_mode():
            ours, baseline = (tree_leaves(call())[0].float() for call in calls.values())  # This compiles.
            assert (ours.flatten() - baseline.flatten()).norm() < 0.02 * baseline.norm()
            benchmark(finished)

    return measure


@pytest.fixture
def head(sizes, noise, device):
    """Hidden states, the output head, and the positive and negative token sets."""
    ids = (torch.arange(24, device=device) * 1000).view(2, 12)
    return noise(QUESTIONS, sizes.width), noise(sizes.vocabulary, sizes.width), *ids


@against_torch
def test_log_odds(compare, head):
    hidden, weight, yes, no = head

    def usual():
        logits = F.linear(hidden, weight).float()
        return logits[:, yes].logsumexp(1) - logits[:, no].logsumexp(1)

    compare("log_odds", ours=lambda: positive_logprob(hidden, yes, weight=weight, negative=no), torch=usual)


@against_torch
def test_positive_logprob(compare, head):
    hidden, weight, yes, _ = head
    compare(
        "positive_logprob",
        ours=lambda: positive_logprob(hidden, yes, weight=weight),
        torch=lambda: F.linear(hidden, weight).float().log_softmax(1)[:, yes].logsumexp(1),
    )


@against_torch
def test_fuse_scores(compare, noise):
    prior, observation = noise(2, 12, dtype=torch.float32)

    def usual():
        f_pri = (prior.view(3, 4) / 0.5).softmax(1)
        entropy = torch.special.entr(f_pri).sum(1, keepdim=True) / math.log(2)
        w_p = torch.sigmoid(2 * (0.5 - entropy))
        return w_p * f_pri / 3 + (1 - w_p) * observation.softmax(0).view(3, 4)

    compare("fuse_scores", ours=lambda: fuse_scores(prior, observation, [4, 4, 4]), torch=usual)


@against_transformers
def test_add_rms_norm(compare, sizes, noise):
    x, residual = noise(2, sizes.tokens, sizes.width)
    norm = Qwen3RMSNorm(sizes.width).to(x)
    compare(
        "add_rms_norm",
        ours=lambda: add_norm(x, residual, norm.weight, None, 1e-6),
        transformers=lambda: norm(x + residual),
    )


@against_torch
def test_add_layer_norm(compare, sizes, noise):
    x, residual = noise(2, 4 * sizes.tokens, sizes.tower_width)  # four patches make a token
    weight, bias = noise(2, sizes.tower_width)
    compare(
        "add_layer_norm",
        ours=lambda: add_norm(x, residual, weight, bias, 1e-6),
        torch=lambda: F.layer_norm(x + residual, weight.shape, weight, bias, 1e-6),
    )


@against_transformers
def test_rotate(compare, sizes, noise):
    q, k = (noise(sizes.tokens, heads, sizes.head_size) for heads in (sizes.heads, sizes.kv_heads))
    cos, sin = noise(2, sizes.tokens, sizes.head_size // 2, dtype=torch.float32)
    doubled = [table.repeat(1, 2).to(q) for table in (cos, sin)]
    norm = Qwen3RMSNorm(sizes.head_size).to(q)
    compare(
        "rotate",
        ours=lambda: (rotate(q, cos, sin, norm.weight), rotate(k, cos, sin, norm.weight)),
        transformers=lambda: apply_rotary_pos_emb(norm(q), norm(k), *doubled),
    )


@against_torch
def test_gate(compare, sizes, noise):
    a, b = noise(2, sizes.tokens, sizes.mlp)
    compare("gate", ours=lambda: gate(a, b), torch=lambda: F.silu(a) * b)
