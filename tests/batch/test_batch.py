import csv
import datetime
import json
import os
import subprocess
import sys
from pathlib import Path

import openpyxl
import pytest
from PIL import Image

from tests.support.scripted import AttentionBackend, build_generation, build_reasoner
from vabs_fast.batch.rows import read_table_rows
from vabs_fast.batch.runner import get_journal_path
from vabs_fast.batch.tables import write_table
from vabs_fast.cli.main import main
from vabs_fast.evaluate import worker
from vabs_fast.evaluate.results import read_results

QUESTION = "What is in this image?"


class WidthBackend(AttentionBackend):
    """It answers with the width of the image, so that a row with another's answer shows."""

    def __init__(self):
        super().__init__({})

    def generate_reply(self, prompt, params):
        self.asked.append(width := prompt.parts[0].picture.size[0])
        is_field_prompt = prompt.parts[-1].endswith("Answer briefly.")
        text = str(width) if is_field_prompt else f"{width} wide"
        return build_generation([text], -0.1)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos/é b").mkdir(parents=True)
    for width, name in enumerate(["a.png", "b.jpg", "é b/c.pdf"], 20):
        Image.new("RGB", (width, 10)).save(f"photos/{name}", resolution=300)
    backend = WidthBackend()
    monkeypatch.setattr(worker, "load", lambda *_, **__: build_reasoner(backend))
    return backend


def read_table(path):
    if path.endswith(".jsonl"):
        return list(map(json.loads, Path(path).read_text("utf-8").splitlines()))
    if path.endswith(".csv"):
        with open(path, encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))
    header, *rows = openpyxl.load_workbook(path).active.values
    return [dict(zip(header, row, strict=True)) for row in rows]


@pytest.mark.parametrize("out", ["out.csv", "out.xlsx", "out.jsonl"])
def test_a_directory_becomes_a_table_and_a_bad_file_costs_one_row(model, out):
    for name in ("bad.png", "._a.png", "notes.txt"):
        Path("photos", name).write_text("no image")
    assert main(["batch", "photos", QUESTION, "--out", out]) == 0
    rows = read_table(out)
    assert list(rows[0])[:6] == ["image", "answer", "confidence", "box", "page", "error"]
    assert [(row["image"], row["answer"] or None, bool(row["error"])) for row in rows] == [
        ("a.png", "20 wide", False),
        ("b.jpg", "21 wide", False),
        ("bad.png", None, True),
        ("é b/c.pdf", "22 wide", False),
        ("notes.txt", None, True),
    ]
    assert float(rows[0]["confidence"]) == 0.905
    assert "bad.png" in rows[2]["error"]


def test_a_rerun_answers_only_what_is_new_changed_or_failed(model):
    Path("photos/bad.png").write_text("no image")
    assert main(arguments := ["batch", "photos", QUESTION, "--out", "out.csv"]) == 0
    model.asked.clear()
    os.remove("photos/b.jpg")
    for width, name in enumerate(["a.png", "bad.png", "new.png"], 30):
        Image.new("RGB", (width, 10)).save(f"photos/{name}")
    assert main(arguments) == 0
    assert sorted(model.asked) == [30, 31, 32]
    assert [row["answer"] for row in read_table("out.csv")] == ["30 wide", "31 wide", "32 wide", "22 wide"]


def test_a_tables_own_columns_are_kept_as_they_were_named(model):
    Path("in.csv").write_text(
        f"Site ID;Image;Question;Answer\n007;photos/b.jpg;{QUESTION};mine\n8;gone.png;{QUESTION};\n"
        f"007;photos/b.jpg;{QUESTION};=1+1\n"
    )
    assert main(["batch", "in.csv", "--out", "out.xlsx"]) == 0
    rows = read_table("out.xlsx")
    assert [(row["Site ID"], row["Answer"], row["vabs_answer"]) for row in rows] == [
        ("007", "mine", "21 wide"),
        ("8", None, None),
        ("007", "=1+1", "21 wide"),
    ]
    assert "gone.png" in rows[1]["error"]
    assert model.asked == [21]


def test_a_workbooks_dates_stay_dates(model):
    workbook, day = openpyxl.Workbook(), datetime.datetime(2024, 2, 1)
    for row in (["Taken on", "image", "question"], [day, "photos/a.png", QUESTION]):
        workbook.active.append(row)
    workbook.save("in.xlsx")
    assert main(["batch", "in.xlsx", "--out", "out.xlsx"]) == 0
    assert read_table("out.xlsx")[0]["Taken on"] == day


def test_each_field_of_a_schema_gets_a_column(model):
    Path("s.json").write_text('{"properties": {"width": {"type": "integer"}}, "required": ["width"]}')
    assert main(["batch", "photos", "--schema", "s.json", "--out", "out.jsonl"]) == 0
    first = read_table("out.jsonl")[0]
    assert (first["width"], first["width_confidence"], first["page"]) == (20, 0.905, 1)
    assert (first["answer"], list(first["box"])) == ('{"width": 20}', ["width"])


def test_text_never_becomes_a_formula(tmp_path):
    texts = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "a;=1", "-5.25", "bell\a"]
    for name in ("out.csv", "out.xlsx"):
        write_table(tmp_path / name, ["=head"], [[text] for text in texts])
    cells = [row["'=head"] for row in read_table(str(tmp_path / "out.csv"))]
    assert cells == ["'=1+1", "'+A1", "'-2+3", "'@SUM(A1)", "'\t'=1", "a;'=1", "-5.25", "bell\a"]
    column = openpyxl.load_workbook(tmp_path / "out.xlsx").active["A"]
    assert [cell.value for cell in column] == ["=head", *texts[:-1], "bell\ufffd"]
    assert {cell.data_type for cell in column} == {"s"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["photos", QUESTION, "--out", "out.pdf"], ".csv, .xlsx or .jsonl"),
        (["photos", "--out", "out.csv"], "give a question"),
        (["gone", QUESTION, "--out", "out.csv"], "no such file"),
        (["photos", QUESTION, "--out", "gone/out.csv"], "cannot write"),
        (["in.csv", "--out", "in.csv"], "replace the questions"),
        (["in.csv", QUESTION, "--out", "out.csv"], "its own questions"),
        (["photos", QUESTION, "--out", "out.csv", "--crops", "in.csv"], "cannot write"),
        (["photos", QUESTION, "--out", "out.csv", "--crops", "photos"], "must differ"),
        (["photos", QUESTION, "--out", "out.csv", "--effort", "huge"], "unknown effort"),
        (["photos", "--schema", "{oops", "--out", "out.csv"], "not JSON"),
    ],
)
def test_bad_arguments_are_refused_before_the_model_loads(model, monkeypatch, capsys, arguments, cause):
    monkeypatch.setattr(worker, "load", lambda *_, **__: pytest.fail("the model was loaded"))
    Path("in.csv").write_text("image,question\nphotos/a.png,Why?\n")
    assert main(["batch", *arguments]) == 2
    assert cause in capsys.readouterr().err


KILLED_AT_THE_TENTH = """
import os, sys
from tests.support.scripted import AttentionBackend, build_reasoner
from vabs_fast.cli.main import main
from vabs_fast.evaluate import worker

class KillingBackend(AttentionBackend):
    def generate_reply(self, prompt, params):
        if len(self.asked) == 9:
            os.kill(os.getpid(), 9)
        reply = super().generate_reply(prompt, params)
        return reply._replace(text=f"{prompt.parts[0].size[0]} wide")

worker.load = lambda *_, **__: build_reasoner(KillingBackend({}))
main(sys.argv[1:])
"""


def test_a_killed_run_loses_and_doubles_nothing(model):
    Path("many").mkdir()
    for width in range(10, 30):
        Image.new("RGB", (width, 10)).save(f"many/{width}.png")
    arguments = ["batch", "many", QUESTION, "--out", "out.csv"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_THE_TENTH, *arguments], env=environment)
    assert killed.returncode == -9
    kept = len(read_results(get_journal_path(Path("out.csv"))))
    assert 0 < kept < 20
    assert main(arguments) == 0
    assert len(model.asked) == 20 - kept
    assert [row["answer"] for row in read_table("out.csv")] == [f"{width} wide" for width in range(10, 30)]


def test_jsonl_stores_non_finite_numbers_as_text(tmp_path):
    write_table(path := tmp_path / "a.jsonl", ["a", "b"], [[float("nan"), [float("inf")]]])
    assert path.read_text() == '{"a": "NaN", "b": ["Infinity"]}\n'


def test_no_formula_hides_behind_a_semicolon(tmp_path):
    write_table(tmp_path / "a.csv", ["file", "answer"], [["p.png", "x;=1+1;\t@y"]])
    for delimiter in ";\t":
        rows = csv.reader((tmp_path / "a.csv").read_text().splitlines(), delimiter=delimiter)
        assert not any(cell.startswith(("=", "@")) for row in rows for cell in row)


def test_columns_that_only_grading_reads_may_hold_anything(tmp_path):
    (tmp_path / "q.csv").write_text("image,question,metric,target\na.png,What?,revenue,9\n")
    (row,) = read_table_rows(tmp_path / "q.csv")
    assert (row.cells["metric"], row.item.targets) == ("revenue", ())


@pytest.mark.parametrize("line_end", [b"\r", b"\r\n"])
def test_a_journal_with_other_line_ends_resumes(model, line_end):
    assert main(command := ["batch", "photos", QUESTION, "--out", "out.csv"]) == 0
    journal, rows = get_journal_path(Path("out.csv")), read_table("out.csv")
    journal.write_bytes(journal.read_bytes().replace(b"\n", line_end))
    Image.new("RGB", (30, 10)).save("photos/0.png")
    model.asked.clear()
    assert main(command) == 0
    assert (model.asked, read_table("out.csv")[1:], len(read_results(journal))) == ([30], rows, 4)


def test_a_journal_without_line_ends_is_refused_and_kept(model, capsys):
    assert main(command := ["batch", "photos", QUESTION, "--out", "out.csv"]) == 0
    journal = get_journal_path(Path("out.csv"))
    journal.write_bytes(joined := journal.read_bytes().replace(b"\n", b" "))
    assert (main(command), journal.read_bytes()) == (2, joined)
    assert "journal, line 1" in capsys.readouterr().err


def test_a_file_that_changes_after_it_is_hashed_fails_until_the_rerun(model, monkeypatch):
    def load_and_change_file(*_, **__):
        Image.new("RGB", (300, 10)).save("photos/a.png")
        monkeypatch.setattr(worker, "load", lambda *_, **__: build_reasoner(model))
        return build_reasoner(model)

    monkeypatch.setattr(worker, "load", load_and_change_file)
    assert main(command := ["batch", "photos", QUESTION, "--out", "out.csv"]) == 0
    assert "a.png: it has changed" in read_table("out.csv")[0]["error"]
    assert main(command) == 0
    assert read_table("out.csv")[0]["answer"] == "300 wide"
