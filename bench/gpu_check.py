"""Builds, tests and times the GPU path with the installed packages, offline, in under eight minutes.

A step runs even if an earlier one failed. `--dry-run` takes the same steps at a small size, on
whatever device there is.
"""

import argparse
import contextlib
import importlib.util
import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Literal, NamedTuple
from xml.etree import ElementTree

from bench import ratios

ROOT = Path(__file__).parent.parent
TIMEOUT_SECONDS = 470
# A test runs on a GPU if it has the mark, or if it or one of its fixtures uses the `device` fixture.
_GPU_TEST_PATTERN = re.compile(
    r"mark\.gpu|^(@pytest\.fixture.*\ndef |def test_)\w+\([^)]*\bdevice\b", re.MULTILINE
)
# These get a row each, because they skip when an optional library is missing.
REPORTED_TEST_MODULES = {
    "accelerate": "test_accelerate",
    "quantized checkpoints": "test_quantized",
    "a training step": "test_student_device",
}


class Step(NamedTuple):
    name: str
    arguments: list[str]
    seconds: float  # reserved for this step, which may also use what earlier steps left
    kind: Literal["command", "tests", "benchmarks"] = "command"


def list_gpu_test_files() -> list[str]:
    """The other files are not collected, because some import packages that a GPU host does not have."""
    # In tests/web, `device` is a mouse or a keyboard.
    paths = sorted(path for path in (ROOT / "tests").rglob("test_*.py") if path.parent.name != "web")
    return [str(path) for path in paths if _GPU_TEST_PATTERN.search(path.read_text(encoding="utf-8"))]


def build_steps(dry_run: bool) -> list[Step]:
    pytest = ["-m", "pytest", "-q", "--tb=short", "--show-capture=no", "-rf", "--disable-warnings"]
    if dry_run:
        doctor, tests, ops, workload = [], ["tests/ops/test_attention.py"], "gate or rearrange", "tiny"
    else:
        # Lanczos has no library equivalent on a GPU.
        doctor, ops, workload = ["--device=cuda"], "not lanczos and not portrait", "qwen3-8b"
        tests = ["-m", "gpu", "--continue-on-collection-errors", *list_gpu_test_files()]
        if importlib.util.find_spec("xdist"):  # Most of their time goes on compiling kernels.
            tests += ["-n", str(min(12, os.cpu_count() or 1))]

    def build_benchmark_step(name: str, seconds: float, files: list[str], *options: str) -> Step:
        paths = [f"bench/test_{file}.py" for file in files]
        return Step(name, [*pytest, *paths, "--workload", workload, *options], seconds, "benchmarks")

    gpu_only_steps = [
        build_benchmark_step("float8", 40, ["search"], "--dtype=float8", "-k", "test_search and ours"),
        build_benchmark_step("paths", 60, ["gpu_paths"]),
    ]
    return [
        Step("build", ["setup.py", "build_ext", "--inplace"], 60),
        Step("doctor", ["-m", "vabs_fast", "doctor", *doctor], 25),
        Step("tests", [*pytest, *tests], 110, "tests"),
        build_benchmark_step("default", 75, ["default", "scheduler"]),
        build_benchmark_step("search", 70, ["search"], "-k", "not ceiling"),
        *([] if dry_run else gpu_only_steps),
        build_benchmark_step("ops", 30, ["image_ops", "kernels"], "-k", ops),
    ]


def run_step(step: Step, seconds: float, output_directory: Path) -> tuple[bool, list[tuple[str, str]]]:
    log, timings = output_directory / f"{step.name}.log", output_directory / f"{step.name}.json"
    report = output_directory / f"{step.name}.xml"
    timings.unlink(missing_ok=True)
    report.unlink(missing_ok=True)
    command, environment = [sys.executable, *step.arguments], {**os.environ, "HF_HUB_OFFLINE": "1"}
    if step.kind == "benchmarks":
        command += [f"--benchmark-json={timings}", "--benchmark-quiet"]
    elif step.kind == "tests":  # Many workers share the cores.
        environment["OMP_NUM_THREADS"] = "1"
        command.append(f"--junitxml={report}")
    started = time.monotonic()
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=output, stderr=output, process_group=0
        )
        try:
            status = "FAILED" if process.wait(seconds) else "ok"
        except subprocess.TimeoutExpired:
            status = "TIMED OUT"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # Its workers would hold the GPU.
            process.wait()
    lines = log.read_text(errors="replace").splitlines()
    if status != "ok":
        print(f"The end of {log}:", *lines[-30:], sep="\n", flush=True)
    counts = f": {lines[-1].partition(' in ')[0]}" if step.kind != "command" and lines else ""
    table = [(step.name, f"{status} in {time.monotonic() - started:.0f} s{counts}")]
    if timings.exists() and timings.stat().st_size:
        table += [(f"  {group}", text) for group, text in ratios.rows(timings)]
    if report.exists():
        table += summarize_test_modules(report)
    return status == "ok", table


def summarize_test_modules(junit_report: Path) -> list[tuple[str, str]]:
    """Return a row for each of `REPORTED_TEST_MODULES`, with its tests' outcomes."""
    cases, table = list(ElementTree.parse(junit_report).iter("testcase")), []
    for name, module in REPORTED_TEST_MODULES.items():
        outcomes = Counter(
            next((child.tag for child in case if child.tag in ("failure", "error", "skipped")), "passed")
            for case in cases
            if case.attrib["classname"].endswith(module)
        )
        counts = [f"{count} {outcome}" for outcome, count in outcomes.items()]
        table.append((f"  {name}", ", ".join(["NOT RUN"] * (set(outcomes) <= {"skipped"}) + counts)))
    return table


def run_steps(plan: list[Step], seconds: float, output_directory: Path) -> bool:
    output_directory.mkdir(parents=True, exist_ok=True)
    deadline, table, passed = time.monotonic() + seconds, [], True
    for index, step in enumerate(plan):
        print(f"{step.name}...", flush=True)
        reserved = sum(later.seconds for later in plan[index + 1 :])
        ok, rows = run_step(step, deadline - time.monotonic() - reserved, output_directory)
        table, passed = table + rows, passed and ok
    ratios.show(table)
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry-run", action="store_true")
    dry_run = parser.parse_args().dry_run
    if not dry_run:
        import torch

        if not torch.cuda.is_available():
            sys.exit("torch sees no CUDA device. `make gpu-check-dry` runs the same steps without one.")
    seconds = (
        3 * TIMEOUT_SECONDS if dry_run else TIMEOUT_SECONDS
    )  # A machine with no GPU may have few cores too.
    sys.exit(0 if run_steps(build_steps(dry_run), seconds, ROOT / "build" / "gpu-check") else 1)
