"""Fits the confidence of `find` on the tuning halves, and reports on the other halves.

    python -m bench.fit_find DATA PHOTOS [--save] [--report]

DATA holds coco/, signs/ and drone/, and PHOTOS has large photos. Recordings are kept, so a run resumes.
"""

import json
from collections import Counter
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
import typer
from scipy.optimize import minimize
from scipy.special import expit

import vabs_fast
from bench.find_recording import record_backend, record_detector
from bench.find_sets import Query, label_boxes, list_general_queries, list_queries, list_scene_queries
from vabs_fast.backends.base import View
from vabs_fast.detectors.registry import DEFAULT_DETECTOR, get_detector
from vabs_fast.pipelines.detection.candidates import list_regions, propose_candidates
from vabs_fast.pipelines.detection.match_model import (
    FORMAT_VERSION,
    MIN_CONFIDENCE,
    WEIGHTS_PATH,
    MatchModel,
    load_match_model,
)
from vabs_fast.pipelines.detection.verification import verify_candidates
from vabs_fast.scoring.calibration.policy import predict_probability
from vabs_fast.scoring.crop_scorer import CropScorer
from vabs_fast.scoring.prompts import get_scoring_rule
from vabs_fast.utils.cancellation import ignore_progress

MODEL = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
# The number of photos of each set, which bounds the recording time. None is all.
PHOTO_COUNTS = {"coco": None, "signs": None, "drone": 17}
SCENE_COUNT = 8
L2_PENALTY = 0.3


def list_sets(data_directory, photo_directory, split):
    sets = {name: list_queries(data_directory, name, split, count) for name, count in PHOTO_COUNTS.items()}
    return sets | {
        "coco, general names": list_general_queries(data_directory / "coco", split),
        "scenes": list_scene_queries(photo_directory, split, SCENE_COUNT),
    }


class Sample(NamedTuple):
    query: Query
    candidates: list


def propose_samples(detector, queries):
    for query in queries:
        picture = View.of(query.photo).picture
        regions = list_regions(picture.box, None)
        yield Sample(query, propose_candidates(picture, regions, query.name, detector, ignore_progress))


def verify_samples(scorer, prior, samples):
    for query, candidates in samples:
        view = View.of(query.photo)
        yield Sample(
            query, list(verify_candidates(candidates, prior, view, query.name, scorer, ignore_progress))
        )


def fit_logistic(sets, excluded_features=()):
    samples = [sample for each in sets.values() for sample in each]
    rows = [candidate.features for sample in samples for candidate in sample.candidates]
    labels = np.array(
        [y for query, candidates in samples for y in label_boxes([c.box for c in candidates], query.boxes)]
    )
    names = [name for name in rows[0] if name not in excluded_features]
    inputs = np.array([[row[name] for name in names] for row in rows])

    def compute_loss(weights):
        logits = inputs @ weights
        loss = (np.logaddexp(0, logits) - labels * logits).sum() + L2_PENALTY * weights @ weights / 2
        return loss, inputs.T @ (expit(logits) - labels) + L2_PENALTY * weights

    weights = minimize(compute_loss, np.zeros(len(names)), jac=True).x
    return dict(zip(names, weights.round(3).tolist(), strict=True))


def rank_boxes(sample, weights, threshold=MIN_CONFIDENCE):
    """Return (confidence, box) pairs, as `find` would."""
    pairs = ((predict_probability(weights, features), box) for box, features in sample.candidates)
    return sorted((pair for pair in pairs if pair[0] >= threshold), reverse=True)


def count_outcomes(queries, rankings):
    counts = Counter()
    for query, ranking in zip(queries, rankings, strict=True):
        labels = label_boxes([box for _, box in ranking], query.boxes)
        counts.update(hits=sum(labels), expected=len(query.boxes), all_matches=len(labels))
        if query.boxes:
            counts.update(matches=len(labels), present=1, top_hits=sum(labels[:1]))
        else:
            counts.update(absent=1, empty=not labels)
    return counts


def print_outcomes(label, queries, rankings):
    counts = count_outcomes(queries, rankings)
    template = (
        "precision {0[hits]}/{0[matches]}, recall {0[hits]}/{0[expected]}, top match right "
        "{0[top_hits]}/{0[present]}, absent objects without a match {0[empty]}/{0[absent]}"
    )
    print(f"  {label}: {template.format(counts)}", flush=True)


def print_calibration(label, ranked_queries):
    """Print the expected calibration error of the matches, in five bins."""
    pairs = [
        (confidence, is_hit)
        for query, ranking in ranked_queries
        for (confidence, _), is_hit in zip(
            ranking, label_boxes([box for _, box in ranking], query.boxes), strict=True
        )
    ]
    confidences, labels = np.array(pairs).T
    bins = np.minimum(5 * confidences, 4).astype(int)
    error = sum(abs((labels - confidences)[bins == index].sum()) for index in range(5)) / len(pairs)
    print(f"{label}: calibration error {error:.3f} on {len(pairs)} matches")
    for index in np.unique(bins):
        in_bin = bins == index
        print(
            f"  mean confidence {confidences[in_bin].mean():.2f}: {labels[in_bin].sum():.0f}/{in_bin.sum()}"
        )


def print_report(reasoner, scorer, detector, sets, verified):
    """`verified` has the tuning sets, for the fits that leave one out."""
    model, results = load_match_model(), {}
    for name, all_queries in sets.items():
        queries = [query for query in all_queries if query.is_main]
        samples = list(propose_samples(detector, queries))
        scored = list(verify_samples(scorer, model.prior, samples))
        others = {other: each for other, each in verified.items() if not other.startswith(name.split(",")[0])}
        left_out = fit_logistic(others)
        rankings = {
            "find": [[(m.confidence, m.box) for m in reasoner.find(q.photo, q.name)] for q in queries],
            "set left out": [rank_boxes(each, left_out) for each in scored],
            "portable": [rank_boxes(each, model.portable_posterior) for each in scored],
            "detector alone": [rank_boxes(each, model.prior) for each in samples],
            "every verified box": [rank_boxes(each, model.posterior, 0) for each in scored],
        }
        print(f"{name}: {fmean(len(each.candidates) for each in scored):.1f} verified crops a query")
        for label, ranking in rankings.items():
            print_outcomes(label, queries, ranking)
            results.setdefault(label, []).extend(zip(queries, ranking, strict=True))
    for label in ("find", "set left out"):
        print_calibration(label, results[label])


@torch.inference_mode()
def main(data_directory: Path, photo_directory: Path, save: bool = False, report: bool = False):
    reasoner = vabs_fast.load(MODEL)
    scorer = CropScorer(reasoner.backend, reasoner.prepare(), get_scoring_rule(vabs_fast.Config()))
    detector = get_detector("auto", reasoner.backend.device)
    assert detector, f"cannot load {DEFAULT_DETECTOR}"
    record_backend(reasoner.backend)
    record_detector(detector)

    proposed = {
        name: list(propose_samples(detector, queries))
        for name, queries in list_sets(data_directory, photo_directory, "tune").items()
    }
    prior = fit_logistic(proposed)
    verified = {name: list(verify_samples(scorer, prior, samples)) for name, samples in proposed.items()}
    posterior, portable = fit_logistic(verified), fit_logistic(verified, ["logit", "embedding_distance"])
    fingerprints = detector.fingerprint, reasoner.backend.fingerprint
    model = MatchModel(*fingerprints, prior, posterior, portable)
    print(text := json.dumps({"format_version": FORMAT_VERSION, **model._asdict()}, indent=1))
    if save:
        WEIGHTS_PATH.write_text(text + "\n")
    for name, samples in verified.items():
        rankings = [rank_boxes(sample, posterior) for sample in samples]
        print_outcomes(f"{name}, tuning half", [sample.query for sample in samples], rankings)
    if report:
        sets = list_sets(data_directory, photo_directory, "report")
        print_report(reasoner, scorer, detector, sets, verified)


if __name__ == "__main__":
    typer.run(main)
