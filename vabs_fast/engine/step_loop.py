"""The engine's loop: schedule a step, run it, postprocess it, and wake the callers."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from vabs_fast.models.memory import build_out_of_memory_error, is_out_of_memory
from vabs_fast.ops.dispatch import release_cpu_threads
from vabs_fast.utils.profiling import time_stage


@dataclass(eq=False, kw_only=True)
class Call(ABC):
    """The work that one thread is waiting for."""

    virtual_time: float = 0  # The model time used, in tokens. The call with the least is scheduled first.
    error: Exception | None = None
    is_cancelled: bool = False
    is_isolated: bool = False  # It was in a failed step, so it is no longer batched with other calls.

    @property
    @abstractmethod
    def has_work(self) -> bool: ...

    @property
    def is_done(self) -> bool:
        return self.error is not None or self.is_cancelled or not self.has_work


type CallErrors = dict[Call, Exception]


class StepScheduler(Protocol):
    """See `Scheduler` for the methods. A step's `owners` maps each of its parts to a call."""

    def add(self, call: Any) -> None: ...

    def schedule(self) -> Any: ...

    def postprocess(self, step: Any, output: Any, /) -> CallErrors: ...

    def release_finished(self) -> None: ...

    def halve_budget(self) -> bool: ...

    def restart(self) -> None: ...


class StepRunner(Protocol):
    device: torch.device

    def run(self, step: Any) -> Any: ...

    def free_memory(self) -> None: ...


class StepLoop:
    """The loop has no thread. Whichever caller finds the model idle runs the next step for all.

    A single caller therefore runs entirely on its own thread, under its profiler and its debugger.
    """

    def __init__(self, scheduler: StepScheduler, runner: StepRunner) -> None:
        self._scheduler, self._runner = scheduler, runner
        self._condition = threading.Condition()  # It guards scheduling, and is released while a step runs.
        self._is_stepping = False
        self._version = 0
        self._thread_state = threading.local()

    def run(self, call: Call, between_steps: Callable[[], None]) -> None:
        """Run `call` to completion. `between_steps` runs on this thread, with no lock held."""
        call.virtual_time = getattr(self._thread_state, "virtual_time", 0)
        try:
            with self._condition:
                self._scheduler.add(call)
            while True:
                with self._condition:
                    is_done, seen_version = call.is_done, self._version
                if call.error:
                    raise call.error
                between_steps()
                if is_done:
                    return
                self._step_or_wait(call, seen_version)
        finally:
            self._thread_state.virtual_time = call.virtual_time
            with self._condition:
                call.is_cancelled = True
                if not self._is_stepping:
                    self._notify_callers()

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Wait for the current step, and block further steps."""
        with self._condition:
            self._condition.wait_for(lambda: not self._is_stepping)
            yield

    def _step_or_wait(self, call: Call, seen_version: int) -> None:
        owns_step = False
        try:
            with self._condition:
                if not (self._is_stepping or call.is_done):
                    owns_step = self._is_stepping = True
                    if (step := self._scheduler.schedule()) is None:
                        owns_step = self._is_stepping = False
                if not owns_step:
                    if self._is_stepping:
                        release_cpu_threads()
                    with time_stage("waiting"):
                        self._condition.wait_for(lambda: self._version != seen_version)
                    return
            assert step is not None
            for failed_call, error in self._run_step(step).items():
                failed_call.error = error
        except BaseException:
            if owns_step:  # An interrupt can occur anywhere, even during a cache update.
                with self._condition:
                    self._scheduler.restart()
            raise
        finally:
            if owns_step:
                with self._condition:
                    self._is_stepping = False
                    self._notify_callers()

    def _notify_callers(self) -> None:
        try:
            self._scheduler.release_finished()
        except BaseException:  # An interrupt may have left a path half unpinned.
            self._scheduler.restart()
            raise
        finally:
            self._version += 1
            self._condition.notify_all()

    def _run_step(self, step: Any) -> CallErrors:
        try:
            output = self._runner.run(step)
        except Exception as error:
            return self._recover(set(step.owners.values()), error)
        return self._scheduler.postprocess(step, output)

    def _recover(self, calls: set[Call], error: Exception) -> CallErrors:
        """Arrange to retry a failed step in parts, so that `error` reaches only the call that caused it."""
        if is_out_of_memory(error):
            self._runner.free_memory()
            if self._scheduler.halve_budget():
                return {}
            cause, error = error, build_out_of_memory_error(self._runner.device)
            error.__cause__ = cause
        for call in calls:
            call.is_isolated = True
        return dict.fromkeys(calls, error) if len(calls) == 1 else {}
