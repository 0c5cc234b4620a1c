import json

import numpy as np
import pytest

import vabs_fast
from tests.support.red_discs import RedAttentionBackend, RedGroundingBackend, draw_disc_scene
from tests.support.scenes import photo
from tests.support.scripted import build_reasoner, contains_centre
from vabs_fast import InputError
from vabs_fast.backends.base import Generation
from vabs_fast.media.geometry import compute_iou
from vabs_fast.scoring.calibration.profile import Profile, Scale

SCATTERED = [(100, 90, 160, 150), (870, 570, 930, 630), (1700, 1100, 1780, 1180), (600, 900, 650, 950)]
ROW = [(300 + 110 * n, 500, 360 + 110 * n, 560) for n in range(8)]
LARGE = [(500, 200, 1300, 1000)]
LAYOUTS = pytest.mark.parametrize("boxes", [SCATTERED, ROW, LARGE], ids=["scattered", "row", "large"])


def assert_each_is_boxed_once(matches, boxes, min_iou=0.7):
    assert len(matches) == len(boxes)
    assert min(max(compute_iou(match.box, box) for match in matches) for box in boxes) >= min_iou


@LAYOUTS
def test_attention_gives_each_instance_one_tight_box(boxes):
    image = draw_disc_scene(*boxes, blue=[(1500, 100, 1560, 160)])
    assert_each_is_boxed_once(build_reasoner(RedAttentionBackend()).find(image, "red disc"), boxes)


@LAYOUTS
def test_generated_boxes_are_used_without_attention(boxes):
    assert_each_is_boxed_once(
        build_reasoner(RedGroundingBackend(), Profile()).find(draw_disc_scene(*boxes), "disc"), boxes
    )


class SinglePeakBackend(RedAttentionBackend):
    """The reddest cell and its neighbours draw all of its attention."""

    def score_with_attention(self, *arguments):
        evidence, maps = super().score_with_attention(*arguments)
        for (attention,) in maps:
            attention[0, 0] = 1e-4
            row, column = divmod(int(attention.argmax()), 8)
            far = (abs(np.arange(8) - row) > 2)[:, None] | (abs(np.arange(8) - column) > 2)
            attention[far] = 1e-4
        return evidence, maps


def test_weaker_instance_is_found_after_masking():
    boxes = [(40, 40, 110, 110), (400, 330, 450, 380)]
    assert_each_is_boxed_once(
        build_reasoner(SinglePeakBackend()).find(draw_disc_scene(*boxes), "disc"), boxes
    )


@pytest.mark.parametrize(("count", "expected"), [("One.", [(300, 300, 430, 360)]), ("Two.", None)])
def test_adjacent_boxes_merge_if_model_counts_one_instance(count, expected):
    model, far = RedGroundingBackend(), (1400, 900, 1460, 960)
    adjacent = [(300, 300, 360, 360), (370, 300, 430, 360)]
    generate_boxes = model.generate_reply
    model.generate_reply = lambda prompt, params: (
        Generation(count) if "How many" in prompt.parts[-1] else generate_boxes(prompt, params)
    )
    matches = build_reasoner(model, Profile()).find(draw_disc_scene(*adjacent, far), "disc")
    assert_each_is_boxed_once(matches, [*(expected or adjacent), far])


def test_model_without_localization_gives_small_crop():
    (match,) = build_reasoner(RedGroundingBackend(supports_grounding=False), Profile()).find(
        draw_disc_scene(SCATTERED[0]), "disc"
    )
    assert contains_centre(match.box, SCATTERED[0])
    assert match.box[2] - match.box[0] < 200


def test_absent_target_has_no_match_and_grid_covers_picture():
    model = RedAttentionBackend()
    assert build_reasoner(model).find(draw_disc_scene(*SCATTERED), "elephant") == []
    covered = np.zeros((1200, 1800), bool)
    for x0, y0, x1, y1 in model.seen[1:]:
        covered[y0:y1, x0:x1] = True
    assert covered.all()


def test_match_has_page_index_and_can_be_cropped():
    pages = [draw_disc_scene(size=(600, 400)), draw_disc_scene((300, 200, 340, 240), size=(600, 400))]
    (match,) = build_reasoner(RedAttentionBackend()).find(pages, "disc")
    assert (match.place, match.span) == (1, None)
    assert json.loads(json.dumps(match.to_dict()))["box"] == list(match.box)
    assert vabs_fast.crop(pages, match.box, match.place).tobytes() == pages[1].crop(match.box).tobytes()
    for box, page_index in [(match.box, 2), (match.box, "1"), ((0, 0, 601, 10), 0)]:
        with pytest.raises(InputError):
            vabs_fast.crop(pages, box, page_index)


@pytest.mark.parametrize("size", [(1, 1), (3, 700), (40, 30)])
def test_tiny_picture_is_searched(size):
    matches = build_reasoner(RedAttentionBackend()).find(draw_disc_scene((0, 0, *size), size=size), "disc")
    assert all(
        0 <= x0 < x1 <= size[0] and 0 <= y0 < y1 <= size[1] for x0, y0, x1, y1 in (m.box for m in matches)
    )


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
def test_tiny_checkpoint_gives_boxes_inside_picture(loaded, family, monkeypatch):
    # Random weights give arbitrary scores, so the scale accepts any score.
    reasoner = build_reasoner(loaded(family).backend, Profile(((0, 0),), Scale(-99, -50)))
    monkeypatch.setattr("vabs_fast.pipelines.detection.search._MAX_VERIFICATIONS", 4)
    monkeypatch.setattr("vabs_fast.pipelines.detection.detector._MAX_GROUNDING_TOKENS", 4)
    matches = reasoner.find(photo(300, 200), "van", config=vabs_fast.Config(depth=0, detector="none"))
    assert matches
    assert all(0 <= x0 < x1 <= 300 and 0 <= y0 < y1 <= 200 for x0, y0, x1, y1 in (m.box for m in matches))
