"""CUDA graphs for small forward passes with repeated shapes, where launch overhead dominates."""

import logging
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from cachetools import LRUCache
from torch import Tensor

from vabs_fast.models.memory import is_out_of_memory
from vabs_fast.utils.nested import list_leaves, list_tensors, map_tensors

log = logging.getLogger(__name__)

MAX_ROWS = 4096  # Above this the pass is compute-bound, and a graph would only retain memory.
ARENA_BYTES = 160 << 20
_ALIGNMENT = 256

type Replay = Callable[[], None]
type Recorder = Callable[[Callable[[], None]], Replay]


class CudaRecorder:
    """Records graphs into one memory pool, which is safe because they run one at a time."""

    def __init__(self, device: torch.device) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)
        self._first_graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, run: Callable[[], None]) -> Replay:
        # `torch.cuda.graph` would also wait for the device and empty the allocator's cache each time.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                run()
            finally:
                graph.capture_end()
        self._first_graph = self._first_graph or graph  # A pool is unusable once all its graphs are freed.
        return graph.replay


class _Graph(NamedTuple):
    inputs: list[Any]
    replay: Replay
    outputs: Any


class GraphCache:
    """Calls a function eagerly the first time for each input shape, then captures and replays it.

    All graphs' inputs and outputs share one fixed arena, so memory does not grow with the graph count.
    """

    def __init__(self, create_recorder: Callable[[], Recorder] | None, max_graph_count: int = 128) -> None:
        self._create_recorder = create_recorder
        self._output_shapes: LRUCache[Hashable, Any] = LRUCache(4 * max_graph_count)  # as meta tensors
        self._warm_threads = threading.local()
        self.recorded: LRUCache[Hashable, _Graph] = LRUCache(max_graph_count)
        self.clear()

    def clear(self) -> None:
        self.recorded.clear()
        self._record = self._create_recorder() if self._create_recorder else None
        self._arena: Tensor | None = None

    def can_capture(self, rows: int) -> bool:
        return self._record is not None and rows <= MAX_ROWS

    def __call__[T](self, rows: int, function: Callable[..., T], *args: Any) -> T:
        if not self.can_capture(rows):
            return function(*args)
        leaves = list_leaves(args)
        key = (function, *((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves))
        graph = self.recorded.get(key)
        # An eager run compiles kernels and creates the thread's cuBLAS handle, which a capture cannot do.
        # It is required again after an eviction, so that a varied workload does not capture on every call.
        if graph is None and key in self._output_shapes and hasattr(self._warm_threads, "is_warm"):
            graph = self._capture(key, function, args, self._output_shapes.pop(key))
        if graph is None:
            result = function(*args)
            self._output_shapes[key] = map_tensors(lambda x: torch.empty_like(x, device="meta"), result)
            self._warm_threads.is_warm = True
            return result
        _copy_tensors(graph.inputs, leaves)
        graph.replay()
        return map_tensors(Tensor.clone, graph.outputs)

    def _capture(self, key: Hashable, function: Callable[..., Any], args: Any, result: Any) -> _Graph | None:
        assert self._record is not None
        tensors = list_tensors((args, result))
        if sum(x.nbytes + _ALIGNMENT for x in tensors) > ARENA_BYTES:
            return None
        try:
            inputs, outputs = self._allocate_in_arena((args, result), tensors[0].device)
            _copy_tensors(list_leaves(inputs), list_leaves(args))
            replay = self._record(lambda: _copy_tensors(list_leaves(outputs), list_leaves(function(*inputs))))
        except RuntimeError as error:
            if not is_out_of_memory(error):
                log.warning("CUDA graphs are disabled because a capture failed: %s", error)
                self._create_recorder = None
            self.clear()
            return None
        self.recorded[key] = graph = _Graph(list_leaves(inputs), replay, outputs)
        return graph

    def _allocate_in_arena(self, tree: Any, device: torch.device) -> Any:
        """Return `tree` with uninitialized tensors of the same shapes and dtypes, packed in the arena."""
        if self._arena is None:
            self._arena = torch.empty(ARENA_BYTES, dtype=torch.uint8, device=device)
        remaining = self._arena

        def allocate(like: Tensor) -> Tensor:
            nonlocal remaining
            block, remaining = (
                remaining[: like.nbytes],
                remaining[-(-like.nbytes // _ALIGNMENT) * _ALIGNMENT :],
            )
            return block.view(like.dtype).view(like.shape)

        return map_tensors(allocate, tree)


def _copy_tensors(targets: list[Any], sources: list[Any]) -> None:
    for target, source in zip(targets, sources, strict=True):
        if isinstance(target, Tensor):
            target.copy_(source)
