import json
import subprocess
import sys
import tomllib
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import create_autospec

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import checkpoints, oracle
from tests.support.scenes import photo
from vabs_fast import Config, InputError, Match, accelerate
from vabs_fast.evaluate.peak_memory import track_peak_memory
from vabs_fast.evaluate.regressions import find_regressions, summarize_answer

ROOT = Path(__file__).parents[2]
SHORT_ANSWER = {"mode": "direct", "config": Config(max_new_tokens=3)}
USER_TEST = """
def test_latency(vabs_benchmark, request):
    request.config.pluginmanager.get_plugin("workload").run(vabs_benchmark)
"""


@pytest.fixture
def run_pytest(tmp_path, monkeypatch):
    """Run a user's test in this process, and return its report. The test calls `workload(vabs_benchmark)`."""
    (tmp_path / "test_user.py").write_text(USER_TEST)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    monkeypatch.setattr("pytest_benchmark.plugin.get_cpu_info", dict)  # It takes a second.

    def run(workload, *options):
        class Plugin:
            __name__, run, warnings = "workload", staticmethod(workload), ()

            def pytest_runtest_logreport(self, report):
                if report.when == "call":
                    self.report = report

            def pytest_warning_recorded(self, warning_message):
                self.warnings += (str(warning_message.message),)

        plugins = ["-p", "pytest_benchmark.plugin", "-p", "vabs_fast.integrations.pytest_plugin"]
        plugins += ["-p", "no:unraisableexception"]  # Its garbage collections take seconds.
        arguments = [*plugins, "--import-mode=importlib", "--assert=plain", "--benchmark-min-rounds=2"]
        pytest.main([*arguments, *options], [plugin := Plugin()])
        sys.modules.pop("test_user")
        plugin.report.warnings = plugin.warnings
        return plugin.report

    return run


def read_saved_benchmark():
    (path,) = Path(".benchmarks").rglob("*.json")
    (benchmark,) = json.loads(path.read_text())["benchmarks"]
    return benchmark


def test_rounds_are_cold_and_their_cost_is_saved(run_pytest, loaded):
    reasoner, results = loaded("smolvlm"), []
    expected = reasoner.ask(photo(200, 120), "What is it?", **SHORT_ANSWER)

    def workload(benchmark):
        results.append(benchmark(reasoner.ask, photo(200, 120), "What is it?", **SHORT_ANSWER))

    assert run_pytest(workload, "--benchmark-autosave").passed
    saved = read_saved_benchmark()
    record = saved["extra_info"]
    assert results[0].answer == record["answer"] == expected.answer
    assert (record["tiles"], record["tokens"]) == (expected.stats.tiles, expected.stats.tokens)
    assert (record["model"], record["dtype"], record["device"]) == (reasoner.backend.name, "float32", "cpu")
    assert (record["threads"], saved["stats"]["rounds"]) == (torch.get_num_threads(), 2)
    assert record["engine_stages"].keys() >= {"vision_encoder", "prefill", "decode"}
    assert 0 < sum(record["engine_stages"].values()) <= saved["stats"]["mean"]
    assert record["peak_host_bytes"] > 0


def test_a_comparison_fails_only_on_more_work_or_another_answer(run_pytest, loaded):
    def build_workload(size=(200, 60), answer="red", **options):
        def classify(reasoner):
            reasoner.ask(photo(*size), "Which? (A) red (B) blue", mode="direct")
            return answer

        return lambda benchmark: benchmark.pedantic(classify, [loaded("smolvlm")], **options)

    with pytest.warns(match="No benchmark files"):
        report = run_pytest(build_workload(), "--benchmark-compare", "--benchmark-autosave")
    assert report.passed
    assert "no saved run" in " ".join(report.warnings)
    assert run_pytest(build_workload(), "--benchmark-compare").passed
    assert "tiles rose from" in run_pytest(build_workload((200, 200)), "--benchmark-compare").longreprtext
    report = run_pytest(build_workload(answer="blue"), "--benchmark-compare", "--benchmark-disable")
    assert "answer changed from 'red' to 'blue'" in report.longreprtext
    assert run_pytest(build_workload(answer="blue", compare=False), "--benchmark-compare").passed


def test_work_on_other_threads_is_counted(vabs_benchmark, loaded):
    reasoner = loaded("smolvlm")
    vabs_benchmark.benchmark.disabled = True
    questions = [(photo(64, 48, seed), "What is it?") for seed in range(3)]
    results = vabs_benchmark(reasoner.ask_many, questions, **SHORT_ANSWER)
    record = vabs_benchmark.benchmark.extra_info
    assert record["tiles"] == sum(result.stats.tiles for result in results) > 0
    assert record["answer"] == [result.answer for result in results]


def test_a_closure_needs_an_explicit_model(vabs_benchmark, loaded):
    reasoner = loaded("smolvlm")
    vabs_benchmark.benchmark.disabled = True

    def score():
        return reasoner.score(photo(64, 48), ["Red?", "Blue?"])

    with pytest.raises(InputError, match="model=reasoner"):
        vabs_benchmark(score)
    assert vabs_benchmark.pedantic(score, model=reasoner) == vabs_benchmark.benchmark.extra_info["answer"]
    assert vabs_benchmark.benchmark.extra_info["scores"] == 2


@pytest.mark.parametrize(
    ("family", "encoder_call"),
    [("smolvlm", "vision.ImageEncoder._convert_to_patches"), ("gemma3", "memo._count_bytes")],
)
def test_an_accelerated_model_is_cold_in_each_round(vabs_benchmark, monkeypatch, family, encoder_call):
    """`encoder_call` runs only if the model is accelerated and its image features are not cached."""
    model, processor = accelerate(*checkpoints.tiny(family))
    inputs = oracle.Stock(model.eval(), processor).inputs(photo(200, 120), "What is it?")
    path, attributes = f"vabs_fast.integrations.transformers.{encoder_call}", dict(vars(model))
    monkeypatch.setattr(path, spy := create_autospec(resolve_name(path), side_effect=resolve_name(path)))
    options = {**inputs, "min_new_tokens": 3, "max_new_tokens": 3, "do_sample": False}
    expected = model.generate(**options)
    cold_call_count = spy.call_count

    vabs_benchmark.benchmark.disabled = True
    output = vabs_benchmark.pedantic(model.generate, kwargs=options, warmup_rounds=1)
    record = vabs_benchmark.benchmark.extra_info
    assert spy.call_count == 3 * cold_call_count > 0
    assert output.tolist() == record["answer"] == expected.tolist()
    assert record["tiles"] == len(inputs["pixel_values"].flatten(0, -4))
    assert record["tokens"] == inputs["input_ids"].numel() + 2
    assert record["engine_stages"].keys() >= {"vision_encoder", "prefill", "decode"}
    assert all(vars(model)[name] is attributes[name] for name in ("forward", "generate"))


def test_a_stock_models_forward_pass_is_measured(vabs_benchmark, stock):
    scorer = stock("qwen3_vl")
    inputs = scorer.inputs(photo(64, 48), photo(48, 64), "Which is wider?")
    vabs_benchmark.benchmark.disabled = True
    output = vabs_benchmark(scorer.model, **inputs)
    record = vabs_benchmark.benchmark.extra_info
    assert (record["tiles"], record["tokens"], record["dtype"]) == (2, inputs["input_ids"].numel(), "float32")
    assert record["answer"] == output.logits.argmax(-1).tolist()
    assert "forward" not in vars(scorer.model)


def test_the_entry_point_imports_no_heavy_library():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (module,) = project["entry-points"]["pytest11"].values()
    code = f"import sys, {module}; sys.exit(bool(sys.modules.keys() & {{'numpy', 'torch', 'PIL'}}))"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def build_record(answer, tiles=1):
    return json.loads(json.dumps({"tiles": tiles, "tokens": 1, "answer": summarize_answer(answer)}))


@given(
    st.recursive(
        st.none() | st.integers() | st.floats() | st.text(),
        lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.integers(), inner),
        max_leaves=6,
    )
)
def test_an_answer_equals_its_saved_copy_and_less_work_passes(answer):
    current = {"tiles": 1, "tokens": 1, "answer": summarize_answer(answer)}
    assert find_regressions(build_record(answer, tiles=2), current) == []


@pytest.mark.parametrize(
    ("saved", "current", "is_changed"),
    [
        ([1.0, -3.0], np.array([1.004, -3.01]), False),
        ([1.0, -3.0], [1.0, -2.0], True),
        ([1.0], [1.0, 1.0], True),
        ({"total": "12"}, {"total": "13"}, True),
        (torch.eye(300)[:2], 2 * torch.eye(300)[:2], False),
        (torch.eye(300)[:2], torch.eye(300)[1:3], True),
        ([Match((0, 0, 4, 4), 0.9)], [Match((0, 0, 4, 4), 0.8)], False),
        ([Match((0, 0, 4, 4), 0.9)], [Match((0, 0, 4, 5), 0.9)], True),
    ],
)
def test_answers_are_compared_up_to_rounding(saved, current, is_changed):
    assert bool(find_regressions(build_record(saved), build_record(current))) == is_changed


def test_peak_memory_excludes_earlier_allocations(device):
    def measure(byte_count):
        with track_peak_memory(device) as peak:
            buffer = torch.ones(byte_count, dtype=torch.uint8, device=device)
        del buffer
        return peak.peak_device_bytes or peak.peak_host_bytes

    assert measure(128 << 20) - measure(1) > 100 << 20
