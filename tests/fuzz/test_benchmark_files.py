"""Spoilt benchmarks and results files."""

import io
import json
from dataclasses import asdict
from pathlib import Path

import pytest
from hypothesis import given

from tests.support.fuzzing import create_directory_with, damaged, fuzz, may_refuse, versions, written
from vabs_fast import InputError
from vabs_fast.cli import reporting
from vabs_fast.evaluate.item import Item
from vabs_fast.evaluate.marking import build_result_line
from vabs_fast.evaluate.readers import open_benchmark
from vabs_fast.evaluate.report import summarize_files
from vabs_fast.utils.profiling import Stats

CONE, LISTED = "\N{CONSTRUCTION SIGN}", "A. w\nB. x\nC. y\nD. z"
NOTES = {"question": "Which?", "options": ["red", "white"], "target_object": ["van"], "bbox": [[1, 2, 3, 4]]}
OWN = {"image": "a.png", "question": "Which?", "options": "red | white", "answer": "B", "targets": "van"}
OPEN = {"images": ["a.png"], "question": "How many?", "answer": 2, "metric": "regression", "benefit": 0.5}
PUBLISHED = {"problem_id": 7, "problem": "<image>Which?", "problem_type": "multiple choice", "path": "a.png"}
PUBLISHED |= {"data_type": "image", "options": ["A. x", "B. y"], "solution": "<answer>A</answer>"}
VSTAR = {"image": "a.png", "text": "Which?\n(A) x\n(B) y", "category": "c", "question_id": 0, "label": "B"}
HRBENCH = {"index": 0, "question": "Which?", "category": "single", "input_image": "a.png"}
ROWS = [
    ["index", "answer", "question", *"ABCD", "category", "image"],
    [0, "A", "Which?", *"wxyz", "single", "AAAA"],
    [1, "B", "Which?", *"zwxy", "single", 0],
]
TIR = [
    {"id": 1, "task": "maze", "prompt": "?\nA. RD\nB. No answer", "answer": "B", "image_1": "a.png"},
    {"id": 2, "task": "jigsaw", "answer": "[4, 1, 2, 3]", "image_1": "a.png"},
]
# A benchmark, the file to spoil with its content, and an image that it needs.
SAMPLES = [
    ("custom", "q.csv", [list(OWN), list(OWN.values())], "a.png"),
    ("custom", "q.jsonl", [OWN | {"id": "x", "category": "c"}, OPEN, PUBLISHED], "a.png"),
    ("vstar", "test_questions.jsonl", [VSTAR], "a.png"),
    ("vstar", "c/a.json", NOTES, "c/a.png"),
    ("hrbench", "q.tsv", ROWS, "a.png"),
    ("hrbench", "annotation_4k.json", [HRBENCH | {"options": [LISTED], "answer": ["A"]}], "a.png"),
    ("vsp", "l/table/0.txt", "| | Col 1 | Col 2 |\n| Row 1 | @ | # |\n| Row 2 | _ | * |", "l/img/0.png"),
    (
        "visuothink",
        "l/0/solution.json",
        {"initial_map": [["a", CONE], ["b", "c"]], "start_pos": [0, 0], "dest_pos": [1, 1]},
        "l/0/map.png",
    ),
    ("tir", "TIR-Bench.json", TIR, "a.png"),
    ("sudoku-photos", "a.dat", "phone\n640x480:24 JPG\n" + "1 0 0 0 0 0 0 0 0\n" * 9, "a.png"),
]


def marked(benchmark, files):
    """What a run would record of each item, had the model given its first option."""
    with create_directory_with(files) as directory:
        items = list(open_benchmark(benchmark, directory)())
        for item in items:
            assert all(isinstance(text, str) for text in (item.id, item.category, *item.targets))
            with may_refuse():
                item.build_job(with_targets=True)
        outcome = {"answers": [""], "choices": [0], "boxes": {"van": (0, 0, 9, 9)}}
        return [json.dumps(build_result_line(item, outcome), allow_nan=False) for item in items]


@pytest.mark.parametrize(
    ("benchmark_name", "name", "content", "image"), SAMPLES, ids=[f"{s[0]} {s[1]}" for s in SAMPLES]
)
def test_benchmark_files(benchmark_name, name, content, image):
    @fuzz
    @given(versions(name, content))
    def check(data):
        with may_refuse():
            marked(benchmark_name, {name: data, image: b""})

    assert marked(benchmark_name, {name: written(name, content), image: b""})
    check()


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("c/a.json", "", "one JSON object"),
        ("c/a.json", {"bbox": [["1", "2", "3", "4"]]}, "bbox"),
        ("c/a.json", {"options": []}, "no options"),
        ("l/0/solution.json", "", "one JSON object"),
        ("l/0/solution.json", {"dest_pos": [-1, 1]}, "dest_pos"),
        ("q.tsv", ROWS[:1] + ROWS[1:2] * 25, "24 times"),
        ("l/table/0.txt", "| Row 1 | @ | H | * |", "a cell is"),
        ("TIR-Bench.json", [TIR[0] | {"prompt": "A. RD B. up C. DR"}], "from A on"),
    ],
)
def test_labels_that_would_be_misread_are_refused(name, changes, cause):
    with pytest.raises(InputError, match=cause):
        changed_item(name, changes)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("c/a.json", {"target_object": "van"}),
        ("l/0/solution.json", {"dest_pos": [1.0, 1.0]}),
        ("l/table/0.txt", "# map_0\r\n|---|---|---|\r\n| Row 1 | @ | # |\r\n| Row 2 | _ | * |\r\n"),
        ("TIR-Bench.json", [TIR[0] | {"prompt": "?\r\nA.\xa0RD\nB.\xa0No\xa0answer"}]),
    ],
)
def test_labels_written_another_way_read_the_same(name, changes):
    assert changed_item(name, changes).compute_fingerprint() == changed_item(name, None).compute_fingerprint()


def changed_item(name, changes):
    benchmark, _, content, image = next(sample for sample in SAMPLES if sample[1] == name)
    content = content if changes is None else content | changes if isinstance(changes, dict) else changes
    with create_directory_with({name: written(name, content), image: b""}) as directory:
        return next(open_benchmark(benchmark, directory)())


def test_hrbench_as_parquet():
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    table = pyarrow.table([[str(cell) for cell in column[1:]] for column in zip(*ROWS, strict=True)], ROWS[0])
    parquet.write_table(table, file := io.BytesIO())

    @fuzz
    @given(damaged(file.getvalue()))
    def check(data):
        with may_refuse():
            marked("hrbench", {"q.parquet": data})

    assert marked("hrbench", {"q.parquet": file.getvalue()})
    check()


def test_results_files():
    outcome = {"answers": ["x"], "choices": [0], "stats": asdict(Stats(1, 1, 1, 0.5))}
    line = {"format_version": 1, "settings": {"model": "m", "mode": "direct"}}
    lines = [
        line | build_result_line(Item(name, b"", "Which?", (("x", "y"),), (0,), "c/d"), outcome)
        for name in "ab"
    ]

    def table(data):
        with create_directory_with({"run.jsonl": data}) as directory:
            return reporting.format_summaries(summarize_files([Path(directory, "run.jsonl")]))

    @fuzz
    @given(versions("run.jsonl", lines))
    def check(data):
        with may_refuse():
            assert table(data)

    assert "100" in table(written("run.jsonl", lines))
    check()
