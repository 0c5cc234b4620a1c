"""The Tool Benefit Score: how much better a model answers each item with tools than without."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from vabs_fast.errors import InputError
from vabs_fast.evaluate.item import Item
from vabs_fast.evaluate.results import Line
from vabs_fast.evaluate.worker import Method
from vabs_fast.media import read_image
from vabs_fast.parsing.question import LETTERS
from vabs_fast.train.sets import SetWriter

SCORED = "scored.jsonl"
_WITH, _WITHOUT = "with-tools.jsonl", "without-tools.jsonl"

type Items = Callable[[], Iterator[Item]]
type Evaluate = Callable[[Items, Method, Path], list[Line]]
"""This is `runner.evaluate` with its options already given."""


def repeat_items(items: Items, runs: int) -> Items:
    """Repeats each item's first order of options `runs` times, which the agent runs as one batch."""

    def each() -> Iterator[Item]:
        for item in items():
            if not item.expected:
                raise InputError(f"item {item.id!r} has no answer to check against")
            yield replace(item, orders=item.orders[:1] * runs, expected=item.expected[:1] * runs)

    return each


def score_benefit(
    items: Items, method: Method, out: Path, runs: int, evaluate: Evaluate
) -> tuple[list[float], int]:
    """Writes the items with their scores, and returns the scores and the number of failures. It resumes."""
    writer, means = SetWriter(out, _WITH), []
    config = replace(method.config, sampling=method.config.sampling or 1.0)
    if not config.max_calls:
        raise InputError("max_calls is 0, so there would be no tools to score")
    for name, arm in ((_WITH, config), (_WITHOUT, replace(config, max_calls=0, min_calls=0))):
        lines = evaluate(repeat_items(items, runs), replace(method, mode="agent", config=arm), out / name)
        means.append({line["id"]: line["correct"] for line in lines if not line["error"]})
    scores = {id: mean - means[1][id] for id, mean in means[0].items() if id in means[1]}
    writer.write_records(
        SCORED, (_build_record(item, scores[item.id], writer) for item in items() if item.id in scores)
    )
    return list(scores.values()), len(lines) - len(scores)


def _build_record(item: Item, benefit: float, writer: SetWriter) -> dict[str, Any]:
    images = [os.path.relpath(path.resolve(), writer.directory.resolve()) for path in item.files]
    if not images:
        media = item.load_media()
        assert not isinstance(media, Path | list)
        images = [writer.write_image(media if isinstance(media, bytes) else read_image(media).to_pil())]
    # Each option keeps its letter, since its text may itself be a letter.
    options = [f"{letter}. {option}" for letter, option in zip(LETTERS, item.orders[0], strict=False)]
    expected = item.expected[0]
    return {
        "id": item.id,
        "image": images if len(images) > 1 else images[0],
        "question": item.question,
        "options": options,
        "answer": options[expected] if isinstance(expected, int) else [expected, *item.alternatives],
        "metric": item.metric,
        "category": item.category,
        "benefit": benefit,
    }
