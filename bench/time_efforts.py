"""Times the default mode beside direct inference, and checks its latency budget, with cold caches.

    python -m bench.time_efforts DATA [--count 3]

It asks the first question of the first files of each reporting set of bench/fit_policy.py.
"""

import argparse
from pathlib import Path
from statistics import fmean

import vabs_fast
from bench.fit_policy import MODEL, REPORT_COUNTS, list_groups
from vabs_fast.evaluate.item import Item
from vabs_fast.utils.profiling import Stats

METHODS = {"direct": {"mode": "direct"}, "low": {"effort": "low"}, "medium": {}}
BUDGET_TILE_COUNTS = (2, 3, 5)


def measure_question(reasoner: vabs_fast.Reasoner, item: Item, **options: object) -> Stats:
    job = item.build_job(with_targets=False)
    reasoner.clear_cache()
    return reasoner.ask(job.image, job.question, options=job.orders[0], context=job.context, **options).stats


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--count", type=int, default=3)
    arguments, reasoner = parser.parse_args(), vabs_fast.load(MODEL)
    sets = {
        name: [item for item, *_ in list_groups(name, "report", arguments)[: arguments.count]]
        for name in REPORT_COUNTS
    }
    measure_question(reasoner, sets["docvqa"][0])  # This loads the OCR models.
    tile_seconds = []
    for name, items in sets.items():
        runs = [
            {key: measure_question(reasoner, item, **each) for key, each in METHODS.items()} for item in items
        ]
        tile_seconds += [run["direct"].seconds / run["direct"].tiles for run in runs]
        print(
            name, *(f"{key} {fmean(run[key].seconds for run in runs):.1f} s" for key in METHODS), flush=True
        )
    for tile_count in BUDGET_TILE_COUNTS:
        budget = tile_count * fmean(tile_seconds)
        ratios = [
            measure_question(reasoner, item, effort="high", latency_budget=budget).seconds / budget
            for items in sets.values()
            for item in items[:2]
        ]
        print(f"budget {budget:.1f} s:", *(f"{ratio:.2f}" for ratio in ratios), flush=True)


if __name__ == "__main__":
    main()
