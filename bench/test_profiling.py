"""The completeness and the cost of `Stats.engine_stages`.

The cost is far below the noise between two runs, so it is computed from the number of timed blocks in a call
and the CPU time of one block.
"""

import io
import time

import pytest

from tests.support import scenes
from vabs_fast import Config
from vabs_fast.utils import profiling

BLOCK_COUNT = 5000
# Decoding has the most blocks per second.
WORKLOADS = {
    "auto": {"options": ["red", "white"]},
    "decoding": {"mode": "search", "targets": "van", "depth": 1, "config": Config(max_new_tokens=48)},
}


def measure_block_seconds(usage):
    start_time = time.thread_time()
    with profiling.Profiler(usage) as profiler:
        for _ in range(BLOCK_COUNT):
            with profiling.time_stage("decode"):
                pass
        profiler.get_stats()
    return (time.thread_time() - start_time) / BLOCK_COUNT


@pytest.mark.parametrize("name", WORKLOADS)
def test_stages_sum_to_the_wall_time_and_cost_under_one_percent(reasoner, workload, monkeypatch, name):
    scenes.photo(*workload.image_size).save(jpeg := io.BytesIO(), "JPEG", quality=92)
    question = "What colour is the van?" if name == "auto" else "Describe the van in detail."
    reasoner.prepare(WORKLOADS[name].get("mode", "auto"))
    reasoner.clear_cache()
    block_seconds, stages = measure_block_seconds(reasoner.backend.usage), []
    set_stage = profiling._ThreadState.set_stage
    monkeypatch.setattr(
        profiling._ThreadState,
        "set_stage",
        lambda self, stage: (stages.append(stage), set_stage(self, stage)),
    )

    start_time, start_cpu_time = time.perf_counter(), time.thread_time()
    stats = reasoner.ask(jpeg.getvalue(), question, **WORKLOADS[name]).stats
    seconds, cpu_seconds = time.perf_counter() - start_time, time.thread_time() - start_cpu_time

    coverage = sum(stats.engine_stages.values()) / seconds
    overhead = len(stages) / 2 * block_seconds / cpu_seconds
    print(f"\n{name}: {len(stages) // 2} blocks of {block_seconds * 1e6:.1f} us in {cpu_seconds:.2f} CPU s")
    print(f"stages cover {coverage:.2%} of the wall time and cost {overhead:.4%}")
    print(", ".join(f"{stage} {value / seconds:.1%}" for stage, value in stats.engine_stages.items()))
    assert coverage == pytest.approx(1, abs=0.05)
    assert overhead < 0.01
