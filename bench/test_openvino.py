"""Direct inference beside OpenVINO with int8 weights and its default settings, which were its fastest.

Both read the same JPEG, tile it as the model's processor does, and write as many tokens. The models are
warm and the caches are cold.
"""

import pytest

import vabs_fast
from bench import openvino_peer
from vabs_fast.models.loader import CPU_MODEL
from vabs_fast.web.demo_scene import draw_scene

QUESTION, TOKENS = "Describe this image in detail.", 8


@pytest.fixture(scope="module")
def jpeg(tmp_path_factory):
    path = tmp_path_factory.mktemp("direct") / "scene.jpg"
    draw_scene()[0].resize((2250, 1500)).save(path, quality=92)
    return path


@pytest.mark.parametrize("form", ["ours", "openvino"])
def test_direct_inference(vabs_benchmark, benchmark, check_speedup, precision, jpeg, form):
    if precision.device.type != "cpu" or not openvino_peer.MODEL.is_dir():
        pytest.skip("needs a CPU run, and the environment that `make bench` builds")
    benchmark.group = f"direct inference, {precision.name}"
    if form == "ours":
        reasoner = vabs_fast.load(CPU_MODEL, device="cpu", dtype=precision.name)
        options = {"mode": "direct", "config": vabs_fast.Config(max_new_tokens=TOKENS)}
        result = vabs_benchmark.pedantic(reasoner.ask, (jpeg, QUESTION), options, rounds=3)
        answer, tokens = result.answer, result.answer_tokens
    else:
        with openvino_peer.start_openvino() as generate:
            answer, tokens = benchmark.pedantic(generate, (jpeg, QUESTION, TOKENS), rounds=3, warmup_rounds=1)
    print(f"\n{form}: {answer.strip()}")
    assert tokens == TOKENS
    if precision.name not in ("float32", "bfloat16", "int16"):  # These are more precise than the baseline.
        check_speedup(benchmark, form == "ours")
