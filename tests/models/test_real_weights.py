"""SmolVLM-256M from the hub, against stock transformers in float32."""

import numpy as np
import pytest
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageTextToText, AutoProcessor

import vabs_fast
from tests.support import oracle
from tests.support.clips import write_clip
from tests.support.comparing import assert_same_search
from tests.support.stop_sign import holds_the_sign, stop_sign_scene
from vabs_fast.agent.wire import Call, write_turn
from vabs_fast.ops.precision import Precision
from vabs_fast.parsing.question import Question

# Under pytest-xdist, one worker runs them all, so that the model is loaded and calibrated once.
pytestmark = pytest.mark.xdist_group("small model")

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPTS = [
    "Is there a sign? Answer Yes or No.",
    "Is there an elephant anywhere in this picture? Answer Yes or No.",
]


@pytest.fixture(scope="module")
def scene():
    return stop_sign_scene()


@pytest.fixture(scope="module")
def parts():
    processor = AutoProcessor.from_pretrained(MODEL)
    processor.image_processor = AutoImageProcessor.from_pretrained(MODEL, backend="pil")
    return AutoModelForImageTextToText.from_pretrained(MODEL, dtype="float32"), processor


def build_single_tile_oracle(oracle_class, parts):
    return oracle_class(
        *parts, lambda crop: crop.resize((512, 512), Image.LANCZOS), size={"longest_edge": 512}
    )


@pytest.fixture(scope="module")
def exact():
    return vabs_fast.load(MODEL, device="cpu", dtype="float32")


@pytest.fixture(scope="module")
def default():
    return vabs_fast.load(MODEL)


def test_scores_match_separate_stock_forwards(exact, default, parts, scene):
    expected = [build_single_tile_oracle(oracle.Stock, parts).score(scene, prompt) for prompt in PROMPTS]
    tolerance = 0.05 if Precision.choose(None, None).name == "int16" else 0.5
    assert exact.score(scene, PROMPTS) == pytest.approx(expected, abs=1e-3)
    assert default.score(scene, PROMPTS) == pytest.approx(expected, abs=tolerance)


def test_the_search_picks_the_oracles_boxes(exact, parts, scene):
    """Deeper levels run no other model code, and tests/search compares them on the tiny checkpoints."""
    result = exact.ask(
        scene, "Which? (A) red (B) blue", targets="stop sign", beam_width=2, depth=1, mode="search"
    )
    # Stock still makes one call for each score, but encodes each crop only once.
    expected = oracle.search(
        build_single_tile_oracle(oracle.CacheReusing, parts), scene, "stop sign", beam_width=2, depth=1
    )
    assert_same_search(result, expected, 1e-3)


def test_model_without_a_shipped_profile_passes_calibration(default):
    profile = default.prepare()
    assert (len(profile.heads), profile.evidence.present > 0 > profile.evidence.absent) == (12, True)


def test_absent_object_is_missing_and_answered_no(default, scene):
    result = default.ask(
        scene.crop((900, 0, 1500, 600)), "Is there an elephant?", options=["Yes", "No"], depth=1
    )
    assert (result.answer, result.boxes, result.missing) == ("No", {}, ["elephant"])


def test_a_question_alone_finds_its_target_and_answers(default, scene):
    result = default.ask(scene, "What is the color of the stop sign?")
    assert holds_the_sign(result.boxes["stop sign"])
    assert "red" in result.answer.lower()
    follow_up = default.ask(scene, "What is the color of the stop sign?", options=["green", "blue", "red"])
    assert (follow_up.answer, follow_up.stats.views) == ("red", 0)


@pytest.mark.parametrize(
    "call",
    [Call("crop_image", {"bbox_2d": [1200, 50, 1450, 300], "target_image": 1}), Call("FrameAt", {"time": 2})],
    ids=["image", "video"],
)
def test_the_agent_calls_a_tool_and_answers(default, scene, tmp_path, call):
    """Untrained, the model tends to ask for an empty box, so the question suggests a call."""
    frames = [np.asarray(scene.crop((1200, 50, 1450, 300)))] * 4
    media = write_clip(tmp_path / "a.mp4", frames, range(0, 4000, 1000)) if call.name == "FrameAt" else scene
    question = Question("What is the color of the stop sign?", ("blue", "red"), write_turn("", call))
    config = vabs_fast.Config(min_calls=1, max_calls=1, turn_tokens=16, frames=1)
    (episode,) = default.episodes(media, [question], config)
    assert (episode.calls, len(episode.images), episode.well_formed) == (1, 2, True)
