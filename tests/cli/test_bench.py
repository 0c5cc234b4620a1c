import json
from pathlib import Path

import pytest
import torch
from PIL import Image

from tests.support.scenes import photo
from tests.support.scripted import AttentionBackend, build_reasoner
from tests.support.serving import run_server
from vabs_fast.cli.main import main
from vabs_fast.evaluate import worker
from vabs_fast.evaluate.performance import select_runs

QUESTIONS = [
    {"image": "a.png", "question": "What colour is the van?", "options": ["red", "blue"], "answer": "red"},
    {"image": "a.png", "question": "What colour is the van?", "options": ["red", "blue"], "answer": "blue"},
    {"image": "b.png", "question": "Describe it."},
]


@pytest.fixture(autouse=True)
def question_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photo(200, 120).save("a.png")
    photo(64, 48).save("b.png")
    Path("questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))


def run_bench(*options, expected_status=0):
    """Return the saved runs by name."""
    assert main(["bench", "questions.jsonl", "--set=max_new_tokens=4", *options]) == expected_status
    report = json.loads(Path("vabs-bench.json").read_text())
    assert report["format_version"] == 1
    return {run["summary"]["name"]: run for run in report["runs"]}


def test_direct_is_compared_with_stock_transformers(checkpoint, stock, capsys):
    runs = run_bench(f"--model={checkpoint('smolvlm')}", "--device=cpu", "--dtype=float32", "--run=direct")
    assert list(runs) == ["transformers", "direct"]
    oracle = stock("smolvlm")
    with torch.inference_mode():
        inputs = oracle.inputs(Image.open("b.png"), "Describe it.")
        ids = oracle.model.generate(**inputs, max_new_tokens=4, do_sample=False)[0, -4:]
    for run in runs.values():
        first, second, description = run["results"]
        assert description["answer"] == oracle.processor.decode(ids, skip_special_tokens=True).strip()
        assert 0 < description["first_token_seconds"] < description["stats"]["seconds"]
        assert first["first_token_seconds"] == first["stats"]["seconds"]
        assert first["stats"]["tiles"] == second["stats"]["tiles"] > 1  # The caches were cleared.
        assert run["summary"]["accuracy"]["all"]["mean"] == 0.5
        assert sum(run["engine_stages"].values()) == pytest.approx(run["summary"]["mean_seconds"], rel=0.05)
        assert 0 < run["questions_per_second"] <= 1 / run["summary"]["mean_seconds"]
    assert [run["baseline_agreement"] for run in runs.values()] == [None, 1]
    rows = [" ".join(row.split()) for row in capsys.readouterr().out.splitlines()]
    assert {"3 questions transformers direct", "agreement with transformers 100.0%"} <= set(rows)
    assert Image.open("vabs-bench.png").format == "PNG"


def test_each_effort_runs_on_one_loaded_model(monkeypatch):
    reasoners, efforts = [build_reasoner(AttentionBackend({}))], []
    ask = reasoners[0].ask

    def record_effort(*arguments, **options):
        efforts.append((options["mode"], options["effort"]))
        return ask(*arguments, **options)

    monkeypatch.setattr(reasoners[0], "ask", record_effort)
    monkeypatch.setattr(worker, "load", lambda *_, **__: reasoners.pop())
    runs = run_bench("--baseline=direct", "--limit=1")
    assert list(runs) == ["direct", "auto-low", "auto-medium", "auto-high"]
    assert efforts[2::2] == efforts[3::2] == [("auto", "low"), ("auto", "medium"), ("auto", "high")]


def test_a_server_is_compared_with_the_local_model_under_concurrency(loaded, monkeypatch, capsys):
    load = worker.load
    monkeypatch.setattr(
        worker, "load", lambda name, **options: load(name, **options) if options["base_url"] else reasoner
    )
    reasoner = loaded("smolvlm")
    # With random weights, no option's letter is among an endpoint's top log-probabilities.
    Path("questions.jsonl").write_text(json.dumps([QUESTIONS[-1]] * 3))
    with run_server(reasoner) as url:
        options = [f"--base-url={url}/v1", f"--model={reasoner.backend.name}", "--device=cpu"]
        runs = run_bench(*options, "--run=direct", "--concurrency=2", "--json")
    assert json.loads(capsys.readouterr().out)["concurrency"] == 2
    assert [(name, run["summary"]["failed"]) for name, run in runs.items()] == [("server", 0), ("direct", 0)]
    assert runs["server"]["peak_memory"] is None
    assert runs["direct"]["peak_memory"]["peak_host_bytes"] > 0
    assert min(line["stats"]["tiles"] for line in runs["direct"]["results"]) == 0  # The caches are shared.


@pytest.mark.parametrize(("limit", "expected_status"), [(3, 0), (2, 1)])
def test_failed_questions_are_reported(monkeypatch, capsys, limit, expected_status):
    Path("a.png").write_bytes(b"damaged")
    monkeypatch.setattr(worker, "load", lambda *_, **__: build_reasoner(AttentionBackend({})))
    runs = run_bench("--baseline=direct", "--run=direct", f"--limit={limit}", expected_status=expected_status)
    assert runs["direct"]["summary"]["failed"] == 2
    assert "direct: first error: " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--run=fast", "unknown run 'fast'"),
        ("--baseline=server", "needs --base-url"),
        ("--out=questions.jsonl", "extension .json"),
        ("--out=a.json", "a.png: it would replace an input file"),
        ("--out=missing/out.json", "cannot write"),
    ],
)
def test_bad_options_are_refused_before_a_model_loads(option, message, capsys):
    assert main(["bench", "questions.jsonl", "--model=./missing", option]) == 2
    assert message in capsys.readouterr().err


def test_the_baseline_runs_first_and_a_server_needs_no_local_model():
    assert select_runs(None, [], has_server=False)[:2] == ["transformers", "direct"]
    assert select_runs(None, [], has_server=True) == ["server"]
    assert select_runs("direct", ["auto-low", "direct"], has_server=True) == ["direct", "server", "auto-low"]
