"""`vabs eval`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vabs_fast.cli.commands.report import report_results
from vabs_fast.cli.options import (
    Effort,
    ItemCount,
    ItemLimit,
    JsonFlag,
    LatencyBudget,
    Mode,
    ModelOptions,
    RayAddress,
    RetryFailedFlag,
    SearchOptions,
    WorkerCount,
)
from vabs_fast.errors import VabsError

OpenMetric = Annotated[
    str | None, Option(help="How to grade your own open questions that name no metric. Default: exact.")
]


def evaluate(
    *,
    benchmark: Annotated[
        str,
        Argument(
            help="Questions: vstar, hrbench, custom (your CSV, JSONL or .xlsx), needles, pages, panoramas, "
            "presence, objects, counts, scenes or events (video). "
            "Puzzles: vsp, visuothink, tir, sudoku-photos, lakes, mazes, jigsaws or sudokus."
        ),
    ],
    output_path: Annotated[Path, Option("--out", help="The results, as JSON lines. A rerun resumes them.")],
    path: Annotated[
        str | None,
        Argument(help="A file, a directory or a hub data set. For generated items, photos or documents."),
    ] = None,
    mode: Mode = "auto",
    effort: Effort = "medium",
    latency_budget: LatencyBudget = None,
    model: ModelOptions,
    search: SearchOptions,
    given_targets: Annotated[
        bool,
        Option("--given-targets", help="Zoom on the targets that the benchmark names, not the model's own."),
    ] = False,
    limit: ItemLimit = None,
    split: Annotated[
        str | None,
        Option(help="tune or report. Default: report if generated, else all items. hrbench: 4k or 8k."),
    ] = None,
    seed: Annotated[int, Option(help="For V*'s option order and generated items.")] = 0,
    count: ItemCount = 100,
    objects: Annotated[
        Path | None,
        Option(help="For generated scenes: COCO-format data to cut objects from."),
    ] = None,
    metric: OpenMetric = None,
    retry_failed: RetryFailedFlag = False,
    workers: WorkerCount = None,
    ray_address: RayAddress = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a benchmark, or a file of your own questions."""
    from vabs_fast.cli import terminal
    from vabs_fast.evaluate import runner
    from vabs_fast.evaluate.readers import PUZZLE_BENCHMARKS, open_benchmark
    from vabs_fast.evaluate.worker import Method

    config = search.config()
    method = Method(
        **asdict(model),
        mode=mode,
        effort=effort,
        latency_budget=latency_budget,
        config=config,
        solves=benchmark in PUZZLE_BENCHMARKS,
    )
    items = open_benchmark(
        benchmark, path, split=split, seed=seed, count=count, objects=objects, metric=metric
    )
    with terminal.show_progress() as progress:
        lines = runner.evaluate(
            items,
            method,
            output_path,
            about={"benchmark": benchmark, "split": split, "seed": seed},
            given_targets=given_targets or benchmark == "custom",
            limit=limit,
            retry_failed=retry_failed,
            workers=workers,
            ray_address=ray_address,
            progress=progress,
        )
    if all(line["error"] for line in lines):
        raise VabsError(
            f"every item failed, the first with: {lines[0]['error']}; fix it and give --retry-failed"
        )
    report_results([output_path], as_json=as_json)
