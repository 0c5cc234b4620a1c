"""Counting 1 to 12 small objects, compared with direct inference: python -m bench.count_scenes PHOTOS."""

from collections import Counter
from pathlib import Path

import typer

import vabs_fast
from vabs_fast.evaluate.generators.counts import make_counts
from vabs_fast.evaluate.generators.seeds import Seeds
from vabs_fast.pipelines.detection.counting import matches_count

INSTRUCTION = "Answer with a number."


def main(photos: Path, objects: Path | None = None, split: str = "report", count: int = 12):
    reasoner, correct = vabs_fast.load(), Counter()
    for item in make_counts(photos, objects, Seeds(split, 0, count)):
        image, answers = item.load_media(), {}
        for mode in ("auto", "direct"):
            answers[mode] = reasoner.ask(image, item.question, context=INSTRUCTION, mode=mode).answer
            correct[mode] += matches_count(answers[mode], len(item.boxes))
        print(item.question, len(item.boxes), answers, flush=True)
    print(f"Of {count} scenes, auto counts {correct['auto']} exactly and direct {correct['direct']}.")
    assert correct["auto"] >= 0.7 * count


if __name__ == "__main__":
    typer.run(main)
