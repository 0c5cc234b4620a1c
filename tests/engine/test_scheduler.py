"""Concurrent callers of one model: fairness and fault isolation."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import vabs_fast
from tests.support.concurrency import TIMEOUT, run_concurrently
from tests.support.scenes import photo
from vabs_fast import Config, InputError
from vabs_fast.backends.base import Prompt, SamplingParams, View, generate_one
from vabs_fast.engine.engine import get_step_budget
from vabs_fast.engine.scheduler import DecoderStep, EncoderStep, StepBudget
from vabs_fast.media import read_image
from vabs_fast.media.picture import LazyPicture, PixelCache
from vabs_fast.scoring.prompts import get_scoring_rule


def build_image_prompt(seed, text="What?", views=1):
    return Prompt((*(View.of(photo(120, 90, seed + n)) for n in range(views)), text))


def generate_text(backend, prompt, max_tokens, on_text=None):
    return generate_one(backend, prompt, SamplingParams(max_tokens, on_text=on_text)).text


def get_scheduler(reasoner):
    return reasoner.backend.engine._loop._scheduler


def record_steps(monkeypatch, reasoner):
    runner, steps = reasoner.backend.engine.runner, []
    run = runner.run
    monkeypatch.setattr(runner, "run", lambda step: steps.append(step) or run(step))
    return steps


@pytest.mark.parametrize("architecture", ["smolvlm", "qwen3_vl", "qwen2_5_vl"])
@pytest.mark.parametrize("chunk", [1, 7])
def test_a_prefill_in_chunks_gives_the_same_scores_and_maps(loaded, monkeypatch, architecture, chunk, device):
    prompts = [Prompt((View.of(photo(333, 217), "native"), text)) for text in ("A red van?", "A red dog?")]
    call = prompts, [" red van", ""], [(0, 1), (2, 3)], get_scoring_rule(Config())
    expected = loaded(architecture, device).backend.score_with_attention(*call)
    reasoner = loaded(architecture, device)
    monkeypatch.setattr(get_scheduler(reasoner), "_budget", StepBudget(chunk, chunk, chunk, 1, 1, 1 << 20))
    steps = record_steps(monkeypatch, reasoner)
    torch.testing.assert_close(reasoner.backend.score_with_attention(*call), expected, atol=1e-4, rtol=1e-3)
    assert len(steps) > 8


def test_callers_share_encoder_and_decoder_steps_and_are_charged_separately(loaded, monkeypatch):
    def ask(reasoner, seed):
        config = Config(max_new_tokens=12)
        return reasoner.ask(photo(60, 40, seed), "What?", mode="direct", config=config)

    sequential = [ask(loaded("qwen3_vl"), seed) for seed in range(4)]
    reasoner = loaded("qwen3_vl")
    steps = record_steps(monkeypatch, reasoner)
    results = run_concurrently(monkeypatch, reasoner, *(lambda n=n: ask(reasoner, n) for n in range(4)))
    assert len(steps) < 12 + 8
    assert max(len(set(step.owners.values())) for step in steps if isinstance(step, EncoderStep)) > 1
    for one, other in zip(sequential, (future.result() for future in results), strict=True):
        assert (one.answer, one.stats.views) == (other.answer, other.stats.views)
        assert one.stats.tokens == pytest.approx(
            other.stats.tokens, abs=10
        )  # One call is charged for the shared prefix.


def test_a_short_reply_finishes_early_in_a_large_request(loaded, monkeypatch):
    reasoner = loaded("qwen3_vl")
    large = Prompt(tuple(View.of(photo(400, 400, seed)) for seed in range(32)))
    monkeypatch.setattr(
        get_scheduler(reasoner), "_budget", get_scheduler(reasoner)._budget._replace(draft_tokens=0)
    )
    steps = record_steps(monkeypatch, reasoner)
    backend = reasoner.backend
    for future in run_concurrently(
        monkeypatch,
        reasoner,
        lambda: generate_text(backend, large, 1),
        lambda: generate_text(backend, build_image_prompt(99), 20),
    ):
        future.result()
    short = [
        index
        for index, step in enumerate(steps)
        if isinstance(step, DecoderStep) and any(len(sequence) < 500 for sequence in step.owners)
    ]
    assert len(short) >= 20
    # The large request has dozens of steps, and gets only a few of them before the reply is finished.
    assert short[-1] - len(short) < (len(steps) - len(short)) / 3


@pytest.mark.parametrize("earlier_score_count", [0, 3])
def test_a_score_runs_ahead_of_a_large_request_whatever_its_thread_ran_before(
    loaded, monkeypatch, earlier_score_count
):
    reasoner = loaded("qwen3_vl")
    backend, loop = reasoner.backend, reasoner.backend.engine._loop
    for seed in range(earlier_score_count):
        backend.score_choices([build_image_prompt(seed, "?" * 300)], "AB")
    earlier_virtual_time = getattr(loop._thread_state, "virtual_time", 0)

    def score_with_earlier_virtual_time():
        loop._thread_state.virtual_time = earlier_virtual_time
        backend.score_choices([build_image_prompt(99)], "AB")

    large = Prompt(tuple(View.of(photo(400, 400, seed)) for seed in range(8)))
    steps = record_steps(monkeypatch, reasoner)
    jobs = lambda: generate_text(backend, large, 1), score_with_earlier_virtual_time
    for future in run_concurrently(monkeypatch, reasoner, *jobs):
        future.result()
    assert isinstance(steps[1], DecoderStep)  # The score's view is encoded in the first step.
    assert [len(sequence.views) for sequence in steps[1].owners] == [1]


@pytest.mark.parametrize("tokens", [90, 150, 10_000])
def test_concurrent_replies_equal_sequential_replies_for_any_cache_size(
    loaded, checkpoint, monkeypatch, tokens
):
    def generate_pair(backend, n):
        generations = backend.generate(
            [build_image_prompt(n % 3, "Why?" * n)] * 2,
            [SamplingParams(30), SamplingParams(9, temperature=1, seed=n)],
        )
        return [generation.token_ids for generation in generations]

    sequential = [generate_pair(loaded("qwen3_vl").backend, n) for n in range(6)]
    limit = tokens * loaded("qwen3_vl").backend.engine.token_bytes
    reasoner = vabs_fast.load(checkpoint("qwen3_vl"), device="cpu", dtype="float32", cache_bytes=limit)
    results = run_concurrently(
        monkeypatch, reasoner, *(lambda n=n: generate_pair(reasoner.backend, n) for n in range(6))
    )
    assert [future.result() for future in results] == sequential
    assert reasoner.backend.engine.cache.pinned_count == 0


def test_reply_that_exceeds_the_cache_is_an_error(loaded, checkpoint):
    limit = 60 * loaded("smolvlm").backend.engine.token_bytes
    backend = vabs_fast.load(checkpoint("smolvlm"), device="cpu", dtype="float32", cache_bytes=limit).backend
    with pytest.raises(InputError, match="raise cache_bytes"):
        backend.generate([build_image_prompt(0)], [SamplingParams(200, pattern="[ab]{150}c")])


@pytest.mark.parametrize("fault", ["forward", "callback", "file"])
def test_failed_request_does_not_affect_others(loaded, monkeypatch, fault):
    expected = generate_text(loaded("smolvlm").backend, build_image_prompt(1), 12)
    reasoner = loaded("smolvlm")
    backend, decoder = reasoner.backend, reasoner.backend.engine.runner.decoder
    (failing_token,), forward = backend.engine.tokenizer.encode("~"), decoder.forward

    def fail(*_):
        raise RuntimeError(fault)

    def forward_or_fail(batch):
        if failing_token in batch.ids:
            decoder._pool[:, :, batch.writes] = float("nan")
            fail()
        return forward(batch)

    monkeypatch.setattr(decoder, "forward", forward_or_fail)
    unreadable = LazyPicture((50, 50), b"bad", fail, PixelCache())
    jobs = {
        "forward": lambda: generate_text(backend, build_image_prompt(1, "~"), 12),
        "callback": lambda: generate_text(backend, build_image_prompt(1), 12, on_text=fail),
        # The first view is extracted before the others start, and the second fails while they run.
        "file": lambda: [
            generate_text(backend, build_image_prompt(1), 2),
            generate_text(backend, Prompt((View.of(unreadable),)), 2),
        ],
    }
    bad, good = run_concurrently(
        monkeypatch, reasoner, jobs[fault], lambda: generate_text(backend, build_image_prompt(1), 12)
    )
    assert str(bad.exception()) == fault
    assert good.result() == expected
    assert backend.engine.cache.pinned_count == 0


def test_keyboard_interrupt_does_not_affect_other_threads(loaded, monkeypatch):
    expected = generate_text(loaded("smolvlm").backend, build_image_prompt(1), 12)
    reasoner = loaded("smolvlm")
    backend, decoder = reasoner.backend, reasoner.backend.engine.runner.decoder
    forward, interrupted = decoder.forward, threading.Event()

    def interrupt_once(batch):
        if not interrupted.is_set():
            interrupted.set()
            decoder._pool[:, :, batch.writes] = float("nan")  # Its slots already count as filled.
            raise KeyboardInterrupt
        return forward(batch)

    monkeypatch.setattr(decoder, "forward", interrupt_once)
    futures = run_concurrently(
        monkeypatch, reasoner, *[lambda: generate_text(backend, build_image_prompt(1), 12)] * 3
    )
    assert [type(each.exception()) for each in futures if each.exception()] == [KeyboardInterrupt]
    assert [each.result() for each in futures if not each.exception()] == [expected] * 2
    assert (generate_text(backend, build_image_prompt(1), 12), backend.engine.cache.pinned_count) == (
        expected,
        0,
    )


@pytest.mark.parametrize("stalled_in", ["file", "callback"])
def test_stalled_caller_does_not_block_others(loaded, stalled_in):
    backend, stalled, resume = loaded("smolvlm").backend, threading.Event(), threading.Event()

    def stall(*_):
        stalled.set()
        assert resume.wait(TIMEOUT)
        return read_image(photo(50, 50)).pixels

    slow = Prompt((View.of(LazyPicture((50, 50), b"slow", stall, PixelCache())),))
    arguments = (slow, 3) if stalled_in == "file" else (build_image_prompt(0), 3, stall)
    with ThreadPoolExecutor(2) as pool:
        waiting = pool.submit(generate_text, backend, *arguments)
        assert stalled.wait(TIMEOUT)
        try:
            assert pool.submit(generate_text, backend, build_image_prompt(1), 5).result(TIMEOUT)
        finally:
            resume.set()
        assert waiting.result(TIMEOUT)


def test_timeout_stops_a_long_prefill_between_chunks(loaded, monkeypatch):
    reasoner = loaded("qwen3_vl")
    steps = record_steps(monkeypatch, reasoner)
    monkeypatch.setattr("vabs_fast.utils.profiling.time", SimpleNamespace(perf_counter=lambda: len(steps)))
    with pytest.raises(TimeoutError):
        reasoner.ask(
            [photo(400, 400, n) for n in range(16)], "Which? (A) red (B) blue", mode="direct", timeout=2
        )
    assert len(steps) == 3
    assert reasoner.backend.engine.cache.pinned_count == 0


def test_clearing_the_cache_does_not_affect_a_running_generation(loaded):
    expected = generate_text(loaded("smolvlm").backend, build_image_prompt(0), 12)
    backend = loaded("smolvlm").backend
    assert (
        generate_text(backend, build_image_prompt(0), 12, on_text=lambda _: backend.clear_cache()) == expected
    )


def test_blank_tiles_are_encoded_once(loaded, stock, monkeypatch):
    page = np.full((192, 192, 3), 255, np.uint8)
    page[10:30, 10:30] = 0
    reasoner, tiles = loaded("smolvlm"), []
    monkeypatch.setattr(
        get_scheduler(reasoner), "_budget", StepBudget(64, 64, 64, 1, 1, 1 << 20)
    )  # A step is a tile.
    architecture = reasoner.backend.engine.architecture
    monkeypatch.setattr(
        architecture,
        "encode_image",
        lambda x, size, run=architecture.encode_image: tiles.append(len(x)) or run(x, size),
    )
    scores = reasoner.score(page, "Red?", config=Config(view_tokens=1000))
    assert tiles == [1, 1, 1]  # They are the marked tile, one of the eight blank ones, and the overview.
    assert scores == pytest.approx([stock("smolvlm").score(read_image(page).to_pil(), "Red?")], abs=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_a_reply_under_a_schema_is_valid_json_with_a_probability_for_each_token(loaded, seed):
    fields = {"n": {"type": "integer", "minimum": 10, "maximum": 9999}, "kind": {"enum": ["van", "dog"]}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    params = SamplingParams(99, temperature=1, seed=seed, schema=json.dumps(schema))
    (generation,) = loaded("smolvlm").backend.generate([build_image_prompt(0)], [params])
    data = json.loads(generation.text)
    assert 10 <= data["n"] <= 9999
    assert data["kind"] in ("van", "dog")
    assert "".join(generation.tokens) == generation.text
    assert len(generation.logprobs) == len(generation.token_ids)
    assert min(generation.logprobs) < 0 == max(generation.logprobs)


def test_a_lone_prefill_on_a_cpu_is_chunked_so_that_a_new_caller_waits_briefly(loaded, monkeypatch):
    reasoner = loaded("smolvlm")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(get_scheduler(reasoner), "_budget", get_step_budget(torch.device("cpu")))
    steps = record_steps(monkeypatch, reasoner)
    reasoner.backend.score_choices([Prompt(("?" * 600,))], "AB")
    assert [step.plan.token_count for step in steps[:3]] == [192] * 3


def test_decoding_does_not_starve_a_prefill(loaded, monkeypatch):
    reasoner = loaded("smolvlm")
    backend, steps = reasoner.backend, record_steps(monkeypatch, reasoner)
    monkeypatch.setattr(get_scheduler(reasoner), "_budget", StepBudget(64, 64, 64, 64, 16, keys=100))
    replies = [SamplingParams(30, temperature=1, seed=seed) for seed in range(8)]
    jobs = (
        lambda: backend.generate([build_image_prompt(0)] * 8, replies),
        lambda: backend.score_choices([build_image_prompt(1, "?" * 300)], "AB"),
    )
    for future in run_concurrently(monkeypatch, reasoner, *jobs):
        future.result()
    decoder_steps = [step for step in steps if isinstance(step, DecoderStep)]
    last = max(n for n, step in enumerate(decoder_steps) if any(len(each) > 300 for each in step.owners))
    assert last < len(decoder_steps) / 2
