"""What a batch's table marks for review, and what it reports as skipped."""

import json
import os
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import openpyxl
import pytest
from PIL import Image

from tests.batch.test_batch import QUESTION, WidthBackend, read_table
from tests.support.files import encoded, multi_frame, pdf
from tests.support.scripted import build_reasoner
from vabs_fast import Reasoner
from vabs_fast.batch.directory import list_media_files
from vabs_fast.batch.runner import get_journal_path
from vabs_fast.cli.main import main
from vabs_fast.evaluate import worker
from vabs_fast.result import FieldValue

FORMATS = ["out.csv", "out.xlsx", "out.jsonl"]
FIELDS = {
    "total": FieldValue(
        1250, 0.4, (90, 40, 110, 50), 1, False, "1.250", True, "=The separator is ambiguous."
    ),
    "shop": FieldValue("Quay", 0.99, (10, 10, 40, 20), 0, text="Quay"),
    "date": FieldValue(None, 0.1, needs_review=True, review_reason="It is not on the page."),
}
SCHEMA = json.dumps({"properties": {name: {} for name in FIELDS}})
PNG = encoded(Image.new("RGB", (20, 10)))


@pytest.fixture
def overrides(tmp_path, monkeypatch):
    """The fields to replace in each `Result`. The input has a red page and a blue one."""
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    pages = [Image.new("RGB", (200, 100), colour) for colour in ("red", "blue")]
    Path("in/é #1.tif").write_bytes(multi_frame(pages, "TIFF"))
    reasoner, values = build_reasoner(WidthBackend()), {"confidence": 0.9}
    result = reasoner.ask(PNG, QUESTION, mode="direct")
    monkeypatch.setattr(Reasoner, "ask", lambda *_, **__: replace(result, **values))
    monkeypatch.setattr(worker, "load", lambda *_, **__: reasoner)
    return values


def run_command(output, *arguments):
    assert main(["batch", "in", QUESTION, "--out", output, *arguments]) == 0
    return read_table(output)


def get_marked_cells(path):
    header, row = openpyxl.load_workbook(path).active.rows
    return {name.value: cell for name, cell in zip(header, row, strict=True) if cell.fill.fill_type}


@pytest.mark.parametrize("output", FORMATS)
def test_doubtful_fields_are_marked_in_every_format(overrides, output, capsys):
    overrides["fields"] = FIELDS
    (row,) = run_command(output, "--schema", SCHEMA)
    assert (str(row["needs_review"]), row["total_text"]) == ("True", "1.250")
    assert row["total_review"].endswith("The separator is ambiguous.")
    assert (row["date_review"], row["shop_review"] or None) == ("It is not on the page.", None)
    assert "Rows to review: 1" in capsys.readouterr().out


def test_xlsx_highlights_doubtful_cells_and_links_each_to_its_evidence(overrides):
    overrides["fields"] = FIELDS
    Path("tables").mkdir()
    for _ in range(2):  # The crops are inside the input directory, and must not become rows.
        (row,) = run_command("tables/out.xlsx", "--schema", SCHEMA, "--crops", "in/my #crops")
    cells = get_marked_cells("tables/out.xlsx")
    assert {name: (cell.value, cell.comment.text) for name, cell in cells.items()} == {
        name: (FIELDS[name].value, FIELDS[name].review_reason) for name in ("total", "date")
    }
    assert unquote(cells["total"].hyperlink.target) == row["total_crop"]
    total, date = (Image.open(Path("tables", row[f"{name}_crop"])) for name in cells)
    assert (total.size, date.size) == ((200, 22), (200, 100))
    assert np.argmax(total.getpixel((100, 11))) == 2  # The total is on the blue page.
    assert np.argmax(Image.open(Path("tables", row["shop_crop"])).getpixel((25, 11))) == 0
    assert len(os.listdir("in/my #crops")) == 3


@pytest.mark.parametrize("output", FORMATS)
@pytest.mark.parametrize(
    ("values", "column", "expected", "reason"),
    [
        ({}, "truncated", "False", None),
        ({"truncated": True}, "truncated", "True", "The answer reached its length limit."),
        ({"missing": ["van"]}, "missing", '["van"]', "Not found: van."),
        (
            {"stop_reason": "latency_budget"},
            "stop_reason",
            "latency_budget",
            "The search stopped at its latency budget.",
        ),
        ({"confidence": 0.25}, "confidence", "0.25", "The confidence is below 50%."),
    ],
)
def test_a_doubtful_answer_is_marked_with_its_cause(overrides, output, values, column, expected, reason):
    overrides.update(values)
    (row,) = run_command(output)
    assert str(row[column]).replace("'", '"') == expected
    assert (row["answer_review"] or None, str(row["needs_review"])) == (reason, str(bool(reason)))


@pytest.mark.parametrize("text", ["a" * 32_768, "\N{GRINNING FACE}" * 16_384], ids=["ascii", "astral"])
def test_a_text_cut_at_the_xlsx_cell_limit_is_marked(overrides, text):
    overrides["answer"] = text
    (row,) = run_command("out.xlsx")
    assert (row["answer"], row["truncated"]) == (text[:-1], True)
    assert "32,767" in get_marked_cells("out.xlsx")["answer"].comment.text
    assert run_command("out.jsonl")[0]["truncated"] is False


def test_effort_and_latency_budget_reach_each_row_and_the_journal(overrides, monkeypatch, capsys):
    ask, calls = Reasoner.ask, []
    monkeypatch.setattr(Reasoner, "ask", lambda *_, **options: calls.append(options) or ask())
    for _ in range(2):
        run_command("out.csv", "--effort", "low", "--latency-budget", "2.5")
    assert [(call["effort"], call["latency_budget"]) for call in calls] == [("low", 2.5)]
    assert main(["batch", "in", QUESTION, "--out", "out.csv", "--latency-budget", "2.5"]) == 2
    assert "effort was 'low' and is now 'medium'" in capsys.readouterr().err


def test_fields_journalled_by_an_earlier_release_are_marked_as_unchecked(overrides):
    overrides["fields"] = FIELDS
    run_command("out.jsonl", "--schema", SCHEMA)
    line = json.loads((journal := get_journal_path(Path("out.jsonl"))).read_text())
    line["fields"] = {name: {"value": 7, "confidence": 0.9, "box": None, "place": 0} for name in FIELDS}
    journal.write_text(json.dumps(line))
    (row,) = run_command("out.jsonl", "--schema", SCHEMA)
    assert (row["shop"], row["needs_review"]) == (7, True)
    assert "earlier release" in row["shop_review"]


@pytest.mark.parametrize("output", FORMATS)
def test_every_file_gets_a_row_and_skipped_ones_are_named(overrides, output, capsys):
    Path("elsewhere").mkdir()
    Path("in/linked").symlink_to("../elsewhere")
    files = {"linked/a.png": PNG, "noextension": PNG, "scan.001": pdf([""]), "notes.txt": b"See the %PDF."}
    for name, data in files.items():
        Path("in", name).write_bytes(data)
    for _ in range(2):  # The table and its journal are inside the input directory.
        rows = run_command(f"in/{output}")
    assert [(row["image"], row["error"] or None) for row in rows] == [
        *((name, None) for name in ("linked/a.png", "noextension", "scan.001", "é #1.tif")),
        ("notes.txt", "skipped: it is not an image, a PDF or a video"),
    ]
    printed = capsys.readouterr().out
    assert "Answered 4 of 4" in printed
    assert "Skipped 1: notes.txt" in printed


def test_link_cycles_pipes_and_hidden_entries_are_skipped_with_reasons(tmp_path):
    for name in ("real", ".hidden"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.png").write_bytes(PNG)
    for name, target in {"alias": "real", "real/up": "..", "loop": "loop", "broken": "gone"}.items():
        (tmp_path / name).symlink_to(target)
    os.mkfifo(tmp_path / "pipe.png")
    (tmp_path / ".b.png").write_bytes(PNG)
    (tmp_path / ".DS_Store").write_text("metadata")
    files, skipped = list_media_files(tmp_path)
    assert files == [tmp_path / "real/a.png"]
    reasons = {path.relative_to(tmp_path).as_posix(): reason for path, reason in skipped.items()}
    assert list(reasons) == [".b.png", ".hidden", "alias", "broken", "loop", "pipe.png", "real/up"]
    assert reasons["alias"] == f"it is the same directory as {tmp_path / 'real'}"
    assert reasons["broken"] == "No such file or directory"
