"""95% confidence intervals for questions that are clustered by image, and so are not independent."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from statistics import NormalDist, fmean

from scipy.special import stdtrit

from vabs_fast.evaluate.results import Line

_QUANTILE = 0.975
_Z_95 = NormalDist().inv_cdf(_QUANTILE)


def get_cluster_key(line: Line) -> Hashable:
    """Return a key that questions about the same media share. An older line may identify no media."""
    return line.get("media_digest") or ascii(line.get("image") or [None, line["id"]])


def sum_by_cluster(values: Sequence[float], cluster_keys: Sequence[Hashable]) -> list[float]:
    sums: dict[Hashable, float] = defaultdict(float)
    for value, key in zip(values, cluster_keys, strict=True):
        sums[key] += value
    return list(sums.values())


def compute_effective_count(values: Sequence[float], cluster_keys: Sequence[Hashable]) -> float:
    """Return the number of independent values whose mean would be as precise, after Korn and Graubard.

    It is the count over the design effect, reduced for the fewer degrees of freedom. It is at most the count,
    which it equals if no key repeats.
    """
    count, sizes = len(values), Counter(cluster_keys).values()
    if len(sizes) in (1, count):
        return len(sizes)
    mean = fmean(values)
    residuals = [value - mean for value in values]
    design_effect = max_design_effect = sum(size**2 for size in sizes) / count  # at a correlation of 1
    if min(values) < max(values):
        variance = sum(residual**2 for residual in residuals) * count / (count - 1)
        cluster_sums = sum_by_cluster(residuals, cluster_keys)
        cluster_variance = sum(each**2 for each in cluster_sums) * len(sizes) / (len(sizes) - 1)
        design_effect = min(max(1, cluster_variance / variance), max_design_effect)
    t_ratio = float(stdtrit(count - 1, _QUANTILE) / stdtrit(len(sizes) - 1, _QUANTILE))
    return max(1, count / design_effect * t_ratio**2)


def compute_accuracy_interval(lines: Sequence[Line]) -> tuple[float, float]:
    """A question counts once, however many option orders it was asked in."""
    grades = [line["correct"] for line in lines]
    count = compute_effective_count(grades, list(map(get_cluster_key, lines)))
    return compute_wilson_interval(fmean(grades), count)


def compute_wilson_interval(share: float, count: float) -> tuple[float, float]:
    spread = _Z_95**2 / count
    centre, radius = share + spread / 2, math.sqrt(spread * (share * (1 - share) + spread / 4))
    return max(0, (centre - radius) / (1 + spread)), min(1, (centre + radius) / (1 + spread))


def compute_paired_interval(
    gains: Sequence[float], cluster_keys: Sequence[Hashable] | None = None
) -> tuple[float, float]:
    """Return the interval of the mean of paired differences, each from -1 to 1.

    This is the Agresti-Min interval, extended to partial grades: a Wald interval after adding half a win,
    half a loss and one tie. Unlike a bootstrap interval, it has a positive width if all `gains` are equal.
    """
    effective_count = compute_effective_count(gains, cluster_keys or range(len(gains)))
    count = effective_count + 2
    mean = effective_count * fmean(gains) / count
    variance = (effective_count * fmean(gain**2 for gain in gains) + 1) / count - mean**2
    radius = _Z_95 * math.sqrt(variance / count)
    return max(-1, mean - radius), min(1, mean + radius)
