"""Registers the `vabs_benchmark` fixture. Every pytest run imports this, so it must not import torch."""

from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from vabs_fast.integrations.pytest_fixture import VabsBenchmark

# For each test id, its `extra_info` in each run that --benchmark-compare selects.
_SAVED_RECORDS = pytest.StashKey[dict[str, list[dict[str, Any]]]]()


@pytest.hookimpl(optionalhook=True)
def pytest_benchmark_compare_machine_info(config: pytest.Config, compared_benchmark: dict[str, Any]) -> None:
    """This is pytest-benchmark's only hook that receives a saved run."""
    records = config.stash[_SAVED_RECORDS] = config.stash.get(_SAVED_RECORDS, {})
    for entry in compared_benchmark["benchmarks"]:
        records.setdefault(entry["fullname"], []).append(entry["extra_info"])


@pytest.fixture
def vabs_benchmark(benchmark: Any, request: pytest.FixtureRequest) -> "VabsBenchmark":
    """Time `function(*args, **kwargs)` on a warm model with empty caches, and return its result.

    With --benchmark-compare, the test fails if it does more work than the saved run, or answers differently.
    """
    from vabs_fast.integrations.pytest_fixture import VabsBenchmark

    config, marker = request.config, request.node.get_closest_marker("benchmark")
    round_count = (marker and marker.kwargs.get("min_rounds")) or config.getoption("benchmark_min_rounds")
    saved_records = None
    if config.getoption("benchmark_compare"):
        saved_records = config.stash.get(_SAVED_RECORDS, {}).get(benchmark.fullname, [])
    return VabsBenchmark(benchmark, round_count, saved_records)
