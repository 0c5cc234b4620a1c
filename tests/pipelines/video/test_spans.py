"""`find` on video, against the times at which the discs were drawn."""

import random
from itertools import pairwise

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.clips import panning, write_clip
from tests.support.disc_clips import SIZE, Disc, DiscBackend, build_footage, build_visit, compute_colour_mask
from tests.support.scripted import build_reasoner, contains_centre
from vabs_fast import Config, InputError
from vabs_fast.evaluate.generators.visits import generate_visits
from vabs_fast.media import Video, open_video
from vabs_fast.pipelines.video import scan
from vabs_fast.pipelines.video.scan import VideoScan
from vabs_fast.utils.cancellation import ignore_progress


def find_spans(clip, target="red disc", model=None, **options):
    matches = build_reasoner(model or DiscBackend()).find(clip, target, **options)
    assert all(match.span[0] <= match.place <= match.span[1] for match in matches)
    return sorted(match.span for match in matches)


def assert_near(spans, expected, seconds=1):
    np.testing.assert_allclose(spans, expected, atol=seconds)


@pytest.mark.parametrize("pan", [0, 3])
@pytest.mark.parametrize("count", range(4))
def test_each_occurrence_gets_one_span(count, pan):
    rng = random.Random(f"{count}/{pan}")
    drawn = build_footage(
        [
            *generate_visits(Disc("blue"), 2, 40, SIZE, rng),
            *generate_visits(Disc("red"), count, 40, SIZE, rng),
        ],
        pan=pan,
    )
    clip = drawn.draw()
    assert_near(find_spans(clip), drawn.list_spans("red disc"))
    assert find_spans(clip, "green disc") == []


def test_repeated_static_picture_is_scored_once():
    model, clip = DiscBackend(), build_footage([build_visit("red", 5, 11), build_visit("red", 25, 31)]).draw()
    matches = build_reasoner(model).find(clip, "red disc")
    assert_near(sorted(match.span for match in matches), [(5, 11), (25, 31)], 0.5)
    assert all(
        contains_centre(match.box, (100, 40, 120, 60)) and match.box[2] - match.box[0] < 30
        for match in matches
    )
    assert [view.size[0] < 60 for view in sorted(model.views, key=lambda view: view.size)] == [True, False]


def test_static_object_is_one_span_despite_other_motion():
    model, clip = (
        DiscBackend(),
        build_footage([build_visit("red", 0, 40), build_visit("blue", 9, 30, x=5)._replace(speed=2)]).draw(),
    )
    assert (find_spans(clip, model=model), len(model.views)) == ([(0, 40)], 2)


def test_span_continues_when_one_of_two_instances_leaves():
    clip = build_footage([build_visit("red", 0, 15, x=20), build_visit("red", 8, 30, x=150)]).draw()
    assert_near(find_spans(clip), [(0, 30)])


def test_pause_between_occurrences_is_scored():
    """The blue disc makes the pause unlike any other picture."""
    clip = build_footage(
        [
            build_visit("red", 9, 11.2),
            build_visit("blue", 11.2, 12.8, x=20),
            build_visit("red", 12.8, 15, x=150),
        ]
    ).draw()
    assert_near(find_spans(clip), [(9, 11.2), (12.8, 15)], 0.5)


class FixedEvidenceBackend(DiscBackend):
    """Its evidence is `red` for a red disc, and `blue` for a blue one."""

    def __init__(self, red, blue):
        super().__init__()
        self.evidence_by_name = {"red disc": red, "blue disc": blue}

    def score(self, prompts, _):
        def get_evidence(view):
            return max(
                (v for name, v in self.evidence_by_name.items() if compute_colour_mask(view, name).any()),
                default=-2.0,
            )

        return torch.tensor([get_evidence(prompt.parts[0]) for prompt in prompts])


@pytest.mark.parametrize(
    ("red", "blue", "expected"),
    [
        pytest.param(
            9.0, 2.1, [(5, 10), (11.6, 16)], id="weak evidence beside strong evidence is a false positive"
        ),
        pytest.param(3.0, 2.1, [(5, 16), (25, 30)], id="weak evidence beside moderate evidence counts"),
        pytest.param(3.0, 1.6, [(5, 16)], id="near-threshold evidence only bridges a brief gap"),
        pytest.param(2.4, 2.1, [], id="weak evidence alone is no occurrence"),
    ],
)
def test_threshold_follows_maximum_evidence(red, blue, expected):
    visits = [
        build_visit("red", 5, 10),
        build_visit("blue", 10, 11.6),
        build_visit("red", 11.6, 16),
        build_visit("blue", 25, 30),
    ]
    assert_near(
        find_spans(build_footage(visits).draw(), model=FixedEvidenceBackend(red, blue)), expected, 0.5
    )


def test_find_and_ask_agree_on_weak_evidence():
    clip = build_footage([build_visit("red", 5, 10)]).draw()
    for red, is_found in ((2.4, False), (3.0, True)):
        reasoner = build_reasoner(FixedEvidenceBackend(red, -2.0))
        assert bool(reasoner.find(clip, "red disc")) == is_found
        assert bool(reasoner.ask(clip, "Is there a red disc?").boxes) == is_found


def test_strong_frame_evidence_needs_only_moderate_crop_evidence():
    class FullFrameBiasedBackend(DiscBackend):
        def score(self, prompts, _):
            return torch.tensor([4.5 if prompt.parts[0].size == SIZE else 2.4 for prompt in prompts])

    assert find_spans(build_footage([build_visit("red", 0, 40)]).draw(), model=FullFrameBiasedBackend()) == [
        (0, 40)
    ]


def test_distant_changes_get_separate_crops():
    """The red disc is too small to be seen in the whole frame."""
    small, large = build_visit("red", 10, 20, x=10, y=10, side=6), build_visit("blue", 10, 20, x=160, y=80)

    class LowResolutionBackend(DiscBackend):
        def score(self, prompts, _):
            return torch.tensor(
                [3.0 if compute_colour_mask(*each.parts).sum() > 20 else -2.0 for each in prompts]
            )

    assert_near(find_spans(build_footage([small, large]).draw(), model=LowResolutionBackend()), [(10, 20)])


def test_brief_events_in_one_hour_take_few_views():
    """One event is between two keyframes, and one ends on a keyframe."""
    others = [build_visit("blue", time, time + 4, x=time // 30) for time in (303, 1502)]
    drawn = build_footage(
        [build_visit("red", 1234.5, 1237.5), build_visit("red", 3007, 3010), *others], 3600, rate=2
    )
    assert_near(find_spans(drawn.draw(), model=(model := DiscBackend())), drawn.list_spans("red disc"))
    assert len(model.views) == 4


@pytest.mark.parametrize(("seconds", "duration"), [(40, 0.5), (40, 1), (320, 0.5)])
def test_brief_appearances_are_found_beside_other_motion(seconds, duration):
    starts = [0.75, 6.25, 13, 18.5, 28.75]
    visits = [
        build_visit("red", start, start + duration, x=30 * index, y=5) for index, start in enumerate(starts)
    ]
    moving = build_visit("blue", 0, 40, x=0, y=80)._replace(speed=4)
    assert_near(find_spans(build_footage([*visits, moving], seconds).draw()), [v[1:3] for v in visits], 0.5)


def test_brief_absence_splits_a_span():
    visits = [build_visit("red", 0, 0.75), build_visit("red", 1.25, 40)]
    assert_near(find_spans(build_footage(visits).draw()), [(0, 0.75), (1.25, 40)], 0.5)


def test_brief_shot_in_moving_footage_is_found(tmp_path):
    frames = [pixels[..., [0, 0, 0]] for pixels in panning(160, SIZE)]
    frames[43:45] = [np.full_like(frames[0], (255, 0, 0))] * 2
    assert_near(
        find_spans(write_clip(tmp_path / "a.mp4", frames, range(0, 40_000, 250))), [(10.75, 11.25)], 0.5
    )


def test_continuous_motion_gets_one_frame_per_step():
    video = open_video(build_footage([build_visit("blue", 0, 40, x=0, side=8)._replace(speed=4)]).draw())
    assert min(np.diff(VideoScan(video, None, ignore_progress).selected_times)) > 1.4


def test_brief_appearances_during_pan_add_one_frame_each():
    visits = [build_visit("red", start, start + 0.5) for start in (3.5, 16, 28.5)]
    plain, clip = (build_footage(each, pan=3).draw() for each in ([], visits))
    assert_near(find_spans(clip), [visit[1:3] for visit in visits], 0.5)
    counts = [
        len(VideoScan(open_video(each), None, ignore_progress).selected_times) for each in (plain, clip)
    ]
    assert counts[0] < counts[1] <= counts[0] + len(visits)


@pytest.mark.parametrize(("noise", "keyframe_interval"), [(0, 4), (6, 4), (0, 1)])
def test_brief_event_between_close_keyframes_is_found(noise, keyframe_interval, tmp_path, monkeypatch):
    """Only a clip without noise has packet sizes that rule a change out."""
    monkeypatch.setattr(scan, "_MAX_DENSE_SECONDS", 30)
    rng = np.random.default_rng(0)
    background = rng.integers(40, 200, (*SIZE[::-1], 1))
    frames = (
        (background + rng.integers(-noise, noise + 1, (80, *background.shape))).astype(np.uint8).repeat(3, 3)
    )
    frames[41, 40:60, 100:120] = (255, 0, 0)
    options = {"g": str(keyframe_interval), "preset": "ultrafast"}
    video = open_video(write_clip(tmp_path / "a.mp4", frames, range(0, 40_000, 500), **options))
    assert_near(find_spans(video), [(20.5, 21)], 0.5)
    if keyframe_interval > 1:
        assert (20, 22) not in (intervals := video.list_static_intervals())
        assert not intervals if noise else len(intervals) > 10


def test_static_intervals_are_sampled_only_at_keyframes():
    video = NoiseVideo(0, duration=320)
    video.list_static_intervals = lambda: list(pairwise(range(0, 321, 2)))
    VideoScan(video, None, ignore_progress)
    assert {round(timestamp, 3) for timestamp in video.decoded_times} == set(range(0, 321, 2))


def test_batches_bound_thumbnail_count_and_keep_selection(monkeypatch):
    monkeypatch.setattr(scan, "_MAX_DENSE_SECONDS", 30)
    monkeypatch.setattr("vabs_fast.pipelines.video.events._CHUNK_SIZE", 8)
    visits = [build_visit("red", 3.5, 4.5), build_visit("blue", 11, 25, x=0)._replace(speed=4)]
    video = open_video(build_footage(visits).draw())
    expected, counts = VideoScan(video, None, ignore_progress), []

    class CountingThumbnails(scan.Thumbnails):
        def load_thumbnails(self, *arguments):
            super().load_thumbnails(*arguments)
            counts.append(len(self._decoded))

    monkeypatch.setattr(scan, "Thumbnails", CountingThumbnails)
    monkeypatch.setattr(scan, "_BATCH_SIZE", 8)
    actual = VideoScan(video, None, ignore_progress)
    assert (actual.sample_times, actual.selected_times) == (expected.sample_times, expected.selected_times)
    assert max(counts) <= len(actual.sample_times) + 8 < 40


class NoiseVideo(Video):
    """A video in which `rows` rows change every second."""

    size = (8, 8)

    def __init__(self, rows, duration=3600):
        super().__init__("noise")
        self.rows, self.duration, self.decoded_times = rows, duration, []

    def list_keyframes(self):
        return list(range(0, self.duration, 2))

    def _decode_frame(self, seconds):
        self.decoded_times.append(seconds)
        pixels = np.zeros((8, 8, 3), np.uint8)
        pixels[: self.rows] = np.random.default_rng(int(seconds)).integers(256, size=(self.rows, 8, 1))
        return pixels

    def _release(self): ...


def test_constantly_changing_hour_is_sampled_uniformly():
    timestamps = VideoScan(video := NoiseVideo(8), None, ignore_progress).selected_times
    assert len(video.decoded_times) == 1801  # the keyframes and the end
    assert (len(timestamps), max(np.diff([0, *timestamps, 3600]))) == (
        256,
        16,
    )  # Each is moved to a keyframe.
    assert len(VideoScan(NoiseVideo(8), 20, ignore_progress).selected_times) == 20


def test_small_changes_do_not_raise_frame_limit(monkeypatch):
    # With the default, one of only eight rows would already saturate the novelty.
    monkeypatch.setattr("vabs_fast.pipelines.video.scan._MAX_NOVELTY", 0.5)
    assert len(VideoScan(NoiseVideo(1), None, ignore_progress).selected_times) == 112


def test_small_periodic_changes_do_not_exhaust_frame_limit():
    ticks = [build_visit("blue", time, time + 1, x=3 * time, y=0, side=5) for time in range(60)]
    clip = build_footage([*ticks, build_visit("red", 20.5, 23.5)], 60).draw()
    assert_near(find_spans(clip, config=Config(frames=4)), [(20.5, 23.5)])


def test_start_and_end_limit_search_and_keep_absolute_timestamps():
    clip = build_footage([build_visit("red", 5, 11), build_visit("red", 25, 31)]).draw()
    assert_near(find_spans(clip, start=15), [(25, 31)], 0.5)
    assert_near(find_spans(clip, start=8, end=28), [(8, 11), (25, 28)], 0.5)
    assert find_spans(clip, start=11, end=25) == []


@pytest.mark.parametrize(
    "interval",
    [{"start": 4}, {"start": 2, "end": 1}, {"end": 0}, {"start": -1}, {"end": "3"}, {"start": np.nan}],
)
def test_invalid_interval_is_rejected(interval):
    with pytest.raises(InputError, match=r"start|end"):
        find_spans(build_footage([], 4).draw(), **interval)


def test_interval_is_rejected_for_image():
    with pytest.raises(InputError, match="only to a video"):
        find_spans(Image.new("RGB", (9, 9)), end=3)


def test_animation_has_spans(tmp_path):
    frames = [Image.new("RGB", (60, 40), colour) for colour in ("grey", "red", "white")]
    frames[0].save(tmp_path / "a.gif", save_all=True, append_images=frames[1:], duration=[700, 300, 500])
    assert_near(find_spans(tmp_path / "a.gif"), [(0.7, 1)], 0.05)
