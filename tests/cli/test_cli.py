import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.check_install import list_non_progress_lines
from tests.support.red_discs import RedAttentionBackend, draw_disc_scene
from tests.support.scenes import photo
from tests.support.scripted import PROFILE, AttentionBackend, build_reasoner
from tests.support.scripted_agent import ScriptedAgentBackend, crop, grey_clip
from vabs_fast import Config, Reasoner, reasoner
from vabs_fast.cli.main import main
from vabs_fast.errors import sanitize_text
from vabs_fast.evaluate.generators.maps import Lake
from vabs_fast.ops import layers
from vabs_fast.scoring.calibration import fit
from vabs_fast.scoring.calibration.profile import save_profile


@pytest.fixture
def image_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photo(600, 400).save("my scène.png")
    return "my scène.png"


def test_json_output_equals_the_library_result_and_stderr_has_only_progress(
    checkpoint, loaded, image_path, tmp_path, monkeypatch
):
    arguments = [
        "ask",
        image_path,
        "Which?",
        "--option=red",
        "--option=[blue]",
        "--target=van",
        "--target=the dog",
    ]
    arguments += ["--depth=2", "--beam-width=2", "--set=mu=1", "--set=positive_words=Yes,True", "--json"]
    arguments += [f"--model={checkpoint('smolvlm')}", "--dtype=float32", "--device=cpu"]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    save_profile(PROFILE, backend := loaded("smolvlm").backend)
    process = subprocess.run(
        [sys.executable, "-m", "vabs_fast", *arguments], capture_output=True, text=True, check=True
    )
    config = Config(depth=2, beam_width=2, mu=1, positive_words=("Yes", "True"))
    expected = Reasoner(backend).ask(
        image_path, "Which?", options=["red", "[blue]"], targets=["van", "the dog"], config=config
    )
    output = json.loads(process.stdout)
    assert (output["answer"], output["choice"], output["image_size"]) == (
        expected.answer,
        expected.choice,
        [600, 400],
    )
    assert output["boxes"] == {target: list(box) for target, box in expected.boxes.items()}
    assert [node["score"] for node in output["trace"]] == pytest.approx(
        [n.score for n in expected.trace], abs=1e-4
    )
    assert "Searching 2/2" in process.stderr
    assert list_non_progress_lines(process.stderr) == []


def test_text_output_and_saved_image_show_the_same_box(checkpoint, image_path, capsys):
    model = f"--model={checkpoint('smolvlm')}"
    assert (
        main(
            [
                "ask",
                image_path,
                "Which? (A) red (B) blue",
                "--target=van",
                "--depth=1",
                model,
                "--out=out.png",
            ]
        )
        == 0
    )
    answer, _, box_line, *_ = capsys.readouterr().out.splitlines()
    assert answer.startswith(("(A) red", "(B) blue"))
    x0, y0, x1, y1 = map(int, box_line.partition("(")[2].partition(")")[0].split(","))
    changed = (np.asarray(Image.open("out.png")) != np.asarray(Image.open(image_path))).any(2)
    assert changed[y0:y1, [x0, x1 - 1]].all()
    assert changed[[y0, y1 - 1], x0:x1].all()
    assert not changed[y0 + 30 : y1 - 5, x0 + 5 : x1 - 5].any()


def test_video_result_has_the_timestamp_and_frame_that_were_searched(checkpoint, image_path, capsys):
    arguments = ["ask", grey_clip("clip.mp4"), "Which? (A) red (B) blue", "--target=van", "--depth=1"]
    arguments += [f"--model={checkpoint('smolvlm')}", "--set=frames=8", "--out=out.png", "--json"]
    assert main([*arguments, "--mode=search"]) == 0
    output = json.loads(capsys.readouterr().out)
    assert (output["found_in"], output["image_size"]) == ({"van": output["place"]}, [160, 120])
    assert np.median(Image.open("out.png")) == pytest.approx(30 * int(output["place"]), abs=3)


def test_agent_turns_are_listed_and_its_box_is_drawn(image_path, capsys, monkeypatch):
    model = ScriptedAgentBackend(crop(9), crop(2), "B", thought="Look\n\x1b[2Jcloser.")
    monkeypatch.setattr(reasoner, "load", lambda *_, **__: Reasoner(model))
    photo(200, 100).save("second.png")
    assert main(["ask", image_path, "second.png", "Which? (A) x (B) y", "--mode=agent", "--out=out.png"]) == 0
    lines = [line.strip() for line in capsys.readouterr().out.splitlines()]
    assert lines[:3] == ["(B) y", "", "1. Look \ufffd[2Jcloser."]
    assert lines[4].startswith("Error: there is no image 9")
    assert lines[7] == "Sees Image 3, 120x60"
    assert lines[9:11] == ["Answers B", "image 3: (80, 0, 200, 60) of 200x100, in image 2"]
    changed = (np.asarray(Image.open("out.png")) != np.asarray(Image.open("second.png"))).any(2)
    assert (changed[59, 80:].all(), changed[60:].any()) == (True, False)


@pytest.mark.parametrize(("task", "options"), [("lake", []), ("jigsaw", ["--grid=2"])])
def test_heuristic_mode_loads_no_model(loaded, image_path, capsys, task, options):
    Image.fromarray(Lake(("@__", "#__", "*__"), 40).draw()).save("lake.png")
    assert main(["solve", task, "lake.png", "--mode=heuristic", "--model=./none", "--json", *options]) == 0
    expected = loaded("smolvlm").solve(task, "lake.png", mode="heuristic", grid=2 if options else None)
    assert json.loads(capsys.readouterr().out)["solution"] == expected.solution


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["missing.jpg", "What?"], "missing.jpg: No such file"),
        ([".", "What?"], "Is a directory"),
        (["IMAGE"], "question"),
        (["IMAGE", "IMAGE"], "and then the question"),
        (["IMAGE", "missing.png", "What?"], "missing.png: No such file"),
        (["missing.mp4", "What?"], "missing.mp4: No such file"),
        (["IMAGE", "clip.mp4", "What?"], "one video, or images"),
        (["IMAGE", ""], "not empty"),
        (["IMAGE", "What?", "--depth=deep"], "--depth"),
        (["IMAGE", "What?", "--mode=quick"], "unknown mode"),
        (["IMAGE", "What?", "--option=red"], "2 to 26"),
        (["IMAGE", "What?", "--set=colour=red"], "unknown setting"),
        (["IMAGE", "What?", "--set=delta=-1"], "invalid delta=-1"),
        (["IMAGE", "What?", "--set=heuristic=maybe"], "valid boolean"),
        (["IMAGE", "What?", "--set=positive_words=3"], "invalid positive_words=3"),
        (["IMAGE", "What?", "--out=marked.txt"], "image extension"),
        (["IMAGE", "What?", "--out=nowhere/marked.png"], "no directory nowhere"),
        (["other.png", "IMAGE", "What?", "--out", "IMAGE"], "would replace"),
        (["IMAGE", "What?", "--start=3", "--model=./nothing"], "only to a video"),
        (["IMAGE", "What?", "--dtype=int3"], "unknown dtype"),
        (["IMAGE", "What?", "--model=./nothing"], "there is no such"),
        (["IMAGE", "What?", "--timeout=nan", "--model=./nothing"], "--timeout"),
        (["IMAGE", "What?", "--timeout=-1", "--model=./nothing"], "--timeout"),
    ],
)
def test_bad_input_exits_2_with_one_line(image_path, capsys, arguments, expected_message):
    assert main(["ask", *(image_path if argument == "IMAGE" else argument for argument in arguments)]) == 2
    stdout, stderr = capsys.readouterr()
    assert stdout == ""
    (line,) = stderr.splitlines()
    assert expected_message.lower() in line.lower()


def test_control_characters_are_replaced():
    assert sanitize_text("a\x1b[2J\rb\nc é") == "a\ufffd[2J\ufffdb\nc é"


def test_help_imports_no_slow_library():
    code = "import sys; from vabs_fast.cli.main import main; main(['ask', '--help']); print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "--beam-width" in output
    assert not {"torch", "transformers", "triton", "numpy", "PIL", "pydantic"} & set(
        output.splitlines()[-1].split()
    )


@pytest.mark.parametrize("dtype", [[], ["--dtype=float32"], ["--dtype=bfloat16"]])
def test_doctor_passes(capsys, device, dtype):
    assert main(["doctor", "--json", f"--device={device}", *dtype]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["ok"]
    assert report["versions"]["torch"] in torch.__version__
    assert len({check["op"] for check in report["checks"]}) == 12


@pytest.mark.parametrize("broken_op", [lambda a, b: a * b, lambda a, b: a * float("nan"), lambda a, b: 1 / 0])
def test_doctor_reports_a_broken_op(capsys, monkeypatch, broken_op):
    monkeypatch.setattr(layers, "gate", broken_op)
    assert main(["doctor"]) == 1
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines() if "FAILED" in line] == ["gate"]


def test_find_prints_its_matches_and_saves_their_crops(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(reasoner, "load", lambda **_: build_reasoner(RedAttentionBackend()))
    (image := draw_disc_scene((100, 90, 160, 150), (500, 300, 550, 350), size=(900, 600))).save("a.png")
    assert main(["find", "a.png", "../red disc", "--crops", "crops/new", "--out", "b.png", "--json"]) == 0
    matches = json.loads(capsys.readouterr().out)
    crops = sorted(tmp_path.glob("crops/new/*"))
    assert [path.name for path in crops] == ["1-red-disc.png", "2-red-disc.png"]
    for match, path in zip(matches, crops, strict=True):
        assert Image.open(path).tobytes() == image.crop(match["box"]).tobytes()
    assert Image.open("b.png").tobytes() != image.tobytes()
    assert main(["find", "a.png", "elephant"]) == 0
    assert capsys.readouterr().out == "elephant: none found\n"


def test_ask_takes_a_schema_and_saves_its_evidence(loaded, image_path, tmp_path, monkeypatch, capsys):
    backend = loaded("smolvlm").backend  # The fixture calls `load` too.
    monkeypatch.setattr(reasoner, "load", lambda **_: build_reasoner(backend))
    schema = '{"properties": {"colour": {"enum": ["red", "white"]}}, "required": ["colour"]}'
    assert (
        main(["ask", image_path, "Describe the van.", "--schema", schema, "--crops", "crops", "--json"]) == 0
    )
    output = json.loads(capsys.readouterr().out)
    assert output["data"]["colour"] in ("red", "white")
    evidence = Image.open(image_path).crop(output["fields"]["colour"]["box"])
    assert Image.open("crops/1-colour.png").tobytes() == evidence.tobytes()


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("find missing.png van", "No such file"),
        ("find a.png van --crops a.png/crops", "cannot write"),
        ("solve lake a.png --preset mcts", "mcts"),
        ("solve lake a.png --trace trace.txt", ".html"),
        ("calibrate missing.jsonl", "missing.jsonl"),
        ("calibrate outside.jsonl", "outside its image"),
        ("calibrate", "cannot write"),
        ("eval custom missing.csv --out out.jsonl", "missing.csv"),
        ("batch . What? --out out.csv --timeout nan", "--timeout"),
        ("data benefit custom outside.jsonl --out benefit", "no answer"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(
    command, expected_message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    photo(60, 40).save("a.png")
    record = {"image": "a.png", "question": "What is on the van?", "evidence": [[70, 0, 90, 20]]}
    (tmp_path / "outside.jsonl").write_text(json.dumps(record))
    monkeypatch.setenv("XDG_DATA_HOME", "a.png")  # No directory can be created under a file.
    for module in ("reasoner", "evaluate.worker"):
        monkeypatch.setattr(f"vabs_fast.{module}.load", lambda *_, **__: pytest.fail("the model was loaded"))
    assert main(command.split()) == 2
    assert expected_message in capsys.readouterr().err


@pytest.fixture
def uncalibrated_model(tmp_path, monkeypatch):
    """Load a model that gives every prompt the same score, so that it fails calibration."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setattr(fit, "TRAINING_SCENE_COUNT", 2)
    monkeypatch.setattr(fit, "VALIDATION_SCENE_COUNT", 2)
    for module in ("reasoner", "evaluate.worker"):
        monkeypatch.setattr(f"vabs_fast.{module}.load", lambda *_, **__: Reasoner(AttentionBackend({})))


def test_calibrate_exits_1_and_saves_nothing_if_every_check_fails(uncalibrated_model, tmp_path, capsys):
    assert main(["calibrate"]) == 1
    stdout, stderr = capsys.readouterr()
    assert ("failed" in stdout, "Saved" in stdout) == (True, False)
    assert "Calibrating 4/4" in stderr
    assert "no profile was saved" in stderr.splitlines()[-1]
    assert list(tmp_path.rglob("*.json")) == []


@pytest.mark.parametrize(
    "command",
    ["ask a.png What?", "find a.png van", "batch . What? --out a.csv", "eval custom q.csv --out a.jsonl"],
)
def test_first_use_reports_calibration_progress(command, uncalibrated_model, tmp_path, capsys):
    photo(60, 40).save("a.png")
    (tmp_path / "q.csv").write_text("image,question\na.png,What?")
    assert main(command.split()) == 0
    assert "Calibrating 4/4" in capsys.readouterr().err.splitlines()


def test_effort_and_latency_budget_reach_ask(image_path, monkeypatch, capsys):
    photo(3000, 2000).save(image_path)  # The van is illegible in its overview, so the budget skips a zoom.
    loaded, efforts = build_reasoner(AttentionBackend({"van": (300, 200, 370, 270)})), []
    loaded.ask = lambda *a, ask=loaded.ask, **k: efforts.append(k["effort"]) or ask(*a, **k)
    monkeypatch.setattr(reasoner, "load", lambda **_: loaded)
    options = ["--effort=high", "--latency-budget=0", "--timeout=600"]
    assert main(["ask", image_path, "What is on the van?", *options]) == 0
    assert (efforts, "within the latency budget" in capsys.readouterr().out) == (["high"], True)


@pytest.mark.parametrize("command", [["ask", "my scène.png", "What?"], ["serve", "--port=0"], ["mcp", "."]])
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--effort=much"], "unknown effort"),
        (["--latency-budget=nan"], "--latency-budget"),
        (["--latency-budget=1", "--preset=paper"], "applies only"),
    ],
)
def test_invalid_effort_is_refused_before_loading(image_path, monkeypatch, capsys, command, options, cause):
    monkeypatch.setattr(reasoner, "load", lambda **_: pytest.fail("the model must not load"))
    assert (main([*command, *options]), cause in capsys.readouterr().err) == (2, True)
