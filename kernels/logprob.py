"""Triton kernels for `vabs_fast.ops.scoring.positive_logprob`.

The normaliser is a log-sum-exp over the vocabulary. A first launch reduces each slice of the vocabulary to
one partial per row; a second merges the partials and reads the token set. Log-odds needs only the second.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .strides import dense_rows, in_units

LOGITS_PER_SLICE = 4096
HEAD_ROWS_PER_SLICE = 128
IDS_PER_STEP = 16
# With no stated budget, ptxas spills to fit more programs than these kernels need.
REGISTERS_PER_THREAD = 128


@triton.jit
def _shift(peak: tl.tensor) -> tl.tensor:
    # An infinite peak would give inf - inf. Unshifted, all -inf sums to 0 and +inf to inf, as they should.
    return tl.where(tl.abs(peak) < float("inf"), peak, 0.0)


@triton.jit
def _logsumexp(values: tl.tensor) -> tl.tensor:
    """Reduces over axis 0. The maximum drops a NaN, but the sum keeps it."""
    shift = _shift(tl.max(values, 0))
    return shift + tl.log(tl.sum(tl.exp(values - shift), 0))


@triton.jit
def _logaddexp(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    shift = _shift(tl.maximum(a, b))
    return shift + tl.log(tl.exp(a - shift) + tl.exp(b - shift))


@triton.jit(do_not_specialize=["stride"])
def _logit_partials(
    logits: tl.tensor,
    partials: tl.tensor,
    stride: tl.tensor,
    UNIT: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)
    values = tl.load(logits + row * stride * UNIT + tokens, tokens < VOCABULARY, other=float("-inf"))
    tl.store(partials + row * tl.num_programs(1) + tl.program_id(1), _logsumexp(values.to(tl.float32)))


@triton.jit(do_not_specialize=["count", "hidden_stride", "weight_stride"])
def _head_partials(
    hidden: tl.tensor,
    weight: tl.tensor,
    partials: tl.tensor,
    count: tl.tensor,
    hidden_stride: tl.tensor,
    weight_stride: tl.tensor,
    UNIT: tl.constexpr,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
    UPCAST: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    # Programs that share a slice of the head are neighbours in launch order, so it leaves memory once.
    rows = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    tokens = tl.program_id(1).to(tl.int64) * BLOCK_V + tl.arange(0, BLOCK_V)[:, None]
    logits = tl.zeros((BLOCK_V, BLOCK_N), tl.float32)
    for start in range(0, WIDTH, BLOCK_D):
        columns = start + tl.arange(0, BLOCK_D)
        head = tl.load(
            weight + tokens * weight_stride * UNIT + columns[None, :],
            (tokens < VOCABULARY) & (columns[None, :] < WIDTH),
            other=0.0,
        )
        states = tl.load(
            hidden + rows[None, :] * hidden_stride * UNIT + columns[:, None],
            (rows[None, :] < count) & (columns[:, None] < WIDTH),
            other=0.0,
        )
        if UPCAST:
            logits = tl.dot(head.to(tl.float32), states.to(tl.float32), logits, input_precision="ieee")
        else:
            logits = tl.dot(head, states, logits)
    logits = tl.where(tokens < VOCABULARY, logits, float("-inf"))
    tl.store(partials + rows * tl.num_programs(1) + tl.program_id(1), _logsumexp(logits), rows < count)


def _partials(scores: Tensor, weight: Tensor | None) -> Tensor:
    """Returns the log-sum-exp of each row's logits in each slice of the vocabulary, as (N, slices)."""
    count, width = scores.shape
    vocabulary, size = (width, LOGITS_PER_SLICE) if weight is None else (len(weight), HEAD_ROWS_PER_SLICE)
    slices = triton.cdiv(vocabulary, size)
    partials = scores.new_empty((count, slices), dtype=torch.float32)
    if weight is None:
        strides, unit = in_units(scores.stride(0))
        _logit_partials[(count, slices)](
            scores, partials, *strides, UNIT=unit, VOCABULARY=vocabulary, BLOCK_V=size, num_warps=8
        )
        return partials
    # Products of 16-bit values are exact in float32, so tensor cores lose nothing. With them, the arithmetic
    # for 64 rows hides behind reading the head, and one tile size serves every N.
    tensor_cores = scores.dtype == weight.dtype and scores.element_size() == 2
    block_n, block_d = (64, 64) if tensor_cores else (16, 32)
    strides, unit = in_units(scores.stride(0), weight.stride(0))
    _head_partials[(triton.cdiv(count, block_n), slices)](
        scores,
        weight,
        partials,
        count,
        *strides,
        UNIT=unit,
        VOCABULARY=vocabulary,
        WIDTH=width,
        UPCAST=not tensor_cores,
        BLOCK_N=block_n,
        BLOCK_V=size,
        BLOCK_D=block_d,
        num_warps=8,
        num_stages=4 if tensor_cores else 2,
        maxnreg=REGISTERS_PER_THREAD,
    )
    return partials


@triton.jit
def _reduce_set(
    row: tl.tensor,
    weight: tl.tensor,
    weight_stride: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    normaliser: tl.tensor,
    SUM_LOGS: tl.constexpr,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_IDS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """Returns the sum, or else the log-sum-exp, of logit - normaliser over a token set."""
    result = tl.full((), 0.0 if SUM_LOGS else float("-inf"), tl.float32)
    first = 0
    while first < count:
        slots = first + tl.arange(0, BLOCK_IDS)
        tokens = tl.load(ids + slots, slots < count, other=-1)
        known = (tokens >= 0) & (tokens < VOCABULARY)
        if weight is None:
            logits = tl.load(row + tokens, known, other=0.0).to(tl.float32)
        else:
            products = tl.zeros((BLOCK_IDS, BLOCK_D), tl.float32)
            for start in range(0, WIDTH, BLOCK_D):
                columns = start + tl.arange(0, BLOCK_D)[None, :]
                inside = known[:, None] & (columns < WIDTH)
                head = tl.load(weight + tokens[:, None] * weight_stride + columns, inside, other=0.0)
                # Loading the state once for each id gives both tiles one layout, so neither is shuffled.
                state = tl.load(row + tl.broadcast_to(columns, (BLOCK_IDS, BLOCK_D)), inside, other=0.0)
                products += head.to(tl.float32) * state.to(tl.float32)
            logits = tl.sum(products, 1)
        # The host cannot check ids that live on the device, so a bad one shows in the result.
        logits = tl.where(known, logits - normaliser, float("nan"))
        if SUM_LOGS:
            result += tl.sum(tl.where(slots < count, logits, 0.0))
        else:
            result = _logaddexp(result, _logsumexp(tl.where(slots < count, logits, float("-inf"))))
        first += BLOCK_IDS
    return result


@triton.jit(
    do_not_specialize=["positives", "negatives", "scores_stride", "weight_stride"],
    do_not_specialize_on_alignment=["positive", "negative"],
)
def _evidence(
    scores: tl.tensor,
    weight: tl.tensor,
    partials: tl.tensor,
    out: tl.tensor,
    positive: tl.tensor,
    positives: tl.tensor,
    negative: tl.tensor,
    negatives: tl.tensor,
    scores_stride: tl.tensor,
    weight_stride: tl.tensor,
    UNIT: tl.constexpr,
    SUM_LOGS: tl.constexpr,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
    SLICES: tl.constexpr,
    BLOCK_SLICES: tl.constexpr,
    BLOCK_IDS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row = scores + index * scores_stride * UNIT
    stride = weight_stride * UNIT
    if negative is None:
        slices = tl.arange(0, BLOCK_SLICES)
        normaliser = _logsumexp(
            tl.load(partials + index * SLICES + slices, slices < SLICES, other=float("-inf"))
        )
    else:
        normaliser = 0.0
    evidence = _reduce_set(
        row, weight, stride, positive, positives, normaliser, SUM_LOGS, VOCABULARY, WIDTH, BLOCK_IDS, BLOCK_D
    )
    if negative is not None:
        evidence -= _reduce_set(
            row, weight, stride, negative, negatives, 0.0, False, VOCABULARY, WIDTH, BLOCK_IDS, BLOCK_D
        )
    tl.store(out + index, evidence)


def positive_logprob(
    scores: Tensor, positive: Tensor, weight: Tensor | None, negative: Tensor | None, sum_logs: bool
) -> Tensor:
    """Launches one program for each row. The partials are computed first if the normaliser is needed."""
    count, width = scores.shape
    scores = dense_rows(scores)
    weight = None if weight is None else dense_rows(weight)
    strides, unit = in_units(scores.stride(0), 0 if weight is None else weight.stride(0))
    out = scores.new_empty(count, dtype=torch.float32)
    with torch.cuda.device_of(scores):
        partials = _partials(scores, weight) if negative is None else None
        slices = 1 if partials is None else partials.shape[1]
        _evidence[(count,)](
            scores,
            weight,
            partials,
            out,
            positive.contiguous(),
            len(positive),
            None if negative is None else negative.contiguous(),
            0 if negative is None else len(negative),
            *strides,
            UNIT=unit,
            SUM_LOGS=bool(sum_logs),
            VOCABULARY=width if weight is None else len(weight),
            WIDTH=width,
            SLICES=slices,
            BLOCK_SLICES=triton.next_power_of_2(slices),
            BLOCK_IDS=IDS_PER_STEP,
            BLOCK_D=512,
            num_warps=16,
            maxnreg=REGISTERS_PER_THREAD,
        )
    return out
