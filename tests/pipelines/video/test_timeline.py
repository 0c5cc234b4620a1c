"""Search over time, with a fake backend that scores only colour."""

import numpy as np
import pytest
import torch

from tests.support.clips import write_clip
from vabs_fast import Config
from vabs_fast.media import open_video
from vabs_fast.media.ffmpeg import FfmpegVideo
from vabs_fast.pipelines.video.timeline import SampledFrames
from vabs_fast.reasoner import Reasoner
from vabs_fast.utils.profiling import Usage

REGIONS = {"top part": np.s_[:32], "bottom part": np.s_[32:]}


class ColourBackend:
    """The score is linear in the colour's intensity. A van is red, and a dog is blue."""

    device, supports_reply_prefix, box_scale = torch.device("cpu"), True, None

    def __init__(self):
        self.usage = Usage()

    def describe(self):
        return "colour"

    def get_resolution(self, view):
        return 64, 64

    def score(self, prompts, rule):
        return torch.tensor([self.score_view(*prompt.parts) for prompt in prompts])

    def score_view(self, view, text):
        part = next((part for name, part in REGIONS.items() if name in text), np.s_[:])
        pixels = np.asarray(view.to_pil(), float)[part]
        return float((pixels[..., 2 * ("dog" in text)] - pixels[..., 1]).max()) / 25 - 3

    def score_choices(self, prompts, choices):
        self.answer_prompt = prompts[0]
        return [[1.0, 0.0]]


def make_clip(path, seconds, redness, blueness=lambda time: 0, keyframes=10):
    """A frame a second, with a patch of colour low on the right."""
    frames = np.zeros((seconds, 32, 64, 3), np.uint8)
    for time, frame in enumerate(frames):
        frame[24:, 52:] = redness(time), 0, blueness(time)
    options = {"g": str(keyframes), "x264-params": "scenecut=0", "preset": "ultrafast"}
    return write_clip(path, frames, range(0, 1000 * seconds, 1000), **options)


def ask_video(model, clip, targets="van", **settings):
    return Reasoner(model).ask(
        clip, "Which? (A) x (B) y", targets=targets, mode="search", config=Config(**settings)
    )


@pytest.mark.parametrize("second", [0, 17, 38])
def test_brief_event_is_located_in_time_then_space(tmp_path, second):
    clip = make_clip(tmp_path / "a.mp4", 40, lambda time: 250 * (time == second))
    result = ask_video(model := ColourBackend(), clip, depth=2)
    assert int(result.found_in["van"]) == int(result.place) == second
    x0, y0, x1, y1 = result.boxes["van"]
    assert (x1 > 52, y1 > 24, x1 - x0 < 40, y1 - y0 < 20) == (True,) * 4
    assert model.answer_prompt.parts[0] == f"Frame at {result.place:.1f} s:"


def test_each_target_gets_own_frame_in_chronological_order(tmp_path):
    clip = make_clip(tmp_path / "a.mp4", 40, lambda time: 250 * (time == 30), lambda time: 250 * (time == 5))
    result = ask_video(model := ColourBackend(), clip, ["van", "dog"], depth=1)
    assert {name: int(time) for name, time in result.found_in.items()} == {"van": 30, "dog": 5}
    labels = [
        part for part in model.answer_prompt.parts if isinstance(part, str) and part.startswith("Frame")
    ]
    assert [int(float(label.split()[2])) for label in labels] == [5, 30]


@pytest.mark.parametrize("peak", [3, 101, 166, 298])
def test_sparse_scan_converges_on_best_frame(tmp_path, peak):
    clip = make_clip(tmp_path / "a.mp4", 300, lambda time: max(0, 250 - 12 * abs(time - peak)), keyframes=300)
    result = ask_video(ColourBackend(), clip, frames=16, depth=1)
    assert result.place == pytest.approx(peak + 0.5, abs=2)
    assert max(node.depth for node in result.trace) == 4


def test_scan_of_one_hour_decodes_mostly_keyframes(tmp_path, monkeypatch):
    clip = make_clip(tmp_path / "a.mp4", 3600, lambda time: 0, keyframes=100)
    decode, count = FfmpegVideo._decode, []
    monkeypatch.setattr(
        FfmpegVideo, "_decode", lambda self: (count.append(1) or frame for frame in decode(self))
    )
    frames = SampledFrames(open_video(clip), 32, None, ColourBackend().get_resolution)
    assert len(frames.views(frames.scan_spans)) == 16
    assert len(count) < 3 * 32
    assert np.ravel(frames.scan_spans) == pytest.approx(112_500 * (np.arange(32) + 0.5), abs=50_000)


@pytest.mark.parametrize(
    ("size", "montage_size"), [((128, 64), (64, 64)), ((64, 96), (86, 64)), ((16, 16), (16, 32))]
)
def test_montage_of_two_frames_is_nearly_square(tmp_path, size, montage_size):
    pixels = [np.full((*size[::-1], 3), value, np.uint8) for value in (0, 255)]
    frames = SampledFrames(
        open_video(write_clip(tmp_path / "a.mp4", pixels, [0, 1000])),
        None,
        None,
        ColourBackend().get_resolution,
    )
    (view,) = frames.views([(0, 1000)])
    assert (view.size, view.picture.pixels[0, 0, 0], view.picture.pixels[-1, -1, 0]) == (montage_size, 0, 255)


@pytest.mark.parametrize("mode", ["search", "auto", "direct"])
@pytest.mark.parametrize("frames", [1, 12])
def test_tiny_checkpoint_answers_about_short_clip(loaded, tmp_path, monkeypatch, mode, frames):
    monkeypatch.setattr("vabs_fast.pipelines.detection.detector._MAX_GROUNDING_TOKENS", 4)
    clip = make_clip(tmp_path / "a.mp4", frames, lambda time: 20 * time)
    result = loaded("smolvlm").ask(clip, "Which? (A) x (B) y", targets="van", mode=mode, depth=1)
    assert (result.answer in "xy", result.image_size, 0 <= result.place <= frames) == (True, (64, 32), True)
