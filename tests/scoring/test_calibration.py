"""Calibration: its fit, when it runs, and its stored profile."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import vabs_fast
from tests.support.scenes import photo
from vabs_fast import InputError, Reasoner
from vabs_fast.cli.main import main
from vabs_fast.scoring.calibration import fit
from vabs_fast.scoring.calibration.fit import Measurement, fit_profile
from vabs_fast.scoring.calibration.profile import (
    Profile,
    Scale,
    get_profile_path,
    load_profile,
    save_profile,
)

HEADS = [(layer, head) for layer in range(5) for head in range(8)]
LOCALIZING_HEADS = list(range(3, 39, 3))


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def build_measurements(seed, has_attention=True, has_evidence=True, head_count=40):
    rng, measurements = np.random.default_rng(seed), []
    for number in range(60):
        maps, (row, column), is_present = (
            rng.random((2, head_count, 8, 8)) / 100,
            rng.integers(8, size=2),
            number % 3 > 0,
        )
        if is_present and has_attention:
            maps[:, [index for index in LOCALIZING_HEADS if index < head_count], row, column] = 0.2
        box = (100 * column + 20, 100 * row + 20, 100 * column + 80, 100 * row + 80) if is_present else None
        measurements.append(
            Measurement(
                rng.normal(5 * (is_present and has_evidence) - 2, 0.5),
                torch.from_numpy(maps),
                (0, 0, 800, 800),
                box,
            )
        )
    return measurements


def test_fit_selects_localizing_heads_and_the_evidence_scale():
    profile, checks = fit_profile(build_measurements(0), build_measurements(1), HEADS)
    assert sorted(profile.heads) == [HEADS[index] for index in LOCALIZING_HEADS]
    assert profile.evidence == pytest.approx((-2, 3), abs=0.4)
    assert profile.focus.present == pytest.approx(np.log(0.2), abs=0.01)
    assert checks == {"evidence": 1, "heads": 1, "focus": 1}


def test_signal_that_fails_on_held_out_scenes_is_not_used():
    complete = fit_profile(build_measurements(0), build_measurements(1), HEADS).profile
    assert fit_profile(
        build_measurements(0), build_measurements(1, has_attention=False), HEADS
    ).profile == Profile(evidence=complete.evidence)
    assert fit_profile(
        build_measurements(0), build_measurements(1, has_evidence=False), HEADS
    ).profile == replace(complete, evidence=None)


def test_profile_round_trips(loaded):
    profile = Profile(((2, 1),), Scale(-1, 2), Scale(-4, -2))
    save_profile(profile, backend := loaded("smolvlm").backend)
    assert load_profile(backend) == profile


def script_fit(monkeypatch, **signals):
    """Replace the fit's input, because random weights pass no check. Return the list of its calls."""
    calls = []

    def fit_scripted(training, validation, heads):
        calls.append(len(training))
        training, validation = (build_measurements(seed, **signals, head_count=len(heads)) for seed in (0, 1))
        return fit_profile(training, validation, heads)

    monkeypatch.setattr(fit, "fit_profile", fit_scripted)
    monkeypatch.setattr(fit, "TRAINING_SCENE_COUNT", 2)
    monkeypatch.setattr(fit, "VALIDATION_SCENE_COUNT", 1)
    return calls


def test_calibration_runs_on_first_use_only_and_is_not_counted(loaded, monkeypatch, caplog):
    script_fit(monkeypatch)
    stages, stats = [], []
    for expected in (True, False):
        stages.clear()
        result = Reasoner(loaded("smolvlm").backend).ask(
            photo(90, 60),
            "What is the van?",
            options=["a", "b"],
            progress=lambda stage, *_: stages.append(stage),
        )
        assert ("Calibrating" in stages) == expected
        stats.append((result.stats.views, result.stats.scores, list(result.stats.stages)))
    assert stats[0] == stats[1]
    assert not caplog.records


def test_calibration_without_a_callback_shows_a_progress_bar(loaded, monkeypatch, capsys):
    script_fit(monkeypatch)
    Reasoner(loaded("smolvlm").backend).prepare()
    assert "Calibrating" in capsys.readouterr().err


def test_calibration_time_does_not_count_towards_the_timeout(loaded, monkeypatch):
    calls = script_fit(monkeypatch)
    monkeypatch.setattr("vabs_fast.utils.profiling.time.perf_counter", lambda: 100 * len(calls))
    result = Reasoner(loaded("smolvlm").backend).ask(
        photo(90, 60), "Which van?", options=["a", "b"], timeout=1
    )
    assert (len(calls), result.stats.seconds) == (1, 0)


@pytest.mark.parametrize("method", ["ask", "find"])
@pytest.mark.parametrize(
    "arguments", [{"image": "absent.jpg"}, {"start": 1}, {"timeout": -1}, {"config": "absent"}], ids=str
)
def test_invalid_input_is_rejected_before_calibration(loaded, monkeypatch, method, arguments):
    calls = script_fit(monkeypatch)
    options = {"image": photo(90, 60)} | arguments
    with pytest.raises(InputError):
        getattr(Reasoner(loaded("smolvlm").backend), method)(options.pop("image"), "the van", **options)
    assert calls == []


def test_failed_calibration_is_reported_and_a_later_one_can_succeed(loaded, monkeypatch, caplog, tmp_path):
    backend = loaded("smolvlm").backend
    script_fit(monkeypatch, has_attention=False, has_evidence=False)
    assert Reasoner(backend).prepare() == Profile()
    assert re.search(r"failed every check.*evidence \(\d+%\), heads \(\d+%\)", caplog.text)
    assert not list((tmp_path / "cache").glob("*/profiles/*"))
    save_profile(Profile(), backend)  # Release 0.1.0 stored the empty profile.
    script_fit(monkeypatch)
    assert Reasoner(backend).prepare().heads


def test_partial_calibration_is_reported_and_stored_for_its_dtype_only(
    checkpoint, loaded, monkeypatch, caplog
):
    backend = loaded("smolvlm").backend
    script_fit(monkeypatch, has_attention=False)
    partial = Reasoner(backend).prepare()
    assert "failed these checks" in caplog.text
    assert (bool(partial.evidence), partial.heads, load_profile(backend)) == (True, (), partial)
    script_fit(monkeypatch)
    complete = vabs_fast.load(checkpoint("smolvlm"), device="cpu", dtype="bfloat16").prepare()
    assert complete.heads
    save_profile(complete, backend)
    assert load_profile(backend) == complete


def test_the_fingerprint_follows_the_weights_and_not_how_they_were_loaded(checkpoint):
    directory = checkpoint("qwen3_vl")
    model, processor = (
        AutoModelForImageTextToText.from_pretrained(directory),
        AutoProcessor.from_pretrained(directory),
    )
    sources = [(directory, "float32"), (directory, "bfloat16"), ((model, processor), None)]
    (same,) = {vabs_fast.load(each, device="cpu", dtype=dtype).backend.fingerprint for each, dtype in sources}
    with torch.no_grad():
        model.get_decoder().layers[1].self_attn.q_proj.weight.mul_(1.05)
    assert vabs_fast.load((model, processor)).backend.fingerprint != same


def test_a_profile_of_the_first_format_opens(loaded):
    backend = loaded("smolvlm").backend
    save_profile(Profile(), backend).write_text(
        '{"format_version": 1, "heads": [[2, 1]], "evidence": [-1, 2.5], "focus": null}'
    )
    assert load_profile(backend) == Profile(((2, 1),), Scale(-1, 2.5))


@pytest.mark.parametrize(
    "damage",
    [
        {"format_version": 2},
        {"heads": [[99, 0]]},
        {"evidence": [1, 1]},
        {"heads": 3},
    ],
    ids=str,
)
def test_invalid_profile_is_ignored(loaded, damage, caplog):
    path = save_profile(Profile(((2, 1),), Scale(-1, 2)), backend := loaded("smolvlm").backend)
    path.write_text(json.dumps(json.loads(path.read_text()) | damage))
    assert load_profile(backend) is None
    assert str(path) in caplog.text


def test_unwritable_cache_still_gives_a_profile(loaded, monkeypatch, tmp_path, caplog):
    script_fit(monkeypatch)
    (tmp_path / "cache").write_text("")
    assert Reasoner(loaded("smolvlm").backend).prepare().heads
    assert "will calibrate again" in caplog.text


def test_the_command_uses_the_users_questions(checkpoint, loaded, tmp_path, capsys, monkeypatch):
    script_fit(monkeypatch)
    photo(600, 400).save(tmp_path / "a.png")
    rows = [
        {"question": "What is on the van?", "evidence": [[500, 20, 540, 50]]},
        {"question": "Describe this image.", "answer": "x"},
    ]
    (tmp_path / "q.jsonl").write_text("\n".join(json.dumps(row | {"image": "a.png"}) for row in rows))
    assert main(["calibrate", str(tmp_path / "q.jsonl"), "--model", str(checkpoint("smolvlm"))]) == 0
    assert "1 of your 2 questions were used" in capsys.readouterr().out
    shutil.rmtree(tmp_path / "cache")
    assert load_profile(loaded("smolvlm").backend).heads


def test_first_use_profile_stays_in_cache_and_persistent_profile_overrides_it(loaded, monkeypatch, tmp_path):
    script_fit(monkeypatch, has_attention=False)
    Reasoner(backend := loaded("smolvlm").backend).prepare()
    assert get_profile_path(backend, is_partial=True).is_relative_to(tmp_path / "cache")
    assert get_profile_path(backend, is_partial=True).is_file()
    save_profile(profile := Profile(evidence=Scale(-7, 7)), backend, is_persistent=True)
    assert load_profile(backend) == profile
