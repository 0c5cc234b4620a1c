"""Measures latency, throughput, memory and accuracy on the same questions, for `vabs bench`."""

import gc
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np
import torch

from vabs_fast.errors import InputError
from vabs_fast.evaluate.item import Item
from vabs_fast.evaluate.marking import build_result_line
from vabs_fast.evaluate.metrics import normalize_answer
from vabs_fast.evaluate.peak_memory import PeakMemory, track_peak_memory
from vabs_fast.evaluate.report import Summary, summarize_run
from vabs_fast.evaluate.results import Line
from vabs_fast.evaluate.stock import load_stock
from vabs_fast.evaluate.worker import Method, Worker
from vabs_fast.reasoner import Reasoner
from vabs_fast.utils.cancellation import ProgressCallback, ignore_progress

FORMAT_VERSION = 1

type _Runtime = Literal["transformers", "server", "vabs_fast"]


class _RunSpec(NamedTuple):
    runtime: _Runtime
    mode: str = "direct"
    effort: str = "medium"


RUNS = {
    "transformers": _RunSpec("transformers"),
    "server": _RunSpec("server"),
    "direct": _RunSpec("vabs_fast"),
    "auto-low": _RunSpec("vabs_fast", "auto", "low"),
    "auto-medium": _RunSpec("vabs_fast", "auto", "medium"),
    "auto-high": _RunSpec("vabs_fast", "auto", "high"),
}


@dataclass(frozen=True)
class Measurement:
    """One run's figures. Those that need an answered question are None if every question failed."""

    summary: Summary
    median_first_token_seconds: float | None
    questions_per_second: float
    peak_memory: PeakMemory | None  # None for a server
    baseline_agreement: float | None  # the fraction of answers that equal the baseline's
    engine_stages: dict[str, float]  # mean seconds per question
    results: list[Line]  # as `vabs eval` writes them


def select_runs(baseline: str | None, requested: Sequence[str], has_server: bool) -> list[str]:
    """Return the names of the runs, with the baseline first."""
    local_runs = [name for name, spec in RUNS.items() if spec.runtime == "vabs_fast"]
    baseline = baseline or ("server" if has_server else "transformers")
    names = [
        baseline,
        *(["server"] if has_server else []),
        *(requested or ([] if has_server else local_runs)),
    ]
    if unknown := [name for name in names if name not in RUNS]:
        raise InputError(f"unknown run {unknown[0]!r}: use one of {', '.join(RUNS)}")
    if "server" in names and not has_server:
        raise InputError("the run 'server' needs --base-url")
    return [baseline, *(name for name in RUNS if name in names and name != baseline)]


def measure_runs(
    items: Sequence[Item],
    method: Method,
    run_names: Sequence[str],
    progress: ProgressCallback = ignore_progress,
) -> Iterator[Measurement]:
    """Yield each run's measurement, compared with the first. One model is in memory at a time."""
    baseline_lines: list[Line] | None = None
    for runtime, names in groupby(run_names, lambda name: RUNS[name].runtime):
        progress("Loading the model", 0, 1)
        reasoner = _load_reasoner(runtime, method)
        for name in names:
            run_method = replace(method, mode=RUNS[name].mode, effort=RUNS[name].effort)
            lines, seconds, peak_memory = _measure_run(name, items, reasoner, run_method, progress)
            answered = [line for line in lines if not line["error"]]
            first_token_seconds = [line["first_token_seconds"] for line in answered]
            yield Measurement(
                summary=summarize_run(name, lines, run_names[0], baseline_lines or ()),
                median_first_token_seconds=float(np.median(first_token_seconds)) if answered else None,
                questions_per_second=len(answered) / seconds,
                peak_memory=None if runtime == "server" else peak_memory,
                baseline_agreement=_compute_agreement(lines, baseline_lines) if baseline_lines else None,
                engine_stages=_average_stages(answered),
                results=lines,
            )
            baseline_lines = baseline_lines or lines
        del reasoner
        gc.collect()
        torch.cuda.empty_cache()  # The engine sizes its cache by the free memory.


def _load_reasoner(runtime: _Runtime, method: Method) -> Reasoner:
    if runtime == "transformers":
        return load_stock(method.model, method.device, method.dtype)
    if runtime == "server":
        return replace(method, device=None, dtype=None, kv_dtype=None, cache_bytes=None).load_reasoner()
    return replace(method, base_url=None, extra_body=None).load_reasoner()


def _measure_run(
    name: str, items: Sequence[Item], reasoner: Reasoner, method: Method, progress: ProgressCallback
) -> tuple[list[Line], float, PeakMemory]:
    """Return a line for each item, the wall time of all, and their peak memory."""
    worker, device = Worker(method, progress, reasoner, streams=True), reasoner.backend.device
    progress(f"Warming up {name}", 0, 1)
    warmup_job = items[0].build_job(with_targets=True)
    if RUNS[name].runtime == "server":  # Its cache cannot be cleared, so it must not see a measured image.
        warmup_job = warmup_job._replace(image=np.zeros((224, 224, 3), np.uint8))
    # A GPU compiles kernels in the first round, and captures CUDA graphs in the second.
    for _ in range(3 if device.type == "cuda" else 1):
        worker.solve(warmup_job)
        reasoner.clear_cache()

    outcomes = {}
    progress(f"Measuring {name}", 0, len(items))
    with track_peak_memory(device) as peak_memory:
        start_time = time.perf_counter()
        for index, outcome in worker.run(enumerate(item.build_job(with_targets=True) for item in items)):
            outcomes[index] = outcome
            if len(outcomes) < len(items):
                progress(f"Measuring {name}", len(outcomes), len(items))
        seconds = time.perf_counter() - start_time
    settings = {"mode": method.mode, **worker.describe()._asdict()}
    lines = [
        build_result_line(item, outcomes[index], method.mode)
        | {"first_token_seconds": outcomes[index].get("first_token_seconds"), "settings": settings}
        for index, item in enumerate(items)
    ]
    return lines, seconds, peak_memory


def _compute_agreement(lines: Sequence[Line], baseline_lines: Sequence[Line]) -> float | None:
    """Return the fraction of equal answers, among the items that both runs answered."""
    matches = [
        normalize_answer(line["answer"]) == normalize_answer(baseline["answer"])
        for line, baseline in zip(lines, baseline_lines, strict=True)
        if not (line["error"] or baseline["error"])
    ]
    return fmean(matches) if matches else None


def _average_stages(lines: Sequence[Line]) -> dict[str, float]:
    rows = [line["stats"]["engine_stages"] for line in lines]
    stages = dict.fromkeys(stage for row in rows for stage in row)
    return {stage: fmean(row.get(stage, 0) for row in rows) for stage in stages}
