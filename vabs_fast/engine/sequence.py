"""Token sequences, and the calls that wait for them."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np
from torch import Tensor

from vabs_fast.engine.prefix_cache import PrefixCache, TrieNode
from vabs_fast.engine.probes import Probe
from vabs_fast.engine.sampler import Sampler
from vabs_fast.engine.step_loop import Call
from vabs_fast.engine.vision_encoder import ViewEncoding, ViewKey

type Key = int | ViewKey
"""A token id, or a view that stands for all of its tokens."""


def count_tokens(keys: Sequence[Key]) -> int:
    return sum(map(_get_token_count, keys))


def _get_token_count(key: Key) -> int:
    return 1 if isinstance(key, int) else len(key.layout.ids)


class ViewTokens(NamedTuple):
    key: ViewKey
    rows: np.ndarray  # the indices of its visual tokens in the sequence


class TokenSequence:
    """A prompt, followed by its generated tokens if it has a sampler."""

    def __init__(self, keys: Sequence[Key], sampler: Sampler | None = None, output_count: int = 1) -> None:
        """Without a sampler, the output is the hidden states of the last `output_count` tokens."""
        self.sampler, self.output_count = sampler, output_count
        self.probe: Probe | None = None
        self.keys: list[Key] = []
        self.key_lengths: list[int] = []
        self.views: list[ViewTokens] = []
        self.ids = np.empty(0, np.int64)
        self.positions = np.empty((0, 3), np.int64)  # time, row and column, which are equal for text
        self._next_position = 0
        self.extend(keys)
        self.draft: list[int] = []  # speculative tokens at the end of `keys`, until they are verified
        self._draft_start: tuple[int, int, int] | None = None  # its key index, token index and position
        self.encodings: dict[ViewKey, ViewEncoding] = {}  # retains its views' features until it finishes
        self.path: list[TrieNode] = []  # pinned while it runs
        self.slots = np.empty(0, np.int64)
        self.is_decoding = False
        self.is_finished = False

    def __len__(self) -> int:
        return len(self.ids)

    def extend(self, keys: Sequence[Key]) -> None:
        ids, positions = [self.ids], [self.positions]
        for is_text, group in groupby(keys, lambda key: isinstance(key, int)):
            run = list(group)
            if is_text:
                ids.append(np.array(run))
                positions.append(np.arange(len(run))[:, None].repeat(3, 1) + self._next_position)
                self._next_position += len(run)
            for view in (key for key in run if isinstance(key, ViewKey)):
                self.views.append(ViewTokens(view, view.layout.visual_indices + sum(map(len, ids))))
                ids.append(np.array(view.layout.ids))
                positions.append(view.layout.positions + self._next_position)
                self._next_position += view.layout.span
        self.keys += keys
        self.key_lengths += map(_get_token_count, keys)
        self.ids, self.positions = np.concatenate(ids), np.concatenate(positions)

    def iterate_features(self, start: int, end: int) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Yield the indices and features of each view's visual tokens in `start:end`."""
        for key, indices in () if self.is_decoding else self.views:
            first, last = indices.searchsorted((start, end))
            if first < last:
                features = self.encodings[key].features
                assert features is not None
                yield indices[first:last], features[first:last]

    def pin(self, cache: PrefixCache) -> bool:
        """Allocate a slot for each token that has none. Return False if they do not fit in `cache`."""
        if not (keys := self.keys[len(self.path) :]):
            return True
        nodes = cache.pin(
            self.path[-1] if self.path else cache.root, keys, self.key_lengths[len(self.path) :]
        )
        if nodes is None:
            return False
        self.path += nodes
        self.slots = np.concatenate([self.slots, *(node.slots for node in nodes)])
        return True

    def add_draft(self, draft: list[int], cache: PrefixCache) -> None:
        """Append and pin `draft`, unless it does not fit in `cache`."""
        self._draft_start = len(self.keys), len(self), self._next_position
        self.draft, self.output_count = draft, 1 + len(draft)
        self.extend(draft)
        if not self.pin(cache):
            self._truncate_draft()

    def remove_draft(self, cache: PrefixCache) -> None:
        """The draft's keys and values stay in `cache`, where the next `pin` finds the accepted ones."""
        cache.unpin(self.path[len(self.keys) - len(self.draft) :])
        self._truncate_draft()

    def _truncate_draft(self) -> None:
        """This is idempotent, so it also recovers from an interrupt in `add_draft` or in itself."""
        if self._draft_start:
            key_count, length, self._next_position = self._draft_start
            del self.keys[key_count:], self.key_lengths[key_count:], self.path[key_count:]
            self.ids, self.positions, self.slots = (
                x[:length] for x in (self.ids, self.positions, self.slots)
            )
            self.draft, self.output_count, self._draft_start = [], 1, None

    def unpin(self, cache: PrefixCache) -> None:
        cache.unpin(self.path)
        self.clear_slots()

    def clear_slots(self) -> None:
        self._truncate_draft()
        self.path, self.slots, self.is_decoding = [], self.slots[:0], False


class PrefillOutput(NamedTuple):
    hidden_states: Tensor  # (output_count, width)
    attention_map: Tensor | None  # (heads, rows, columns), if the sequence has a probe


@dataclass(eq=False)
class EngineCall(Call):
    """The sequences that one thread is waiting for."""

    waiting: deque[TokenSequence]
    running: list[TokenSequence] = field(default_factory=list)
    outputs: dict[TokenSequence, PrefillOutput] = field(default_factory=dict)
    # The work that this call was the first to need.
    token_count: int = 0
    view_count: int = 0
    tile_count: int = 0

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self.running)
