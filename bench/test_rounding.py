"""The error of each dtype's scores against float32, on real weights."""

import numpy as np
import pytest

import vabs_fast
from vabs_fast.models.loader import CPU_MODEL
from vabs_fast.ops.precision import Precision
from vabs_fast.web.demo_scene import draw_scene

PROMPTS = [f"Is there a {noun} in this image? Answer Yes or No." for noun in ("boat", "house", "tree", "dog")]


def compute_scores(device, dtype):
    reasoner = vabs_fast.load(CPU_MODEL, device=device, dtype=dtype)
    scene, _ = draw_scene()
    crops = [scene.crop((x, y, x + 2000, y + 2000)) for x in (0, 2000, 4000) for y in (0, 2000)]
    return np.array([reasoner.score(crop, PROMPTS) for crop in crops])


@pytest.fixture(scope="module")
def exact(device):
    return compute_scores(device, "float32")


@pytest.mark.parametrize("dtype", ["int16", "mixed", "bfloat16", "int8"])
def test_rounding(device, exact, dtype):
    try:
        Precision.choose(device, dtype)
    except vabs_fast.InputError as error:
        pytest.skip(str(error))
    error = np.abs(compute_scores(device, dtype) - exact)
    print(f"\n{dtype}: log-odds move by {error.mean():.3f} on average and {error.max():.3f} at most")
    assert error.max() < exact.std() / (2 if dtype == "int8" else 4)  # int8 only has to rank crops.
