"""The default mode on SmolVLM-256M, a model that no code knows."""

from pathlib import Path

import pytest
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.utils import cached_file

import vabs_fast
from tests.support.stop_sign import holds_the_sign, stop_sign_scene
from vabs_fast.ops.precision import Precision

# The other tests of this model run on the same pytest-xdist worker, so that it is calibrated once.
pytestmark = pytest.mark.xdist_group("small model")

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def test_the_same_views_are_seen_by_name_from_a_directory_and_as_a_loaded_pair():
    directory = Path(cached_file(MODEL, "config.json")).parent
    pair = AutoModelForImageTextToText.from_pretrained(MODEL), AutoProcessor.from_pretrained(MODEL)
    runs = []
    for source in (MODEL, directory, pair):
        reasoner = vabs_fast.load(source, device="cpu", dtype=Precision.choose("cpu", None).name)
        result = reasoner.ask(stop_sign_scene(), "What color is the stop sign?", options=["blue", "red"])
        assert (result.answer, holds_the_sign(result.boxes["stop sign"])) == ("red", True)
        runs.append((result.stats.views, [(node.path, node.state) for node in result.trace]))
    assert runs == [runs[0]] * 3
