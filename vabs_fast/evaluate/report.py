"""What some results files add up to, and whether searching beat one direct look."""

import logging
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
from scipy.special import bdtr  # scipy.stats is slow to import.

from vabs_fast.errors import InputError, sanitize_text
from vabs_fast.evaluate.intervals import (
    compute_accuracy_interval,
    compute_paired_interval,
    get_cluster_key,
    sum_by_cluster,
)
from vabs_fast.evaluate.reliability import Confident, summarize_confident_answers
from vabs_fast.evaluate.results import Line, get_fingerprint_version, read_results

log = logging.getLogger(__name__)

ALL = "all"


@dataclass(frozen=True)
class Paired:
    """A comparison with a baseline run, on the items that both have."""

    items: int
    gain: float
    low: float  # the 95% interval of `gain`
    high: float
    wins: int
    losses: int
    p_value: float


@dataclass(frozen=True)
class Accuracy:
    items: int
    mean: float
    low: float  # the 95% interval
    high: float
    paired: Paired | None


@dataclass(frozen=True)
class TimeRatio:
    """This run's time over the baseline's, on the items that both answered."""

    items: int
    mean: float
    p95: float


@dataclass(frozen=True)
class Summary:
    name: str
    model: str
    items: int
    failed: int
    baseline: str  # what `paired` is against
    accuracy: dict[str, Accuracy]  # by category
    hit_rate: float | None
    agreement: float | None
    calls: float | None  # the mean number of tool calls in an episode
    views: float | None
    tiles: float | None  # None for results of release 0.1.0
    tokens: float | None
    mean_seconds: float | None
    median_seconds: float | None
    p95_seconds: float | None
    time_ratio: TimeRatio | None
    confident: Confident | None
    stop_reasons: dict[str, int]  # the number of items with each `Result.stop_reason`


def summarize_files(paths: Sequence[Path], against: Path | None = None) -> list[Summary]:
    """`against` is a run to pair the others with, in place of direct."""
    paths = list(dict.fromkeys([against, *paths] if against else paths))
    stems_differ = len({path.stem for path in paths}) == len(paths)
    runs = {path.stem if stems_differ else str(path): read_results(path) for path in paths}
    if empty := [name for name, lines in runs.items() if not lines]:
        raise InputError(f"{empty[0]} holds no results")
    if len({get_fingerprint_version(lines[0]) for lines in runs.values()}) > 1:
        log.warning("Runs from different releases have different item fingerprints, so they are not paired")
    if not against:
        return summarize_runs(runs)
    baseline = next(iter(runs))
    theirs = {line["fingerprint"] for line in runs[baseline]}
    if apart := [name for name, lines in runs.items() if theirs.isdisjoint(x["fingerprint"] for x in lines)]:
        raise InputError(f"{apart[0]} shares no item with {baseline}")
    return [
        summarize_run(name, runs[name], baseline, () if name == baseline else runs[baseline]) for name in runs
    ]


def summarize_runs(runs: Mapping[str, Sequence[Line]]) -> list[Summary]:
    """Each run is paired with the direct runs of the same model, on the items they share."""
    settings = {name: lines[0]["settings"] for name, lines in runs.items()}
    direct: dict[str, list[Line]] = defaultdict(list)
    for name, s in settings.items():
        direct[s["model"]] += runs[name] if s["mode"] == "direct" else []
    for name, s in settings.items():
        if any(direct.values()) and not direct[s["model"]]:
            log.warning(
                "%s is not tested against direct: no direct run used %s", name, sanitize_text(s["model"])
            )
    return [
        summarize_run(name, runs[name], "direct", () if s["mode"] == "direct" else direct[s["model"]])
        for name, s in settings.items()
    ]


def summarize_run(name: str, lines: Sequence[Line], against: str, theirs: Sequence[Line]) -> Summary:
    """Summarize `lines`, paired with `theirs`, which are the lines of the run named `against`."""
    groups = defaultdict(list)
    for line in lines:
        if line["correct"] is not None:  # "zoom/text" also counts toward "zoom"
            for group in {ALL, line["category"], line["category"].partition("/")[0]} - {""}:
                groups[group].append(line)
    baseline = {(line["id"], line["fingerprint"]): line["correct"] for line in theirs}
    costs = [line["stats"] for line in lines if not line["error"]]
    seconds = (
        np.percentile([float(cost["seconds"]) for cost in costs], [50, 95]).tolist()
        if costs
        else [None, None]
    )
    searched = lines[0]["settings"]["mode"] != "direct"
    return Summary(
        name=name,
        model=lines[0]["settings"]["model"],
        items=len(lines),
        failed=len(lines) - len(costs),
        baseline=against,
        accuracy={
            g: _compute_accuracy(groups[g], baseline) for g in sorted(groups, key=lambda g: (g != ALL, g))
        },
        hit_rate=_compute_mean([line["hit"] for line in lines if searched]),
        agreement=_compute_mean([line["agreement"] for line in lines]),
        calls=_compute_mean([episode["calls"] for line in lines for episode in line.get("episodes", ())]),
        views=_compute_mean([cost["views"] for cost in costs]),
        tiles=_compute_mean([cost.get("tiles") for cost in costs]),
        tokens=_compute_mean([cost["tokens"] for cost in costs]),
        mean_seconds=_compute_mean([cost["seconds"] for cost in costs]),
        median_seconds=seconds[0],
        p95_seconds=seconds[1],
        time_ratio=_compute_time_ratio(lines, theirs),
        confident=summarize_confident_answers(lines),
        stop_reasons=dict(Counter(filter(None, (line.get("stop_reason") for line in lines))).most_common()),
    )


def _compute_time_ratio(lines: Sequence[Line], baseline: Sequence[Line]) -> TimeRatio | None:
    our_times, their_times = (
        {(x["id"], x["fingerprint"]): float(x["stats"]["seconds"]) for x in run if not x["error"]}
        for run in (lines, baseline)
    )
    shared = [key for key in our_times if their_times.get(key, 0) > 0]
    if not shared:
        return None
    ours, theirs = [our_times[key] for key in shared], [their_times[key] for key in shared]
    p95 = float(np.percentile(ours, 95) / np.percentile(theirs, 95))
    return TimeRatio(len(shared), fmean(ours) / fmean(theirs), p95)


def _compute_mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _compute_accuracy(lines: Sequence[Line], baseline: Mapping[tuple[str, str], float]) -> Accuracy:
    mean = fmean(line["correct"] for line in lines)
    shared = [line for line in lines if (line["id"], line["fingerprint"]) in baseline]
    gains = [line["correct"] - baseline[line["id"], line["fingerprint"]] for line in shared]
    paired = _compare_grades(gains, list(map(get_cluster_key, shared))) if shared else None
    return Accuracy(len(lines), mean, *compute_accuracy_interval(lines), paired)


def _compare_grades(gains: Sequence[float], cluster_keys: Sequence[Hashable]) -> Paired:
    """The exact two-sided sign test counts each image once. It is McNemar's if an image has one question."""
    signs = [total > 0 for total in sum_by_cluster(gains, cluster_keys) if round(total, 9)]
    minority = min(sum(signs), len(signs) - sum(signs))
    p_value = min(1.0, 2 * float(bdtr(minority, len(signs), 0.5)))
    wins, losses = sum(gain > 0 for gain in gains), sum(gain < 0 for gain in gains)
    return Paired(
        len(gains), fmean(gains), *compute_paired_interval(gains, cluster_keys), wins, losses, p_value
    )
