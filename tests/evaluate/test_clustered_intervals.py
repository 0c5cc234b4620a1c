from statistics import fmean

import numpy as np
import pytest
from scipy.stats import binomtest

from vabs_fast.evaluate.intervals import compute_accuracy_interval, compute_paired_interval, get_cluster_key
from vabs_fast.evaluate.item import Item
from vabs_fast.evaluate.marking import build_result_line
from vabs_fast.evaluate.report import summarize_runs


def build_lines(grades_by_image, mode="auto"):
    failure = {"error": "no costs"}
    return [
        build_result_line(Item(f"{image}/{index}", b"%d" % image, "Why?"), failure)
        | {"correct": float(grade), "settings": {"model": "m", "mode": mode}}
        for image, grades in enumerate(grades_by_image)
        for index, grade in enumerate(grades)
    ]


@pytest.mark.parametrize("concentration", [0.3, 2, 100])
def test_intervals_have_nominal_coverage_with_correlated_questions(concentration):
    """Without clustering, the coverage at the lowest `concentration` is about 55%."""
    rng, images = np.random.default_rng(0), np.arange(15).repeat(8).tolist()
    accuracy_hits, gain_hits = [], []
    for _ in range(400):
        ours, theirs = rng.random((2, 120)) < rng.beta(concentration, concentration, (2, 15)).repeat(8, 1)
        lines = [{"image": f"{i}.jpg", "correct": float(x)} for i, x in zip(images, ours, strict=True)]
        low, high = compute_accuracy_interval(lines)
        accuracy_hits.append(low <= 0.5 <= high)
        low, high = compute_paired_interval((ours * 1.0 - theirs).tolist(), images)
        gain_hits.append(low <= 0 <= high)
    assert 0.92 < fmean(accuracy_hits) < 0.995
    assert 0.92 < fmean(gain_hits) < 0.995


@pytest.mark.parametrize("grades", [[1] * 7 + [0] * 3, [1] * 10])
def test_repeating_each_question_adds_no_precision(grades):
    def summarize_repeats(count):
        ours, theirs = [[grade] * count for grade in grades], [[0] * count] * len(grades)
        return summarize_runs({"a": build_lines(ours), "b": build_lines(theirs, "direct")})[0].accuracy["all"]

    once, repeated = summarize_repeats(1), summarize_repeats(20)
    assert repeated.low <= once.low
    assert repeated.paired.low <= once.paired.low
    assert repeated.paired.p_value == pytest.approx(binomtest(sum(grades), sum(grades)).pvalue)


def test_older_lines_cluster_by_path_and_are_independent_without_one():
    images = ["a.jpg", "a.jpg", ["a.jpg", "b.jpg"], None, None]
    assert len({get_cluster_key({"id": str(i), "image": image}) for i, image in enumerate(images)}) == 4
