"""Compares what a worker returned with an item's labels."""

from pathlib import Path
from statistics import fmean

from vabs_fast.evaluate.item import FINGERPRINT_VERSION, Item
from vabs_fast.evaluate.metrics import grade
from vabs_fast.evaluate.results import Line
from vabs_fast.evaluate.worker import Outcome
from vabs_fast.media import Box


def grade_order(item: Item, order: int, answer: str, choice: int | None) -> float:
    """From 0 to 1, for a labelled item asked with its options in that order."""
    if item.judge:
        return item.judge(answer)
    expected, options = item.expected[order], item.orders[order]
    if isinstance(expected, str):
        return max(grade(item.metric, answer, each) for each in (expected, *item.alternatives))
    # By text, since some benchmarks repeat an option.
    return float((answer if choice is None else options[choice]) == options[expected])


def build_result_line(item: Item, outcome: Outcome, mode: str = "auto") -> Line:
    """`correct` is the mean grade over the option orders: 0 if the item failed, None with no label."""
    answers, choices = outcome.get("answers", []), outcome.get("choices", [])
    is_labelled = bool(item.expected or item.judge)
    grades = [
        grade_order(item, order, answer, choices[order] if choices else None)
        for order, answer in enumerate(answers if is_labelled else ())
    ]
    first = item.expected[0] if item.expected else None
    line: Line = {
        "id": item.id,
        "image": str(item.image) if isinstance(item.image, Path) else list(map(str, item.files)) or None,
        "media_digest": None if item.files else item.hash_with_media(()),  # It identifies an unnamed image.
        "question": item.question,
        "answer": answers[0] if answers else None,
        "expected": item.orders[0][first] if isinstance(first, int) else first,
        "correct": sum(grades) / len(item.orders) if is_labelled else None,
        "confidence": _average_confidence(outcome),
        "stop_reason": outcome.get("stop_reason"),
        "error": outcome.get("error"),
        "category": item.category,
        "boxes": outcome.get("boxes"),
        "found_in": outcome.get("found_in"),
        "missing": outcome.get("missing"),
        "truncated": outcome.get("truncated"),
        "image_size": outcome.get("image_size"),
        "hit": None if mode == "direct" else _compute_hit(item, outcome),
        "agreement": outcome.get("agreement"),
        "stats": outcome.get("stats"),
        "orders": [
            {"options": options, "choice": choice, "probabilities": probabilities}
            for options, choice, probabilities in zip(
                item.orders, choices, outcome.get("probabilities", []), strict=False
            )
            if options
        ],
        "episodes": [
            episode | {"correct": grades[order] if is_labelled else None}
            for order, episode in enumerate(outcome.get("episodes", []))
        ],
        "fingerprint": item.compute_fingerprint(),
        "fingerprint_version": FINGERPRINT_VERSION,
    }
    if outcome.get("fields"):
        line["fields"] = outcome["fields"]
    return line


def _average_confidence(outcome: Outcome) -> float | None:
    """The mean over the option orders, as `correct` is. A mode or a model may give none."""
    known = [value for value in outcome.get("confidence") or () if value is not None]
    return fmean(known) if known else None


def _compute_hit(item: Item, outcome: Outcome) -> bool | None:
    """Whether a winning crop is from the right image or time, and such crops hold what is labelled.

    That is every target, and any one piece of evidence. A search that found nothing has missed.
    """
    if not (item.boxes or item.evidence or item.span):
        return None
    crops = [
        box
        for name, box in outcome.get("boxes", {}).items()
        if not item.span or item.span[0] <= outcome["found_in"][name] < item.span[1]
    ]
    has_targets = all(_is_covered(box, crops) for box in item.boxes)
    has_evidence = not item.evidence or any(_is_covered(box, crops) for box in item.evidence)
    return bool(crops) and has_targets and has_evidence


def _is_covered(box: Box, crops: list[Box]) -> bool:
    x, y = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
    return any(x0 <= x < x1 and y0 <= y < y1 for x0, y0, x1, y1 in crops)
