"""Records the default mode on real questions, fits the shipped policy, and replays it on held-out ones.

    python -m bench.fit_policy DATA DETAILS PHOTOS [--save]

DATA holds docvqa/, invoices/, receipts/, signs/, drone/, traffic_lights/ and coco/. DETAILS is the output of
bench.questions.gather, and PHOTOS has large photos. Recordings are kept, so a run resumes.
"""

import argparse
import hashlib
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

import vabs_fast
from vabs_fast.evaluate.intervals import compute_paired_interval
from vabs_fast.evaluate.item import Item
from vabs_fast.evaluate.policy.fitting import fit_min_benefit, fit_policy
from vabs_fast.evaluate.policy.recording import Recording, record_questions
from vabs_fast.evaluate.policy.replay import Replay, replay_recording
from vabs_fast.evaluate.readers import open_benchmark
from vabs_fast.evaluate.splits import compute_split
from vabs_fast.scoring.calibration.policy import EFFORTS, Policy, get_policy_path, save_policy
from vabs_fast.scoring.calibration.profile import SHIPPED_DIRECTORY
from vabs_fast.search.anytime import DETECTION_STEP
from vabs_fast.utils.filesystem import get_cache_directory

MODEL = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
# The number of files of each set, which bounds the recording time.
TUNE_COUNTS = {"docvqa": 26, "invoices": 7, "receipts": 12, "signs": 11, "open signs": 11, "drone": 8}
TUNE_COUNTS |= {"objects": 24, "presence": 10, "needles": 10, "details": 5, "lights": 5}
REPORT_COUNTS = {"docvqa": 18, "invoices": 5, "receipts": 14, "signs": 7, "drone": 17}
COST_FRACTIONS = {"low": 0.2, "medium": 0.38, "high": 0.8}
FLIGHT_NAME_LENGTH = 7
# The prior says only that a step is worth something, and that a higher score is better evidence.
PRIOR = Policy({}, {"evidence": 1, "focus": 1}, {}, 0.5, {"low": 0.1, "medium": 0.03, "high": 0.005})

type Sets = dict[str, list[Recording]]
type FileIndices = dict[str, list[int]]  # of each recording; questions on one file are correlated


def list_groups(name: str, split: str, paths: argparse.Namespace) -> list[list[Item]]:
    """Return the questions of each file of a set's half."""
    if name == "open signs":
        return [
            [replace(item, orders=((),), expected=(item.orders[0][item.expected[0]],)) for item in group]
            for group in list_groups("signs", split, paths)
        ]
    if name in ("needles", "presence"):
        benchmark = open_benchmark(
            name, str(paths.photos), split=split, count=24, objects=paths.data / "coco"
        )
        return [[item] for item in benchmark()]
    if name in ("objects", "lights"):
        reader, directory = ("objects", "coco") if name == "objects" else ("vstar", "traffic_lights")
        return [
            [item] for item in open_benchmark(reader, str(paths.data / directory), split=split, count=40)()
        ]
    path = paths.details / "details.jsonl" if name == "details" else paths.data / name / "questions.jsonl"
    groups = defaultdict(list)
    for item in open_benchmark("custom", str(path), metric="contains")():
        file_name = item.files[0].name
        if compute_split(Path(file_name[:FLIGHT_NAME_LENGTH] if name == "drone" else file_name)) == split:
            groups[file_name].append(item)
    if name == "details":
        return list(groups.values())
    # The first byte decided the split, and the others shuffle the files.
    return [groups[key] for key in sorted(groups, key=lambda key: hashlib.sha256(key.encode()).digest()[1:])]


def record_sets(
    reasoner: vabs_fast.Reasoner, split: str, paths: argparse.Namespace
) -> tuple[Sets, FileIndices]:
    """The tilings are the most expensive steps, so only some of the tuning files get them."""
    sets, file_indices, is_report = defaultdict(list), defaultdict(list), split == "report"
    for name, count in (REPORT_COUNTS if is_report else TUNE_COUNTS).items():
        for index, items in enumerate(list_groups(name, split, paths)[:count]):
            skipped = [] if is_report else [DETECTION_STEP] if index % 3 == 2 else [DETECTION_STEP, "native"]
            if not is_report and index % 3 == 1 and name not in ("docvqa", "invoices", "receipts"):
                skipped.append("tiling")
            directory = get_cache_directory("recordings")
            recordings = record_questions(
                reasoner, items, directory, runs_direct=is_report, skipped_steps=skipped
            )
            sets[name] += recordings
            file_indices[name] += [index] * len(recordings)
    return sets, file_indices


def fit_sets(sets: Sets) -> Policy:
    recordings = [each for recordings in sets.values() for each in recordings]
    budgeted = [recordings for name, recordings in sets.items() if name in REPORT_COUNTS]
    # The presence threshold is fitted at the default effort, so the fit is repeated once that is known.
    policy = fit_min_benefit(budgeted, fit_policy(recordings, PRIOR), COST_FRACTIONS)
    policy = fit_policy(recordings, replace(PRIOR, min_benefit=policy.min_benefit))
    return fit_min_benefit(budgeted, policy, COST_FRACTIONS)


def replay_set(recordings: list[Recording], policy: Policy, effort: str) -> list[Replay]:
    return [replay_recording(each, policy, effort) for each in recordings]


def print_report(tune: Sets, report: Sets, file_indices: FileIndices, policy: Policy) -> None:
    print("set | questions | direct | low | medium | high | medium - direct | medium, set left out")
    for name, recordings in report.items():
        direct = [each.direct_score for each in recordings]
        others = {other: each for other, each in tune.items() if name not in other}
        runs = [replay_set(recordings, policy, effort) for effort in EFFORTS]
        runs.append(replay_set(recordings, fit_sets(others), "medium"))
        direct_cost = fmean(each.direct_cost for each in recordings)
        *cells, left_out = (
            f"{100 * score:.0f} at {cost / direct_cost:.2f}"
            for score, _, cost in (np.mean(run, 0) for run in runs)
        )
        low, high = compute_paired_interval(
            [each.score - score for each, score in zip(runs[1], direct, strict=True)], file_indices[name]
        )
        interval = f"{100 * low:+.0f} to {100 * high:+.0f}"
        print(name, len(recordings), f"{100 * fmean(direct):.0f}", *cells, interval, left_out, sep=" | ")

    recordings = [each for recordings in report.values() for each in recordings]
    replays = replay_set(recordings, policy, "medium")
    for label, is_present in (("recall", 1), ("specificity", 0)):
        pairs = [
            (each.direct_score, replay.score)
            for each, replay in zip(recordings, replays, strict=True)
            if each.is_presence and each.steps[0].score == is_present
        ]
        print(f"{label} of {len(pairs)}: direct, medium", np.mean(pairs, 0).round(2))
    scores, confidences, _ = np.array(replays).T
    bins = np.minimum(confidences * 5, 4).astype(int)
    error = sum(abs((scores - confidences)[bins == index].sum()) for index in range(5)) / len(scores)
    is_high = confidences >= 0.8
    print(f"calibration error {error:.3f}")
    print(f"{is_high.mean():.0%} have a confidence of 0.8 or more, and score {scores[is_high].mean():.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "details", "photos"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--save", action="store_true", help="replace the shipped policy")
    arguments, reasoner = parser.parse_args(), vabs_fast.load(MODEL)
    tune, _ = record_sets(reasoner, "tune", arguments)
    policy = fit_sets(tune)
    print("tuning questions:", {name: len(recordings) for name, recordings in tune.items()})
    if arguments.save:
        save_policy(policy, SHIPPED_DIRECTORY / get_policy_path(reasoner.backend).name)
    print_report(tune, *record_sets(reasoner, "report", arguments), policy)


if __name__ == "__main__":
    main()
