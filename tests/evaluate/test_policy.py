"""Recording, replaying and fitting the default mode's policy."""

import json
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from scipy.special import expit

from tests.support.scripted import AttentionBackend, build_reasoner
from vabs_fast.evaluate.calibrating import fit_user_policy
from vabs_fast.evaluate.item import Item
from vabs_fast.evaluate.policy.fitting import fit_policy
from vabs_fast.evaluate.policy.recording import RecordedStep, Recording, record_question, record_questions
from vabs_fast.evaluate.policy.replay import replay_recording
from vabs_fast.scoring.calibration.policy import (
    EFFORTS,
    Policy,
    get_policy_path,
    load_default_policy,
    load_policy,
    predict_probability,
    save_policy,
)
from vabs_fast.scoring.calibration.profile import save_profile
from vabs_fast.scoring.confidence import UNVERIFIED_FACTOR
from vabs_fast.search.anytime import Action, Observation
from vabs_fast.utils.cancellation import ignore_progress


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def item(tmp_path):
    Image.new("RGB", (1500, 1000)).save(path := tmp_path / "street.png")
    return Item("1", path, "What colour is the van?", (("red", "white"),), (1,))


def build_backend(side=40):
    return AttentionBackend({"van": (1000, 450, 1000 + side, 450 + side)})


@pytest.mark.parametrize("effort", EFFORTS)
@pytest.mark.parametrize("side", [18, 40, 200])
def test_replay_gives_the_live_answer_and_confidence(item, effort, side):
    reasoner = build_reasoner(build_backend(side))
    reasoner._policy = policy = load_default_policy()
    stored = json.loads(json.dumps(record_question(reasoner, item).to_dict()))
    replay = replay_recording(Recording.from_dict(stored), policy, effort)
    result = reasoner.ask(item.image, item.question, options=item.orders[0], effort=effort)
    assert replay.score == (result.answer == "white")
    # At high effort, the live search may zoom further than the recording.
    confidence = result.confidence / (UNVERIFIED_FACTOR if result.missing else 1)
    assert replay.confidence == pytest.approx(confidence, abs=0.05 if effort == "high" else 1e-6)


def test_without_a_label_an_answer_is_graded_by_direct_inference(item):
    recording = record_question(build_reasoner(build_backend()), replace(item, expected=()))
    # The scripted model cannot read the van in the whole image, so it answers "red".
    assert {(step.answer, step.score) for step in recording.steps if step.answer} == {
        ("red", 1),
        ("white", 0),
    }


def test_recording_resumes(item, tmp_path):
    first = record_questions(build_reasoner(build_backend()), [item], tmp_path / "recordings")
    assert (
        record_questions(build_reasoner(backend := build_backend()), [item], tmp_path / "recordings") == first
    )
    assert not backend.asked


def test_fit_recovers_the_model_that_generated_the_data():
    generator, recordings = random.Random(0), []
    for _ in range(1500):
        signal = generator.uniform(-1, 1)
        first = RecordedStep(
            None,
            Action("reading", "overview", 1),
            Observation("a", 0.5, {"signal": signal}),
            float(generator.random() < expit(2 * signal)),
            "",
        )
        second = RecordedStep(
            0, Action("reading", "text", 1), Observation(), float(generator.random() < 0.25), ""
        )
        recordings.append(Recording([first, second], 10, None))
    policy = fit_policy(recordings, Policy({}, {}, {}, 0.5, {}))
    assert policy.correctness["signal"] == pytest.approx(2, abs=0.3)
    features = {"bias": 1, "reading.text": 1, "confidence": 0.4}
    assert predict_probability(policy.recovery, features) == pytest.approx(0.25, abs=0.05)


def test_users_policy_is_saved_only_with_enough_questions_and_is_then_loaded(item, tmp_path):
    backend = build_backend()
    save_profile(build_reasoner(backend).prepare(), backend)
    assert fit_user_policy(backend, [item] * 19, ignore_progress) == (None, 19)
    assert load_policy(backend) is None
    assert fit_user_policy(backend, [item] * 20, ignore_progress) == (get_policy_path(backend), 20)
    shutil.rmtree(tmp_path / "cache")
    assert load_policy(backend) not in (None, load_default_policy())


def test_policy_in_cache_directory_opens_until_another_is_fitted(tmp_path):
    path = get_policy_path(backend := build_backend())
    old, new = (replace(load_default_policy(), presence_threshold=threshold) for threshold in (0.1, 0.9))
    save_policy(old, tmp_path / "cache/vabs_fast/profiles" / path.name)
    assert load_policy(backend) == old
    save_policy(new, path)
    assert load_policy(backend) == new


@pytest.mark.parametrize(
    "damage",
    [
        {"format_version": 2},
        {"recovery": {"bias": np.nan}},
        {"correctness": 3},
        {"min_benefit": {}},
        {"presence_threshold": 1},
    ],
    ids=str,
)
def test_invalid_policy_is_ignored(damage, caplog):
    save_policy(load_default_policy(), path := get_policy_path(backend := build_backend()))
    assert load_policy(backend) == load_default_policy()
    path.write_text(json.dumps(json.loads(path.read_text()) | damage))
    assert load_policy(backend) is None
    assert str(path) in caplog.text
