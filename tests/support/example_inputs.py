"""Small generated stand-ins for the files and data sets that the manual's examples name."""

import base64
import csv
import io
import json
from functools import partial
from pathlib import Path

from PIL import Image

from tests.support.clips import panning, write_clip
from tests.support.files import pdf
from tests.support.manual import ROOT, list_blocks
from tests.support.scenes import photo
from tests.support.sudoku_reader import GIVENS
from vabs_fast.evaluate.generators.maps import Lake
from vabs_fast.evaluate.generators.sudokus import Sheet
from vabs_fast.evaluate.splits import SPLITS, compute_split

QUESTION, OPTIONS = "What colour is the van?", ["red", "white"]
_LINE = "Vendor: Acme Ltd, who supplied the goods that are listed on this invoice. Total: 12.50 EUR"


def list_split_names(suffix):
    """Return one file name in each half of a benchmark."""
    names = {compute_split(Path(f"{number}{suffix}")): f"{number}{suffix}" for number in range(10)}
    return [names[split] for split in SPLITS]


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")


def write_records(path, records):
    write_text(path, "\n".join(map(json.dumps, records)))


def write_table(path, rows, delimiter=","):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    write_text(path, text.getvalue())


def write_image(path, pixels=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    (photo(160, 120, sum(path.name.encode())) if pixels is None else Image.fromarray(pixels)).save(path)


def write_pdf(path, page_count=1, paragraph_count=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = "BT /F 10 Tf 14 TL 72 740 Td " + f"({_LINE}) ' (Thank you.) ' " * paragraph_count + "ET"
    path.write_bytes(pdf([content] * page_count, size=(612, 792)))


def write_photos(directory):
    for name in list_split_names(".jpg"):
        write_image(directory / name)


def write_coco(directory):
    write_photos(directory)
    names, files = ("bus", "couch"), list_split_names(".jpg")
    region = {"bbox": [10, 10, 90, 90], "area": 8100, "segmentation": [[10, 10, 100, 10, 100, 100, 10, 100]]}
    data = {
        "categories": [{"id": index, "name": name} for index, name in enumerate(names)],
        "images": [{"id": i, "file_name": file, "width": 160, "height": 120} for i, file in enumerate(files)],
        "annotations": [{"id": index, "image_id": index, "category_id": index, **region} for index in (0, 1)],
    }
    write_text(directory / "instances_val.json", json.dumps(data))


def write_questions(path, **columns):
    """Each image is asked about with both labels, so that a random model answers half correctly.

    A table starts with an open question, because random weights behind an endpoint cannot choose a letter.
    """
    write_photos(path.parent)
    rows = [
        {"image": name, "question": QUESTION, "options": " | ".join(OPTIONS), "answer": answer, **columns}
        for name in list_split_names(".jpg")
        for answer in OPTIONS
    ]
    if path.suffix == ".csv":
        write_table(path, [rows[0] | {"options": ""}, *rows])
    else:
        write_records(path, rows)


def write_vstar(directory):
    for name in list_split_names(".jpg"):
        write_image(path := directory / "direct_attributes" / name)
        labels = {"target_object": ["van"], "bbox": [[10, 10, 40, 30]]}
        write_text(path.with_suffix(".json"), json.dumps({"question": QUESTION, "options": OPTIONS} | labels))


def write_lmms_vstar(directory):
    text = f"{QUESTION}\n(A) red\n(B) white"
    write_image(directory / "test/0.jpg")
    record = {"file_name": "0.jpg", "text": text, "label": "A", "category": "colour", "question_id": "0"}
    write_records(directory / "test/metadata.jsonl", [record])


def write_hrbench(directory):
    photo(160, 120).save(file := io.BytesIO(), "JPEG")
    row = {"index": 0, "question": QUESTION, "answer": "A", "category": "single"}
    row["image"] = base64.b64encode(file.getvalue()).decode()
    row |= dict(zip("ABCD", [*OPTIONS, "blue", "green"], strict=True))
    for size in ("4k", "8k"):
        write_table(directory / f"hr_bench_{size}.tsv", [row], delimiter="\t")


def write_vsp(directory):
    write_image(directory / "level3/img/0.png", Lake(("@__", "#__", "*__"), 40).draw())
    rows = ("| Row 1 | @ | _ | _ |", "| Row 2 | # | _ | _ |", "| Row 3 | * | _ | _ |")
    write_text(directory / "level3/table/0.txt", "\n".join(rows))


def write_benchmark_data(directory):
    """Write the data sets that the scripts in bench/ read."""
    for name in ("docvqa", "invoices", "signs", "drone"):
        write_questions(directory / name / "questions.jsonl")
    date = "01/02/2026"
    fields = {"company": "Acme", "date": date, "total": "12.50"}
    write_questions(directory / "receipts/questions.jsonl", fields=fields)
    fields = {"advertiser": "Acme", "contract_num": "7", "gross_amount": "12.50"}
    fields |= {"flight_from": date, "flight_to": date}
    for name in (names := list_split_names(".pdf")):
        write_pdf(directory / "invoices" / name)
    write_records(directory / "invoices/fields.jsonl", [{"image": name, **fields} for name in names])
    write_vstar(directory / "traffic_lights")
    write_coco(directory / "coco")


def write_benchmark_module(path):
    """Write the test that the profiling page shows."""
    blocks = list_blocks("python", [ROOT / "docs/guides/profiling.md"])
    tests = "".join(block.code for block in blocks if block.code.startswith("def test_"))
    write_image(Path("street.jpg"))
    write_text(path, f"import vabs_fast\n\nreasoner = vabs_fast.load()\n{tests}")


_SCHEMA = {"properties": {"vendor": {"type": "string"}, "total": {"type": "number"}}}
# The first pattern that matches a path selects its writer.
_WRITERS = {
    **dict.fromkeys(["photos", "PHOTOS", "other-photos", "nature"], write_photos),
    **dict.fromkeys(["questions.csv", "receipts.jsonl"], write_questions),
    **dict.fromkeys(["coco", "COCO"], write_coco),
    "DATA": write_benchmark_data,
    "details": lambda directory: write_questions(directory / "details.jsonl"),
    "documents": lambda directory: write_pdf(directory / "manual.pdf", page_count=2, paragraph_count=20),
    "invoices": lambda directory: write_pdf(directory / "invoice.pdf"),
    "invoice.json": partial(write_text, text=json.dumps(_SCHEMA)),
    "board.jpg": lambda path: write_image(path, Sheet(GIVENS, 40).draw()),
    "test_speed.py": write_benchmark_module,
    "craigwu/vstar_bench": write_vstar,
    "lmms-lab-encoder/vstar-bench": write_lmms_vstar,
    "DreamMr/HR-Bench": write_hrbench,
    "VSP": write_vsp,
    "*.jpg": write_image,
    "*.png": write_image,
    "*.pdf": write_pdf,
    "*.mp4": lambda path: write_clip(path, panning(12), range(0, 3000, 250)),
}


def create_inputs(names):
    """Create each of `names` that has a stand-in and does not exist, in the working directory."""
    for path in map(Path, names):
        write = next((writer for pattern, writer in _WRITERS.items() if path.match(pattern)), None)
        if write and not path.is_absolute() and not path.exists():
            write(path)
