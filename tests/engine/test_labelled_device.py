"""Whole questions on a fake GPU, which detects tensors on the wrong device."""

import pytest
import torch

import vabs_fast
from tests.support.checkpoints import NATIVE_ARCHITECTURES
from tests.support.clips import panning, write_clip
from tests.support.labelled_device import LabelledDevice
from tests.support.scenes import photo
from tests.support.verdicts import script_verdicts
from vabs_fast import Config

IMAGE = photo(900, 600)
SHORT = Config(
    max_new_tokens=4, depth=2, beam_width=1, view_tokens=20, turn_tokens=8, min_calls=1, max_calls=1
)


def test_fake_gpu_rejects_mixed_devices(monkeypatch):
    with LabelledDevice(monkeypatch) as device:
        x = torch.ones(3, device="cuda") * 2
        assert (x.device.type, x.cpu().device.type, device.waits) == ("cuda", "cpu", 1)
        for invalid_call in (lambda: x + torch.ones(3), x.numpy, lambda: torch.ones(3)[x.long()]):
            with pytest.raises((RuntimeError, TypeError), match="device"):
                invalid_call()


@pytest.mark.parametrize(
    ("architecture", "mode", "medium"),
    [
        *((architecture, "auto", "image") for architecture in NATIVE_ARCHITECTURES),
        ("smolvlm", "direct", "image"),
        ("qwen3_vl", "search", "image"),
        ("qwen3_vl", "agent", "image"),
        ("qwen3_vl", "auto", "video"),
    ],
)
def test_a_question_gives_the_cpus_result(
    loaded, checkpoint, monkeypatch, tmp_path, architecture, mode, medium
):
    media = IMAGE if medium == "image" else write_clip(tmp_path / "a.mp4", panning(8), range(0, 1600, 200))

    # A GPU scores several crops at once, which changes the order of a search.
    monkeypatch.setattr("vabs_fast.scoring.crop_scorer.CropScorer.get_batch_size", lambda *_: 2)
    # Random weights never end a reply.
    monkeypatch.setattr("vabs_fast.pipelines.detection.detector._MAX_GROUNDING_TOKENS", 4)

    def ask(reasoner):
        script_verdicts(monkeypatch, reasoner, is_seen=True)
        result = reasoner.ask(media, "What colour is the van?", mode=mode, config=SHORT)
        return result.answer, result.boxes

    expected, directory = ask(loaded(architecture)), checkpoint(architecture)
    with LabelledDevice(monkeypatch) as device:
        reasoner = vabs_fast.load(directory, device="cuda", dtype="float32")
        assert reasoner.backend.device.type == "cuda"
        assert ask(reasoner) == expected
    # This device has no image kernels either, and still the picture is never copied back from it.
    assert device.bytes_read < 900 * 600 * 3
