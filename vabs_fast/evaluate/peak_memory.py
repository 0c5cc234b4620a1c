"""Measures the peak memory of a block of code."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from vabs_fast.errors import require_extra
from vabs_fast.models.memory import trim_heap

_SAMPLE_INTERVAL_SECONDS = 0.02


@dataclass
class PeakMemory:
    peak_host_bytes: int = 0  # the resident set of the whole process
    peak_device_bytes: int | None = None  # allocated by torch on a GPU


@contextmanager
def track_peak_memory(device: torch.device) -> Iterator[PeakMemory]:
    """Yield a record that is complete when the block ends.

    The resident set is sampled, since the operating system's own peak includes everything before the block.
    """
    require_extra("psutil", "bench", "measuring memory")
    import psutil

    peak, process, is_finished = PeakMemory(), psutil.Process(), threading.Event()

    def sample_resident_bytes() -> int:
        peak_bytes = process.memory_info().rss
        while not is_finished.wait(_SAMPLE_INTERVAL_SECONDS):
            peak_bytes = max(peak_bytes, process.memory_info().rss)
        return max(peak_bytes, process.memory_info().rss)

    trim_heap()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    with ThreadPoolExecutor(1, "vabs-memory") as pool:
        sampling = pool.submit(sample_resident_bytes)
        try:
            yield peak
        finally:
            is_finished.set()
    peak.peak_host_bytes = sampling.result()
    if device.type == "cuda":
        peak.peak_device_bytes = torch.cuda.max_memory_allocated(device)
