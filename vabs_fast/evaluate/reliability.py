"""How often answers are right, set against the confidence that they came with."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from vabs_fast.evaluate.intervals import compute_accuracy_interval
from vabs_fast.evaluate.results import Line

CONFIDENT = 0.9
_BIN_EDGES = [tenth / 10 for tenth in range(1, 10)]


@dataclass(frozen=True)
class Confident:
    """The answers whose confidence is at least `CONFIDENT`."""

    items: int
    share: float  # of the answers that have a confidence
    accuracy: float | None  # of those with a label


@dataclass(frozen=True)
class Bin:
    """The labelled answers in one tenth of the range of confidence, with their two means."""

    items: int
    confidence: float
    accuracy: float
    low: float  # the 95% interval of `accuracy`
    high: float


def summarize_confident_answers(lines: Sequence[Line]) -> Confident | None:
    """Returns None if no line has a confidence, as in a file from an earlier release."""
    if not (rated := _list_rated_lines(lines)):
        return None
    sure = [line for line in rated if line["confidence"] >= CONFIDENT]
    grades = [line["correct"] for line in sure if line["correct"] is not None]
    return Confident(len(sure), len(sure) / len(rated), fmean(grades) if grades else None)


def compute_reliability_bins(lines: Iterable[Line]) -> list[Bin]:
    """Returns the bins that are not empty, least sure first. Lines of direct runs are left out."""
    bins = defaultdict(list)
    for line in _list_rated_lines(lines):
        if line["correct"] is not None and line["settings"]["mode"] != "direct":
            bins[bisect_right(_BIN_EDGES, line["confidence"])].append(line)
    return [
        Bin(
            len(held),
            fmean(line["confidence"] for line in held),
            fmean(line["correct"] for line in held),
            *compute_accuracy_interval(held),
        )
        for _, held in sorted(bins.items())
    ]


def _list_rated_lines(lines: Iterable[Line]) -> list[Line]:
    return [line for line in lines if line.get("confidence") is not None]
