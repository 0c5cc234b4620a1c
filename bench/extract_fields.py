"""Compares `auto` with `direct` on one schema for each data set: python -m bench.extract_fields DATA CACHE.

DATA holds receipts/ and invoices/. Model replies and OCR are stored in CACHE with their CPU time, so an
interrupted run resumes. Give a new CACHE to measure again. Every document starts with empty model caches.
"""

import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import typer
from PIL import Image, ImageDraw

import vabs_fast
from bench.field_sets import (
    DATE,
    MODEL,
    QUESTION,
    DiskCache,
    build_schema,
    install_cache,
    is_correct,
    list_samples,
)


class Outcome(NamedTuple):
    cells: list[tuple[bool, bool]]  # for each field, whether it is correct and whether it needs review
    cpu_seconds: float


def warm_up(reasoner):
    """Load the OCR models and the locale data, which a process does only once."""
    image = Image.new("RGB", (400, 120), "white")
    ImageDraw.Draw(image).text((20, 20), "Invoice date: 03/04/2026\nTotal: 1.250 EUR", "black", font_size=26)
    reasoner.ask(image, QUESTION, schema=build_schema({"date": DATE, "total": {"type": "number"}}))


def run_sample(reasoner, cache, sample, mode):
    reasoner.clear_cache()
    start = time.process_time() + cache.replayed_seconds
    result = reasoner.ask(sample.path, QUESTION, schema=build_schema(sample.properties), mode=mode)
    seconds = time.process_time() + cache.replayed_seconds - start
    cells, errors = [], {}
    for name, field in result.fields.items():
        cells.append((is_right := is_correct(field.value, sample, name), field.needs_review))
        errors |= {} if is_right else {name: field.value}
    marked = [name for name, field in result.fields.items() if field.needs_review]
    print(f"{sample.path.name} {mode}: {seconds:.1f} s, incorrect: {errors}, marked: {marked}", flush=True)
    return Outcome(cells, seconds)


def summarize(outcomes):
    cells = [cell for outcome in outcomes for cell in outcome.cells]
    unmarked = [is_right for is_right, is_marked in cells if not is_marked]
    correct_count = sum(is_right for is_right, _ in cells)
    seconds = sum(outcome.cpu_seconds for outcome in outcomes) / len(outcomes)
    return (
        f"{len(outcomes)} documents, {correct_count} of {len(cells)} fields correct, "
        f"{len(cells) - len(unmarked)} marked, {sum(unmarked)} of {len(unmarked)} unmarked correct, "
        f"{seconds:.1f} CPU seconds each"
    )


def main(
    data_directory: Path,
    cache_directory: Path,
    split: str = "report",
    direct_invoice_count: int | None = None,
    model: str = MODEL,
):
    """`direct` runs on every receipt, and on the first `direct_invoice_count` invoices."""
    reasoner, cache, outcomes = vabs_fast.load(model), DiskCache(cache_directory), defaultdict(list)
    warm_up(reasoner)
    install_cache(cache, reasoner.backend)
    for sample in list_samples(data_directory, split):
        outcomes[sample.dataset, "auto"].append(outcome := run_sample(reasoner, cache, sample, "auto"))
        if (
            sample.dataset == "receipts"
            or len(outcomes.get(("invoices", "direct"), ())) != direct_invoice_count
        ):
            outcomes[sample.dataset, "direct"].append(run_sample(reasoner, cache, sample, "direct"))
            outcomes[sample.dataset, "direct's documents in auto"].append(outcome)
    for (dataset, name), group in sorted(outcomes.items()):
        print(f"{dataset}, {name}: {summarize(group)}")


if __name__ == "__main__":
    typer.run(main)
