"""The timer, the models and the baselines that the timing cases share. Each is created on first use."""

import math
import os
import time
from functools import cached_property

from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import vabs_fast
from bench.openvino_peer import start_openvino
from bench.timing_inputs import DIRECTORY, get_photo, get_scene
from tests.support import checkpoints
from tests.support.oracle import Stock
from vabs_fast.evaluate.stock import select_stock_dtype
from vabs_fast.models.loader import CPU_MODEL
from vabs_fast.ops.precision import Precision
from vabs_fast.scoring.calibration.profile import Profile, Scale, save_profile

QUESTION = "What colour is the sailboat?"
OPTIONS = ["red", "white", "green"]
LETTERED_QUESTION = f"{QUESTION}\nA. red\nB. white\nC. green\nAnswer with the letter."
_MAX_RUNS, _REPEAT_SECONDS = 5, 1


def _get_cpu_seconds():
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


class Session:
    """A dry run has the tiny model in every case, skips OpenVINO, and measures the CPU time of one run."""

    def __init__(self, is_dry_run):
        self.is_dry_run = is_dry_run

    def measure_seconds(self, function, setup=lambda: None):
        """Return the minimum of up to `_MAX_RUNS` runs. None starts after `_REPEAT_SECONDS`."""
        get_time, run_count = (_get_cpu_seconds, 1) if self.is_dry_run else (time.perf_counter, _MAX_RUNS)
        durations = []
        while len(durations) < run_count and sum(durations) < _REPEAT_SECONDS:
            setup()
            start_time = get_time()
            function()
            durations.append(get_time() - start_time)
        return min(durations)

    @cached_property
    def tiny_model_name(self):
        for part in checkpoints.tiny("smolvlm"):
            part.save_pretrained(DIRECTORY / "tiny")
        backend = vabs_fast.load(DIRECTORY / "tiny", device="cpu").backend
        # Random weights fail calibration, which every load would then repeat.
        save_profile(Profile(tuple(backend.heads), Scale(0, 1)), backend)
        return str(DIRECTORY / "tiny")

    @cached_property
    def tiny_reasoner(self):
        return vabs_fast.load(self.tiny_model_name, device="cpu")

    @property
    def model_name(self):
        return self.tiny_model_name if self.is_dry_run else CPU_MODEL

    @cached_property
    def reasoner(self):
        reasoner = vabs_fast.load(self.model_name, device="cpu")
        # This also loads the OCR models.
        reasoner.ask(get_scene("0.1 MP"), "What does the sign say?", effort="low")
        return reasoner

    def load_stock_pair(self):
        dtype = select_stock_dtype(Precision.choose("cpu", None))
        model = AutoModelForImageTextToText.from_pretrained(self.model_name, dtype=dtype)
        return model, AutoProcessor.from_pretrained(self.model_name)

    @cached_property
    def accelerated_pair(self):
        return vabs_fast.accelerate(*self.load_stock_pair())

    @cached_property
    def stock_call_seconds(self):
        """The time of one warm forward pass of stock transformers on one tile."""
        scorer = Stock(*self.load_stock_pair(), do_image_splitting=False, size={"longest_edge": 512})
        image = Image.open(get_photo("0.1 MP"))
        return min(self.measure_seconds(lambda: scorer.score(image, QUESTION)) for _ in range(3))

    @cached_property
    def openvino_seconds(self):
        """The times of one answer of one token, from process start ("cold") and once more ("warm")."""
        if self.is_dry_run:
            return {"cold": math.nan, "warm": math.nan}
        arguments, start_time = (get_scene("3 MP"), LETTERED_QUESTION, 1), time.perf_counter()
        with start_openvino() as generate:
            generate(*arguments)
            cold_seconds = time.perf_counter() - start_time
            return {"cold": cold_seconds, "warm": self.measure_seconds(lambda: generate(*arguments))}
