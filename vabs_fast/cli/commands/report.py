"""`vabs report`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vabs_fast.cli.options import JsonFlag


def report_results(
    results: Annotated[
        list[Path], Argument(help="Files from `vabs eval`. Include a direct run to test against it.")
    ],
    baseline_path: Annotated[
        Path | None, Option("--against", help="Test against this run instead of a direct one.")
    ] = None,
    latency_plot_path: Annotated[
        Path | None, Option("--plot", help="Save a plot of accuracy against latency here.")
    ] = None,
    reliability_plot_path: Annotated[
        Path | None, Option("--reliability", help="Save a plot of accuracy against confidence here.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Summarize and compare evaluations."""
    from vabs_fast.cli import reporting
    from vabs_fast.evaluate.reliability import compute_reliability_bins
    from vabs_fast.evaluate.report import summarize_files
    from vabs_fast.evaluate.results import read_results

    summaries = summarize_files(results, baseline_path)
    print(json.dumps(list(map(asdict, summaries))) if as_json else reporting.format_summaries(summaries))
    if latency_plot_path:
        reporting.plot_accuracy_by_latency(summaries, latency_plot_path)
    if reliability_plot_path:
        lines = (line for path in dict.fromkeys(results) for line in read_results(path))
        reporting.plot_reliability(compute_reliability_bins(lines), reliability_plot_path)
