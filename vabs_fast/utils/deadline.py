"""A call's latency budget, and the measured step times with which it is planned."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from statistics import median

from vabs_fast.utils.cancellation import register_interrupt_check

_SAMPLE_COUNT = 9


class DeadlineExceededError(Exception):
    """Unwinds a step that has overrun the latency budget. It never reaches the caller."""


class StepTimer:
    """A model's recent seconds per unit of cost, for each step name."""

    def __init__(self) -> None:
        self._rates: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_SAMPLE_COUNT))

    def record(self, name: str, cost: float, seconds: float) -> None:
        for key in (name, ""):
            self._rates[key].append(seconds / cost)

    def expire_sample(self, name: str) -> None:
        """A skipped step is not measured, so one slow run would otherwise disable it permanently."""
        with suppress(IndexError):
            self._rates[name].popleft()

    def estimate_seconds(self, name: str, cost: float) -> float:
        """A step that has never run is estimated from the other steps, and as 0 if none has run."""
        return cost * median(tuple(self._rates[name] or self._rates[""]) or (0,))


class Deadline:
    def __init__(self, seconds: float | None = None, timer: StepTimer | None = None) -> None:
        self.is_set, self.timer = seconds is not None, timer or StepTimer()
        self.has_limited_work = False  # whether any work was skipped or interrupted
        self._end_time = time.perf_counter() + (math.inf if seconds is None else seconds)

    def get_remaining_seconds(self) -> float:
        return self._end_time - time.perf_counter()

    @contextmanager
    def pause(self) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        self._end_time += time.perf_counter() - start_time

    def allows(self, name: str, cost: float) -> bool:
        """Return whether a step is expected to finish in time. The caller must skip it otherwise."""
        is_allowed = self.timer.estimate_seconds(name, cost) < self.get_remaining_seconds()
        if not is_allowed:
            self.has_limited_work = True
            self.timer.expire_sample(name)
        return is_allowed

    def run[Output](self, function: Callable[[], Output], reserved_cost: float = 0) -> Output | None:
        """Return None if `function` is interrupted, which leaves time for `reserved_cost` of later work."""
        reserved_seconds = self.timer.estimate_seconds("", reserved_cost)

        def check_deadline() -> None:
            if self.get_remaining_seconds() < reserved_seconds:
                raise DeadlineExceededError(check_deadline)

        try:
            with register_interrupt_check(check_deadline):
                return function()
        except DeadlineExceededError as error:
            if error.args[0] is not check_deadline:  # An enclosing `run` has expired.
                raise
            self.has_limited_work = True
            return None

    def limit[Item](self, items: Iterable[Item], name: str, cost: float) -> Iterator[Item]:
        """Yield the first item, and then each one for which there is the time of `cost`."""
        for index, item in enumerate(items):
            if index and not self.allows(name, cost):
                return
            yield item
