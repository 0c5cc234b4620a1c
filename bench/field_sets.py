"""The labelled receipts, invoices and forms, their schemas, and a disk cache of model replies and OCR."""

import hashlib
import json
import pickle
import re
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from vabs_fast.backends.base import View
from vabs_fast.evaluate.splits import compute_split
from vabs_fast.ocr import normalize_text, reader
from vabs_fast.parsing.values.dates import find_dates

MODEL = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
DATE = {"type": "string", "format": "date"}
PROPERTIES = {
    "receipts": {
        "company": {"type": "string", "description": "The name of the business that issued the receipt"},
        "date": DATE,
        "total": {"type": "number", "description": "The amount to pay"},
    },
    "invoices": {
        "advertiser": {"type": "string"},
        "contract_num": {"type": "string", "description": "The number of the contract, order or invoice"},
        "gross_amount": {"type": "number", "description": "The gross total"},
        "flight_from": DATE | {"description": "The start date of the flight"},
        "flight_to": DATE | {"description": "The end date of the flight"},
    },
}
DATE_ORDERS = {"receipts": "DMY", "invoices": "MDY"}
MIN_FORM_FIELD_COUNT = 3  # A page costs about the same for any number of fields.
QUESTION = "Read this document."


class Sample(NamedTuple):
    dataset: str
    path: Path
    labels: dict
    properties: dict


def list_samples(data_directory, split):
    """Return the samples of both sets in alternation, so that any prefix has both."""
    datasets = []
    for dataset, file_name in (("receipts", "questions.jsonl"), ("invoices", "fields.jsonl")):
        directory = data_directory / dataset
        samples = (
            Sample(dataset, directory / each["image"], each.get("fields", each), PROPERTIES[dataset])
            for each in read_records(directory / file_name)
        )
        datasets.append([sample for sample in samples if compute_split(sample.path) == split])
    indexed = (pair for samples in datasets for pair in enumerate(samples))
    return [sample for _, sample in sorted(indexed, key=lambda pair: pair[0])]


def list_form_samples(data_directory, split):
    """Return DocVQA pages, with the field X for each question "What is the X?". Their fields all differ."""
    labels_by_path = defaultdict(dict)
    for record in read_records(data_directory / "docvqa" / "questions.jsonl"):
        if match := re.match(r"what is (?:the )?(.+?)\s*\??\n", record["question"], re.IGNORECASE):
            labels_by_path[data_directory / "docvqa" / record["image"]][match[1]] = record["answers"]
    return [
        Sample("forms", path, labels, {name: {"type": "string"} for name in labels})
        for path, labels in labels_by_path.items()
        if compute_split(path) == split and len(labels) >= MIN_FORM_FIELD_COUNT
    ]


def read_records(path):
    return map(json.loads, path.read_text().splitlines())


def build_schema(properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def is_correct(value, sample, name):
    """Compare amounts and dates by value, and texts by their letters and digits."""
    label, declared = sample.labels[name], sample.properties[name]
    if value is None:
        return False
    if declared["type"] == "number":
        amounts = [re.sub(r"^[^\d(-]+|,", "", str(each)) for each in (value, label)]
        return bool(re.fullmatch(r"\d+(\.\d+)?", amounts[0])) and float(amounts[0]) == float(amounts[1])
    if "format" in declared:
        order = DATE_ORDERS[sample.dataset]
        dates = [
            [each.values.get(order, each.values.get("")) for each in find_dates(t)] for t in (value, label)
        ]
        return bool(dates[0]) and dates[0] == dates[1]
    return normalize_text(value) in map(normalize_text, label if isinstance(label, list) else [label])


class DiskCache:
    """Stores each result with the CPU time that computed it. `replayed_seconds` sums that of the hits."""

    def __init__(self, directory):
        directory.mkdir(parents=True, exist_ok=True)
        self._directory, self.replayed_seconds = directory, 0.0

    def get_or_compute(self, key, compute):
        path = self._directory / hashlib.sha256(repr(key).encode()).hexdigest()
        if path.exists():
            result, seconds = pickle.loads(path.read_bytes())
            self.replayed_seconds += seconds
            return result
        start = time.process_time()
        result = compute()
        path.write_bytes(pickle.dumps((result, time.process_time() - start)))
        return result


def describe_prompts(prompts):
    return [
        [
            (part.picture.digest, part.box, part.budget) if isinstance(part, View) else part
            for part in each.parts
        ]
        for each in prompts
    ]


def install_cache(cache, backend):
    """Route `backend`'s calls and all OCR through `cache`."""

    generate, score, recognize_text = backend.generate, backend.score, reader._recognize
    backend.generate = lambda prompts, params: cache.get_or_compute(
        (backend.name, describe_prompts(prompts), params), lambda: generate(prompts, params)
    )
    backend.score = lambda prompts, rule: cache.get_or_compute(
        (backend.name, describe_prompts(prompts), rule), lambda: score(prompts, rule)
    )
    reader._recognize = lambda picture, region: cache.get_or_compute(
        (picture.digest, region), lambda: recognize_text(picture, region)
    )
    reader._recognize.cache_clear = recognize_text.cache_clear


# No sample has any of these. Each tuning request gets two, to fit how a missing field looks.
ABSENT_PROPERTIES = {
    "iban": {"type": "string"},
    "date_of_birth": DATE,
    "passport_number": {"type": "string"},
    "shipping_weight": {"type": "number"},
    "patient_name": {"type": "string"},
    "warranty_expiry_date": DATE,
    "licence_plate": {"type": "string"},
    "late_fee": {"type": "number", "description": "The penalty amount"},
    "destination_airport": {"type": "string"},
}


def build_tuning_schema(sample, index):
    """A field of a receipt or an invoice appears as described, and in upper case as a bare string."""
    properties, absent = sample.properties, list(ABSENT_PROPERTIES.items())
    bare = {name.upper(): {"type": "string"} for name in PROPERTIES.get(sample.dataset, ())}
    return build_schema(properties | bare | dict(absent[(index + offset) % len(absent)] for offset in (0, 4)))
