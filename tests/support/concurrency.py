"""Concurrent callers of one local model."""

import threading
from concurrent.futures import ThreadPoolExecutor

TIMEOUT = 60


def run_concurrently(monkeypatch, reasoner, *jobs):
    """Run each job on a thread. No step starts until all have made a call and extracted their patches."""
    loop, ready, first_calls = reasoner.backend.engine._loop, threading.Barrier(len(jobs)), set()
    step = loop._step_or_wait

    def step_when_all_are_ready(*arguments):
        if threading.get_ident() not in first_calls:
            first_calls.add(threading.get_ident())
            ready.wait(TIMEOUT)
        step(*arguments)

    with monkeypatch.context() as patch, ThreadPoolExecutor(len(jobs)) as pool:
        patch.setattr(loop, "_step_or_wait", step_when_all_are_ready)
        return [pool.submit(job) for job in jobs]
