"""Fits the model that ranks a field's candidates: python -m bench.fit_fields DATA CACHE [--save].

DATA holds receipts/, invoices/ and docvqa/, of which only the tuning half is read. The model's drafts and the
pages' text are recorded in CACHE, so a later run only refits. Figures are cross-validated by document.
"""

import functools
import json
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import typer
from rich.progress import track
from scipy.optimize import minimize

import vabs_fast
from bench.field_sets import (
    MODEL,
    QUESTION,
    DiskCache,
    build_tuning_schema,
    is_correct,
    list_form_samples,
    list_samples,
)
from vabs_fast.media import read_media
from vabs_fast.parsing.schema import Schema
from vabs_fast.pipelines.extraction import ranking
from vabs_fast.pipelines.extraction.candidates import list_candidates
from vabs_fast.pipelines.extraction.document import Document
from vabs_fast.pipelines.extraction.field_cells import FieldCells
from vabs_fast.pipelines.extraction.fields import FieldReader
from vabs_fast.pipelines.extraction.labels import FieldQuery
from vabs_fast.pipelines.extraction.pipeline import build_draft
from vabs_fast.pipelines.extraction.review import MIN_CONFIDENCE
from vabs_fast.pipelines.extraction.tables import list_tables
from vabs_fast.request import Request, RequestContext
from vabs_fast.utils.profiling import Profiler

# Each sign is fixed, since a few hundred examples would invert some. The other features are positive.
NEGATIVE_FEATURES = {
    "none_presence",
    "is_label",
    "wrap_count",
    "is_continued",
    "is_partial",
    "extra_digits",
    "extra_comma",
    "trailing_code",
    "ocr_error",
}
L2_PENALTY = 0.1
FOLD_COUNT = 5


class Example(NamedTuple):
    sample_index: int
    name: str
    options: list
    is_expected: np.ndarray  # for each option; that of no value is expected if no other is


def record_sample(backend, sample, schema):
    with Profiler(backend.usage, None, None) as profiler:
        parsed = Request.parse(QUESTION, schema=schema)
        request = RequestContext(
            **vars(parsed), media=read_media(sample.path), backend=backend, profiler=profiler
        )
        fields, reader = request.schema.fields, FieldReader(request)
        document = Document(request, fields)
        parts = [document.build_prefix(document.overviews)] * len(fields)
        drafts = map(
            build_draft, fields, reader.generate_drafts(fields, parts), reader.score_presence(fields, parts)
        )
        return list(drafts), document.pages


def list_examples(index, sample, drafts, pages):
    candidates = [each for page_index, page in pages.items() for each in list_candidates(page, page_index)]
    tables = {page_index: list_tables(page) for page_index, page in pages.items()}
    fields = Schema.parse(build_tuning_schema(sample, index)).fields
    for field, draft in zip(fields, drafts, strict=True):
        cells = FieldCells(field, tables, candidates)
        options = ranking.list_options(FieldQuery(field, fields), cells, draft, candidates, pages)
        name = field.name if field.name in sample.labels else field.name.lower()
        matches = [
            name in sample.labels and is_correct(each.candidate.text, sample, name) for each in options[1:]
        ]
        label = (
            "(absent)"
            if name not in sample.labels
            else "(forms)"
            if sample.dataset == "forms"
            else field.name
        )
        yield Example(index, label, options, np.array([not any(matches), *matches]))


def fit_coefficients(examples, names):
    """Maximize the probability of the expected options."""
    matrix = np.concatenate([build_matrix(example, names) for example in examples])
    is_expected = np.concatenate([example.is_expected for example in examples])
    example_indices = np.repeat(range(len(examples)), [len(example.options) for example in examples])

    def compute_loss(weights):
        odds = np.exp(matrix @ weights)
        totals, expected = (np.bincount(example_indices, each) for each in (odds, odds * is_expected))
        residuals = odds / totals[example_indices] - odds * is_expected / expected[example_indices]
        loss = np.log(totals / expected).sum() + L2_PENALTY * weights @ weights
        return loss, residuals @ matrix + 2 * L2_PENALTY * weights

    bounds = [
        (None, 0) if name in NEGATIVE_FEATURES or name.startswith("n_") else (0, None) for name in names
    ]
    weights = minimize(compute_loss, np.zeros(len(names)), jac=True, bounds=bounds, tol=1e-5).x
    return dict(zip(names, weights.round(2).tolist(), strict=True))


def build_matrix(example, names):
    return np.array([[option.features.get(name, 0) for name in names] for option in example.options])


def cross_validate(examples, names):
    """Yield each example with its best candidate's index and probability, from a fit on other documents."""
    for fold in range(FOLD_COUNT):
        coefficients = fit_coefficients(
            [each for each in examples if each.sample_index % FOLD_COUNT != fold], names
        )
        for example in (each for each in examples if each.sample_index % FOLD_COUNT == fold):
            probabilities = ranking.compute_probabilities(example.options, coefficients)
            if len(probabilities) > 1:
                yield example, 1 + probabilities[1:].argmax(), probabilities[1:].max()


def fit_and_report(examples):
    names = list(
        dict.fromkeys(name for example in examples for each in example.options[:2] for name in each.features)
    )
    outcomes = defaultdict(list)
    for example, index, probability in cross_validate(examples, names):
        outcomes[example.name].append((example.is_expected[index], probability))
    for name, rows in outcomes.items():
        unmarked = [is_right for is_right, probability in rows if probability >= MIN_CONFIDENCE]
        correct_count = sum(is_right for is_right, _ in rows)
        print(
            f"{name:14} {correct_count} of {len(rows)} correct; {sum(unmarked)} of {len(unmarked)} unmarked"
        )
    return fit_coefficients(examples, names)


def main(
    data_directory: Path,
    cache_directory: Path,
    limit: int | None = None,
    model: str = MODEL,
    save: bool = False,
):
    """`save` replaces the shipped weights."""
    cache, examples = DiskCache(cache_directory), []
    load_backend = functools.cache(lambda: vabs_fast.load(model).backend)
    samples = list_samples(data_directory, "tune") + list_form_samples(data_directory, "tune")
    for index, sample in enumerate(track(samples[:limit], "Reading")):
        schema = build_tuning_schema(sample, index)
        drafts, pages = cache.get_or_compute(
            (model, sample.path.name, schema),
            lambda s=sample, schema=schema: record_sample(load_backend(), s, schema),
        )
        examples += list_examples(index, sample, drafts, pages)
    print(weights := json.dumps(fit_and_report(examples), indent=2))
    if save:
        Path(ranking.__file__).with_name("weights.json").write_text(weights + "\n")


if __name__ == "__main__":
    typer.run(main)
