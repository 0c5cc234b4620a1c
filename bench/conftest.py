import gc
from typing import NamedTuple

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import vabs_fast
from tests.support import checkpoints
from vabs_fast.evaluate.stock import select_stock_dtype
from vabs_fast.models.loader import CPU_MODEL
from vabs_fast.ops.precision import Precision


def pytest_addoption(parser):
    parser.addoption("--workload", default="reference", help="reference, qwen3-2b, qwen3-8b or tiny")
    parser.addoption("--questions", help="a labelled question file for test_questions.py")
    parser.addoption("--dtype", help="as for vabs_fast.load")
    parser.addoption("--stock-dtype", help="the baselines' dtype; by default, the nearest to ours")


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def precision(request, device):
    return Precision.choose(device, request.config.getoption("dtype"))


@pytest.fixture(scope="session")
def stock_dtype(request, precision):
    if named := request.config.getoption("stock_dtype"):
        return getattr(torch, named)
    return select_stock_dtype(precision)


@pytest.fixture(scope="session")
def check_speedup():
    """Check that a baseline took `min_speedup` times as long as ours, which runs first in its group."""
    ours = {}

    def check(benchmark, is_ours, min_speedup=1):
        seconds = benchmark.stats["median"]
        if is_ours:
            ours[benchmark.group] = seconds
        elif benchmark.group in ours:
            assert seconds / ours[benchmark.group] >= min_speedup

    return check


class Workload(NamedTuple):
    qwen3_size: str | None  # A Qwen3-VL of this size has random weights. None means the real SmolVLM2.
    view_tokens: int | None
    beam_width: int
    depth: int = 3
    image_size: tuple[int, int] = (2250, 1500)


WORKLOADS = {
    "reference": Workload(None, None, 3),
    "qwen3-2b": Workload("2B", 256, 3),
    "qwen3-8b": Workload("8B", 4096, 2),  # The whole image fits these tokens at its own resolution.
    "tiny": Workload("tiny", 16, 2, 2, (450, 300)),
}


@pytest.fixture(scope="module")
def workload(request):
    return WORKLOADS[request.config.getoption("workload")]


@pytest.fixture(scope="module")
def parts(workload, precision, stock_dtype):
    if workload.qwen3_size:
        return checkpoints.qwen3_vl(workload.qwen3_size, precision.device, stock_dtype)
    model = AutoModelForImageTextToText.from_pretrained(CPU_MODEL, dtype=stock_dtype)
    return model.to(precision.device), AutoProcessor.from_pretrained(CPU_MODEL)


@pytest.fixture(scope="module")
def reasoner(parts, precision):
    """A module's engine is freed before the next is made, since each sizes its cache by the free memory."""
    gc.collect()
    return vabs_fast.load(parts, dtype=precision.name)
