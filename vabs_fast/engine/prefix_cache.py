"""Maps prefixes to slots of the KV pool. The decoder owns the pool."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass(eq=False, slots=True)
class TrieNode:
    """One token, or one view's tokens, after the prefix that ends at `parent`."""

    key: Hashable
    parent: "TrieNode | None"
    slots: np.ndarray
    pin_count: int = 0  # the number of running sequences that read it
    children: dict[Hashable, "TrieNode"] = field(default_factory=dict)


class PrefixCache:
    """A trie of prompts over `capacity` slots, with LRU eviction of unpinned leaves.

    A slot is allocated when its sequence is admitted, and filled when a forward pass reaches its token.
    Every slot is either free or in one node, and every unpinned leaf is in `_evictable`.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.scratch_slot = capacity  # receives the keys and values that are never read
        self.reset()

    def reset(self) -> None:
        """Remove all nodes, including pinned ones."""
        self.root = TrieNode(None, None, np.empty(0, np.int64))
        self.is_filled = np.zeros(self.capacity + 1, bool)
        self._evictable: OrderedDict[TrieNode, None] = OrderedDict()
        # A stack with the lowest slot on top: on a CPU, slots that are never written use no memory.
        self._free_slots = np.arange(self.capacity)[::-1].copy()
        self.free_count, self.pinned_count = self.capacity, 0

    def clear(self) -> None:
        """Evict every unpinned prefix."""
        if not self.pinned_count:
            self.reset()
        while self._evictable:
            self._evict_oldest()

    def pin(self, parent: TrieNode, keys: Sequence[Hashable], sizes: Sequence[int]) -> list[TrieNode] | None:
        """Pin and return a node of `sizes[i]` tokens for each key, below the root or a pinned `parent`.

        Missing nodes are allocated. If they do not fit, return None and change nothing.
        """
        path, node = [], parent
        for key in keys:
            if key not in node.children:
                break
            node = node.children[key]
            path.append(node)
        new_slot_count = sum(sizes[len(path) :])
        newly_pinned = new_slot_count + sum(
            len(cached_node.slots) for cached_node in path if not cached_node.pin_count
        )
        if self.pinned_count + newly_pinned > self.capacity:
            return None
        self.pinned_count += newly_pinned
        for cached_node in path:
            cached_node.pin_count += 1
        self._evictable.pop(node, None)
        while self.free_count < new_slot_count:
            self._evict_oldest()
        for key, size in zip(keys[len(path) :], sizes[len(path) :], strict=True):
            self.free_count -= size
            child = TrieNode(
                key, node, self._free_slots[self.free_count : self.free_count + size].copy(), pin_count=1
            )
            node.children[key] = child
            path.append(child)
            node = child
        self.is_filled[self._free_slots[self.free_count : self.free_count + new_slot_count]] = False
        return path

    def unpin(self, path: Sequence[TrieNode]) -> None:
        for node in path:
            node.pin_count -= 1
            if not node.pin_count:
                self.pinned_count -= len(node.slots)
        if path and self._is_evictable(path[-1]):
            self._evictable[path[-1]] = None

    def _is_evictable(self, node: TrieNode) -> bool:
        return not (node.children or node.pin_count or node is self.root)

    def _evict_oldest(self) -> None:
        leaf, _ = self._evictable.popitem(last=False)
        parent = leaf.parent
        assert parent is not None
        del parent.children[leaf.key]
        self._free_slots[self.free_count : self.free_count + len(leaf.slots)] = leaf.slots
        self.free_count += len(leaf.slots)
        if self._is_evictable(parent):  # It was last used with its leaf, so it is evicted next.
            self._evictable[parent] = None
            self._evictable.move_to_end(parent, last=False)
