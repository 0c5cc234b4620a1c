"""Each benchmark in each form that users have it in."""

import base64
import csv
import json
import tracemalloc
from collections import Counter
from pathlib import Path

import huggingface_hub
import pytest

from tests.support.benchmarks import read
from tests.support.scenes import photo
from vabs_fast import InputError
from vabs_fast.evaluate.readers import open_benchmark
from vabs_fast.parsing.question import parse_question


@pytest.fixture
def vstar(tmp_path):
    for number in range(40):
        directory = tmp_path / ("direct_attributes", "relative_position")[number % 2]
        directory.mkdir(exist_ok=True)
        photo(20, 20).save(directory / f"sa_{number}.{'JPG' if number == 3 else 'jpg'}")
        notes = {"target_object": ["van"], "bbox": [[2, 3, 4, 5]], "question": "Colour?"}
        (directory / f"sa_{number}.json").write_text(json.dumps({**notes, "options": ["red", "b", "c", "d"]}))
    return tmp_path


def test_vstar_directories_hide_that_the_first_option_is_right(vstar):
    items = read("vstar", vstar)
    assert Counter(item.category for item in items) == {"direct_attributes": 20, "relative_position": 20}
    assert {item.orders[0][item.expected[0]] for item in items} == {"red"}
    assert {item.expected[0] for item in items} == {0, 1, 2, 3}
    assert (items[0].targets, items[0].boxes) == (("van",), ((2, 3, 6, 8),))
    assert items == read("vstar", vstar) != read("vstar", vstar, seed=1)


def test_vstar_listing_from_the_hub(vstar, monkeypatch):
    text = (
        "Material?\n(A) rubber\n(B) cotton\nAnswer with the option's letter from the given choices directly."
    )
    line = {
        "image": "direct_attributes/sa_0.jpg",
        "text": text,
        "category": "c",
        "question_id": 0,
        "label": "B",
    }
    (vstar / "test_questions.jsonl").write_text(json.dumps(line))
    directories = {("craigwu/vstar_bench", "dataset"): vstar}
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda name, repo_type, **_: directories[name, repo_type]
    )
    (item,) = read("vstar", "craigwu/vstar_bench")
    assert (item.question, item.orders, item.expected) == ("Material?", (("rubber", "cotton"),), (1,))
    assert item.boxes == ((2, 3, 6, 8),)
    with pytest.raises(InputError, match="the hub did not give it"):
        read("vstar", "nobody/nothing")


OPTIONS = ["None", 'a "sign"', "27", "N/A"]
ORDERS = tuple(tuple(OPTIONS[(column - turn) % 4] for column in range(4)) for turn in range(4))


def hrbench_rows(questions, size=100):
    for number in range(questions):
        image = base64.b64encode(bytes([number]) * size).decode()
        for turn, options in enumerate(ORDERS):
            row = {"index": 4 * number + turn, "answer": "ABCD"[turn], "question": "What is\nwritten?"}
            row |= dict(zip("ABCD", options, strict=True))
            yield {**row, "category": ("single", "cross")[number % 2], "cycle_category": turn, "image": image}


def write_hrbench(path, rows):
    rows = list(rows)
    if path.suffix == ".parquet":
        pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
        parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0], delimiter="\t")
            writer.writeheader()
            writer.writerows(rows)
    return path


@pytest.mark.parametrize("form", ["tsv", "parquet", "tsv with references", "json"])
def test_hrbench_has_one_item_for_a_questions_four_orders(tmp_path, form):
    rows = list(hrbench_rows(3))
    if form == "json":
        listed = ["".join(f"{c}. {o}\n" for c, o in zip("ABCD", options, strict=True)) for options in ORDERS]
        records = [
            {**r, "answer": list("ABCD"), "options": listed, "input_image": f"{r['index']}.jpg"}
            for r in rows[::4]
        ]
        (tmp_path / "annotation_hr-bench_4k.json").write_text(json.dumps(records, indent=1))
        for number in range(3):
            (tmp_path / f"{4 * number}.jpg").write_bytes(bytes([number]) * 100)
    else:
        if form.endswith("references"):
            rows = [{**r, "image": r["index"] // 4 * 4} if r["cycle_category"] else r for r in rows]
        write_hrbench(tmp_path / f"hr_bench_4k.{form.split()[0]}", rows)
    items = read("hrbench", tmp_path)
    assert [(item.id, item.category) for item in items] == [("0", "FSP"), ("4", "FCP"), ("8", "FSP")]
    assert {(item.question, item.orders, item.expected) for item in items} == {
        ("What is\nwritten?", ORDERS, (0, 1, 2, 3))
    }
    assert [item.build_job(False).image for item in items] == [bytes([n]) * 100 for n in range(3)]


def test_hrbench_does_not_guess_between_sizes(tmp_path):
    for size, questions in (("4k", 1), ("8k", 2)):
        write_hrbench(tmp_path / f"hr_bench_{size}.tsv", hrbench_rows(questions))
    assert len(read("hrbench", tmp_path, split="8K")) == 2
    with pytest.raises(InputError, match="--split"):
        read("hrbench", tmp_path)


def test_hrbench_memory_does_not_grow_with_the_file(tmp_path):
    peaks = []
    for questions in (3, 30):
        path = write_hrbench(tmp_path / f"{questions}.tsv", hrbench_rows(questions, 200_000))
        tracemalloc.start()
        assert sum(1 for _ in open_benchmark("hrbench", str(path))()) == questions
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


CLEAN = (
    'image,question,options,answer\nin/a.png,"Colour, roughly?",red | café,café\nb.png,What is it?,,a van\n'
)
OBJECTS = [
    {"image": "in/a.png", "question": "Colour, roughly?", "options": ["red", "café"], "answer": "B"},
    {"image": "b.png", "question": "What is it?", "options": None, "answer": "a van"},
]
FORMS = {
    "clean.csv": CLEAN,
    "windows.CSV": "\ufeff" + CLEAN.replace("\n", "\r\n").replace("in/", "in\\"),
    "old mac.csv": CLEAN.replace("\n", "\r"),
    "semicolons.csv": "sep=;\nimage;question;options;answer\n"
    "in/a.png;Colour, roughly?;red|café;(b)\nb.png;What is it?;;a van",
    "title.csv": "My questions,,,\n,,,\n" + CLEAN.replace("\nb.png", "\n,,,\nb.png") + "\n\n",
    "columns.tsv": " Image \tQUESTION\tOption A\tOption B\tAnswer\t\n"
    "in/a.png\tColour, roughly?\tred\tcafé\tB\t\nb.png\tWhat is it?\t\t\ta van\n",
    "list.csv": CLEAN.replace("red | café", '"[""red"", ""café""]"'),
    "pasted.csv": CLEAN.replace("What is it", "What\xa0is\xa0it"),
    "typed.csv": CLEAN.replace('?",red | café', '? (A) red (B) café",'),
    "clean.jsonl": "\n".join(map(json.dumps, OBJECTS)),
    "pretty.jsonl": "\ufeff" + "\r\n\r\n".join(json.dumps(o, indent=2, ensure_ascii=False) for o in OBJECTS),
    "list.json": json.dumps(OBJECTS),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_users_file_as_programs_save_it(tmp_path, name):
    (tmp_path / name).write_bytes(FORMS[name].encode())
    items = [
        (i.id, i.image.relative_to(tmp_path), i.question, i.orders, i.expected)
        for i in read("custom", tmp_path / name)
    ]
    assert items == [
        ("1", Path("in/a.png"), "Colour, roughly?", (("red", "café"),), (1,)),
        ("2", Path("b.png"), "What is it?", ((),), ("a van",)),
    ]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.csv", CLEAN.encode("cp1252"), "not UTF-8"),
        ("a.csv", CLEAN.encode("utf-16"), "not UTF-8"),
        ("a.csv", CLEAN.replace('"', ""), "line 2: it has more cells"),
        ("a.csv", CLEAN.replace('?"', "?"), "line 2: unexpected end"),
        ("a.csv", CLEAN.replace("question", "prompt"), "no header row names the columns image and question"),
        ("a.csv", CLEAN.replace("answer", "Question"), "appears twice"),
        ("a.csv", CLEAN.replace("b.png", ""), "line 3: it has no 'image'"),
        ("a.csv", CLEAN.replace(",café", ",2"), "'2' is neither"),
        ("a.csv", CLEAN.replace("red | café,café", "B | A,A"), "more than one option"),
        ("a.csv", CLEAN.replace("red | café", '"red, café"'), "2 to 26"),
        ("a.csv", "image,question,A,B,C\na.png,Which?,red,,blue", "gap"),
        ("a.jsonl", FORMS["clean.jsonl"][:-5], "line 2"),
        ("a.jsonl", "[1, 2]", "expected a JSON object"),
        ("a.xlsx", "PK", "damaged, encrypted or no workbook"),
        ("a.numbers", "PK", r"save the questions as \.csv"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_faulty_file_names_the_place_and_the_cause(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read("custom", tmp_path / name)


def write_records(directory, *records):
    (directory / "a.json").write_text(json.dumps(records))
    return directory / "a.json"


@pytest.mark.parametrize(
    ("columns", "cells"),
    [
        ("image", "a.png | in\\b.png"),
        ("Images", '"[""a.png"", ""in/b.png""]"'),
        ("Image 2,Image 1,Image 3", "in/b.png,a.png,"),
    ],
)
def test_several_images_keep_their_order(tmp_path, columns, cells):
    (tmp_path / "a.csv").write_text(f"question,{columns}\nWhich?,{cells}")
    (item,) = read("custom", tmp_path)
    assert item.image == (tmp_path / "a.png", tmp_path / "in/b.png")


def test_a_video_with_a_metric_a_benefit_and_several_answers(tmp_path):
    rows = [
        "video,question,answers,metric,benefit",
        "a.MP4,Whose?,Coke | Coca-Cola,ANLS,-0.25",
        "b.mkv,Far?,3,,0",
    ]
    (tmp_path / "a.csv").write_text("\n".join(rows))
    assert [
        (i.load_media(), i.expected, i.alternatives, i.metric, i.benefit) for i in read("custom", tmp_path)
    ] == [
        (tmp_path / "a.MP4", ("Coke",), ("Coca-Cola",), "anls", -0.25),
        (tmp_path / "b.mkv", ("3",), (), "exact", 0),
    ]


PUBLISHED = {
    "problem_id": 7,
    "problem": "<image>\nWhich?",
    "data_type": "image",
    "problem_type": "multiple choice",
    "options": ["A. red", "B. blue"],
    "solution": "<answer>B</answer>",
    "path": "./in/a.png",
}
OPEN = {"options": [], "solution": "<think>So.</think><answer> 2.5 </answer>"}


@pytest.mark.parametrize(
    ("change", "fields"),
    [
        ({}, {"id": "7", "question": "Which?", "orders": (("red", "blue"),), "expected": (1,)}),
        ({"delta_s": 0.375}, {"benefit": 0.375, "category": "image/multiple choice", "metric": "exact"}),
        ({"options": ["A. B", "B. A"]}, {"orders": (("B", "A"),), "expected": (1,)}),
        ({"solution": "<answer>blue</answer>"}, {"expected": (1,)}),
        ({"problem": "Which?<image>\nA. red\nB. blue"}, {"question": "Which?", "orders": (("red", "blue"),)}),
        ({"problem": "<image><image>\nIs <image> nearer?\n<image>"}, {"question": "Is image 3 nearer?"}),
        ({"problem": "<image> is left of <image>?"}, {"question": "image 1 is left of image 2?"}),
        ({"problem": "<video>Which?", "path": ["a.mp4"]}, {"question": "Which?"}),
        (
            OPEN | {"problem_type": "numerical"},
            {"orders": ((),), "expected": ("2.5",), "metric": "numerical"},
        ),
        (OPEN | {"problem_type": "regression"}, {"metric": "regression"}),
        (OPEN | {"problem_type": "OCR"}, {"metric": "ocr"}),
        (OPEN | {"problem_type": "free-form"}, {"metric": "rouge"}),
    ],
)
def test_adatoolers_records_as_published(tmp_path, change, fields):
    (item,) = read("custom", write_records(tmp_path, PUBLISHED | change))
    assert {name: getattr(item, name) for name in fields} == fields


@pytest.mark.parametrize(
    ("change", "fields"),
    [
        ({}, {"id": "q7", "question": "Which?", "orders": (("red", "blue"),), "expected": (1,)}),
        ({"answer": "<answer>A</answer>"}, {"expected": (0,), "benefit": -0.25}),
        ({"answer": ["A", "B"]}, {"expected": ("A, B",), "metric": "letters"}),
        ({"question": "How many?", "answer": ["3"], "problem_type": "numerical"}, {"metric": "numerical"}),
        ({"is_video": True, "image": ["1.jpg", "2.jpg"]}, {"category": "video/multiple choice"}),
    ],
)
def test_the_rl_records_that_the_authors_script_reads(change, fields, tmp_path):
    record = {
        "qid": "q7",
        "question": "<image>Which?\nA. red\nB. blue",
        "image": ["a.png"],
        "is_video": False,
        "answer": ["B"],
        "problem_type": "multiple choice",
        "Tool_Benefit_Score": -0.25,
    }
    (item,) = read("custom", write_records(tmp_path, record | change))
    assert {name: getattr(item, name) for name in fields} == fields


def test_several_right_options_are_asked_as_an_open_question(tmp_path):
    record = PUBLISHED | {"solution": "<answer>B,A</answer>", "path": ["a.png", "b.png"]}
    (item,) = read("custom", write_records(tmp_path, record))
    assert (item.expected, item.metric, len(item.files)) == (("A, B",), "letters", 2)
    assert "[B] blue" in item.question
    assert parse_question(item.question).options == item.orders[0] == ()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"metric": "bleu"}, "unknown metric 'bleu'"),
        ({"problem_type": "tracking"}, "problem_type 'tracking'"),
        ({"delta_s": "0,25"}, "benefit must be a number"),
        ({"path": ["a.png", "b.mp4"]}, "one video, or images"),
        ({"solution": "<answer>C</answer>"}, "'C' is neither"),
        ({"options": [], "problem_type": "regression"}, "cannot grade against the answer 'B'"),
    ],
)
def test_a_faulty_record_is_found_on_reading(tmp_path, change, cause):
    with pytest.raises(InputError, match=f"entry 2: .*{cause}"):
        read("custom", write_records(tmp_path, PUBLISHED, PUBLISHED | change))
