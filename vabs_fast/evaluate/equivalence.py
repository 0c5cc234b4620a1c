"""Checks whether two answers are mathematically equal, with math-verify in a worker process.

An answer such as 9^9^9^9 never finishes, and math-verify's own time limit works only on the main thread.
The worker is loky's, since one from `multiprocessing` would run the caller's main script again.
"""

import faulthandler
import logging
import os
import re
import signal
import threading
from concurrent.futures import BrokenExecutor, Executor
from functools import cache

from vabs_fast.errors import VabsError, require_extra

SECONDS = 5.0
_IDLE_SECONDS = 300  # An idle worker exits after this long, so a killed caller leaves none behind.

_PROSE = re.compile(r"\$.+\$|\\boxed|\\[(\[]|(?<![\\\w{])(?!sqrt|sin|cos|tan|log|exp)[A-Za-z]{3}")
# Answers go to the worker one at a time, so that one that times out takes no other with it.
_lock = threading.Lock()


def is_equivalent(answer: str, expected: str) -> bool:
    """Returns False if it takes longer than `SECONDS` to find out."""
    with _lock:
        try:
            return _executor().submit(_compare, answer, expected, SECONDS).result()
        except BrokenExecutor:
            _executor.cache_clear()
            return False


@cache
def _executor() -> Executor:
    require_extra("loky", "eval", "comparing mathematical answers")
    from loky import ProcessPoolExecutor  # type: ignore[import-untyped]

    executor = ProcessPoolExecutor(1, timeout=_IDLE_SECONDS, initializer=_prepare_worker)
    # A worker that cannot start must not be mistaken for an answer that timed out.
    if executor.submit(int).exception():
        raise VabsError("math-verify is installed but does not start: reinstall it")
    return executor


def _prepare_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The caller handles Ctrl-C.
    logging.disable()  # math-verify warns that its own time limit is off.
    _verify("x", "1/2")  # The first call is slow, and must not count against an answer's time.


def _compare(answer: str, expected: str, seconds: float) -> bool:
    # The watchdog ends the worker. Unlike a signal handler, it fires even while C code holds the GIL.
    with open(os.devnull, "w") as nowhere:
        faulthandler.dump_traceback_later(seconds, file=nowhere, exit=True)
        try:
            return _verify(answer, expected)
        finally:
            faulthandler.cancel_dump_traceback_later()


def _verify(answer: str, expected: str) -> bool:
    from math_verify import parse, verify

    def read(text: str) -> object:
        # math-verify finds bare LaTeX only between delimiters. In prose, it takes the last number or formula.
        marked = text if _PROSE.search(text) else rf"\boxed{{{text.strip().rstrip('.')}}}"
        return parse(marked, fallback_mode="no_fallback", parsing_timeout=None)

    return verify(read(expected), read(answer), timeout_seconds=None)
