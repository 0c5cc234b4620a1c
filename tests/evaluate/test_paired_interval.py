from statistics import fmean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vabs_fast.evaluate.intervals import compute_paired_interval


def test_binary_grades_give_the_agresti_min_interval():
    wins, losses, total = 16 + 0.5, 6 + 0.5, 100 + 2
    radius = 1.959964 * ((wins + losses) - (wins - losses) ** 2 / total) ** 0.5 / total
    expected = (wins - losses) / total - radius, (wins - losses) / total + radius
    assert compute_paired_interval([1] * 16 + [-1] * 6 + [0] * 78) == pytest.approx(expected)


@given(st.lists(st.floats(-1, 1), min_size=1))
def test_the_interval_contains_the_mean_and_is_symmetric_in_the_runs(gains):
    low, high = compute_paired_interval(gains)
    assert -1 <= low <= fmean(gains) <= high <= 1
    assert low < high
    assert compute_paired_interval([-gain for gain in gains]) == pytest.approx((-high, -low))


@pytest.mark.parametrize("item_count", [15, 200])
def test_partial_grades_have_the_nominal_coverage(item_count):
    values, probabilities = np.array([-1, -0.3, 0, 0.4, 1]), [0.05, 0.05, 0.65, 0.1, 0.15]
    samples = np.random.default_rng(0).choice(values, (1000, item_count), p=probabilities).tolist()
    intervals = map(compute_paired_interval, samples)
    assert 0.93 < fmean(low <= values @ probabilities <= high for low, high in intervals) < 0.99
