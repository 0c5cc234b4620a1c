"""Confidence and paired times, from a worker's outcome to `vabs report`."""

import json
from dataclasses import astuple

import pytest
from PIL import Image

from vabs_fast import InputError
from vabs_fast.cli.main import main
from vabs_fast.evaluate.item import Item
from vabs_fast.evaluate.marking import build_result_line
from vabs_fast.evaluate.reliability import Confident, compute_reliability_bins
from vabs_fast.evaluate.report import summarize_runs
from vabs_fast.evaluate.results import read_results


def line(number, answer="red", confidence=None, seconds=1, mode="auto"):
    """The right answer is red. With no answer, the item failed."""
    stats = {"views": 1, "tokens": 1, "seconds": seconds}
    outcome = {"answers": [answer], "confidence": [confidence], "stats": stats} if answer else {"error": "no"}
    marked = build_result_line(Item(str(number), b"", "Which?", expected=("red",)), outcome, mode)
    return {"format_version": 1, **marked, "settings": {"model": "m", "mode": mode}}


def write(path, lines):
    path.write_text("".join(json.dumps(each) + "\n" for each in lines))
    return path


RUN = [line(0, "red", 0.9), line(1, "blue", 1.0), line(2, "red", 0.85), line(3, "blue", 0.1), line(4, None)]


def test_a_line_has_the_mean_confidence_and_what_was_missing():
    item = Item("1", b"", "Which?", (("x", "y"), ("y", "x")), (0, 1))
    marked = build_result_line(item, {"answers": ["x", "x"], "confidence": [0.5, 1.0], "missing": ["van"]})
    assert (marked["confidence"], marked["missing"]) == (0.75, ["van"])


def test_confident_answers_are_counted_among_those_with_a_confidence():
    assert summarize_runs({"run": RUN})[0].confident == Confident(items=2, share=0.5, accuracy=0.5)
    assert summarize_runs({"run": RUN[2:]})[0].confident == Confident(items=0, share=0, accuracy=None)


def test_the_bins_leave_out_direct_runs():
    bins = compute_reliability_bins([*RUN, line(5, "red", 0.5, mode="direct")])
    assert [astuple(each)[:3] for each in bins] == [(1, 0.1, 0), (1, 0.85, 1), (2, 0.95, 0.5)]
    assert all(each.low <= each.accuracy <= each.high for each in bins)


def test_times_are_compared_on_the_items_that_both_runs_answered():
    direct = [line(n, seconds=seconds, mode="direct") for n, seconds in enumerate([4, 4, 100])]
    auto = [line(0, seconds=1), line(1, seconds=3), line(2, None), line(3, seconds=50)]
    baseline, run = summarize_runs({"direct": direct, "auto": auto})
    assert baseline.time_ratio is None
    assert (run.time_ratio.items, run.time_ratio.mean, run.time_ratio.p95) == pytest.approx((2, 0.5, 2.9 / 4))


def test_a_file_with_no_confidence_is_reported_but_not_plotted(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    old = {name: value for name, value in line(0).items() if name not in ("confidence", "missing")}
    path = str(write(tmp_path / "old.jsonl", [old]))
    assert main(["report", path]) == 0
    assert "confidence" not in capsys.readouterr().out
    assert main(["report", path, f"--reliability={tmp_path / 'plot.png'}"]) == 2
    assert "nothing to plot" in capsys.readouterr().err


@pytest.mark.parametrize("confidence", [1.5, "high", [0.5], float("nan")])
def test_a_confidence_that_is_no_probability_is_refused(tmp_path, confidence):
    with pytest.raises(InputError, match="line 1"):
        read_results(write(tmp_path / "run.jsonl", [line(0) | {"confidence": confidence}]))


def test_the_report_shows_and_plots_them(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    direct = [line(n, seconds=4, mode="direct") for n in range(5)]
    files = [write(tmp_path / "direct.jsonl", direct), write(tmp_path / "auto.jsonl", RUN)]
    assert main(["report", *map(str, files), f"--reliability={tmp_path / 'plot.png'}"]) == 0
    output = capsys.readouterr().out
    assert "confidence of 0.9 or more: 50.0% of answers (2), 50.0% right" in output
    assert "on 4 shared items: mean 0.25x, 95th percentile 0.25x" in output
    assert Image.open(tmp_path / "plot.png").size == (750, 750)
