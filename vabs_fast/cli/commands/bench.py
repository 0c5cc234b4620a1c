"""`vabs bench`."""

import json
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vabs_fast import __version__
from vabs_fast.cli.commands.evaluate import OpenMetric
from vabs_fast.cli.options import ItemLimit, JsonFlag, ModelOptions, Overrides, SearchOptions
from vabs_fast.errors import InputError, VabsError, require_extra
from vabs_fast.utils.filesystem import check_writable, translate_write_errors, write_atomically


def run_benchmark(
    *,
    questions: Annotated[Path, Argument(help="A CSV, JSONL or .xlsx file, as for `vabs eval custom`.")],
    baseline: Annotated[
        str | None,
        Option(help="The run to compare the others with. Default: transformers, or server with --base-url."),
    ] = None,
    runs: Annotated[
        list[str] | None,
        Option(
            "--run",
            help="transformers, direct, auto-low, auto-medium or auto-high; repeat for each. "
            "Default: the last four, or none with --base-url.",
        ),
    ] = None,
    concurrency: Annotated[
        int | None,
        Option(min=1, max=256, help="Questions in flight, sharing caches. Default: one, with empty caches."),
    ] = None,
    model: ModelOptions,
    setting: Overrides = None,
    limit: ItemLimit = None,
    metric: OpenMetric = None,
    output_path: Annotated[
        Path, Option("--out", help="The JSON file to write. The plot gets the same name, as .png.")
    ] = Path("vabs-bench.json"),
    as_json: JsonFlag = False,
) -> None:
    """Compare speed, memory and accuracy with stock transformers or a server, on your own questions."""
    import torch

    from vabs_fast.cli import reporting, terminal
    from vabs_fast.evaluate.performance import FORMAT_VERSION, measure_runs, select_runs
    from vabs_fast.evaluate.readers import open_benchmark
    from vabs_fast.evaluate.worker import Method

    run_names = select_runs(baseline, runs or (), has_server=bool(model.base_url))
    method = Method(**asdict(model), config=SearchOptions(setting=setting).config(), concurrency=concurrency)
    if model.extra_body is not None and not model.base_url:
        raise InputError("--extra-body needs --base-url")
    require_extra("psutil", "bench", "measuring memory")
    items = list(islice(open_benchmark("custom", str(questions), metric=metric)(), limit))
    input_paths = {path for item in items for path in item.files}
    if not items:
        raise InputError(f"{questions} has no questions")
    if missing := sorted(path for path in input_paths if not path.is_file()):
        raise InputError(f"{missing[0]} does not exist: paths are relative to {questions}")
    if output_path.suffix.lower() != ".json":
        raise InputError(f"cannot write {output_path}: give it the extension .json")
    plot_path = output_path.with_suffix(".png") if any(item.expected for item in items) else None
    if plot_path:
        require_extra("matplotlib", "bench", "plotting")
    for path in filter(None, (output_path, plot_path)):
        if path.exists() and any(map(path.samefile, (questions, *input_paths))):
            raise InputError(f"cannot write {path}: it would replace an input file")
        check_writable(path)

    settings = {
        "format_version": FORMAT_VERSION,
        "vabs_fast": __version__,
        "questions": str(questions),
        "concurrency": concurrency,
        "threads": torch.get_num_threads(),
        "overrides": setting or [],
    }
    measurements, report = [], ""
    with terminal.show_progress() as progress:
        for measurement in measure_runs(items, method, run_names, progress):
            measurements.append(measurement)
            report = json.dumps({**settings, "runs": list(map(asdict, measurements))})
            _write_text(output_path, report)  # An interrupted benchmark keeps its finished runs.
    print(report if as_json else reporting.format_measurements(measurements))
    summaries = [measurement.summary for measurement in measurements]
    if failed := [summary.name for summary in summaries if summary.failed == summary.items]:
        raise VabsError(f"every question failed in the run {failed[0]!r}")
    if plot_path:
        reporting.plot_accuracy_by_latency(summaries, plot_path)


def _write_text(path: Path, text: str) -> None:
    with translate_write_errors(path):
        write_atomically(path, lambda temporary_path: temporary_path.write_text(text + "\n"))
