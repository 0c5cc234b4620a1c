import socket
from itertools import islice
from pathlib import Path

import pytest

from tests.support.detectors import save_detector
from tests.support.sudoku_reader import GIVENS
from vabs_fast.backends.local import LocalBackend
from vabs_fast.detectors.registry import DEFAULT_DETECTOR
from vabs_fast.evaluate.generators.seeds import Seeds
from vabs_fast.models.loader import CPU_MODEL, CUDA_MODEL
from vabs_fast.scoring.calibration.profile import Profile, Scale, save_profile

MODEL_NAMES = (
    CPU_MODEL,
    CUDA_MODEL,
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "Qwen/Qwen3-VL-8B-Instruct",
    "Qwen/Qwen2.5-VL-7B-Instruct",
    "OpenGVLab/InternVL3-8B-hf",
    "ChaoyangWang/AdaTooler-V-7B",
)
# Every score of random weights is a Yes on these scales, so each search finds something.
PROFILE = Profile(((0, 0),), Scale(-40, -20), Scale(-40, -20))
MAX_TOKENS = 16  # Random weights seldom end a turn.
PATCHED_CONSTANTS = {
    "vabs_fast.evaluate.calibrating.MIN_POLICY_QUESTION_COUNT": 2,
    "vabs_fast.evaluate.generators.events.SECONDS": 8,
    "vabs_fast.evaluate.generators.needles.SIZES": [(900, 600)],
    "vabs_fast.scoring.calibration.fit.TRAINING_SCENE_COUNT": 2,
    "vabs_fast.scoring.calibration.fit.VALIDATION_SCENE_COUNT": 2,
    "vabs_fast.scoring.calibration.fit._MIN_HIT_RATE": 0,  # Random weights pass no check of a calibration.
    "huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY": True,  # TRL's trainers send it.
}


@pytest.fixture(scope="session")
def detector_checkpoint(tmp_path_factory):
    return save_detector("OwlViT", tmp_path_factory.mktemp("detector"))


@pytest.fixture
def workspace(checkpoint, detector_checkpoint, loaded, tmp_path, monkeypatch):
    """Run in an empty directory, where each hub name is a path to a tiny checkpoint, and on loopback only."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    targets = dict.fromkeys(MODEL_NAMES, checkpoint("smolvlm")) | {DEFAULT_DETECTOR: detector_checkpoint}
    for name, target in targets.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(target)
    monkeypatch.setattr("vabs_fast.detectors.registry._detectors", {})
    save_profile(PROFILE, loaded("smolvlm").backend)

    generate, iterate_seeds, getaddrinfo = LocalBackend.generate, Seeds.iter_items, socket.getaddrinfo

    def generate_short_replies(backend, prompts, sampling_params):
        limited = [each._replace(max_tokens=min(each.max_tokens, MAX_TOKENS)) for each in sampling_params]
        return generate(backend, prompts, limited)

    def resolve_loopback(host, *arguments, **options):
        if host != "127.0.0.1":
            pytest.fail(f"the example connects to {host}: give it a stand-in")
        return getaddrinfo(host, *arguments, **options)

    monkeypatch.setattr(LocalBackend, "generate", generate_short_replies)
    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
    # Each generated benchmark has one item, whatever its count.
    monkeypatch.setattr(Seeds, "iter_items", lambda seeds: islice(iterate_seeds(seeds), 1))
    for name, value in PATCHED_CONSTANTS.items():
        monkeypatch.setattr(name, value)
    # Random weights cannot read digits.
    digits = list(map(int, GIVENS))
    monkeypatch.setattr("vabs_fast.puzzles.sudoku.task.read_givens", lambda board, _: (board, digits))
