"""Runs input embeddings through the native decoder, with prefixes cached by their content and positions."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vabs_fast.engine.batch import BatchPlan
from vabs_fast.engine.cuda_graph import GraphCache
from vabs_fast.engine.engine import get_step_budget
from vabs_fast.engine.prefix_cache import PrefixCache
from vabs_fast.engine.sequence import TokenSequence
from vabs_fast.integrations.transformers.digests import compute_digest, summarize_rows
from vabs_fast.models.decoder import Batch, Decoder
from vabs_fast.models.memory import raise_malloc_thresholds
from vabs_fast.ops.attention import Segments
from vabs_fast.ops.dispatch import upload

_BLOCK_SIZE = 16  # Tokens in one trie node. With one, walking the trie would dominate a GPU's decode step.


class _Block(NamedTuple):
    key: bytes
    length: int
    embeddings: Tensor  # (length, feature layers, width), from which an evicted block is recomputed


@dataclass(frozen=True, eq=False)
class Row:
    """The tokens of one row of a batch. Only `mask` includes its padding."""

    blocks: tuple[_Block, ...] = ()
    # Attention depends only on relative positions, so rows with different left padding share a prefix.
    positions: np.ndarray = field(default_factory=lambda: np.empty((0, 3), np.int64))  # minus `offset`
    offset: int = 0
    mask: np.ndarray = field(default_factory=lambda: np.empty(0, bool))

    def append(
        self, embeddings: Tensor, summaries: np.ndarray, positions: np.ndarray, mask: np.ndarray
    ) -> "Row":
        if not mask.all():
            embeddings = embeddings[upload(np.flatnonzero(mask), embeddings.device)]
            summaries, positions = summaries[mask], positions[mask]
        offset = int(positions[0, 0]) if len(positions) and not self.blocks else self.offset
        positions = positions - offset
        spans = (slice(start, start + _BLOCK_SIZE) for start in range(0, len(positions), _BLOCK_SIZE))
        blocks = (
            _Block(compute_digest(summaries[s], positions[s]), len(positions[s]), embeddings[s])
            for s in spans
        )
        all_positions, all_mask = (
            np.concatenate([self.positions, positions]),
            np.concatenate([self.mask, mask]),
        )
        return Row((*self.blocks, *blocks), all_positions, offset, all_mask)

    def truncate(self, length: int) -> "Row":
        """Return the row up to `length`, which counts padding."""
        if length == len(self.mask):
            return self
        token_count = remaining = int(self.mask[:length].sum())
        blocks = []
        for block in self.blocks:
            if 0 < remaining < block.length:
                blocks.append(_Block(block.key + bytes([remaining]), remaining, block.embeddings[:remaining]))
            elif remaining > 0:
                blocks.append(block)
            remaining -= block.length
        return Row(tuple(blocks), self.positions[:token_count], self.offset, self.mask[:length])


class _RowSequence(TokenSequence):
    """A sequence in which every token has its embedding given, as visual tokens do."""

    def __init__(self, row: Row) -> None:
        super().__init__([])
        keys: list[Any] = [block.key for block in row.blocks]
        self.keys, self.key_lengths = keys, [block.length for block in row.blocks]
        self.ids, self.positions = np.zeros(len(row.positions), np.int64), row.positions
        self._blocks = row.blocks

    def iterate_features(self, start: int, end: int) -> Iterator[tuple[np.ndarray, Tensor]]:
        starts = np.cumsum([0, *self.key_lengths])
        first, last = starts.searchsorted(start, "right") - 1, starts.searchsorted(end)
        embeddings = torch.cat([block.embeddings for block in self._blocks[first:last]])
        yield np.arange(start, end), embeddings[start - starts[first] : end - starts[first]]


class _PaddingRun(NamedTuple):
    row_index: int
    columns: slice
    visible_slots: np.ndarray


class CachingDecoder:
    """Keeps each slot's final hidden state too, so a cached token's logits need no forward pass."""

    def __init__(
        self,
        decoder: Decoder,
        graphs: GraphCache,
        capacity: int,
        width: int,
        lock_model: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._decoder, self._graphs, self._width, self._lock_model = decoder, graphs, width, lock_model
        self.device = decoder.device
        self._allocate(capacity)
        self.layer_count = len(decoder.keys)
        raise_malloc_thresholds()

    def _allocate(self, capacity: int) -> None:
        self._graphs.clear()  # They hold the pool's address.
        self._cache = PrefixCache(capacity)
        self._zero_slot = self._cache.scratch_slot + 1
        self._decoder.allocate(0)  # Free the old pool first.
        self._decoder.allocate(self._zero_slot + 1)
        self._decoder.keys[:, self._zero_slot] = self._decoder.values[:, self._zero_slot] = 0
        self._states = self._decoder.keys.new_empty(self._zero_slot + 1, self._width)
        self._states[self._zero_slot] = 0

    def clear_cache(self) -> None:
        self._cache.clear()

    def extend(
        self, rows: Sequence[Row], embeddings: Tensor, positions: np.ndarray, mask: np.ndarray
    ) -> tuple[Tensor, list[Row]]:
        """Append (batch, length) tokens to `rows`. Return their final hidden states, and the new rows."""
        summaries = summarize_rows(embeddings.flatten(0, 1).flatten(1)).reshape(*mask.shape, -1)
        rows = list(map(Row.append, rows, embeddings, summaries, positions, mask))
        with self._compute_slots(rows) as slots:
            states = self._states[upload(slots[:, -mask.shape[1] :], self.device)]
            if not mask.all():
                offsets = np.array([row.offset for row in rows])[:, None, None]
                self._fill_padding(states, embeddings, summaries, positions - offsets, slots)
        return states, rows

    def read_kv(self, rows: Sequence[Row], layer_index: int) -> tuple[Tensor, Tensor]:
        """Return one layer's (batch, heads, length, dim) keys and values, which are zero for padding."""
        with self._compute_slots(rows) as slots:
            indices = upload(slots, self.device)
            keys, values = (pool[layer_index][indices] for pool in (self._decoder.keys, self._decoder.values))
            keys = torch.stack(
                [self._decoder.shift_keys(k, row.offset) for k, row in zip(keys, rows, strict=True)]
            )
            return keys.transpose(1, 2).contiguous(), values.transpose(1, 2).contiguous()

    @contextmanager
    def _compute_slots(self, rows: Sequence[Row]) -> Iterator[np.ndarray]:
        """Run the uncached tokens of `rows`, and yield their (batch, length) slots while they are pinned."""
        with self._lock_model():
            try:
                sequences = self._pin(rows)
                self._prefill(deque(sequence for sequence in sequences if len(sequence)))
                slots = np.full((len(rows), len(rows[0].mask)), self._zero_slot)
                for row_slots, row, sequence in zip(slots, rows, sequences, strict=True):
                    row_slots[row.mask] = sequence.slots
                yield slots
                for sequence in sequences:
                    sequence.unpin(self._cache)
            except BaseException:  # Slots may be marked as filled without having been written.
                self._cache.reset()
                raise

    def _pin(self, rows: Sequence[Row]) -> list[_RowSequence]:
        sequences = list(map(_RowSequence, rows))
        if all(sequence.pin(self._cache) for sequence in sequences):
            return sequences
        # As transformers' own cache does, the pool grows to fit one call.
        previous_capacity, unbounded = self._cache.capacity, PrefixCache(sum(map(len, sequences)))
        for row in rows:
            _RowSequence(row).pin(unbounded)
        try:
            self._allocate(unbounded.pinned_count * 3 // 2)
        except BaseException:
            self._allocate(previous_capacity)
            raise
        return self._pin(rows)

    def _prefill(self, pending: deque[_RowSequence]) -> None:
        max_token_count = get_step_budget(self.device).tokens
        while pending:
            plan = BatchPlan(self._cache)
            while pending and plan.token_count < max_token_count:
                if self._cache.is_filled[pending[0].slots[-1]]:
                    pending.popleft()
                else:
                    plan.add(pending[0], max_token_count - plan.token_count)
            if plan.chunks:
                batch = plan.build_batch(self.device, self._graphs.can_capture(plan.token_count))
                batch = batch._replace(output_rows=torch.arange(len(batch.ids), device=self.device))
                (self._states[batch.writes],) = self._graphs(plan.token_count, self._decoder.forward, batch)

    def _fill_padding(
        self,
        states: Tensor,
        embeddings: Tensor,
        summaries: np.ndarray,
        positions: np.ndarray,
        slots: np.ndarray,
    ) -> None:
        """Compute the padding's hidden states, which the stock logits and an unmasked loss include.

        As in torch's attention, a masked token attends to the unmasked ones before it, or else gets zeros.
        """
        runs, query_columns = list(self._find_padding(slots, states.shape[1])), []
        for row_index, columns, visible_slots in runs:
            run_summaries = summaries[row_index, columns]
            # Positions are irrelevant to left padding, so equal tokens have equal states.
            is_constant = visible_slots[0] == self._zero_slot and (run_summaries == run_summaries[0]).all()
            query_columns.append(
                (row_index, slice(columns.start, columns.start + 1) if is_constant else columns)
            )
        query_counts = [columns.stop - columns.start for _, columns in query_columns]
        query_starts, key_starts = (
            upload(np.cumsum([0, *counts]), self.device, torch.int32)
            for counts in (query_counts, [len(run.visible_slots) for run in runs])
        )
        key_slots = upload(np.concatenate([run.visible_slots for run in runs]), self.device)
        indices = torch.arange(sum(query_counts), device=self.device)
        batch = Batch(
            ids=torch.zeros_like(indices),
            positions=upload(np.concatenate([positions[index] for index in query_columns]), self.device),
            writes=torch.full_like(indices, self._cache.scratch_slot),
            segments=Segments(query_starts, key_starts, max(query_counts), key_slots),
            visual_rows=indices,
            features=torch.cat([embeddings[index] for index in query_columns]),
            output_rows=indices,
        )
        (padding_states,) = self._decoder.forward(batch)
        for run, run_states in zip(runs, padding_states.split(query_counts), strict=True):
            states[run.row_index, run.columns] = run_states

    def _find_padding(self, slots: np.ndarray, length: int) -> Iterator[_PaddingRun]:
        """Yield each run of padding in the last `length` columns."""
        for row_index, row_slots in enumerate(slots):
            edges = np.flatnonzero(
                np.diff(row_slots[-length:] == self._zero_slot, prepend=False, append=False)
            )
            for start, end in edges.reshape(-1, 2).tolist():
                before = row_slots[: len(row_slots) - length + start]
                visible_slots = before[before != self._zero_slot]
                yield _PaddingRun(
                    row_index,
                    slice(start, end),
                    visible_slots if len(visible_slots) else np.array([self._zero_slot]),
                )
