"""The latency of a small request beside a large one, and the throughput of concurrent replies."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import pytest

from tests.support import scenes
from vabs_fast.backends.base import Prompt, SamplingParams, View
from vabs_fast.engine.scheduler import DecoderStep, EncoderStep
from vabs_fast.utils.cancellation import register_interrupt_check

TOKENS = 48
SEEDS = count()


@pytest.mark.parametrize("form", ["ours", "beside 32 images"])
def test_a_small_request(benchmark, reasoner, device, form):
    """It is one view and a reply of up to eight tokens. The large request is repeated meanwhile."""
    benchmark.group = "a small request, alone"
    reasoner.clear_cache()
    started, finished = threading.Event(), threading.Event()

    def run_small_request(image):
        return reasoner.backend.generate([Prompt((View.of(image), "What is this?"))], [SamplingParams(8)])

    def repeat_large_request(images):
        views = tuple(map(View.of, images))
        while not finished.is_set():
            reasoner.clear_cache()
            started.set()
            reasoner.backend.generate([Prompt((*views, "Compare these."))], [SamplingParams(1)])

    with ThreadPoolExecutor(1) as pool:
        if form != "ours":
            other = pool.submit(
                repeat_large_request, [scenes.photo(1024, 768, next(SEEDS)) for _ in range(32)]
            )
            assert started.wait(60), other.exception()
        try:
            benchmark.pedantic(
                run_small_request,
                setup=lambda: ((scenes.photo(1024, 768, next(SEEDS)),), {}),
                rounds=10 if device.type == "cuda" else 4,
                warmup_rounds=3 if device.type == "cuda" else 1,
            )
        finally:
            finished.set()
    assert form == "ours" or other.exception() is None


@pytest.mark.parametrize("stage", ["vision encoder", "prefill"])
def test_a_score_that_arrives_as_a_large_step_starts(reasoner, monkeypatch, stage):
    """This is the worst case: the large request has been alone, so its step has the single-caller budget."""
    backend, has_started, is_finished = reasoner.backend, threading.Event(), threading.Event()
    step_type, run_step = (
        (EncoderStep if stage == "vision encoder" else DecoderStep),
        backend.engine.runner.run,
    )

    def time_score():
        image, start = scenes.photo(1024, 768, next(SEEDS)), time.perf_counter()
        reasoner.score(image, "Is there a dog in this image? Answer Yes or No.")
        return time.perf_counter() - start

    def signal_and_run_step(step):
        if isinstance(step, step_type):
            has_started.set()
        return run_step(step)

    def raise_if_finished():
        if is_finished.is_set():
            raise TimeoutError

    def run_large_request():
        views = tuple(View.of(scenes.photo(1024, 768, next(SEEDS))) for _ in range(32))
        with suppress(TimeoutError), register_interrupt_check(raise_if_finished):
            backend.generate([Prompt((*views, "Compare these."))], [SamplingParams(1)])

    alone = min(time_score() for _ in range(2))
    monkeypatch.setattr(backend.engine.runner, "run", signal_and_run_step)
    with ThreadPoolExecutor(1) as pool:
        large_request = pool.submit(run_large_request)
        try:
            assert has_started.wait(600), large_request.exception()
            shared = time_score()
        finally:
            is_finished.set()
    print(f"\nduring the {stage}: {shared:.2f} s, and {alone:.2f} s alone: {shared / alone:.2f}x")
    assert shared < 2.5 * alone


@pytest.mark.parametrize("form", ["ours", "no speculation"])
def test_a_reply_that_repeats_an_earlier_draft(benchmark, reasoner, monkeypatch, form):
    benchmark.group = f"a reply of up to {TOKENS} tokens that is among its predictions"
    backend, scheduler = reasoner.backend, reasoner.backend.engine._loop._scheduler
    prompt = Prompt((View.of(scenes.photo(640, 480)), "Describe this at length."))
    (earlier,) = backend.generate([prompt], [SamplingParams(TOKENS)])
    if form != "ours":
        monkeypatch.setattr(scheduler, "_budget", scheduler._budget._replace(draft_tokens=0))
    params = SamplingParams(TOKENS, predictions=(earlier.text,))
    benchmark.pedantic(backend.generate, ([prompt], [params]), rounds=3)


@pytest.mark.parametrize("form", ["ours", "one after another"])
def test_eight_replies(benchmark, reasoner, form):
    """Each user's prompt is already cached, so this times decoding alone."""
    benchmark.group = f"8 users' replies of up to {TOKENS} tokens, at once"
    prompts = [
        Prompt((View.of(scenes.photo(640, 480, next(SEEDS))), "Describe this at length.")) for _ in range(8)
    ]

    def generate_reply(prompt):
        return reasoner.backend.generate([prompt], [SamplingParams(TOKENS)])[0]

    reasoner.backend.generate(prompts, [SamplingParams(3)] * 8)
    with ThreadPoolExecutor(8 if form == "ours" else 1) as users:
        generations = benchmark.pedantic(lambda: list(users.map(generate_reply, prompts)))
    assert sum(len(generation.token_ids) for generation in generations) > 8 * TOKENS / 2
