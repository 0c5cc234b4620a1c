"""`vabs eval` from its files to its report."""

import json
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file
from scipy.stats import binomtest

from tests.support.scenes import photo
from tests.support.scripted import build_reasoner
from tests.support.scripted_agent import ScriptedAgentBackend, crop, grey_clip
from vabs_fast import Config, InputError, ModelError, Reasoner, errors
from vabs_fast.backends.base import Generation
from vabs_fast.cli.main import main
from vabs_fast.evaluate import worker
from vabs_fast.evaluate.cluster import start_cluster
from vabs_fast.evaluate.intervals import compute_wilson_interval
from vabs_fast.evaluate.item import Item
from vabs_fast.evaluate.marking import build_result_line, grade_order
from vabs_fast.evaluate.readers import open_benchmark
from vabs_fast.evaluate.report import summarize_runs
from vabs_fast.evaluate.results import open_results, read_results
from vabs_fast.evaluate.runner import evaluate
from vabs_fast.evaluate.worker import Method, compute_agreement
from vabs_fast.scoring.calibration.profile import Profile, Scale, save_profile

METHOD = Method(config=Config(depth=1))


def write_questions(directory, count):
    for number in range(3):
        photo(200, 150, number).save(directory / f"{number}.png")
    rows = [f"{n % 3}.png,Which is number {n}?,red|white|blue,{'ABC'[n % 3]},van" for n in range(count)]
    (directory / "questions.csv").write_text("\n".join(["image,question,options,answer,target", *rows]))
    return directory / "questions.csv"


@pytest.fixture
def run(tmp_path, loaded, monkeypatch):
    monkeypatch.setattr(worker, "load", lambda name, **_: loaded(name or "smolvlm"))
    items = open_benchmark("custom", str(write_questions(tmp_path, 4)))
    return lambda method=METHOD, items=items, **options: evaluate(
        items, method, tmp_path / "out.jsonl", given_targets=True, **options
    )


def timeless(path):
    lines = sorted(read_results(path), key=lambda line: int(line["id"]))
    return [
        {**line, "stats": {**line["stats"], "seconds": 0, "stages": {}, "engine_stages": {}}}
        for line in lines
    ]


def test_each_line_is_what_ask_gives(run, loaded, tmp_path):
    for number, line in enumerate(run()):
        options = ["red", "white", "blue"]
        result = loaded("smolvlm").ask(
            line["image"], line["question"], options=options, targets="van", depth=1
        )
        assert (line["answer"], line["boxes"], line["stats"]["views"]) == (
            result.answer,
            result.boxes,
            result.stats.views,
        )
        assert (line["expected"], line["correct"]) == (options[number % 3], result.choice == number % 3)
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 4


def test_what_auto_does_is_recorded_and_never_mixed(run, loaded, monkeypatch):
    monkeypatch.setattr(worker, "load", lambda *_, **__: build_reasoner(loaded("smolvlm").backend, profile))
    profile = Profile()
    (line,) = run(limit=1)
    assert line["agreement"] is None
    assert 0 < line["confidence"] < 1
    profile = Profile(evidence=Scale(0, 1))
    with pytest.raises(InputError, match="policy was"):
        run()


def test_a_file_cut_anywhere_resumes_to_the_same_results(run, tmp_path):
    out = tmp_path / "out.jsonl"
    run()
    whole, expected = out.read_bytes(), timeless(out)
    second = whole.index(b"\n") + 1
    for cut in (0, 1, 19, 300, second - 2, second - 1, second, second + 1, len(whole) - 1, len(whole)):
        out.write_bytes(whole[:cut])
        run()
        assert timeless(out) == expected
        assert out.read_bytes().startswith(whole[: whole.rfind(b"\n", 0, cut) + 1])
    for cut in range(second + 50):
        out.write_bytes(whole[:cut])
        assert len(read_results(out)) == (cut >= second - 1)


def test_other_settings_or_data_are_refused_and_change_nothing(run, tmp_path):
    run(limit=2)
    before = (tmp_path / "out.jsonl").read_bytes()
    others = {
        "depth was 1 and is now 2": {"method": Method(config=Config(depth=2))},
        "seed was None and is now 1": {"about": {"seed": 1}},
        "mode was 'auto'": {"method": replace(METHOD, mode="direct")},
        "model was": {"method": replace(METHOD, model="qwen3_vl")},
        "which this benchmark lacks": {"items": lambda: iter([Item("x", b"", "What?")])},
        "two items have the id": {"items": lambda: iter([Item("x", b"", "What?")] * 2)},
    }
    for cause, options in others.items():
        with pytest.raises(InputError, match=cause):
            run(**options)
    photo(200, 150, 9).save(tmp_path / "1.png")
    with pytest.raises(InputError, match="item '2' has changed"):
        run()
    assert (tmp_path / "out.jsonl").read_bytes() == before


def test_new_weights_in_the_same_directory_are_refused(checkpoint, tmp_path):
    directory = shutil.copytree(checkpoint("smolvlm"), tmp_path / "model")
    items = [Item(name, b"", "What?") for name in "ab"]
    run = partial(evaluate, lambda: iter(items), Method(str(directory)), tmp_path / "out.jsonl")
    run(limit=1)
    weights = load_file(directory / "model.safetensors")
    save_file({name: 2 * values for name, values in weights.items()}, directory / "model.safetensors")
    with pytest.raises(InputError, match="weights was"):
        run()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("my notes", "not a line of"),
        ('{"image": "a.png", "question": "What?"}\n', "not a line of"),
        ('{"format_version": 2}\n', "later release"),
    ],
)
def test_a_file_that_is_not_results_is_never_overwritten(run, tmp_path, content, cause):
    (tmp_path / "out.jsonl").write_text(content)
    with pytest.raises(InputError, match=cause):
        run()
    assert (tmp_path / "out.jsonl").read_text() == content


def test_two_runs_cannot_write_one_file(run, tmp_path):
    with open_results(tmp_path / "out.jsonl", False), pytest.raises(InputError, match="another run"):
        run()


def test_a_failed_item_counts_as_wrong_until_it_is_retried(run, tmp_path):
    (tmp_path / "1.png").rename(tmp_path / "away.png")
    (tmp_path / "2.png").write_bytes(b"%PDF")
    lines = run()
    assert [line["correct"] for line in lines[1:3]] == [0, 0]
    assert "1.png: No such file" in lines[1]["error"]
    assert "PDF" in lines[2]["error"]
    (summary,) = summarize_runs({"run": lines})
    assert (summary.failed, summary.accuracy["all"].items) == (2, 4)
    (tmp_path / "away.png").rename(tmp_path / "1.png")
    run(retry_failed=True)
    failed = {line["id"]: bool(line["error"]) for line in read_results(tmp_path / "out.jsonl")}
    assert failed == {"1": False, "2": False, "3": True, "4": False}


def test_a_broken_device_stops_the_run_and_blames_no_item(run, loaded, monkeypatch, tmp_path):
    def broken(*_, **__):
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    run(limit=1)
    monkeypatch.setattr(loaded("smolvlm"), "ask", broken)
    with pytest.raises(ModelError, match="illegal memory access"):
        run()
    assert len(read_results(tmp_path / "out.jsonl")) == 1


def test_one_search_serves_every_order_and_sees_no_label(run, loaded, tmp_path, monkeypatch):
    orders = (("red", "blue"), ("blue", "red"))
    item = Item("1", tmp_path / "0.png", "Which?", orders, (0, 1), "secret", ("van",), ((5, 6, 7, 8),))
    assert item.build_job(False)[1:] == ("Which?", orders, (), "", "")
    before = loaded("smolvlm").backend.usage.views
    (line,) = run(replace(METHOD, mode="search"), items=lambda: iter([item]))
    assert loaded("smolvlm").backend.usage.views - before == 5
    assert line["correct"] == sum(o["options"][o["choice"]] == "red" for o in line["orders"]) / 2


@pytest.mark.parametrize(
    ("columns", "is_brief"),
    [({"expected": ("van",)}, True), ({"expected": ("a red van",), "metric": "rouge"}, False), ({}, False)],
)
def test_an_answer_that_must_match_whole_is_asked_for_briefly(
    run, loaded, tmp_path, monkeypatch, columns, is_brief
):
    prompts = []
    monkeypatch.setattr(
        loaded("smolvlm").backend, "generate", lambda batch, _: prompts.extend(batch) or [Generation("van")]
    )
    run(
        replace(METHOD, mode="search"),
        items=lambda: iter([Item("1", tmp_path / "0.png", "What?", targets=("van",), **columns)]),
    )
    assert [p.parts[-1] for p in prompts] == ["Answer with a single word or phrase.\n" * is_brief + "What?"]


@pytest.mark.parametrize(
    ("answer", "expected", "right"),
    [("The Van.", "van", 1), ("a van", "A", 0), ("not red", "red", 0), ("-3", "3", 0), ("3.5", "35", 0)],
)
def test_an_open_answer_must_match_whole(answer, expected, right):
    item = Item("1", b"", "What?", expected=(expected,))
    assert build_result_line(item, {"answers": [answer], "choices": [None]})["correct"] == right


@pytest.mark.parametrize(
    ("crops", "hit"),
    [({"a": (0, 0, 50, 50), "b": (80, 0, 99, 50)}, True), ({"a": (0, 0, 50, 50)}, False), ({}, False)],
)
def test_a_hit_needs_every_target(crops, hit):
    assert (
        build_result_line(Item("1", b"", "?", boxes=((10, 10, 20, 20), (90, 10, 94, 20))), {"boxes": crops})[
            "hit"
        ]
        is hit
    )


@pytest.mark.parametrize(
    ("boxes", "place", "hit"),
    [(((10, 10, 20, 20),), 4.5, True), (((10, 10, 20, 20),), 9, False), ((), 4, True), ((), 3.9, False)],
)
def test_a_hit_is_at_the_right_time(boxes, place, hit):
    outcome = {"boxes": {"a": (0, 0, 50, 50)}, "found_in": {"a": place}}
    assert build_result_line(Item("1", b"", "?", boxes=boxes, span=(4, 9)), outcome)["hit"] is hit


def test_an_open_answer_gets_its_best_grade_by_the_items_metric():
    item = Item("1", b"", "?", expected=("pepsi",), metric="anls", alternatives=("colas",))
    assert grade_order(item, 0, "Cola", None) == pytest.approx(0.8)
    assert item.compute_fingerprint() != replace(item, alternatives=()).compute_fingerprint()


def test_a_missing_extra_shows_before_the_model_loads(run, monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda _: None)
    monkeypatch.setattr(worker, "load", None)
    with pytest.raises(InputError, match="rouge metric needs"):
        run(items=lambda: iter([Item("1", b"", "?", expected=("a",), metric="rouge")]))


def test_each_episode_is_recorded_with_its_own_grade(run, tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "load", lambda *_, **__: Reasoner(ScriptedAgentBackend(crop(2), "A")))
    images, orders = (tmp_path / "0.png", tmp_path / "1.png"), (("red", "blue"), ("blue", "red"))
    item = Item("1", images, "Which?", orders, (0, 1), boxes=((150, 10, 160, 20),), span=(1, 2))
    (line,) = run(Method(mode="agent"), lambda: iter([item]))
    assert [(e["correct"], e["calls"], e["well_formed"]) for e in line["episodes"]] == [
        (1, 1, True),
        (0, 1, True),
    ]
    assert (line["correct"], line["found_in"], line["hit"]) == (0.5, {"image 3": 1}, True)
    assert line["image"] == list(map(str, images))
    assert summarize_runs({"run": [line]})[0].calls == 1


@pytest.mark.parametrize("mode", ["agent", "search", "direct"])
def test_lists_and_videos_are_answered_in_each_mode_and_order(run, tmp_path, mode):
    clip, orders = grey_clip(tmp_path / "a.mp4"), (("red", "blue"), ("blue", "red"))
    media = [clip, clip.read_bytes(), (tmp_path / "0.png", tmp_path / "1.png")]
    items = [Item(str(n), each, "Which?", orders, (0, 1), targets=("van",)) for n, each in enumerate(media)]
    config = Config(depth=1, frames=4, max_calls=1, turn_tokens=24)
    lines = run(Method(mode=mode, config=config), lambda: iter(items))
    assert [(line["error"], len(line["orders"])) for line in lines] == [(None, 2)] * 3
    assert lines[0]["orders"] == lines[1]["orders"]


def test_a_file_from_before_a_setting_existed_resumes_at_its_default(run, tmp_path):
    (line,) = run(limit=1, about={"seed": 5})
    for name in ("frames", "max_calls", "constrain", "sampling_seed"):
        del line["settings"][name]
    del line["found_in"], line["episodes"]
    (out := tmp_path / "out.jsonl").write_text(json.dumps(line) + "\n")
    with pytest.raises(InputError, match="max_calls was 6 and is now 2"):
        run(Method(config=Config(depth=1, max_calls=2)), about={"seed": 5})
    run(about={"seed": 5})
    assert [line["settings"]["seed"] for line in read_results(out)] == [5] * 4
    assert summarize_runs({"run": read_results(out)})[0].items == 4


def test_agreement_runs_from_opposed_to_alike(loaded):
    trace = (
        loaded("smolvlm")
        .ask(photo(90, 60), "Which? (A) x (B) y", targets="van", depth=2, mode="search")
        .trace
    )
    assert compute_agreement([replace(n, observation=n.prior * 3) for n in trace]) == pytest.approx(1)
    assert compute_agreement([replace(n, observation=1 - n.prior) for n in trace]) == pytest.approx(0)
    assert compute_agreement([replace(n, observer_evidence=None) for n in trace]) is None


@given(wins=st.integers(0, 2000), losses=st.integers(1, 2000))
def test_wilson_interval_matches_scipy(wins, losses):
    interval = binomtest(wins, wins + losses).proportion_ci(method="wilson")
    assert compute_wilson_interval(wins / (wins + losses), wins + losses) == pytest.approx(interval, abs=1e-9)


def test_runs_are_paired_only_on_the_same_items():
    def lines(mode, marks, fingerprints):
        fixed = {"error": None, "hit": None, "agreement": None, "settings": {"mode": mode, "model": "m"}}
        return [
            {"id": n, "fingerprint": f, "correct": c, "category": f"zoom/{n % 2}", **fixed}
            | {"stats": {"seconds": n, "views": 2, "tokens": 3}}
            for n, (c, f) in enumerate(zip(marks, fingerprints, strict=True))
        ]

    direct, search = summarize_runs(
        {"d": lines("direct", [0, 0, 1, 0], "abcd"), "s": lines("auto", [1, 1, 0.5, 1, 1], "abcXe")}
    )
    assert direct.accuracy["all"].paired is None
    assert list(search.accuracy) == ["all", "zoom", "zoom/0", "zoom/1"]
    paired = search.accuracy["all"].paired
    assert (paired.items, paired.wins, paired.losses, paired.gain) == (3, 2, 1, 0.5)
    assert paired.low < 0 < paired.gain < paired.high
    for marks, p_value in [([1, 1, 1, 1], 2 / 2**4), ([0, 0, 0, 0], 1)]:
        _, run = summarize_runs(
            {"d": lines("direct", [0, 0, 0, 0], "abcd"), "s": lines("auto", marks, "abcd")}
        )
        assert run.accuracy["all"].paired.p_value == pytest.approx(p_value)
    assert (search.accuracy["all"].mean, search.median_seconds, search.p95_seconds) == (
        0.9,
        2,
        pytest.approx(3.8),
    )


def test_the_commands_compare_and_plot(checkpoint, tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    photo(64, 48).save("ground.png")
    common = [
        "eval",
        "needles",
        ".",
        "--count=2",
        "--depth=2",
        "--given-targets",
        f"--model={checkpoint('smolvlm')}",
    ]
    runs = {"direct": "--mode=direct", "mcts": "--preset=mcts", "prior": "--preset=prior-only"}
    assert [main([*common, option, f"--out={name}.jsonl"]) for name, option in runs.items()] == [0, 0, 0]
    capsys.readouterr()
    assert main(["report", *(f"{name}.jsonl" for name in runs), "--plot=plot.png"]) == 0
    output = capsys.readouterr().out
    assert (output.count("2 items, 0 failed"), output.count("target hit"), output.count("on direct")) == (
        3,
        2,
        8,
    )
    assert Image.open("plot.png").size == (960, 600)
    assert main(["report", "direct.jsonl", "prior.jsonl", "--against=mcts.jsonl"]) == 0
    output = capsys.readouterr().out
    assert (output.count("0 failed"), output.count("on mcts"), output.count("on direct")) == (3, 8, 0)


def test_with_no_answers_it_is_a_batch_runner(run, tmp_path, capsys):
    (line,) = run(items=lambda: iter([Item("1", tmp_path / "0.png", "What is this?")]))
    assert line["answer"]
    assert line["correct"] is None
    assert main(["report", str(tmp_path / "out.jsonl"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["accuracy"] == {}


ITEMS = 16
# One pytest-xdist worker runs both tests of `command`, so that its results are computed once.
shares_command = pytest.mark.xdist_group("interrupted evaluation")


@pytest.fixture(scope="module")
def command(checkpoint, loaded, tmp_path_factory):
    """Arguments for a run that is long enough to interrupt, and one process's results for it."""
    directory = tmp_path_factory.mktemp("questions")
    arguments = [
        "eval",
        "custom",
        str(write_questions(directory, ITEMS)),
        f"--model={checkpoint('smolvlm')}",
        "--depth=2",
    ]
    with pytest.MonkeyPatch.context() as patch:
        # The random model fails calibration, which each process would then repeat.
        patch.setenv("XDG_CACHE_HOME", str(directory / "cache"))
        save_profile(Profile(evidence=Scale(0, 1)), loaded("smolvlm").backend)
        assert main([*arguments, "--device=cpu", f"--out={directory / 'alone.jsonl'}"]) == 0
        yield [*arguments, "--device=cpu"], timeless(directory / "alone.jsonl")


def start_and_wait_for_lines(arguments, out):
    process = subprocess.Popen([sys.executable, "-m", "vabs_fast", *arguments, f"--out={out}"])
    while not (out.exists() and out.read_bytes().count(b"\n") >= 2):
        assert process.poll() is None
        time.sleep(0.005)
    return process


@shares_command
def test_a_killed_run_resumes(command, tmp_path):
    (arguments, expected), out = command, tmp_path / "out.jsonl"
    process = start_and_wait_for_lines(arguments, out)
    process.kill()
    process.wait()
    assert len(read_results(out)) < ITEMS
    assert main([*arguments, f"--out={out}"]) == 0
    assert timeless(out) == expected


@pytest.mark.parametrize(
    ("python_version", "expected"), [((3, 14), "pip install ray"), ((3, 15), "no build for Python 3.15")]
)
def test_missing_ray_error_depends_on_the_python_version(monkeypatch, python_version, expected):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr("vabs_fast.evaluate.cluster.sys", SimpleNamespace(version_info=python_version))
    with pytest.raises(InputError, match=expected), start_cluster(None, 2, None):
        pass


@shares_command
def test_a_ray_cluster_that_loses_a_worker_gives_the_results_of_one_process(command, tmp_path):
    pytest.importorskip("ray")
    psutil = pytest.importorskip("psutil")
    (arguments, expected), out = command, tmp_path / "out.jsonl"
    process = start_and_wait_for_lines([*arguments, "--workers=2"], out)
    family = psutil.Process(process.pid).children(recursive=True)
    workers = [child for child in family if child.name().startswith("ray::_Remote")]
    workers[0].kill()
    assert len(workers) == 2
    assert len(read_results(out)) < ITEMS - 2
    assert process.wait() == 0
    for line, alone in zip(timeless(out), expected, strict=True):
        assert line["orders"][0]["probabilities"] == pytest.approx(
            alone["orders"][0]["probabilities"], abs=1e-3
        )
        assert {**line, "agreement": 0, "orders": 0} == {**alone, "agreement": 0, "orders": 0}
