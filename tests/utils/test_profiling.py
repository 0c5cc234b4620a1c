import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.scenes import photo
from vabs_fast import Config
from vabs_fast.utils import profiling
from vabs_fast.utils.profiling import Profiler, Usage, time_stage

SHORT_ANSWER = {"mode": "direct", "config": Config(max_new_tokens=3)}


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(profiling, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


def test_nested_time_counts_only_for_the_innermost_stage(clock):
    with Profiler(Usage()) as profiler:
        clock.now += 1
        profiler.start_stage("Searching")
        clock.now += 2
        with time_stage("ocr"):
            clock.now += 4
            with time_stage("file_decoding"):
                clock.now += 8
            profiler.start_stage("Answering")
            clock.now += 16
        stats = profiler.get_stats()
    assert stats.engine_stages == {"file_decoding": 9, "other": 2, "ocr": 20}
    assert stats.stages == {"decoding": 1, "searching": 14, "answering": 16}


def test_a_pause_applies_only_to_its_own_profiler(clock):
    with Profiler(Usage()) as outer:
        outer.start_stage("Running")
        with Profiler(Usage()) as inner:
            with inner.pause(), time_stage("prefill"):
                clock.now += 1
            clock.now += 2
            inner_stats = inner.get_stats()
        clock.now += 4
        assert outer.get_stats().engine_stages == {"prefill": 1, "file_decoding": 2, "other": 4}
    assert (inner_stats.seconds, inner_stats.engine_stages) == (2, {"file_decoding": 2})


def test_an_error_ends_its_stage_and_other_threads_are_not_timed(clock):
    @time_stage("ocr")
    def fail():
        clock.now += 1
        raise ValueError("unreadable")

    with Profiler(Usage()) as profiler, ThreadPoolExecutor(1) as pool:
        profiler.start_stage("Searching")
        with pytest.raises(ValueError, match="unreadable"):
            fail()
        assert pool.submit(fail).exception()
        assert profiler.get_stats().engine_stages == {"file_decoding": 0, "ocr": 1, "other": 1}


@given(st.lists(st.tuples(st.sampled_from(["prefill", "decode"]), st.integers(0, 9), st.integers(0, 9))))
def test_gpu_stages_get_the_time_of_their_asynchronous_kernels(steps):
    """Each step launches kernels and then works on the host. The simulated stream runs them in order."""
    clock = SimpleNamespace(now=0, idle_time=0)

    class Event:
        def __init__(self, enable_timing):
            self.time = max(clock.now, clock.idle_time)

        def query(self):
            return self.time <= clock.now

        def elapsed_time(self, end):
            assert end.query()
            return 1000 * (end.time - self.time)

    expected = {"prefill": 0, "decode": 0}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(profiling, "time", SimpleNamespace(perf_counter=lambda: clock.now))
        patch.setattr(torch.cuda, "Event", Event)
        patch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(record_event=lambda e: e))
        with Profiler(Usage(torch.device("cuda"))) as profiler:
            profiler.start_stage("Searching")
            for stage, device_seconds, host_seconds in steps:
                with time_stage(stage):
                    clock.idle_time = max(clock.now, clock.idle_time) + device_seconds
                clock.now += host_seconds
                expected[stage] += device_seconds
                assert sum(profiler.get_stats().engine_stages.values()) == clock.now
            clock.now = max(clock.now, clock.idle_time)
            seconds = profiler.get_stats().engine_stages
    assert {stage: seconds.get(stage, 0) for stage in expected} == expected


@pytest.mark.gpu
def test_timing_a_gpu_stage_does_not_synchronize():
    torch.cuda._sleep(1)
    with Profiler(Usage(torch.device("cuda"))) as profiler:
        profiler.start_stage("Searching")
        with time_stage("prefill"):
            torch.cuda._sleep(10**9)
        profiler.get_stats()
        assert not torch.cuda.current_stream().query()
        torch.cuda.synchronize()
        seconds = profiler.get_stats().engine_stages
    assert max(seconds, key=seconds.get) == "prefill"


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl", "gemma3", "mllama"])
def test_every_engine_reports_its_stages_and_tiles(loaded, stock, device, family):
    image = photo(200, 120)
    stats = loaded(family, device).ask(image, "Describe it.", **SHORT_ANSWER).stats
    expected = {"file_decoding", "preprocessing", "prefill", "decode", "other"}
    assert stats.engine_stages.keys() >= expected | (set() if family == "mllama" else {"vision_encoder"})
    assert sum(stats.engine_stages.values()) == pytest.approx(stats.seconds, rel=0.05)
    pixels = stock(family).processor.image_processor([[image]], return_tensors="pt")["pixel_values"]
    assert (stats.views, stats.tiles) == (1, 1 if family == "qwen3_vl" else len(pixels.flatten(0, -4)))


def test_cached_tiles_are_not_counted(loaded):
    reasoner = loaded("smolvlm")
    first, second = (reasoner.ask(photo(200, 120), "Describe it.", **SHORT_ANSWER).stats for _ in range(2))
    assert (first.tiles > 1, second.tiles) == (True, 0)
    assert "vision_encoder" not in second.engine_stages


def test_a_call_waits_while_another_thread_runs_a_step(loaded, monkeypatch):
    reasoner, is_running, is_waiting = loaded("smolvlm"), threading.Event(), threading.Event()
    encoder = reasoner.backend.engine.encoder
    encode = encoder.encode

    def block_encoder(counts):
        is_running.set()
        assert is_waiting.wait(60)
        return encode(counts)

    monkeypatch.setattr(encoder, "encode", block_encoder)
    monkeypatch.setattr("vabs_fast.engine.step_loop.release_cpu_threads", is_waiting.set)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(reasoner.ask, photo(64, 48), "Describe it.", **SHORT_ANSWER)
        assert is_running.wait(60)
        second = reasoner.ask(photo(48, 64), "Describe it.", **SHORT_ANSWER)
    assert first.result().stats.engine_stages["vision_encoder"] > 0
    assert second.stats.engine_stages["waiting"] > 0
