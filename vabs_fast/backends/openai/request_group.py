"""Runs blocking requests on worker threads, so that the caller can be interrupted while it waits."""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from queue import Empty, SimpleQueue

from vabs_fast.utils.cancellation import POLL_SECONDS, check_interrupt, run_cancellably, start_daemon_thread


class RequestGroup:
    """The requests of one backend call. An interrupt or a failed request cancels the others."""

    def __init__(self, semaphore: threading.Semaphore) -> None:
        self._semaphore = semaphore  # limits the concurrent requests of all groups
        self._pending_calls: SimpleQueue[Callable[[], object]] = SimpleQueue()

    def wrap_callback[Value](
        self, callback: Callable[[Value], object] | None
    ) -> Callable[[Value], None] | None:
        """Return a function for the workers that calls `callback` on the thread that is in `run_requests`."""
        if callback is None:
            return None
        return lambda value: self._pending_calls.put(partial(callback, value))

    def run_requests[Output](self, requests: Iterable[Callable[[], Output]]) -> list[Output]:
        """Return each request's result. A cancelled request ends at its own next `check_interrupt`."""
        cancelled = threading.Event()

        def run_request(request: Callable[[], Output]) -> Output:
            with self._semaphore:
                check_interrupt()
                return request()

        try:
            futures = [
                start_daemon_thread(partial(run_cancellably, cancelled, run_request, each))
                for each in requests
            ]
            for future in futures:  # `result` raises a request's error.
                future.add_done_callback(lambda finished: self._pending_calls.put(finished.result))
            while not (all(future.done() for future in futures) and self._pending_calls.empty()):
                check_interrupt()
                try:
                    call = self._pending_calls.get(timeout=POLL_SECONDS)
                except Empty:
                    continue
                call()
            return [future.result() for future in futures]
        finally:
            cancelled.set()
