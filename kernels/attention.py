"""The Triton kernels for `vabs_fast.ops.attention`: FlashAttention that reads keys in place.

A program takes a block of queries from one segment, for all the query heads that share one key head, so
those keys are read once. When there are too few programs to fill the GPU, as in decoding, each segment's
keys are split among several programs, and a second kernel merges their results (Flash-Decoding).
A cascade is two launches, over shared prefixes and over suffixes, whose results are merged in the same way.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .strides import in_units

MAX_SPLITS = 32


class Card(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # One program may use this much shared memory.


class Tiling(NamedTuple):
    rows: int  # A row is one query head of one token.
    keys: int
    warps: int
    stages: int


@triton.jit
def _load_heads(
    starts: tl.tensor, inside: tl.tensor, FIRST: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """Columns FIRST to FIRST + WIDTH of the heads that begin at `starts`, with zeros past their end."""
    columns = FIRST + tl.arange(0, WIDTH)[None, :]
    if inside is not None:
        values = tl.load(starts[:, None] + columns, inside[:, None] & (columns < DIM), other=0.0)
    elif FIRST + WIDTH > DIM:
        values = tl.load(starts[:, None] + columns, columns < DIM, other=0.0)
    else:
        values = tl.load(starts[:, None] + columns)
    return values


@triton.jit
def _accumulate(
    main: tl.tensor,
    tail: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    q_main: tl.tensor,
    q_tail: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    key_rows: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    visible: tl.tensor,
    SCALE: tl.constexpr,
    DIM: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The online softmax over keys `first` to `last`. With no `visible` counts, nothing is masked."""
    for start in tl.range(first, last, BLOCK_KEYS):
        key_indices = start + tl.arange(0, BLOCK_KEYS)
        inside = key_indices < last if visible is not None else None
        if key_rows is None:
            rows = key_indices
        elif visible is None:
            rows = tl.load(key_rows + key_indices)
        else:
            rows = tl.load(key_rows + key_indices, inside, other=0)
        keys, values = k + rows * k_stride, v + rows * v_stride
        scores = tl.dot(q_main, _load_heads(keys, inside, 0, MAIN, DIM).to(q_main.dtype).T)
        if TAIL:
            scores = tl.dot(q_tail, _load_heads(keys, inside, MAIN, TAIL, DIM).to(q_main.dtype).T, scores)
        if visible is not None:
            scores = tl.where(key_indices[None, :] < visible[:, None], scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        weights, decay = tl.exp2(scores * SCALE - higher[:, None]), tl.exp2(peak - higher)
        peak, total = higher, total * decay + tl.sum(weights, 1)
        rounded = weights.to(q_main.dtype)
        block = _load_heads(values, inside, 0, MAIN, DIM).to(q_main.dtype)
        main = tl.dot(rounded, block, main * decay[:, None])
        if TAIL:
            rest = _load_heads(values, inside, MAIN, TAIL, DIM).to(q_main.dtype)
            tail = tl.dot(rounded, rest, tail * decay[:, None])
    return main, tail, peak, total


@triton.jit(
    do_not_specialize=["q_stride", "k_stride", "v_stride", "splits", "first_part", "part_count"],
    do_not_specialize_on_alignment=["key_rows", "query_starts", "key_starts", "key_ends"],
)
def _attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    key_rows: tl.tensor,
    query_starts: tl.tensor,
    key_starts: tl.tensor,
    key_ends: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    splits: tl.tensor,
    first_part: tl.tensor,
    part_count: tl.tensor,
    UNIT: tl.constexpr,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    CAUSAL: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    # Under a causal mask the last queries see the most keys, so their programs are started first.
    first_row = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK_ROWS
    key_head, split, segment = tl.program_id(1) // splits, tl.program_id(1) % splits, tl.program_id(2)
    first_query, first_key = tl.load(query_starts + segment), tl.load(key_starts + segment)
    queries = tl.load(query_starts + segment + 1) - first_query
    keys = tl.load(key_starts + segment + 1 if key_ends is None else key_ends + segment) - first_key
    if first_row >= queries * GROUP:
        return

    row = first_row + tl.arange(0, BLOCK_ROWS)
    is_query = row < queries * GROUP
    token, head = (first_query + row // GROUP).to(tl.int64), key_head * GROUP + row % GROUP
    starts = q + token * q_stride * UNIT + head * DIM
    q_main = _load_heads(starts, is_query, 0, MAIN, DIM)
    q_tail = _load_heads(starts, is_query, MAIN, TAIL, DIM) if TAIL else q_main
    k, v, k_stride, v_stride = k + key_head * DIM, v + key_head * DIM, k_stride * UNIT, v_stride * UNIT
    if key_rows is None:
        k, v = k + first_key.to(tl.int64) * k_stride, v + first_key.to(tl.int64) * v_stride
    else:
        key_rows += first_key

    # A segment's queries are its last keys. Whole blocks that every row sees need no mask.
    visible = tl.minimum(keys - queries + row // GROUP + 1, keys) if CAUSAL else tl.zeros_like(row) + keys
    share = tl.cdiv(tl.cdiv(tl.max(visible), BLOCK_KEYS), splits) * BLOCK_KEYS
    first, last = split * share, tl.minimum(split * share + share, tl.max(visible))
    middle = tl.maximum(first, tl.minimum(last, tl.min(visible)) // BLOCK_KEYS * BLOCK_KEYS)

    main = tl.zeros((BLOCK_ROWS, MAIN), tl.float32)
    tail = tl.zeros((BLOCK_ROWS, TAIL if TAIL else 16), tl.float32)
    # The peak starts finite, so that a row which sees none of this split's keys gets zeros and not NaN.
    peak, total = tl.full((BLOCK_ROWS,), -1e30, tl.float32), tl.zeros((BLOCK_ROWS,), tl.float32)
    main, tail, peak, total = _accumulate(
        main, tail, peak, total, q_main, q_tail, k, v, key_rows, k_stride, v_stride,
        first, middle, None, SCALE, DIM, MAIN, TAIL, BLOCK_KEYS,
    )  # fmt: skip
    main, tail, peak, total = _accumulate(
        main, tail, peak, total, q_main, q_tail, k, v, key_rows, k_stride, v_stride,
        middle, last, visible, SCALE, DIM, MAIN, TAIL, BLOCK_KEYS,
    )  # fmt: skip

    total = tl.maximum(total, 1e-30)
    part = (token * HEADS + head) * part_count + first_part + split
    if log_totals is not None:
        tl.store(log_totals + part, peak + tl.log2(total), is_query)
    targets, columns = out + part[:, None] * DIM, tl.arange(0, MAIN)[None, :]
    tl.store(targets + columns, main / total[:, None], is_query[:, None] & (columns < DIM))
    if TAIL:
        rest = MAIN + tl.arange(0, TAIL)[None, :]
        tl.store(targets + rest, tail / total[:, None], is_query[:, None] & (rest < DIM))


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    row, split, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_DIM)
    logs = tl.load(log_totals + row * splits + split, split < splits, other=-float("inf"))
    weights = tl.exp2(logs - tl.max(logs))
    values = _load_heads(parts + (row * splits + split) * DIM, split < splits, 0, BLOCK_DIM, DIM)
    tl.store(out + row * DIM + columns, tl.sum(values * weights[:, None], 0) / tl.sum(weights), columns < DIM)


class _Launch(NamedTuple):
    """The attention of some segments' queries to one range of keys each."""

    query_starts: Tensor
    key_starts: Tensor
    key_ends: Tensor | None  # With None, a range ends where the next one starts.
    max_queries: int
    causal: bool
    tiling: Tiling
    splits: int


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    max_queries: int,
    key_rows: Tensor | None,
    causal: bool,
    cascade: tuple[Tensor, Tensor, Tensor, Tensor] | None,
) -> Tensor:
    """The launch depends on no count of keys, so one CUDA graph serves every step of decoding."""
    (tokens, heads, dim), key_heads = q.shape, k.shape[1]
    q, k, v = (x if x.stride()[1:] == (dim, 1) else x.contiguous() for x in (q, k, v))
    group, card = heads // key_heads, _card(q.device)

    def plan_launch(
        query_starts: Tensor, key_starts: Tensor, key_ends: Tensor | None, max_queries: int, causal: bool
    ) -> _Launch:
        tiling = choose_tiling(max_queries * group, dim, card)
        programs = key_heads * max(len(query_starts) - 1, triton.cdiv(tokens * group, tiling.rows))
        splits = max(1, min(MAX_SPLITS // (2 if cascade else 1), 2 * card.multiprocessors // programs))
        return _Launch(query_starts, key_starts, key_ends, max_queries, causal, tiling, splits)

    if cascade:
        group_starts, prefix_starts, prefix_ends, suffix_starts = cascade
        launches = [
            plan_launch(group_starts, prefix_starts, prefix_ends, tokens, False),
            plan_launch(query_starts, suffix_starts, key_starts[1:], max_queries, causal),
        ]
    else:
        launches = [plan_launch(query_starts, key_starts, None, max_queries, causal)]
    out, part_count, first_part = q.new_empty(q.shape), sum(launch.splits for launch in launches), 0
    parts = out if part_count == 1 else q.new_empty(tokens, heads, part_count, dim, dtype=torch.float32)
    log_totals = None if part_count == 1 else parts.new_empty(tokens, heads, part_count)
    strides, unit = in_units(q.stride(0), k.stride(0), v.stride(0))
    main, tail = split_head(dim)
    with torch.cuda.device_of(q):
        for launch in launches:
            blocks = triton.cdiv(launch.max_queries * group, launch.tiling.rows)
            _attend[(blocks, key_heads * launch.splits, len(launch.query_starts) - 1)](
                q,
                k,
                v,
                key_rows,
                launch.query_starts,
                launch.key_starts,
                launch.key_ends,
                parts,
                log_totals,
                *strides,
                launch.splits,
                first_part,
                part_count,
                UNIT=unit,
                SCALE=math.log2(math.e) / math.sqrt(dim),
                HEADS=heads,
                GROUP=group,
                DIM=dim,
                MAIN=main,
                TAIL=tail,
                CAUSAL=launch.causal,
                BLOCK_ROWS=launch.tiling.rows,
                BLOCK_KEYS=launch.tiling.keys,
                num_warps=launch.tiling.warps,
                num_stages=launch.tiling.stages,
            )
            first_part += launch.splits
        if part_count > 1:
            sizes = {"DIM": dim, "BLOCK_SPLITS": MAX_SPLITS, "BLOCK_DIM": triton.next_power_of_2(dim)}
            _merge[(tokens * heads,)](parts, log_totals, out, part_count, **sizes, num_warps=2)
    return out


def split_head(dim: int) -> tuple[int, int]:
    """Two powers of two that cover a head, since 64 + 16 wastes less than 128 on a head of 72."""
    whole = max(16, triton.next_power_of_2(dim))
    tail = max(16, triton.next_power_of_2(dim - whole // 2))
    return (whole // 2, tail) if tail < whole // 2 else (whole, 0)


def choose_tiling(rows: int, dim: int, card: Card) -> Tiling:
    """For a segment of so many rows. These were the fastest of those timed on a Hopper GPU."""
    if rows <= 16:
        return Tiling(16, 128 if dim <= 128 else 64, 4, 3)
    if dim > 128 or card.shared_bytes < 200 << 10:  # These are untimed, and only chosen not to spill.
        return Tiling(64, 64 if dim <= 80 else 32, 4, 3)
    if rows <= 1024:
        return Tiling(64, 64, 4, 3)
    # The first spills a few registers on a head of 72, and was still the fastest. In the second, loads
    # through an index take two stages each, so five stages keep three blocks in flight.
    return Tiling(128, 64, 4, 3) if dim <= 80 else Tiling(128, 64, 8, 5)


@functools.cache
def _card(device: torch.device) -> Card:
    if device.type != "cuda":  # The interpreter runs on the CPU, and is given a small card.
        return Card(8, 99 << 10)
    properties: Any = torch.cuda.get_device_properties(device)
    return Card(properties.multi_processor_count, properties.shared_memory_per_block_optin)
