"""Process-wide setup for a command: no library output on stderr, and a fast exit."""

import atexit
import gc
import logging
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn


def run_and_exit(command: Callable[[], int]) -> NoReturn:
    """Run `command` as the whole process, and exit with its return value."""
    # Importing torch creates millions of long-lived objects, and each full collection traverses them all.
    gc.set_threshold(100_000)
    _silence_libraries()
    exit_status = command()
    atexit.register(_exit_without_finalization, exit_status)
    sys.exit(exit_status)


def _silence_libraries() -> None:
    """Hide other libraries' warnings, which a user cannot act on. PYTHONWARNINGS shows them again."""
    if sys.warnoptions:
        return
    warnings.simplefilter("ignore")
    # Environment variables need no import of these libraries, and worker processes inherit them.
    for library in ("TRANSFORMERS", "HF_HUB", "DATASETS"):
        os.environ.setdefault(f"{library}_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    assert logging.lastResort  # It prints the records of every logger that has no handler.
    logging.lastResort.addFilter(
        lambda record: record.levelno >= logging.ERROR or record.name.startswith("vabs_fast")
    )


def _exit_without_finalization(exit_status: int) -> NoReturn:
    """Run the other exit handlers, flush, and exit without deallocating each of torch's objects.

    As an exit handler, this runs after non-daemon threads are joined. `gc.freeze` would also shorten
    finalization, but Triton's bindings then report the frozen objects as leaks.
    """
    atexit.unregister(_exit_without_finalization)
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):  # The command has already reported a failed write.
            stream.flush()
    os._exit(exit_status)
