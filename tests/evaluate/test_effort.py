import json
from pathlib import Path

import pytest

from tests.support.scenes import photo
from tests.support.scripted import AttentionBackend, build_reasoner
from vabs_fast.cli.main import main
from vabs_fast.evaluate import worker
from vabs_fast.evaluate.results import read_results
from vabs_fast.scoring.calibration.policy import get_policy_path, load_default_policy, save_policy

COMMAND = ["eval", "custom", "questions.jsonl", "--out=results.jsonl"]


@pytest.fixture(autouse=True)
def reasoner(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    photo(800, 600).save("a.jpg")
    Path("questions.jsonl").write_text(json.dumps({"image": "a.jpg", "question": "What colour is the van?"}))
    reasoner = build_reasoner(AttentionBackend({}))
    monkeypatch.setattr(worker, "load", lambda *_, **__: reasoner)
    return reasoner


def test_the_settings_and_the_stop_reason_are_recorded(capsys):
    assert main([*COMMAND, "--effort=high", "--latency-budget=0.000001"]) == 0
    (line,) = read_results(Path("results.jsonl"))
    assert (line["settings"]["effort"], line["settings"]["latency_budget"]) == ("high", 1e-6)
    assert line["stop_reason"] == "latency_budget"
    assert "stop reasons: latency_budget 1" in capsys.readouterr().out
    assert main([*COMMAND, "--latency-budget=0.000001"]) == 2
    assert "effort was 'high' and is now 'medium'" in capsys.readouterr().err


def test_a_run_is_not_resumed_with_a_newly_fitted_policy(reasoner, capsys):
    assert main(COMMAND) == 0
    save_policy(load_default_policy(), get_policy_path(reasoner.backend))
    assert main(COMMAND) == 2
    assert "policy was" in capsys.readouterr().err


@pytest.mark.parametrize("options", ["--effort=max", "--latency-budget=nan", "--mode=direct --effort=low"])
def test_invalid_settings_are_refused_before_the_run(options):
    assert main([*COMMAND, *options.split()]) == 2
    assert not Path("results.jsonl").exists()
