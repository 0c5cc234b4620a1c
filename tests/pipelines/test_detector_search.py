"""`find` with an object detector as its proposer."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.detectors import RedDetector, save_detector
from tests.support.disc_clips import DiscBackend, build_footage, build_visit
from tests.support.red_discs import RedAttentionBackend, draw_disc_scene
from tests.support.scripted import PROFILE, build_reasoner
from vabs_fast import Config
from vabs_fast.detectors.base import ScoredBoxes
from vabs_fast.media.geometry import compute_iou
from vabs_fast.pipelines.detection import pipeline
from vabs_fast.pipelines.detection.candidates import list_regions, propose_candidates
from vabs_fast.pipelines.detection.match_model import load_match_model
from vabs_fast.scoring.calibration.profile import Profile
from vabs_fast.utils.cancellation import ignore_progress

# A large disc that every tile truncates, one on the tiles' boundary, and one that only a tile resolves.
DISCS = [(100, 300, 900, 1100), (1150, 550, 1250, 650), (1600, 100, 1640, 140)]
DOUBTFUL_LOG_ODDS = 0.5
NAMED = Config(detector="red")


@pytest.fixture
def detector(monkeypatch):
    detector = RedDetector()
    monkeypatch.setattr(pipeline, "get_detector", lambda *_: detector)
    return detector


def assert_boxes_match(matches, boxes):
    assert len(matches) == len(boxes)
    assert all(max(compute_iou(match.box, box) for match in matches) > 0.7 for box in boxes)


def test_each_instance_is_boxed_and_verified_once(detector):
    model = RedAttentionBackend()
    assert_boxes_match(build_reasoner(model).find(draw_disc_scene(*DISCS), "a disc", config=NAMED), DISCS)
    assert len(model.seen) == len(DISCS)


def test_depth_zero_uses_no_tiles(detector):
    config = Config(detector="red", depth=0)
    matches = build_reasoner(RedAttentionBackend()).find(draw_disc_scene(*DISCS), "disc", config=config)
    assert_boxes_match(matches, DISCS[:2])
    assert detector.regions == [(0, 0, 1800, 1200)]


@pytest.mark.parametrize("is_fitted", [True, False])
def test_model_rejects_false_candidate(detector, is_fitted):
    detector.false_boxes = [(1300, 800, 1400, 900)]
    detector.fingerprint = detector.fingerprint if is_fitted else "another"
    matches = build_reasoner(RedAttentionBackend()).find(draw_disc_scene(DISCS[1]), "disc", config=NAMED)
    assert_boxes_match(matches, [DISCS[1]])


def test_improbable_candidates_are_verified_only_until_four_rejections(detector):
    detector.false_boxes, detector.logit = [(100 * n, 40, 100 * n + 50, 90) for n in range(1, 12)], -4
    assert build_reasoner(model := RedAttentionBackend()).find(draw_disc_scene(), "disc", config=NAMED) == []
    assert model.seen[4:] == [(0, 0, 1800, 1200)]


def test_embedding_distance_is_from_the_best_box():
    boxes = np.array([[left, 0.1, left + 0.1, 0.2] for left in (0.1, 0.4, 0.7)])
    detector = RedDetector()
    detector.detect_objects = lambda *_: ScoredBoxes(
        boxes, np.array([-3, -2, 0]), np.array([[4, 0], [0, 1], [1, 0]])
    )
    candidates = propose_candidates(None, [(0, 0, 100, 100)], "disc", detector, ignore_progress)
    assert [each.features["embedding_distance"] for each in candidates] == [0, 10, 0]


@pytest.mark.parametrize("is_same_model", [True, False])
def test_confidence_is_fitted_only_for_the_model_of_the_fit(detector, is_same_model):
    model = RedAttentionBackend()
    if is_same_model:
        model.fingerprint = load_match_model().observer_fingerprint
    (match,) = build_reasoner(model).find(draw_disc_scene(DISCS[1]), "disc", config=NAMED)
    assert match.is_confidence_fitted == is_same_model


class DoubtfulBackend(RedAttentionBackend):
    """The overview gets the same moderate score with and without a disc."""

    def score(self, prompts, rule):
        is_overview = [prompt.parts[0].box == prompt.parts[0].picture.box for prompt in prompts]
        return super().score(prompts, rule).masked_fill(torch.tensor(is_overview), DOUBTFUL_LOG_ODDS)


def ask_presence(model, *boxes, **options):
    image = draw_disc_scene(*boxes)
    return build_reasoner(model).ask(
        image, "Is there a disc?", options=["Yes", "No"], config=NAMED, **options
    )


@pytest.mark.parametrize(("boxes", "expected"), [([DISCS[2]], "Yes"), ([], "No")])
def test_detector_decides_a_doubtful_presence_question(detector, boxes, expected):
    detector.false_boxes = [(1300, 800, 1400, 900)]
    result = ask_presence(DoubtfulBackend(), *boxes)
    assert detector.regions
    assert result.answer == expected
    assert [compute_iou(box, DISCS[2]) > 0.7 for box in result.boxes.values()] == [True] * len(boxes)


def test_clear_answer_and_low_effort_need_no_detector(detector):
    assert ask_presence(RedAttentionBackend(), DISCS[0]).answer == "Yes"
    assert ask_presence(RedAttentionBackend()).answer == "No"
    ask_presence(DoubtfulBackend(), effort="low")
    assert detector.regions == []


def test_detector_without_candidates_does_not_overrule_a_target_that_the_model_sees(detector, monkeypatch):
    monkeypatch.setattr("vabs_fast.search.anytime.CLEAR_PRESENCE_PROBABILITY", 1)
    detector.logit = -9
    assert ask_presence(RedAttentionBackend(), DISCS[0]).answer == "Yes"
    assert detector.regions


def test_presence_search_continues_if_detector_cannot_be_loaded(monkeypatch):
    loads = []
    monkeypatch.setattr(pipeline, "get_detector", lambda *arguments: loads.append(arguments))
    result = ask_presence(DoubtfulBackend(), DISCS[1], effort="high")
    assert (result.answer, len(loads)) == ("Yes", 1)
    assert len(result.trace) > 1


def test_attention_locates_target_that_detector_does_not_know(detector):
    detector.logit, model, boxes = -9, RedAttentionBackend(), [(500, 200, 700, 400)]
    assert build_reasoner(model).find(draw_disc_scene(*boxes), "elephant", config=NAMED) == []
    assert model.seen == [(0, 0, 1800, 1200)]
    assert_boxes_match(build_reasoner(model).find(draw_disc_scene(*boxes), "disc", config=NAMED), boxes)


@pytest.mark.parametrize(
    ("phrase", "expected"),
    [
        *((name, True) for name in ("cat", "red car", "pair of scissors", "can", "trash can", "T-shirt")),
        *((name, False) for name in ("dog on a sofa", "man wearing glasses", "bus 42", '"EXIT" sign', "猫")),
        *((name, False) for name in ("cup left of plate", "'EXIT' sign", "man riding horse")),
        *((name, True) for name in ("parking meter", "tall building", "gold ring box")),
    ],
)
def test_detector_takes_only_category_names(phrase, expected):
    assert pipeline.is_category_name(phrase) == expected


@pytest.mark.parametrize(
    ("name", "profile", "config", "phrase", "expected"),
    [
        ("a/model", PROFILE, Config(), "disc", True),
        (None, PROFILE, Config(), "disc", False),
        ("a/model", Profile(), Config(), "disc", False),
        (None, Profile(), NAMED, "disc", True),
        ("a/model", PROFILE, Config(detector="none"), "disc", False),
        ("a/model", PROFILE, NAMED, "very " * 9 + "red disc", False),
    ],
)
def test_detector_selection(detector, name, profile, config, phrase, expected):
    model = RedAttentionBackend()
    if name:
        model.name = name
    assert build_reasoner(model, profile).find(draw_disc_scene(DISCS[1]), phrase, config=config)
    assert bool(detector.regions) == expected


def test_count_is_number_of_matches(detector):
    discs = [(200 + 300 * n, 150 + 200 * n, 250 + 300 * n, 200 + 200 * n) for n in range(5)]
    reasoner = build_reasoner(RedAttentionBackend())
    assert reasoner.ask(draw_disc_scene(*discs), "How many discs are there?", config=NAMED).answer == "5"
    assert detector.regions


def test_video_match_has_detector_box(detector):
    visit = build_visit("red", 2, 5)
    (match,) = build_reasoner(DiscBackend()).find(build_footage([visit], 8).draw(), "red disc", config=NAMED)
    assert len(detector.regions) == 1
    assert compute_iou(match.box, visit.placed.box) > 0.75


@pytest.mark.parametrize("size", [(1, 1), (3, 700), (300, 280)])
def test_checkpoint_directory_gives_boxes_inside_picture(tmp_path, size):
    save_detector("Owlv2", tmp_path)
    image, config = draw_disc_scene((0, 0, *size), size=size), Config(detector=tmp_path)
    for match in build_reasoner(RedAttentionBackend()).find(image, "disc", config=config):
        x0, y0, x1, y1 = match.box
        assert 0 <= x0 < x1 <= size[0]
        assert 0 <= y0 < y1 <= size[1]


@given(st.integers(1, 9000), st.integers(1, 9000), st.integers(0, 99))
def test_candidates_are_distinct_valid_boxes(width, height, seed):
    generator, detector = np.random.default_rng(seed), RedDetector()
    detector.detect_objects = lambda *_: ScoredBoxes(
        generator.uniform(-0.1, 1.1, (4, 4)), np.zeros(4), np.empty((4, 0))
    )
    regions = list_regions((0, 0, width, height), None)
    boxes = [box for box, _ in propose_candidates(None, regions, "disc", detector, ignore_progress)]
    assert len(regions) < 100
    assert all(0 <= x0 < x1 <= width and 0 <= y0 < y1 <= height for x0, y0, x1, y1 in boxes)
    assert all(compute_iou(a, b) <= 0.3001 for index, a in enumerate(boxes) for b in boxes[:index])


def test_count_does_not_use_the_default_detector(detector):
    model = RedAttentionBackend()
    model.name = "a/model"
    scene = draw_disc_scene((200, 150, 250, 200), (800, 550, 850, 600))
    assert (build_reasoner(model).ask(scene, "How many discs are there?").answer, detector.regions) == (
        "2",
        [],
    )
