"""Times `find` with and without the detector, on cold caches: python -m bench.find_baseline DATA."""

import time
from pathlib import Path
from statistics import fmean

import typer

import vabs_fast
from bench.find_sets import QUERY_READERS, list_queries
from bench.fit_find import print_outcomes
from vabs_fast.detectors.registry import get_detector


def main(data_directory: Path, count: int = 3):
    """Run the first query for a present object in each of `count` photos of each reporting half."""
    reasoner = vabs_fast.load()
    reasoner.prepare()
    get_detector("auto", reasoner.backend.device)
    ratios = {}
    for name in QUERY_READERS:
        first_queries = {}
        for query in list_queries(data_directory, name, "report"):
            if query.boxes and query.is_main:
                first_queries.setdefault(query.photo, query)
        queries, mean_seconds = list(first_queries.values())[:count], {}
        for detector in ("auto", "none"):
            rankings, seconds = [], []
            for query in queries:
                reasoner.clear_cache()
                start_time = time.process_time()
                matches = reasoner.find(query.photo, query.name, config=vabs_fast.Config(detector=detector))
                seconds.append(time.process_time() - start_time)
                rankings.append([(match.confidence, match.box) for match in matches])
            mean_seconds[detector] = fmean(seconds)
            print_outcomes(
                f"{name}, detector={detector}, {fmean(seconds):.1f} CPU seconds", queries, rankings
            )
        ratios[name] = mean_seconds["auto"] / mean_seconds["none"]
        print(f"{name}: {ratios[name]:.2f} of the time without a detector")
    assert max(ratios.values()) <= 1


if __name__ == "__main__":
    typer.run(main)
