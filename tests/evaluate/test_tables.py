"""Questions files whose labels could be misread or shown to the model, and runs that cannot work."""

import datetime
import errno
import json
import math
import os
from pathlib import Path
from unicodedata import normalize

import openpyxl
import pytest

from tests.support.scenes import photo
from vabs_fast import InputError
from vabs_fast.cli.main import main
from vabs_fast.evaluate.readers import open_benchmark

HEADER = ["image", "question", "answer"]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(path, benchmark="custom"):
    return list(open_benchmark(benchmark, str(path))())


def read_csv(text):
    Path("q.csv").write_text(text, "utf-8")
    (item,) = read("q.csv")
    return item


def read_record(**fields):
    Path("q.jsonl").write_text(json.dumps({"image": "a.png", "question": "Which?", **fields}))
    (item,) = read("q.jsonl")
    return item


@pytest.mark.parametrize("label", ["B", "（B）", "Ｂ", "白色", "B. 白色", "B、白色"])
def test_a_chinese_question_is_graded_by_its_option(label):
    item = read_csv(f"image,question,answer\na.png,车是什么颜色？A. 红色 B. 白色,{label}")
    assert (item.question, item.orders, item.expected) == ("车是什么颜色？", (("红色", "白色"),), (1,))


def test_a_doubtful_list_is_options_only_if_the_answer_is_one_of_its_letters():
    text = "A van.\nA. red\nB. white"
    assert read_record(question=text, answer="B").orders == (("red", "white"),)
    assert read_record(question=text, answer="red and white").orders == ((),)
    panels = "It has two panels: (a) before and (b) after. Which is darker?"
    assert read_record(question=panels, answer="b").question == panels


@pytest.mark.parametrize(
    ("columns", "cells", "cause"),
    [
        ("target", "white", "column 'target'.*rename it to answer or to targets"),
        ("Target,options", "B,red|white", "column 'target'"),
        ("targets,options", "white,red|white", "column of targets"),
        ("target,answer", "White,white", "column of targets"),
        ("targets,answer", "the white van,white", "column of targets"),
        ("target,options,answer", "B,red|white,white", "column of targets"),
        ("targets,options,answer", "white van,red|white,B", "column of targets"),
    ],
)
def test_a_label_never_becomes_a_target(columns, cells, cause):
    with pytest.raises(InputError, match=f"line 2: .*{cause}"):
        read_csv(f"image,question,{columns}\na.png,Colour of the van?,{cells}")


@pytest.mark.parametrize(
    "fields",
    [
        {"targets": ["van"]},
        {"targets": ["tired dog"], "answer": "red"},
        {"targets": ["van"], "question": "Is the van or the dog nearer?", "answer": "van"},
        {"targets": ["van", "dog"], "options": ["van", "dog"], "answer": "A"},
    ],
)
def test_targets_that_give_nothing_away_are_kept(fields):
    assert read_record(**fields).targets == tuple(fields["targets"])


@pytest.mark.parametrize(
    "fields",
    [
        {"choices": ["1", "2", "3"], "label": 1},
        {"choices": ["1", "2", "3"], "label": "1"},
        {"options": [3, 2, 1], "answer": 3},
    ],
)
def test_a_number_that_could_be_a_position_is_refused(fields):
    with pytest.raises(InputError, match=r"line 1: .*position.*letter"):
        read_record(**fields)


def test_a_number_that_can_only_be_an_options_text_is_read():
    assert read_record(options=[10, 20, 30], label=20).expected == (1,)
    assert read_csv("image,question,options,answer\na.png,How many?,1|2|3,1").expected == (0,)


@pytest.mark.parametrize("missing", [math.nan, "NaN", "nan", "#N/A", [math.nan]])
def test_a_missing_value_is_no_label(missing):
    assert read_record(answer=missing, targets=math.nan).expected == ()
    assert read_record(answer=missing, A="x", B="y", C=math.nan).orders == (("x", "y"),)


def test_a_whole_number_that_was_written_with_a_point_is_met_without_it():
    assert read_record(answer=12.0).alternatives == ("12",)
    assert read_record(options=["10", "12"], answer=12.0).expected == (1,)


def test_nan_may_be_an_option():
    assert read_record(options=["0", "NaN"], answer="NaN").expected == (1,)


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def test_a_workbook_as_people_lay_it_out():
    book = workbook(
        ["My questions"],
        [],
        [None, "Image", "Question", "A", "B", "Answer", "Asked on"],
        [None, "a.png", "How many?", 2, 3.0, 3, datetime.date(2026, 1, 2)],
        [None, None, "What is it?", None, None, " a van "],
        [],
    )
    book.active.merge_cells("B4:B5")
    book.create_sheet("Notes", 0).append(["Read me"])
    book.save("q.xlsx")
    Path("~$q.xlsx").touch()
    assert [(item.image.name, item.question, item.orders, item.expected) for item in read(".")] == [
        ("a.png", "How many?", (("2", "3"),), (1,)),
        ("a.png", "What is it?", ((),), ("a van",)),
    ]


@pytest.mark.parametrize(
    ("value", "form", "shown"),
    [
        (0.1 + 0.2, "General", "0.3"),
        (0, "General", "0"),
        (15.1, "0.00", "15.10"),
        (2.5, "0", "3"),
        (7, "000", "007"),
        (0.25, "0%", "25%"),
        (1234.5, "#,##0.00", "1,234.50"),
    ],
)
def test_a_number_is_read_as_its_cell_shows_it(value, form, shown):
    book = workbook(HEADER, ["a.png", "What?", value])
    book.active["C2"].number_format = form
    book.save("q.xlsx")
    assert read("q.xlsx")[0].expected == (shown,)


@pytest.mark.parametrize(("value", "cause"), [(datetime.date(2018, 5, 6), "as Text"), ("#REF!", "#REF!")])
def test_a_cell_whose_text_is_not_known_is_named(value, cause):
    workbook(HEADER, ["a.png", "When?", value]).save("q.xlsx")
    with pytest.raises(InputError, match=f"row 2: cell C2 .*{cause}"):
        read("q.xlsx")


def test_a_second_sheet_of_questions_is_not_dropped():
    book = workbook(HEADER, ["a.png", "What?"])
    book.copy_worksheet(book.active).title = "More"
    book.save("q.xlsx")
    with pytest.raises(InputError, match="'Sheet' and 'More'"):
        read("q.xlsx")


@pytest.mark.parametrize("source", [".", "data/test-0.parquet"])
@pytest.mark.parametrize("image", [{"bytes": b"pixels", "path": "a.jpg"}, b"pixels", "a.jpg"])
def test_vstar_as_parquet_alone(source, image):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    text = "Material? (A) rubber (B) cotton Answer with the option's letter from the given choices directly."
    Path("data").mkdir()
    if isinstance(image, str):
        Path("data/a.jpg").write_bytes(b"pixels")
    for number in range(2):
        row = {"image": image, "text": text, "category": "c", "question_id": str(number), "label": "B"}
        parquet.write_table(pyarrow.Table.from_pylist([row]), f"data/test-{number}.parquet")
    items = read(source, "vstar")
    assert [item.id for item in items] == (["0", "1"] if source == "." else ["0"])
    assert {(item.load_media(), item.question, item.orders, item.expected) for item in items} == {
        (b"pixels", "Material?", (("rubber", "cotton"),), (1,))
    }


@pytest.fixture
def evaluate(capsys):
    """Gives the exit status and last line of a run on two images. By default its model cannot load."""
    Path("q.csv").write_text("image,question\na.png,What?\nb.png,What?")
    photo(20, 20).save("a.png")

    def run(model="./none", out="out.jsonl"):
        status = main(["eval", "custom", "q.csv", "--mode=direct", f"--model={model}", f"--out={out}"])
        return status, capsys.readouterr().err.splitlines()[-1]

    return run


def test_a_run_with_no_image_stops_before_the_model_loads(evaluate):
    assert "cannot load model" in evaluate()[1]
    Path("a.png").unlink()
    status, line = evaluate()
    assert (status, "no item's image exists, starting with a.png" in line) == (2, True)


def test_a_run_in_which_every_item_fails_fails(evaluate, checkpoint):
    Path("a.png").write_text("no image")
    status, line = evaluate(checkpoint("smolvlm"))
    assert (status, "every item failed" in line) == (1, True)


def failing(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


def test_a_results_file_that_cannot_be_written_shows_before_the_model_loads(evaluate, monkeypatch):
    Path("directory").mkdir()
    assert evaluate(out="directory") == (2, "vabs: cannot write directory: it is not a regular file")
    monkeypatch.setattr("tempfile.TemporaryFile", failing(errno.ENOSPC))
    assert evaluate() == (2, "vabs: cannot write out.jsonl: No space left on device")
    # File modes do not bind root, who runs the tests in a container.
    Path("out.jsonl").touch()
    open_path = Path.open
    refuse = failing(errno.EACCES)
    monkeypatch.setattr(
        Path,
        "open",
        lambda path, mode="r", *a, **k: (refuse if "a" in mode else open_path)(path, mode, *a, **k),
    )
    assert evaluate() == (2, "vabs: cannot write out.jsonl: Permission denied")


def test_a_disk_that_fills_during_a_run_is_one_line(evaluate, checkpoint, monkeypatch):
    model = checkpoint("smolvlm")
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    assert evaluate(model) == (2, "vabs: cannot write out.jsonl: No space left on device")


def test_escape_codes_in_a_file_do_not_reach_the_terminal(evaluate):
    Path("q.csv").write_text("image,question\n\x1b[2J\x9b0m\x07.png,What?", "utf-8")
    assert "\ufffd[2J\ufffd0m\ufffd.png" in evaluate()[1]


@pytest.mark.parametrize("table_form", ["NFC", "NFD"])
@pytest.mark.parametrize(("directory_form", "file_form"), [("NFC", "NFC"), ("NFD", "NFD"), ("NFC", "NFD")])
def test_file_name_matches_in_either_unicode_form(table_form, directory_form, file_form):
    directory = Path(normalize(directory_form, "re\u00e7us"))
    directory.mkdir()
    (directory / normalize(file_form, "caf\u00e9.png")).write_bytes(b"image")
    assert read_record(image=normalize(table_form, "re\u00e7us/caf\u00e9.png")).load_media() == b"image"
    missing_name = normalize(table_form, "re\u00e7us/th\u00e9.png")
    assert read_record(image=missing_name).image == Path(missing_name)


@pytest.mark.parametrize(
    ("question", "has_instruction"),
    [
        ("Who wrote it?\nAnswer the question using a single word or phrase.", True),
        ("Reply in one word: what is it?", True),
        ("Which phrase is printed on the sign?", False),
        ("What is the answer? It is under a word on the left.", False),
    ],
)
def test_short_answer_is_requested_only_once(question, has_instruction):
    Path("a.png").touch()
    assert bool(read_record(question=question, answer="x").build_job(False).context) != has_instruction
