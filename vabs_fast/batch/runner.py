"""Answers a batch's rows with the evaluation runner, and writes the output table."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from vabs_fast.batch.columns import OutputLayout, build_columns
from vabs_fast.batch.rows import Row
from vabs_fast.batch.tables import check_format, write_table
from vabs_fast.evaluate.records import normalize_column_name
from vabs_fast.evaluate.results import Line
from vabs_fast.evaluate.runner import evaluate
from vabs_fast.evaluate.worker import Method
from vabs_fast.parsing.schema import Schema
from vabs_fast.utils.cancellation import ProgressCallback, ignore_progress
from vabs_fast.utils.filesystem import check_writable, translate_write_errors


class BatchResult(NamedTuple):
    lines: list[Line]  # for each row that is not skipped
    review_count: int  # the number of answered rows that have a cell to review


def get_journal_path(output_path: Path) -> Path:
    """Return the results file beside the table, to which each answer is appended as soon as it is known."""
    return output_path.with_name(f".{output_path.name}.journal")


def run_batch(
    rows: Sequence[Row],
    method: Method,
    output_path: Path,
    *,
    crop_directory: Path | None = None,
    workers: int | None = None,
    ray_address: str | None = None,
    progress: ProgressCallback = ignore_progress,
) -> BatchResult:
    """Answer the rows that the journal has no answer for, and write the table."""
    check_format(output_path)
    check_writable(output_path)
    if crop_directory:
        with translate_write_errors(crop_directory):
            crop_directory.mkdir(parents=True, exist_ok=True)
        check_writable(crop_directory / "crop.jpg")
    fields = Schema.parse(method.schema).fields if method.schema is not None else ()
    layout = OutputLayout(output_path, [field.name for field in fields], crop_directory)
    items = {row.item.id: row.item for row in rows if row.item}
    journal = evaluate(
        lambda: iter(items.values()),
        method,
        get_journal_path(output_path),
        given_targets=method.schema is None,
        retry_failed=True,
        is_journal=True,
        workers=workers,
        ray_address=ray_address,
        progress=lambda stage, *steps: progress("Answering" if stage == "Evaluating" else stage, *steps),
    )
    lines_by_id = {line["id"]: line for line in journal}
    input_names = list(dict.fromkeys(name for row in rows for name in row.cells))
    table, review_count = [], 0
    for index, row in enumerate(rows):
        if crop_directory:
            progress("Saving crops", index, len(rows))
        line = lines_by_id[row.item.id] if row.item else {"error": f"skipped: {row.skip_reason}"}
        output_names, cells = zip(*build_columns(row, line, layout), strict=True)
        table.append([*map(row.cells.get, input_names), *cells])
        review_count += not line["error"] and any(cell.review_reason for cell in cells)
    write_table(output_path, _build_header(input_names, output_names), table)
    return BatchResult([lines_by_id[row.item.id] for row in rows if row.item], review_count)


def _build_header(input_names: Sequence[str], output_names: Sequence[str]) -> list[str]:
    """An output column whose name is taken gets a prefix."""
    header = list(input_names)
    for name in output_names:
        while normalize_column_name(name) in map(normalize_column_name, header):
            name = f"vabs_{name}"
        header.append(name)
    return header
