"""Progress reporting, timeouts, and cancellation of calls that run on other threads."""

import asyncio
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from typing import Any

from vabs_fast.errors import TimedOut

type ProgressCallback = Callable[[str, int, int], None]
"""Receives a stage's name, its completed steps and its total steps. It may raise to abort the call."""

POLL_SECONDS = 0.02  # between the interrupt checks of a thread that waits

_CHECKS: ContextVar[tuple[Callable[[], None], ...]] = ContextVar("interrupt_checks", default=())


class CancelledError(Exception):
    """Unwinds a call whose result is no longer awaited."""


def ignore_progress(stage: str, done: int, total: int) -> None:
    """The default `ProgressCallback`."""


@contextmanager
def register_interrupt_check(check: Callable[[], None]) -> Iterator[None]:
    """Let `check` abort this thread's work inside the block by raising. Outer checks still apply."""
    token = _CHECKS.set((*_CHECKS.get(), check))
    try:
        yield
    finally:
        _CHECKS.reset(token)


def check_interrupt() -> None:
    """Run the registered checks. A thread cannot be killed, so work calls this between its steps."""
    for check in _CHECKS.get():
        check()


def start_daemon_thread[Output](function: Callable[[], Output]) -> Future[Output]:
    """An executor's threads are joined at exit, so one that is blocked on the network would delay it."""
    future = Future[Output]()

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_function, daemon=True).start()
    return future


def wait_for_result[Output](future: Future[Output]) -> Output:
    """Like `future.result()`, but run the interrupt checks while waiting."""
    while wait([future], POLL_SECONDS).not_done:
        check_interrupt()
    return future.result()


def run_in_threads[Key, Input, Output](
    function: Callable[[Input], Output], items: Iterable[tuple[Key, Input]], concurrency: int
) -> Iterator[tuple[Key, Output]]:
    """Yield each item's key and result in completion order, consuming `items` only as threads become free.

    An error, an interrupt or closing the iterator cancels the calls that are still running.
    """
    cancelled, pending = threading.Event(), iter(items)
    running: dict[Future[Output], Key] = {}
    with ThreadPoolExecutor(concurrency, "vabs-ask") as pool:
        try:
            while True:
                for key, item in islice(pending, concurrency - len(running)):
                    running[pool.submit(run_cancellably, cancelled, function, item)] = key
                if not running:
                    return
                finished = next(as_completed(running))
                yield running.pop(finished), finished.result()
        finally:
            cancelled.set()


async def run_in_thread[Output](function: Callable[[], Output], timeout: float | None) -> Output:
    cancelled = threading.Event()
    try:
        async with asyncio.timeout(timeout) as deadline:
            return await asyncio.to_thread(run_cancellably, cancelled, function)
    except TimeoutError:
        if deadline.expired():
            raise TimedOut(timeout) from None
        raise
    finally:
        cancelled.set()


def run_cancellably[Output](
    cancelled: threading.Event, function: Callable[..., Output], *arguments: Any
) -> Output:
    """Call `function`, and abort it at its next interrupt check once `cancelled` is set."""

    def check_cancelled() -> None:
        if cancelled.is_set():
            raise CancelledError

    with register_interrupt_check(check_cancelled):
        return function(*arguments)
