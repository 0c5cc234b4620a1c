"""A cache of functions' outputs, keyed by the content of their arguments."""

import copy
import threading
from collections.abc import Callable
from typing import Any

from cachetools import LRUCache

from vabs_fast.integrations.transformers.digests import UnhashableInputError, compute_key
from vabs_fast.utils.nested import list_leaves


class OutputCache:
    """Thread-safe. Each caller gets its own copy of an output, which it may modify."""

    def __init__(self, max_bytes: int) -> None:
        self._outputs: LRUCache[Any, Any] = LRUCache(max_bytes, _count_bytes)
        self._lock = threading.Lock()

    def clear(self) -> None:
        with self._lock:
            self._outputs.clear()

    def get_or_compute[T](self, arguments: Any, compute: Callable[[], T]) -> T:
        try:
            key = compute_key(arguments)
        except UnhashableInputError:
            return compute()
        with self._lock:
            cached = self._outputs.get(key)
        if cached is not None:
            return copy.deepcopy(cached)
        output = compute()
        if _count_bytes(output) <= self._outputs.maxsize:
            cached = copy.deepcopy(output)
            with self._lock:
                self._outputs[key] = cached
        return output


def _count_bytes(output: Any) -> int:
    fields = vars(output) if hasattr(output, "keys") and type(output) is not dict else output
    return max(1, sum(getattr(leaf, "nbytes", 0) for leaf in list_leaves(fields)))
