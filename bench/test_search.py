"""A whole search beside two baselines on stock transformers. Warm model, cold caches, decoding included.

Ours also answers the question. The baselines stop after the last score, which favours them. Stock has no
int16, so there it runs in bfloat16 if the CPU has the instructions, and otherwise in float32.
"""

import importlib.util
import io
import resource
import statistics
import subprocess
import sys
import time
import timeit
from functools import partial

import pytest
import torch
from PIL import Image

import vabs_fast
from tests.support import oracle, scenes
from vabs_fast.ops.precision import Precision

QUESTION, OPTIONS, TARGET = "What colour is the van?", ["red", "white", "green", "blue"], "van"


@pytest.fixture(scope="module")
def jpeg(workload):
    file = io.BytesIO()
    scenes.photo(*workload.image_size).save(file, "JPEG", quality=92)
    return file.getvalue()


def test_peak_memory(workload, precision, jpeg, tmp_path):
    """This measures the whole command, from start-up to its answer."""
    if workload.qwen3_size or precision.device.type != "cpu":
        pytest.skip("measured for the reference workload on a CPU")
    (tmp_path / "photo.jpg").write_bytes(jpeg)
    command = [
        sys.executable,
        "-m",
        "vabs_fast",
        "ask",
        tmp_path / "photo.jpg",
        QUESTION,
        f"--target={TARGET}",
    ]
    command += [f"--option={o}" for o in OPTIONS] + [
        "--mode=search",
        "--depth=3",
        f"--dtype={precision.name}",
    ]
    subprocess.run(command, check=True, capture_output=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"\nPeak resident memory of `vabs ask`: {peak / 1e9:.2f} GB")
    assert peak < 3e9


def build_our_search(parts, workload, precision, jpeg):
    """Return a warm reasoner, and a function that searches with it."""
    reasoner = vabs_fast.load(parts, dtype=precision.name)
    config = vabs_fast.Config(
        beam_width=workload.beam_width, depth=workload.depth, view_tokens=workload.view_tokens
    )
    reasoner.score(jpeg, QUESTION, config=config)
    options = {"options": OPTIONS, "targets": [TARGET], "mode": "search", "config": config}
    return reasoner, partial(reasoner.ask, jpeg, QUESTION, **options)


def get_stock_settings(parts, workload, precision):
    """Return the processor settings that give the same views as ours."""
    if workload.qwen3_size:
        min_pixels = parts[1].image_processor.size["shortest_edge"]
        size = {"shortest_edge": min_pixels, "longest_edge": workload.view_tokens * 32**2}
        return {"size": size, "device": str(precision.device)}
    # The processor would otherwise scale each crop to 2048 pixels and cut it into 13 tiles.
    return {"prepare": lambda crop: crop.resize((512, 512), Image.LANCZOS), "size": {"longest_edge": 512}}


def build_stock_search(oracle_class, parts, workload, precision, jpeg):
    settings = get_stock_settings(parts, workload, precision)
    choose_attention(oracle.Stock(*parts, **settings), Image.open(io.BytesIO(jpeg)))

    def search():
        image = Image.open(io.BytesIO(jpeg))
        shape = {"beam_width": workload.beam_width, "depth": workload.depth}
        return oracle.search(oracle_class(*parts, **settings), image, TARGET, **shape)[1]

    return search


def choose_attention(scorer, image):
    """Warm the model up, and select the fastest attention implementation that is available."""
    seconds = {}
    names = ["sdpa", "eager"]
    if importlib.util.find_spec("flash_attn"):
        names.append("flash_attention_2")
    for name in names:
        scorer.model.set_attn_implementation(name)
        try:
            for _ in range(2):
                started = time.perf_counter()
                scorer.score(image, QUESTION)
                seconds[name] = time.perf_counter() - started
        except torch.OutOfMemoryError:
            continue
    scorer.model.set_attn_implementation(min(seconds, key=seconds.get))


def measure_peak_flops(precision):
    """Return the FLOP/s of the fastest large matrix product at this precision, torch's or ours."""
    rates = []
    library = Precision.choose(precision.device, "bfloat16") if precision.name == "int16" else precision
    for candidate in {precision, library}:
        x, weight = (
            torch.randn(1024, 768, dtype=candidate.dtype),
            torch.randn(3072, 768, dtype=candidate.dtype),
        )
        seconds = timeit.repeat(partial(candidate.linear(weight, None), x), number=1, repeat=300)
        rates.append(2 * len(x) * weight.numel() / statistics.median(seconds))
    return max(rates)


def test_share_of_the_ceiling(parts, workload, precision, jpeg, monkeypatch):
    """Only necessary products are counted: no padding, and nothing that a causal mask hides."""
    if precision.device.type != "cpu" or precision.of_tower != precision:
        pytest.skip("measured on a CPU, in a dtype that has one ceiling")
    flops, call, attend = [], precision.linear.__call__, precision.attend

    def count_linear_flops(layer, x):
        y = call(layer, x)
        flops.append(2 * x.shape[1] * y.numel() * (2 if layer.activation == "gate" else 1))
        return y

    def count_attention_flops(q, k, v, segments):
        queries, keys = segments.query_starts.diff().double(), segments.key_starts.diff()
        flops.append(4 * q[0].numel() * float((queries * (keys - segments.causal * (queries - 1) / 2)).sum()))
        return attend(q, k, v, segments)

    monkeypatch.setattr(precision.linear, "__call__", count_linear_flops)
    for name in ("attend", "attend_in_tower"):
        monkeypatch.setattr(Precision, name, staticmethod(count_attention_flops))
    reasoner, search = build_our_search(parts, workload, precision, jpeg)
    reasoner.clear_cache()
    before = measure_peak_flops(precision)
    flops.clear()
    seconds, total = timeit.timeit(search, number=1), sum(flops)
    ceiling = (before + measure_peak_flops(precision)) / 2
    share = total / seconds / ceiling
    print(f"\n{total / 1e12:.1f} TFLOP in {seconds:.1f} s: {share:.0%} of {ceiling / 1e9:.0f} GFLOP/s")
    assert workload.qwen3_size == "tiny" or 0.5 < share < 1.2


@pytest.mark.parametrize("form", ["ours", "cache reused", "one call a score"])
def test_search(vabs_benchmark, benchmark, check_speedup, request, parts, workload, precision, jpeg, form):
    benchmark.group = f"search, {request.config.getoption('workload')}, {precision.name}"
    if parts[0].dtype != precision.dtype:
        benchmark.group += f" against {str(parts[0].dtype).removeprefix('torch.')}"
    arguments, is_gpu = (parts, workload, precision, jpeg), precision.device.type == "cuda"
    rounds = 3 if is_gpu else 1
    if form == "ours":
        _, search = build_our_search(*arguments)
        nodes = vabs_benchmark.pedantic(search, rounds=rounds, warmup_rounds=None if is_gpu else 0).trace
    else:
        oracle_class = oracle.CacheReusing if form == "cache reused" else oracle.Stock
        search = build_stock_search(oracle_class, *arguments)
        nodes = benchmark.pedantic(search, rounds=rounds, warmup_rounds=int(is_gpu))
    assert len(nodes) == 4 + 4 * workload.beam_width * (workload.depth - 1)
    if workload.qwen3_size != "tiny":
        check_speedup(benchmark, form == "ours", 1.5 if form == "cache reused" else 2)
