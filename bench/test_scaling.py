"""How the cost of a question changes with the image's size and with the questions asked before it."""

import psutil
import pytest

import vabs_fast
from tests.support import checkpoints, scenes
from vabs_fast.media import read_image
from vabs_fast.models.loader import CPU_MODEL
from vabs_fast.web.demo_scene import QUESTION, draw_scene


@pytest.fixture(scope="module")
def reasoner(device):
    warm = vabs_fast.load(CPU_MODEL, device=device)
    warm.ask(scenes.photo(64, 64), "Where is the van?", options=["a van", "a dog"])
    return warm


@pytest.mark.parametrize("mode", ["auto", "search"])
def test_follow_ups(reasoner, mode):
    picture = read_image(draw_scene()[0].resize((2250, 1500)))
    reasoner.clear_cache()
    first = reasoner.ask(picture, QUESTION, options=["256", "731", "408"], mode=mode)
    same = reasoner.ask(picture, "What is the color of the sailboat?", options=["red", "green"], mode=mode)
    other = reasoner.ask(picture, "What is the color of the house?", options=["red", "green"], mode=mode)
    old, new = ({n.state for n in r.trace if n.observer_evidence is not None} for r in (first, other))
    print(
        f"\n{mode}: first {first.stats.seconds:.2f} s; same target {same.stats.seconds:.2f} s, "
        f"{same.stats.views} views; another target {other.stats.views} views for {len(new - old)} new crops"
    )
    if mode == "search":
        assert same.stats.views == 0
        assert other.stats.views <= len(new - old)
    else:
        assert same.stats.views < first.stats.views


@pytest.mark.parametrize(("form", "size"), [("ours", (7680, 4320)), ("2K", (2048, 1152))])
def test_image_size(vabs_benchmark, benchmark, check_speedup, reasoner, form, size):
    benchmark.group = "search of a decoded 8K image"
    question = read_image(scenes.photo(2048, 1152).resize(size)), "Which? (A) red (B) white"
    options = {"targets": "van", "mode": "search", "depth": 3}
    vabs_benchmark.pedantic(reasoner.ask, question, options, rounds=1, warmup_rounds=0)
    check_speedup(benchmark, form == "ours", 1 / 1.3)  # The margin is for a shared machine's drift.


def test_memory_over_many_questions(device):
    """The model is tiny, so that this is quick. Its caches fill within the first 100 questions."""
    tiny, megabytes = vabs_fast.load(checkpoints.tiny("smolvlm"), device=device), {}
    for number in range(1, 401):
        image = scenes.photo(600, 400).resize((1500 + number, 1000))
        tiny.ask(image, f"Is it number {number}?", options=["yes", "no"], targets="van", depth=3)
        megabytes[number] = psutil.Process().memory_info().rss >> 20
    print("\nResident MB after so many questions:", {n: megabytes[n] for n in (100, 200, 300, 400)})
    assert megabytes[400] - megabytes[100] < 30  # Keeping each question's image would add 1,500.
