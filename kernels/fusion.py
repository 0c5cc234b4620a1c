"""The Triton kernel for `vabs_fast.ops.scoring.fuse_scores`.

A tile has a row for each parent and a column for each action. Loops over tiles take run-time bounds, so one
compilation serves every level, however ragged. They are `while` loops because Triton 3.6's interpreter cannot
run `range` to such a bound.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_PARENTS = tl.constexpr(8)
BLOCK_ACTIONS = tl.constexpr(32)
# Maxima start here, not at -inf, so that a row with nothing but -inf sums to 0 and not to NaN.
LOWEST = tl.constexpr(-3.0e38)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _tile(starts: tl.tensor, sizes: tl.tensor, first: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the candidate indices of each parent's actions from `first` on, and which of them exist."""
    actions = first + tl.arange(0, BLOCK_ACTIONS)[None, :]
    return starts + actions, actions < sizes


@triton.jit
def _read(evidence: tl.tensor, indices: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.where(mask, tl.load(evidence + indices, mask).to(tl.float32), float("-inf"))


@triton.jit
def _softmax_terms(
    evidence: tl.tensor, starts: tl.tensor, sizes: tl.tensor, temperature: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns each parent's peak, sum of exp(z) and entropy in bits. z = (evidence - peak) / temperature."""
    longest = tl.max(sizes)
    peak = tl.full((BLOCK_PARENTS, 1), LOWEST, tl.float32)
    first = 0
    while first < longest:
        indices, mask = _tile(starts, sizes, first)
        peak = tl.maximum(peak, tl.max(_read(evidence, indices, mask), 1)[:, None])
        first += BLOCK_ACTIONS
    total = tl.zeros_like(peak)
    moment = tl.zeros_like(peak)
    first = 0
    while first < longest:
        indices, mask = _tile(starts, sizes, first)
        z = (_read(evidence, indices, mask) - peak) / temperature
        mass = tl.exp(z)  # The maximum drops a NaN, but this keeps it.
        total += tl.sum(mass, 1)[:, None]
        moment += tl.sum(tl.where(mass == 0, 0.0, mass * z), 1)[:, None]
        first += BLOCK_ACTIONS
    # H = -sum p ln p = ln total - sum(z exp z) / total. Neither term is negative, so delta = 0 skips nobody.
    return peak, total, (tl.log(total) - moment / total) * LOG2_E


@triton.jit
def _parent_ranges(bounds: tl.tensor, parents: tl.tensor, first: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the first candidate and the action count of each parent from `first` on, as columns."""
    parent = first + tl.arange(0, BLOCK_PARENTS)[:, None]
    starts = tl.load(bounds + parent, parent < parents, other=0)
    return starts, tl.load(bounds + parent + 1, parent < parents, other=0) - starts


@triton.jit
def _level_terms(
    prior: tl.tensor,
    observation: tl.tensor,
    bounds: tl.tensor,
    parents: tl.tensor,
    temperature: tl.tensor,
    delta: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the peak and the sum of exp(observation - peak), over the children of unskipped parents."""
    level_peak = tl.full((), LOWEST, tl.float32)
    level_total = tl.zeros((), tl.float32)
    first = 0
    while first < parents:
        starts, sizes = _parent_ranges(bounds, parents, first)
        entropy = _softmax_terms(prior, starts, sizes, temperature)[2]
        peak, total, _ = _softmax_terms(observation, starts, tl.where(entropy < delta, 0, sizes), 1.0)
        merged = tl.maximum(level_peak, tl.max(peak))
        level_total = level_total * tl.exp(level_peak - merged) + tl.sum(total * tl.exp(peak - merged))
        level_peak = merged
        first += BLOCK_PARENTS
    return level_peak, level_total


@triton.jit(
    do_not_specialize=["parents", "count"],
    do_not_specialize_on_alignment=["prior", "observation", "heuristic"],
)
def _fuse(
    prior: tl.tensor,
    observation: tl.tensor,
    heuristic: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    parents: tl.tensor,
    count: tl.tensor,
    temperature: tl.tensor,
    beta: tl.tensor,
    mu: tl.tensor,
    delta: tl.tensor,
    fixed_weight: tl.tensor,
    LEVEL_SOFTMAX: tl.constexpr,
) -> None:
    if LEVEL_SOFTMAX and observation is not None:
        # Each program reduces the whole level itself, which avoids a second launch. This runs first, so that
        # no per-parent value is live across its nested loops: those would spill registers on sm_80.
        seen_peak, seen_total = _level_terms(prior, observation, bounds, parents, temperature, delta)
    starts, sizes = _parent_ranges(bounds, parents, tl.program_id(0) * BLOCK_PARENTS)
    prior_peak, prior_total, entropy = _softmax_terms(prior, starts, sizes, temperature)
    if LEVEL_SOFTMAX:
        prior_total *= parents
    if observation is None:
        w_p = tl.full((BLOCK_PARENTS, 1), 1.0, tl.float32)
    else:
        skipped = entropy < delta
        if fixed_weight is None:
            w_p = tl.where(skipped, 1.0, tl.sigmoid(beta * (mu - entropy)))
        else:
            w_p = tl.where(skipped, 1.0, fixed_weight)
        if not LEVEL_SOFTMAX:
            seen_peak, seen_total, _ = _softmax_terms(observation, starts, sizes, 1.0)

    longest = tl.max(sizes)
    first = 0
    while first < longest:
        indices, mask = _tile(starts, sizes, first)
        f_pri = tl.exp((_read(prior, indices, mask) - prior_peak) / temperature) / prior_total
        if observation is None:
            f_obs = tl.zeros_like(f_pri)
        else:
            f_obs = tl.where(skipped, 0.0, tl.exp(_read(observation, indices, mask) - seen_peak) / seen_total)
        score = w_p * f_pri + (1 - w_p) * f_obs
        if heuristic is not None:
            score += _read(heuristic, indices, mask)
        fields = (score, f_pri, f_obs, entropy, w_p)
        for field in tl.static_range(len(fields)):
            tl.store(out + field * count + indices, fields[field], mask)
        first += BLOCK_ACTIONS


def fuse_scores(
    prior: Tensor,
    observation: Tensor | None,
    bounds: Tensor,
    heuristic: Tensor | None,
    temperature: float,
    beta: float,
    mu: float,
    delta: float,
    level_softmax: bool,
    prior_weight: float | None,
) -> Tensor:
    """Returns the fields of `FusedScores` as (5, N). Parent i has one or more candidates, from bounds[i]."""
    parents = len(bounds) - 1
    out = prior.new_empty((5, len(prior)), dtype=torch.float32)
    with torch.cuda.device_of(prior):
        _fuse[(triton.cdiv(parents, BLOCK_PARENTS.value),)](
            prior.contiguous(),
            None if observation is None else observation.contiguous(),
            None if heuristic is None else heuristic.contiguous(),
            bounds,
            out,
            parents,
            len(prior),
            float(temperature),
            float(beta),
            float(mu),
            float(delta),
            None if prior_weight is None else float(prior_weight),
            LEVEL_SOFTMAX=bool(level_softmax),
        )
    return out
