"""`auto` beside `direct`, on images whose sizes never repeat. Caches are cold.

Random weights recognize nothing, so the observer's scores are scripted after each real forward pass. That
gives the minimum and maximum cost of `auto`, and does not measure its accuracy.
"""

import io
from itertools import count

import pytest
import torch
from PIL import Image

from tests.support import scenes
from tests.support.verdicts import script_verdicts
from vabs_fast.media.jpeg_gpu import GPU_JPEG_VARIABLE
from vabs_fast.search.proposers.attention import GPU_PROPOSALS_VARIABLE

QUESTION, OPTIONS = "What colour is the van?", ["red", "white", "green", "blue"]
USERS = 16
OPT_IN_VARIABLES = {"with nvJPEG": GPU_JPEG_VARIABLE, "with GPU proposals": GPU_PROPOSALS_VARIABLE}
VERIFIED_FORMS = ["ours", *(OPT_IN_VARIABLES if torch.cuda.is_available() else ())]


@pytest.fixture(scope="module")
def new_jpegs(workload):
    """Each is within a tenth of the workload's size on each side, and has other pixels."""
    width, height = workload.image_size
    scene, numbers = scenes.photo(width * 12 // 10, height * 12 // 10), count()

    def encode(number):
        size = width * (900 + number * 37 % 201) // 1000, height * (900 + number * 53 % 199) // 1000
        file = io.BytesIO()
        scene.crop((0, 0, *size)).transpose(Image.Transpose(number % 2)).save(file, "JPEG", quality=92)
        return file.getvalue()

    return lambda jpeg_count: [encode(next(numbers)) for _ in range(jpeg_count)]


@pytest.fixture
def run_questions(vabs_benchmark, reasoner, workload, new_jpegs, monkeypatch):
    """Benchmark `question_count` concurrent questions, on new images in each round."""
    if not workload.qwen3_size:
        pytest.skip("test_questions.py measures the default on real weights")

    def run(form, question_count, rounds, warmup_rounds):
        script_verdicts(monkeypatch, reasoner, is_seen=form in VERIFIED_FORMS)
        if form in OPT_IN_VARIABLES:
            monkeypatch.setenv(OPT_IN_VARIABLES[form], "1")
        questions = []

        def replace_images():
            questions[:] = [(jpeg, QUESTION) for jpeg in new_jpegs(question_count)]

        options = {"options": OPTIONS, "mode": "direct" if form == "direct" else "auto", "concurrency": USERS}
        return vabs_benchmark.pedantic(
            reasoner.ask_many,
            [questions],
            options,
            setup=replace_images,
            rounds=rounds,
            warmup_rounds=warmup_rounds,
        )

    return run


@pytest.mark.parametrize("form", [*VERIFIED_FORMS, "direct", "ours when nothing verifies"])
def test_one_user(benchmark, run_questions, device, form):
    benchmark.group = "default, when its first crops verify"
    rounds = 10 if device.type == "cuda" else 1
    (result,) = run_questions(form, 1, rounds, warmup_rounds=rounds)
    assert list(result.boxes) == (["van"] if form in VERIFIED_FORMS else [])
    assert result.stats.tiles


@pytest.mark.parametrize("form", [*VERIFIED_FORMS, "direct"])
def test_many_users(benchmark, run_questions, device, form):
    question_count = 3 * USERS if device.type == "cuda" else USERS
    benchmark.group = f"{question_count} default questions, {USERS} at a time"
    results = run_questions(form, question_count, rounds=1, warmup_rounds=int(device.type == "cuda"))
    assert all(result.stats.tiles for result in results)
