"""Counts a call's work, times its stages, and enforces its timeout."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Literal, Self

import numpy as np
import torch
from torch.profiler import record_function

from vabs_fast.errors import TimedOut
from vabs_fast.utils.cancellation import (
    ProgressCallback,
    check_interrupt,
    ignore_progress,
    register_interrupt_check,
)

type EngineStage = Literal[
    "file_decoding", "preprocessing", "ocr", "vision_encoder", "prefill", "decode", "waiting", "other"
]


class Usage(threading.local):
    """A backend's running totals for the current thread. Cache hits are not counted."""

    def __init__(self, device: torch.device | None = None) -> None:
        """If `device` is a GPU, engine stages are timed on it."""
        self.device = device
        self.views = self.tiles = self.scores = self.tokens = 0


@dataclass(frozen=True)
class Stats:
    """The cost of one call. Cache hits are not counted."""

    views: int  # run through the vision encoder
    scores: int  # Yes/No prompts scored
    tokens: int  # run through the language model
    seconds: float  # wall time, including image decoding
    stages: dict[str, float] = field(default_factory=dict)  # `seconds`, by stage of the pipeline
    tiles: int = 0  # vision encoder inputs; a tiled image is one view and many tiles
    engine_stages: dict[str, float] = field(default_factory=dict)  # `seconds`, by `EngineStage`

    def __str__(self) -> str:
        work = f"views {self.views}, tiles {self.tiles}, scores {self.scores}, tokens {self.tokens}"
        return f"{self.seconds:.1f} s; {work}"


class _Timeline:
    """The times at which one thread entered each engine stage.

    On a GPU, a stage starts when the stream reaches an event. Its asynchronous kernels are therefore
    attributed to it, and host work that overlaps them takes no time.
    """

    def __init__(self, device: torch.device | None) -> None:
        self._stream = torch.cuda.current_stream(device) if device and device.type == "cuda" else None
        self._stages: list[EngineStage | None] = []
        self._host_times: list[float] = []
        self._events: list[torch.cuda.Event] = []

    def start_stage(self, stage: EngineStage | None) -> None:
        """None starts an interval that is not counted."""
        self._stages.append(stage)
        self._host_times.append(time.perf_counter())
        if self._stream is not None:
            self._events.append(self._stream.record_event(torch.cuda.Event(enable_timing=True)))

    def sum_by_stage(self, end_time: float) -> dict[str, float]:
        start_times = self._get_device_times(end_time) if self._events else self._host_times
        seconds: dict[str, float] = defaultdict(float)
        for stage, start, end in zip(self._stages, start_times, [*start_times[1:], end_time], strict=True):
            if stage:
                seconds[stage] += end - start
        return dict(seconds)

    def _get_device_times(self, end_time: float) -> list[float]:
        """Convert the events to the host's clock, without synchronizing. A pending event gets `end_time`."""
        completed = takewhile(torch.cuda.Event.query, self._events)
        offsets = [self._events[0].elapsed_time(event) / 1000 for event in completed]
        # No event completes before it is recorded, and one on an idle stream completes at once.
        origin = max((t - offset for t, offset in zip(self._host_times, offsets, strict=False)), default=0)
        times = [min(origin + offset, end_time) for offset in offsets]
        times += [end_time] * (len(self._events) - len(times))
        return [self._host_times[0], *times[1:]]


class _ThreadState(threading.local):
    stage: EngineStage = "other"
    timelines: tuple[_Timeline, ...] = ()  # one for each active `Profiler`

    def set_stage(self, stage: EngineStage) -> None:
        if stage != self.stage:
            self.stage = stage
            for timeline in self.timelines:
                timeline.start_stage(stage)


_thread = _ThreadState()
_collectors: dict[object, list[Stats]] = {}


@contextmanager
def time_stage(stage: EngineStage) -> Iterator[None]:
    """Attribute a block's or a decorated function's time to `stage` in `Stats.engine_stages`.

    A nested block's time counts only for its own stage. Only the thread that runs the call is timed, so for
    work on another thread, wrap the wait for its result.
    """
    previous = _thread.stage
    _thread.set_stage(stage)
    try:
        yield
    finally:
        _thread.set_stage(previous)


@contextmanager
def collect_stats() -> Iterator[list[Stats]]:
    """Yield a list that receives the statistics of each outermost `Profiler` that exits, on any thread."""
    key = object()
    _collectors[key] = []
    try:
        yield _collectors[key]
    finally:
        del _collectors[key]


class Profiler:
    """A context manager around one call, entered on the thread that runs it.

    Each new stage name starts an entry of `Stats.stages`, and a torch.profiler range named "vabs::<stage>".
    The first stage is "decoding", which is the engine stage "file_decoding".
    """

    def __init__(
        self, usage: Usage, progress: ProgressCallback | None = None, timeout: float | None = None
    ) -> None:
        self._usage, self._progress, self._timeout = usage, progress or ignore_progress, timeout
        self._stage_seconds: dict[str, float] = defaultdict(float)
        self._range, self._scope = ExitStack(), ExitStack()

    def __enter__(self) -> Self:
        self._baseline_usage, self._timeline = self._get_usage(), _Timeline(self._usage.device)
        self._start_time = self._stage_start_time = time.perf_counter()
        self._stage = ""
        self.start_stage("Decoding")
        self._scope.enter_context(register_interrupt_check(self._check_timeout))
        self._scope.enter_context(time_stage("file_decoding"))
        self._timeline.start_stage("file_decoding")
        self._outer_timelines = _thread.timelines
        _thread.timelines += (self._timeline,)
        return self

    def __exit__(self, *_: object) -> None:
        _thread.timelines = self._outer_timelines
        if not self._outer_timelines:
            for collector in list(_collectors.values()):
                collector.append(self.get_stats())
        self._scope.close()
        self._range.close()

    def start_stage(self, stage: str) -> None:
        """Start `stage` without calling the progress callback."""
        check_interrupt()
        if stage.lower() != self._stage:
            if self._stage == "decoding":
                _thread.set_stage("other")
            self._record_stage_time()
            self._stage = stage.lower()
            self._range.close()
            self._range.enter_context(record_function(f"vabs::{self._stage}"))

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Exclude the block's time and work from the statistics and from the timeout."""
        start_time, before, timelines = time.perf_counter(), self._get_usage(), _thread.timelines
        self._timeline.start_stage(None)
        _thread.timelines = tuple(timeline for timeline in timelines if timeline is not self._timeline)
        try:
            yield
        finally:  # A latency budget may interrupt the block, and the call then continues.
            _thread.timelines = timelines
            self._timeline.start_stage(_thread.stage)
            paused_seconds = time.perf_counter() - start_time
            self._start_time += paused_seconds
            self._stage_start_time += paused_seconds
            self._baseline_usage += self._get_usage() - before

    def report_progress(self, stage: str, done: int = 0, total: int = 1) -> None:
        self.start_stage(stage)
        self._progress(stage, done, total)

    def get_stats(self) -> Stats:
        self._record_stage_time()
        views, tiles, scores, tokens = (self._get_usage() - self._baseline_usage).tolist()
        return Stats(
            views=views,
            tiles=tiles,
            scores=scores,
            tokens=tokens,
            seconds=self._stage_start_time - self._start_time,
            stages=dict(self._stage_seconds),
            engine_stages=self._timeline.sum_by_stage(self._stage_start_time),
        )

    def _get_usage(self) -> np.ndarray:
        return np.array([self._usage.views, self._usage.tiles, self._usage.scores, self._usage.tokens])

    def _record_stage_time(self) -> None:
        if self._stage:
            now = time.perf_counter()
            self._stage_seconds[self._stage] += now - self._stage_start_time
            self._stage_start_time = now

    def _check_timeout(self) -> None:
        if self._timeout is not None and time.perf_counter() - self._start_time > self._timeout:
            raise TimedOut(self._timeout)
