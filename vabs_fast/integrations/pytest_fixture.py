"""The `vabs_benchmark` fixture: runs the rounds, and records what they cost."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import pytest
import torch

from vabs_fast.evaluate.peak_memory import track_peak_memory
from vabs_fast.evaluate.regressions import RECORD_VERSION, WORK_COUNTS, find_regressions, summarize_answer
from vabs_fast.integrations.pytest_targets import find_target
from vabs_fast.utils.profiling import Profiler, Stats, collect_stats


class VabsBenchmark:
    def __init__(
        self, benchmark: Any, round_count: int, saved_records: Sequence[dict[str, Any]] | None
    ) -> None:
        """`saved_records` has this test's `extra_info` in each compared run. None disables the comparison."""
        self.benchmark = benchmark  # pytest-benchmark's fixture, for its `group`, `extra_info` and `stats`
        self._round_count, self._saved_records = round_count, saved_records

    def __call__[T](self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        return self.pedantic(function, args, kwargs)

    def pedantic[T](
        self,
        function: Callable[..., T],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        model: Any = None,
        setup: Callable[[], object] | None = None,
        rounds: int | None = None,
        warmup_rounds: int | None = None,
        compare: bool = True,
    ) -> T:
        """Benchmark `function(*args, **kwargs)`, and return the last round's result.

        `model` defaults to the one that `function` is bound to or is passed. `setup` runs before each round,
        after the caches are cleared, and is not timed. `compare=False` skips the check against a saved run.
        """
        __tracebackhide__ = True
        call = partial(function, *args, **(kwargs or {}))
        target = find_target(call, model)
        device = target.device
        saved_records = self._saved_records if compare else None
        round_stats: list[list[Stats]] = []

        def synchronize() -> None:
            if device.type == "cuda":
                torch.cuda.synchronize(device)

        def prepare_round() -> None:
            target.clear_cache()
            if setup:
                setup()
            synchronize()

        def run_round() -> T:
            with collect_stats() as stats, Profiler(target.usage) as profiler:
                profiler.start_stage("Benchmarking")
                result = call()
                synchronize()
            round_stats.append(stats)
            return result

        if warmup_rounds is None:
            # A GPU compiles kernels in the first round, and captures CUDA graphs in the second.
            warmup_rounds = (
                (3 if device.type == "cuda" else 1) if self.benchmark.enabled or saved_records else 0
            )
        for _ in range(warmup_rounds):
            prepare_round()
            call()
        with target.instrument(), track_peak_memory(device) as peak_memory:
            rounds = self._round_count if rounds is None else rounds
            result = self.benchmark.pedantic(run_round, setup=prepare_round, rounds=rounds)

        record = {
            "record_version": RECORD_VERSION,
            "model": target.name,
            "dtype": target.dtype,
            "device": str(device),
            "threads": torch.get_num_threads(),
            **{name: sum(getattr(stats, name) for stats in round_stats[-1]) for name in WORK_COUNTS},
            "engine_stages": _average_stages(round_stats),
            **vars(peak_memory),
            "answer": summarize_answer(result),
        }
        self.benchmark.extra_info.update(record)
        if saved_records is not None:
            _compare_records(record, saved_records)
        return result


def _average_stages(round_stats: list[list[Stats]]) -> dict[str, float]:
    """Return a round's mean seconds in each engine stage, summed over its threads."""
    totals: dict[str, float] = defaultdict(float)
    for *worker_stats, own_stats in round_stats:
        for stats in (*worker_stats, own_stats):
            for stage, seconds in stats.engine_stages.items():
                is_waiting_for_workers = worker_stats and stats is own_stats and stage == "other"
                totals["waiting" if is_waiting_for_workers else stage] += seconds / len(round_stats)
    return dict(totals)


def _compare_records(record: dict[str, Any], saved_records: Sequence[dict[str, Any]]) -> None:
    __tracebackhide__ = True
    comparable = [saved for saved in saved_records if saved.get("record_version") == RECORD_VERSION]
    if not comparable:
        warnings.warn("no saved run has a vabs_benchmark record of this test to compare with", stacklevel=1)
    if regressions := [message for saved in comparable for message in find_regressions(saved, record)]:
        pytest.fail("Compared with the saved run, " + "; ".join(regressions), pytrace=False)
