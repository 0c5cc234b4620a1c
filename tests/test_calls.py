"""What all the public calls share: their stages, time limits, threads and checks of their arguments."""

import asyncio
import threading

import numpy as np
import pytest
import torch

import vabs_fast
from tests.support.scenes import photo
from tests.support.scripted import AttentionBackend, build_reasoner
from vabs_fast import Config, InputError, TimedOut
from vabs_fast.engine.sampler import Sampler

IMAGE = np.zeros((1000, 1000, 3), np.uint8)
QUESTION = "What number is on the van?"


class BlockingBackend(AttentionBackend):
    """Its first forward pass waits to be released. It finds nothing, so a search would need many more."""

    def __init__(self):
        super().__init__({})
        self.started, self.released = threading.Event(), threading.Event()

    def score_with_attention(self, *arguments):
        self.started.set()
        assert self.released.wait(30)
        return super().score_with_attention(*arguments)


def test_stages_add_up_and_show_in_the_profiler():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        stats = build_reasoner(AttentionBackend({"van": (800, 100, 830, 130)})).ask(IMAGE, QUESTION).stats
    assert list(stats.stages) == ["decoding", "searching", "answering"]
    assert sum(stats.stages.values()) == pytest.approx(stats.seconds)
    assert {f"vabs::{stage}" for stage in stats.stages} <= {event.name for event in profile.events()}


def test_ask_many_gives_what_ask_gives_in_order(loaded):
    pairs = [(photo(64 + 8 * seed, 48, seed), f"Describe part {seed}.") for seed in range(4)]
    options = {"mode": "direct", "config": Config(max_new_tokens=4)}
    alone = [loaded("smolvlm").ask(*pair, **options) for pair in pairs]
    together = loaded("smolvlm").ask_many(pairs, **options)
    assert [(r.question, r.answer, r.image_size) for r in together] == [
        (r.question, r.answer, r.image_size) for r in alone
    ]
    assert loaded("smolvlm").ask_many([]) == []


def test_ask_many_raises_the_first_error_and_starts_no_more():
    model = AttentionBackend({})
    with pytest.raises(InputError, match=r"gone\.png"):
        build_reasoner(model).ask_many([("gone.png", QUESTION)] + [(IMAGE, QUESTION)] * 200, concurrency=1)
    assert len(model.asked) < 100


def test_a_timeout_ends_a_search_between_two_forward_passes(monkeypatch):
    model = AttentionBackend({})
    monkeypatch.setattr("vabs_fast.utils.profiling.time.perf_counter", lambda: len(model.batches))
    for call in (build_reasoner(model).ask, build_reasoner(model).find):
        model.batches.clear()
        with pytest.raises(TimedOut, match=r"1\.5 s"):
            call(IMAGE, QUESTION, timeout=1.5)
        assert len(model.batches) == 2


@pytest.mark.parametrize("family", ["smolvlm", "gemma3", "mllama"], ids=["fast", "generic", "unshared"])
def test_a_timeout_ends_an_answer_between_two_tokens(loaded, monkeypatch, family):
    reasoner, streamed = loaded(family), []
    monkeypatch.setattr("vabs_fast.utils.profiling.time.perf_counter", lambda: len(streamed))
    with pytest.raises(TimeoutError):
        reasoner.ask(photo(64, 48), "Describe it.", mode="direct", timeout=2, on_text=streamed.append)
    assert len(streamed) == 3


def test_a_timeout_ends_a_schemas_reply_on_the_generic_path(loaded, monkeypatch):
    reasoner = loaded("gemma3")
    schema, draws, accept = {"type": "string", "minLength": 900}, [], Sampler.accept
    monkeypatch.setattr(Sampler, "accept", lambda *arguments: draws.append(1) or accept(*arguments))
    monkeypatch.setattr("vabs_fast.utils.profiling.time.perf_counter", lambda: len(draws) >= 20)
    with pytest.raises(TimedOut):
        reasoner.ask(photo(64, 48), "Read it.", mode="direct", schema=schema, timeout=0.5)
    assert len(draws) < 25


@pytest.mark.parametrize("timeout", [None, 0.3], ids=["cancelled", "timed out"])
def test_an_abandoned_call_returns_at_once_and_stops_its_work(timeout):
    model = BlockingBackend()

    async def abandon():
        task = asyncio.create_task(build_reasoner(model).ask_async(IMAGE, QUESTION, timeout=timeout))
        await asyncio.to_thread(model.started.wait, 5)
        if timeout is None:
            task.cancel()
        with pytest.raises(TimedOut if timeout else asyncio.CancelledError):
            await task
        model.released.set()

    asyncio.run(abandon())  # This waits for the call's thread too.
    assert len(model.batches) <= 1
    assert not model.asked


def test_cache_bytes_may_be_written_as_a_float(checkpoint):
    engine = vabs_fast.load(
        checkpoint("smolvlm"), device="cpu", dtype="float32", cache_bytes=1e6
    ).backend.engine
    assert engine.cache.capacity == 1_000_000 // engine.token_bytes


def test_ask_async_gives_the_result():
    reasoner = build_reasoner(AttentionBackend({"van": (800, 100, 830, 130)}))
    assert asyncio.run(reasoner.ask_async(IMAGE, QUESTION, timeout=60)).answer == "4721"


@pytest.mark.parametrize(
    "invalid",
    [
        {"image": 5},
        {"image": None},
        {"question": 5},
        {"options": 5},
        {"options": {"a": 1, "b": 2}},
        {"options": iter("ab")},
        {"targets": 5},
        {"targets": [5]},
        {"context": ["a"]},
        {"mode": ["auto"]},
        {"beam_width": "3"},
        {"depth": 1.5},
        {"config": {"depth": 1}},
        {"boxes": [(0, 0, 1, 1)]},
        {"boxes": {"van": 5}},
        {"schema": "{}"},
        {"schema": {}, "options": ["a", "b"]},
        {"timeout": "5"},
        {"timeout": -1},
        {"progress": True},
        {"on_text": "print"},
        {"on_level": 1},
    ],
    ids=lambda invalid: "-".join(invalid),
)
def test_ask_refuses_a_wrong_type(invalid):
    with pytest.raises(InputError):
        build_reasoner(AttentionBackend({})).ask(**{"image": IMAGE, "question": QUESTION} | invalid)


@pytest.mark.parametrize(
    "call",
    [
        lambda reasoner: reasoner.find(IMAGE, ["van"]),
        lambda reasoner: reasoner.ask_many(5),
        lambda reasoner: reasoner.ask_many([IMAGE, QUESTION]),
        lambda reasoner: reasoner.ask_many([(IMAGE, QUESTION)], concurrency="2"),
        lambda reasoner: reasoner.score(IMAGE, 5),
        lambda reasoner: reasoner.solve(5, IMAGE),
        lambda _: vabs_fast.load(5),
        lambda _: vabs_fast.load(base_url=5),
        lambda _: vabs_fast.load(cache_bytes="1 GB"),
        lambda _: vabs_fast.load(cache_bytes=float("nan")),
        lambda _: vabs_fast.load(device=1.5),
        lambda _: vabs_fast.load(dtype=16),
        lambda _: vabs_fast.load(concurrency="8"),
        lambda _: vabs_fast.load(timeout=None),
    ],
)
def test_the_other_calls_refuse_a_wrong_type(call):
    with pytest.raises(InputError):
        call(build_reasoner(AttentionBackend({})))


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
def test_score_on_a_loaded_pair_matches_its_processor_unless_view_tokens_is_set(stock, family):
    reference, image, text = stock(family), photo(700, 500), "Is there a van? Answer Yes or No."
    reasoner = vabs_fast.load((reference.model, reference.processor))
    expected = pytest.approx([reference.score(image, text)], abs=1e-4)
    assert reasoner.score(image, text) == expected
    assert reasoner.score(image, text, config=Config(view_tokens=4)) != expected
