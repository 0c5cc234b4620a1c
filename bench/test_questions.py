"""Checks the output of `vabs bench` on real weights: pytest -s bench/test_questions.py --questions FILE."""

import json

import pytest

from vabs_fast.cli.main import main

QUESTION_COUNT = 20


@pytest.fixture(scope="module")
def runs(request, precision, tmp_path_factory):
    if not (questions := request.config.getoption("questions")):
        pytest.skip("needs --questions")
    path = tmp_path_factory.mktemp("questions") / "bench.json"
    options = [f"--limit={QUESTION_COUNT}", f"--dtype={precision.name}", f"--out={path}"]
    assert main(["bench", questions, *options]) == 0
    return {run["summary"]["name"]: run for run in json.loads(path.read_text())["runs"]}


def test_direct_is_faster_than_stock_and_agrees_with_it(runs):
    assert runs["direct"]["summary"]["time_ratio"]["mean"] < 1
    assert runs["direct"]["baseline_agreement"] >= 0.8


def test_work_grows_with_effort_and_the_default_is_faster_than_direct(runs):
    tile_counts = [runs[f"auto-{effort}"]["summary"]["tiles"] for effort in ("low", "medium", "high")]
    assert tile_counts == sorted(tile_counts)
    assert runs["auto-medium"]["summary"]["mean_seconds"] < runs["direct"]["summary"]["mean_seconds"]
