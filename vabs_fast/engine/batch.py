"""Packs sequences into one forward pass, omitting the tokens that are in the prefix cache."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vabs_fast.engine.prefix_cache import PrefixCache
from vabs_fast.engine.probes import Probe
from vabs_fast.engine.sequence import TokenSequence
from vabs_fast.models.decoder import Batch
from vabs_fast.models.layers import find_branches
from vabs_fast.ops.attention import Segments
from vabs_fast.ops.cascade import Cascade, plan_cascade, uses_cascade
from vabs_fast.ops.dispatch import upload_all

MIN_PADDED_KEY_COUNT = 16384  # All short prompts then share one padded shape.


class SequenceChunk(NamedTuple):
    """Tokens `start:end` of a sequence, which begin at index `row` of the batch."""

    sequence: TokenSequence
    start: int
    end: int
    row: int

    @property
    def is_last(self) -> bool:
        return self.end == len(self.sequence)

    @property
    def output_rows(self) -> range:
        """The batch rows whose hidden states the decoder returns. There is at least one."""
        end_row = self.row + self.end - self.start
        return range(end_row - (self.sequence.output_count if self.is_last else 1), end_row)


class BatchPlan:
    """A chunk's slots are marked filled when it is added, so later chunks share them in the same pass.

    If the pass fails, call `rollback`.
    """

    def __init__(self, cache: PrefixCache) -> None:
        self._cache = cache
        self.chunks: list[SequenceChunk] = []
        self._features: list[Tensor] = []
        self.token_count = self.key_count = 0
        self._writes: list[np.ndarray] = []
        self._visual_rows: list[np.ndarray] = [np.empty(0, np.int64)]

    def add(self, sequence: TokenSequence, budget: int) -> int:
        """Add about `budget` uncached tokens of a pinned sequence, and return their count."""
        is_filled = self._cache.is_filled[sequence.slots]
        cached_count = len(sequence) if is_filled[-1] else int(is_filled.argmin())
        # The cache holds neither hidden states nor queries, so the tokens whose outputs are needed
        # always run, all in the last chunk.
        first_output_index = len(sequence) - (
            max(sequence.probe.tokens) if sequence.probe else sequence.output_count
        )
        start = min(cached_count, first_output_index)
        end = len(sequence) if start + budget >= first_output_index else start + budget
        writes = np.where(is_filled[start:end], self._cache.scratch_slot, sequence.slots[start:end])
        self._cache.is_filled[writes] = True
        self._writes.append(writes)
        for indices, features in sequence.iterate_features(start, end):
            self._features.append(features)
            self._visual_rows.append(indices - start + self.token_count)
        self.chunks.append(SequenceChunk(sequence, start, end, self.token_count))
        self.token_count, self.key_count = self.token_count + end - start, self.key_count + end
        return end - start

    def rollback(self) -> None:
        for writes in self._writes:
            self._cache.is_filled[writes] = False

    @property
    def probes(self) -> list[tuple[SequenceChunk, Probe]]:
        """The last chunks of the sequences that have a probe."""
        return [
            (chunk, chunk.sequence.probe) for chunk in self.chunks if chunk.sequence.probe and chunk.is_last
        ]

    def build_batch(self, device: torch.device, is_padded: bool = False) -> Batch:
        """Build the decoder's input. `is_padded` rounds its shape up, for CUDA graph reuse."""
        features = self._features
        lengths = [end - start for _, start, end, _ in self.chunks]
        key_slots = [sequence.slots[:end] for sequence, _, end, _ in self.chunks]
        probes = self.probes
        probe_rows = [c.row + c.end - c.start - offset for c, probe in probes for offset in probe.tokens]
        output_rows = np.array([row for chunk in self.chunks for row in chunk.output_rows])
        has_extra_outputs = len(output_rows) > len(lengths)
        visual_rows = np.concatenate(self._visual_rows)
        batch_shape = _BatchShape(
            self.token_count, len(lengths), max(lengths), self.key_count, len(visual_rows), len(probe_rows)
        )
        if is_padded:
            batch_shape = batch_shape.pad()
            if features:
                features = [*features, features[0][:1].expand(batch_shape.visual - len(visual_rows), -1, -1)]

        # Padding tokens are in no segment and write to the scratch slot. Padding segments are empty.
        scratch_slot, starts = self._cache.scratch_slot, batch_shape.segments + 1
        ids, positions, writes, query_starts, key_starts, key_rows, visual, probed_rows, outputs = upload_all(
            [
                _concatenate_padded(
                    [c.sequence.ids[c.start : c.end] for c in self.chunks], batch_shape.tokens, 0
                ),
                _concatenate_padded(
                    [c.sequence.positions[c.start : c.end] for c in self.chunks], batch_shape.tokens, 0
                ),
                _concatenate_padded(self._writes, batch_shape.tokens, scratch_slot),
                _concatenate_padded([np.cumsum([0, *lengths])], starts, self.token_count).astype(np.int32),
                _concatenate_padded([np.cumsum([0, *map(len, key_slots)])], starts, self.key_count).astype(
                    np.int32
                ),
                _concatenate_padded(key_slots, batch_shape.keys, scratch_slot),
                _concatenate_padded([visual_rows], batch_shape.visual, batch_shape.tokens - 1),
                _concatenate_padded([np.array(probe_rows, np.int64)], batch_shape.probes, 0),
                _concatenate_padded([output_rows], batch_shape.tokens if is_padded else len(output_rows), 0),
            ],
            device,
        )
        cascade_arrays = (
            plan_cascade(key_slots, lengths, batch_shape.segments) if uses_cascade(device) else []
        )
        cascade = Cascade(*upload_all(cascade_arrays, device)) if cascade_arrays else None
        return Batch(
            ids=ids,
            positions=positions,
            writes=writes,
            segments=Segments(query_starts, key_starts, batch_shape.max_queries, key_rows, True, cascade),
            visual_rows=visual,
            features=torch.cat(features) if features else None,
            output_rows=outputs if has_extra_outputs else None,
            probe_rows=probed_rows if probes else None,
            probe_layers=tuple(sorted({layer for _, probe in probes for layer, _ in probe.heads})),
            branches=find_branches(key_slots, lengths) if device.type == "cpu" and not is_padded else None,
        )


def _concatenate_padded(parts: list[np.ndarray], size: int, fill_value: int) -> np.ndarray:
    padding = np.full((size - sum(map(len, parts)), *parts[0].shape[1:]), fill_value)
    return np.concatenate([*parts, padding])


class _BatchShape(NamedTuple):
    tokens: int
    segments: int
    max_queries: int
    keys: int
    visual: int
    probes: int

    def pad(self) -> "_BatchShape":
        """Round the token count finely, since it determines the cost, and the other sizes coarsely."""
        # Padding features need a padding token to be written to.
        needed = self.tokens + 1 if self.visual else self.tokens
        step = next((step for limit, step in ((64, 16), (256, 32), (1024, 64)) if needed <= limit), 128)
        tokens = -(-needed // step) * step
        return _BatchShape(
            tokens=tokens,
            segments=_round_up_geometric(self.segments, 4, 4),
            max_queries=1 if self.max_queries == 1 else tokens,
            keys=_round_up_geometric(self.keys, MIN_PADDED_KEY_COUNT, 4),
            visual=tokens if self.visual else 0,
            probes=_round_up_geometric(self.probes, 32, 8),
        )


def _round_up_geometric(count: int, size: int, factor: int) -> int:
    while size < count:
        size *= factor
    return size
