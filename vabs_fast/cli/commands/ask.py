"""`vabs ask`."""

import json
import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vabs_fast.cli.options import (
    AnswerOptions,
    CropsDirectory,
    Effort,
    EndTime,
    InputFiles,
    JsonFlag,
    LatencyBudget,
    Mode,
    ModelOptions,
    SchemaOption,
    SearchOptions,
    StartTime,
    Timeout,
    TracePath,
    read_schema,
)
from vabs_fast.errors import InputError


def ask(
    *,
    files: InputFiles = None,
    question: Annotated[str, Argument(help='It may contain options, as in "...? (A) red (B) white".')],
    options: AnswerOptions = None,
    targets: Annotated[
        list[str] | None,
        Option("--target", help="An object to zoom on; repeat for each. Default: from the question."),
    ] = None,
    schema_source: SchemaOption = None,
    mode: Mode = "auto",
    effort: Effort = "medium",
    latency_budget: LatencyBudget = None,
    model: ModelOptions,
    search: SearchOptions,
    output_path: Annotated[
        Path | None, Option("--out", help="Save the image, page or frame here with its boxes drawn.")
    ] = None,
    crops_directory: CropsDirectory = None,
    start: StartTime = None,
    end: EndTime = None,
    timeout: Timeout = None,
    trace_path: TracePath = None,
    as_json: JsonFlag = False,
) -> None:
    """Answer a question about an image, several images, a PDF or a video."""
    from vabs_fast.cli import output_files, terminal
    from vabs_fast.media import get_picture, read_media
    from vabs_fast.request import Request, trim_video
    from vabs_fast.web import evidence

    # All input is validated before the model loads.
    if not files or os.path.isfile(question):
        raise InputError('give the files and then the question, as in: vabs ask street.jpg "What is this?"')
    config, schema = search.config(), read_schema(schema_source)
    Request.parse(
        question, options, targets, mode, config, schema=schema, effort=effort, latency_budget=latency_budget
    )
    output_files.check_output_paths(files, output_path, trace_path, crops_directory)
    media = read_media(files)
    trim_video(media, start, end)

    with terminal.show_progress() as progress:
        result = model.load().ask(
            media,
            question,
            options=options,
            targets=targets,
            mode=mode,
            effort=effort,
            latency_budget=latency_budget,
            config=config,
            start=start,
            end=end,
            schema=schema,
            timeout=timeout,
            progress=progress,
        )
    print(json.dumps(result.to_dict()) if as_json else terminal.format_result(result, media))
    if output_path:
        output_files.save_image(result.marked(get_picture(media, result.place).to_pil()), output_path)
    if crops_directory:
        output_files.save_crops(media, evidence.list_result_regions(result), crops_directory)
    if trace_path:
        output_files.save_trace(result, media, files, trace_path)
