"""The example in docs/guides/puzzles.md, as it stands there."""

import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support.puzzle_eyes import Eyes
from tests.support.scenes import photo
from vabs_fast import Reasoner, trace_page

PAGE = (Path(__file__).parents[2] / "docs/guides/puzzles.md").read_text("utf-8")
EXAMPLE = re.findall(r"```python\n(.*?)```", PAGE, re.S)[-1]


@pytest.mark.parametrize("degrees", [0, 90, 180])
def test_the_documented_task_turns_a_photo_upright(degrees, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    upright = photo(60, 40)
    upright.rotate(-degrees, expand=True).save("photo.jpg", "PNG")
    model = Eyes(lambda view, text: 5 * ("way up" in text and np.array_equal(view.to_pil(), upright)))
    exec(EXAMPLE, names := {"reasoner": Reasoner(model)})
    assert (names["result"].solution, Image.open("upright.jpg").size) == (degrees, upright.size)
    assert trace_page(names["result"], "photo.jpg").count("data:image/jpeg") == 2 + 4


def test_it_runs_on_a_model_with_each_view_encoded_once(loaded, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photo(60, 40).save("photo.jpg")
    exec(EXAMPLE, names := {"reasoner": loaded("smolvlm")})
    assert (names["result"].stats.views, names["result"].stats.scores) == (4, 8)
