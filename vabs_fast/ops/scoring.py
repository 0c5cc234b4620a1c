"""From a model's outputs to V-ABS scores: token-set evidence, then the entropy-weighted fusion.

Nothing here reads a tensor's values on the host, so a search level can run unsynchronised or as a CUDA graph.
"""

import math
import operator
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .dispatch import check_floats, check_tensor, takes_custom_op, takes_kernel, upload

TokenIds = Tensor | Sequence[int]

# The plain normaliser holds the float32 logits of this many tokens at a time.
VOCABULARY_CHUNK = 2048


class FusedScores(NamedTuple):
    """One float32 value for each candidate. Siblings share `entropy` and `prior_weight`."""

    score: Tensor
    prior: Tensor  # This is F_pri as it enters the score.
    observation: Tensor  # This is F_obs, which is 0 under a skipped parent.
    entropy: Tensor  # The entropy is in bits.
    prior_weight: Tensor


def positive_logprob(
    scores: Tensor,
    positive: TokenIds,
    *,
    weight: Tensor | None = None,
    negative: TokenIds | None = None,
    sum_logs: bool = False,
) -> Tensor:
    """Returns each row's evidence for a set of next tokens, as (N,) float32. The default is log P(set).

    Args:
        scores: (N, V) logits, or (N, D) hidden states if `weight` is given.
        positive: distinct token ids. A sequence is checked; an int64 tensor on the device is not, and an
            id outside the vocabulary then gives NaN from the kernel and an index error from torch.
        weight: the (V, D) output head. The (N, V) logits are never stored.
        negative: gives log P(positive) - log P(negative). The normaliser cancels, so only the two sets'
            logits are read.
        sum_logs: gives the sum over the set of log p, the paper's Eq. 2.

    A logit of -inf is a masked token. NaN or +inf in a logit that is read makes the row's result non-finite.
    """
    if takes_custom_op(scores, weight):
        positive, negative = _token_sets(scores, positive, weight, negative, sum_logs)
        return torch.ops.vabs_fast.positive_logprob(scores, positive, weight, negative, sum_logs)
    if not takes_kernel(scores, weight):
        return positive_logprob_plain(scores, positive, weight=weight, negative=negative, sum_logs=sum_logs)
    from ..kernels import logprob

    positive, negative = _token_sets(scores, positive, weight, negative, sum_logs)
    return logprob.positive_logprob(scores, positive, weight, negative, sum_logs)


def positive_logprob_plain(
    scores: Tensor,
    positive: TokenIds,
    *,
    weight: Tensor | None = None,
    negative: TokenIds | None = None,
    sum_logs: bool = False,
) -> Tensor:
    """`positive_logprob` in plain torch."""
    positive, negative = _token_sets(scores, positive, weight, negative, sum_logs)
    hidden = scores if weight is None else scores.float()

    def logits(part: Tensor) -> Tensor:
        """Returns float32 logits from some columns of `scores`, or from some rows of `weight`."""
        return part.float() if weight is None else F.linear(hidden, part.float())

    table, axis = (scores, 1) if weight is None else (weight, 0)
    chosen = logits(table.index_select(axis, positive))
    if negative is not None:
        return chosen.logsumexp(1) - logits(table.index_select(axis, negative)).logsumexp(1)
    partials = torch.stack([logits(part).logsumexp(1) for part in table.split(VOCABULARY_CHUNK, axis)], 1)
    logprobs = chosen - partials.logsumexp(1, keepdim=True)
    return logprobs.sum(1) if sum_logs else logprobs.logsumexp(1)


def _token_sets(
    scores: Tensor, positive: TokenIds, weight: Tensor | None, negative: TokenIds | None, sum_logs: bool
) -> tuple[Tensor, Tensor | None]:
    """Checks `positive_logprob`'s arguments and returns the two sets on the device."""
    check_floats("scores", scores, "N", "V" if weight is None else "D")
    vocabulary = scores.shape[1]
    if weight is not None:
        check_floats("weight", weight, "V", "D")
        vocabulary = weight.shape[0]
        check_tensor("weight", weight, (vocabulary, scores.shape[1]), scores.device, None)
    if sum_logs and negative is not None:
        raise ValueError("sum_logs and negative are different kinds of evidence: pass one of them")
    return (
        _token_set("positive", positive, vocabulary, scores.device),
        None if negative is None else _token_set("negative", negative, vocabulary, scores.device),
    )


def _token_set(name: str, ids: TokenIds, vocabulary: int, device: torch.device) -> Tensor:
    if isinstance(ids, Tensor):
        check_tensor(name, ids, (ids.numel(),), device, torch.int64)
    else:
        values = _integers(name, ids)
        if outside := [value for value in values if not 0 <= value < vocabulary]:
            raise ValueError(f"{name} has token id {outside[0]}, outside a vocabulary of {vocabulary}")
        if len(set(values)) < len(values):
            raise ValueError(f"{name} repeats a token id, which would count its probability twice")
        ids = upload(values, device)
    if ids.numel() == 0:
        raise ValueError(f"{name} needs at least one token id")
    return ids


def _integers(name: str, values: Sequence[int]) -> list[int]:
    try:
        return [operator.index(value) for value in values]
    except TypeError:
        raise ValueError(f"{name} must be a sequence of integers") from None


def fuse_scores(
    prior: Tensor,
    observation: Tensor | None,
    counts: Sequence[int],
    *,
    heuristic: Tensor | None = None,
    temperature: float = 0.5,
    beta: float = 2.0,
    mu: float = 0.5,
    delta: float = 0.0,
    level_softmax: bool = True,
    prior_weight: float | None = None,
) -> FusedScores:
    """Scores one level of the search: S = w_p F_pri + (1 - w_p) F_obs + heuristic.

    F_pri is the softmax of prior / temperature over a parent's actions, H is its entropy in bits, and
    w_p = 1 / (1 + exp(beta (H - mu))). F_obs is a softmax of the observations, with no temperature.

    Args:
        prior: the thinker's raw evidence for the (N,) candidates, grouped by parent.
        observation: the observer's raw evidence. None skips every parent.
        counts: each parent's number of actions, on the host. Zeros are allowed.
        delta: a parent with H < delta is skipped: w_p = 1, F_obs = 0, and its children's observations
            are ignored, even if NaN.
        level_softmax: takes F_obs over all observed candidates, and divides F_pri by the number of parents
            with actions so that it too sums to 1 over the level. If False, F_obs is over siblings.
        prior_weight: a fixed w_p for the parents that are not skipped.
    """
    if takes_custom_op(prior, observation, heuristic):
        settings = temperature, beta, mu, delta, level_softmax, prior_weight
        return FusedScores(*torch.ops.vabs_fast.fuse_scores(prior, observation, counts, heuristic, *settings))
    if not takes_kernel(prior, observation, heuristic):
        return fuse_scores_plain(
            prior,
            observation,
            counts,
            heuristic=heuristic,
            temperature=temperature,
            beta=beta,
            mu=mu,
            delta=delta,
            level_softmax=level_softmax,
            prior_weight=prior_weight,
        )
    from ..kernels import fusion

    sizes = _action_counts(prior, observation, counts, heuristic, temperature, beta, mu, delta, prior_weight)
    bounds = upload([0, *accumulate(sizes)], prior.device)
    fields = fusion.fuse_scores(
        prior, observation, bounds, heuristic, temperature, beta, mu, delta, level_softmax, prior_weight
    )
    return FusedScores(*fields)


def fuse_scores_plain(
    prior: Tensor,
    observation: Tensor | None,
    counts: Sequence[int],
    *,
    heuristic: Tensor | None = None,
    temperature: float = 0.5,
    beta: float = 2.0,
    mu: float = 0.5,
    delta: float = 0.0,
    level_softmax: bool = True,
    prior_weight: float | None = None,
) -> FusedScores:
    """`fuse_scores` in plain torch."""
    sizes = _action_counts(prior, observation, counts, heuristic, temperature, beta, mu, delta, prior_weight)
    if not sizes:
        return FusedScores(*prior.new_empty((len(FusedScores._fields), 0), dtype=torch.float32))
    parent_priors = [evidence.softmax(0) for evidence in (prior.float() / temperature).split(sizes)]
    f_pri = torch.cat(parent_priors) / (len(sizes) if level_softmax else 1)
    entropy = torch.cat([torch.special.entr(p).sum().expand_as(p) for p in parent_priors]) / math.log(2)

    if observation is None:
        w_p, f_obs = torch.ones_like(f_pri), torch.zeros_like(f_pri)
    else:
        skipped = entropy < delta
        if prior_weight is None:
            w_p = torch.sigmoid(beta * (mu - entropy)).masked_fill(skipped, 1.0)
        else:
            w_p = torch.full_like(entropy, prior_weight).masked_fill(skipped, 1.0)
        seen = observation.float().masked_fill(skipped, -math.inf)
        groups = [seen] if level_softmax else seen.split(sizes)
        f_obs = torch.cat([group.softmax(0) for group in groups]).masked_fill(skipped, 0.0)

    score = w_p * f_pri + (1 - w_p) * f_obs
    return FusedScores(score if heuristic is None else score + heuristic.float(), f_pri, f_obs, entropy, w_p)


def _action_counts(
    prior: Tensor,
    observation: Tensor | None,
    counts: Sequence[int],
    heuristic: Tensor | None,
    temperature: float,
    beta: float,
    mu: float,
    delta: float,
    prior_weight: float | None,
) -> list[int]:
    """Checks `fuse_scores`'s arguments and returns the counts of the parents that have actions."""
    check_floats("prior", prior, "N")
    check_tensor("observation", observation, prior.shape, prior.device, None)
    check_tensor("heuristic", heuristic, prior.shape, prior.device, None)
    if isinstance(counts, Tensor):
        raise ValueError("counts must be a sequence of integers on the host, not a tensor")
    sizes = [count for count in _integers("counts", counts) if count]
    if any(size < 0 for size in sizes):
        raise ValueError(f"counts must not be negative, but one is {min(sizes)}")
    if sum(sizes) != len(prior):
        raise ValueError(f"counts sum to {sum(sizes)}, but there are {len(prior)} candidates")
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be positive and finite, not {temperature}")
    if not (math.isfinite(beta) and math.isfinite(mu)) or math.isnan(delta):
        raise ValueError(f"beta and mu must be finite and delta a number, not {beta}, {mu} and {delta}")
    if prior_weight is not None and not 0 <= prior_weight <= 1:
        raise ValueError(f"prior_weight must be between 0 and 1, not {prior_weight}")
    return sizes
