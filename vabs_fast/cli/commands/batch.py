"""`vabs batch`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vabs_fast.cli.options import (
    AnswerOptions,
    Effort,
    LatencyBudget,
    Mode,
    ModelOptions,
    RayAddress,
    SchemaOption,
    SearchOptions,
    Timeout,
    WorkerCount,
    read_schema,
)
from vabs_fast.errors import InputError, VabsError, sanitize_text

_DEFAULT_SCHEMA_QUESTION = "Read this document."
_MAX_PRINTED_NAMES = 5


def answer_batch(
    *,
    source: Annotated[
        Path,
        Argument(help="A directory of images, PDFs or videos, or a table with image and question columns."),
    ],
    question: Annotated[str | None, Argument(help="The question for each file in a directory.")] = None,
    output_path: Annotated[
        Path, Option("--out", help="The answers, as .csv, .xlsx or .jsonl. A rerun resumes them.")
    ],
    options: AnswerOptions = None,
    schema_source: SchemaOption = None,
    crop_directory: Annotated[
        Path | None,
        Option(
            "--crops", metavar="DIRECTORY", help="Save each cell's evidence here, and link the cell to it."
        ),
    ] = None,
    mode: Mode = "auto",
    effort: Effort = "medium",
    latency_budget: LatencyBudget = None,
    model: ModelOptions,
    search: SearchOptions,
    timeout: Timeout = None,
    concurrency: Annotated[int, Option(min=1, max=256, help="Rows that one model processes at once.")] = 4,
    workers: WorkerCount = None,
    ray_address: RayAddress = None,
) -> None:
    """Answer one question about every file in a directory, or a table of questions, into a spreadsheet."""
    from vabs_fast.batch.rows import read_directory_rows, read_table_rows
    from vabs_fast.batch.runner import run_batch
    from vabs_fast.cli import terminal
    from vabs_fast.evaluate.worker import Method
    from vabs_fast.request import Request

    config, schema = search.config(), read_schema(schema_source)
    request = Request.parse(question or _DEFAULT_SCHEMA_QUESTION, options, mode=mode, schema=schema)
    if not source.exists():
        raise InputError(f"cannot read {source}: there is no such file or directory")
    if source.is_dir():
        if not (question or schema_source):
            raise InputError('give a question or --schema, as in: vabs batch photos "What is this?"')
        if crop_directory and crop_directory.resolve() == source.resolve():
            raise InputError(f"--crops must differ from {source}, or a rerun would read the crops as input")
        excluded_paths = [path for path in (output_path, crop_directory) if path]
        rows = read_directory_rows(source, request.question, excluded_paths)
    elif question or options:
        raise InputError("a table has its own questions and options: these arguments need a directory")
    elif output_path.exists() and output_path.samefile(source):
        raise InputError(f"cannot write {output_path}: it would replace the questions")
    else:
        rows = read_table_rows(source)

    method = Method(
        **asdict(model),
        mode=mode,
        effort=effort,
        latency_budget=latency_budget,
        config=config,
        schema=schema,
        timeout=timeout,
        concurrency=concurrency,
    )
    with terminal.show_progress() as progress:
        results, review_count = run_batch(
            rows,
            method,
            output_path,
            crop_directory=crop_directory,
            workers=workers,
            ray_address=ray_address,
            progress=progress,
        )
    errors = [result["error"] for result in results if result["error"]]
    if len(errors) == len(results):
        raise VabsError(f"every row failed, the first with: {errors[0]}")
    print(sanitize_text(f"Answered {len(results) - len(errors)} of {len(results)} rows into {output_path}."))
    if review_count:
        print(f"Rows to review: {review_count}. Filter by the needs_review column.")
    if skipped := [row.cells["image"] for row in rows if row.skip_reason]:
        names = ", ".join(skipped[:_MAX_PRINTED_NAMES]) + ", ..." * (len(skipped) > _MAX_PRINTED_NAMES)
        print(sanitize_text(f"Skipped {len(skipped)}: {names}. The table's last rows give the reasons."))
    if errors:
        print("The error column has the cause of each failure. A rerun retries those rows.")
