"""`vabs find`."""

import json
import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vabs_fast.cli.options import (
    CropsDirectory,
    DetectorName,
    EndTime,
    InputFiles,
    JsonFlag,
    ModelOptions,
    Overrides,
    SearchOptions,
    StartTime,
    Timeout,
)
from vabs_fast.errors import InputError


def find(
    *,
    files: InputFiles = None,
    target: Annotated[str, Argument(help='The object to find, in the singular, as in "stop sign".')],
    model: ModelOptions,
    depth: Annotated[
        int | None, Option(help="Levels of tiles. More finds smaller objects. Default: up to 2.")
    ] = None,
    detector: DetectorName = None,
    overrides: Overrides = None,
    start: StartTime = None,
    end: EndTime = None,
    timeout: Timeout = None,
    crops_directory: CropsDirectory = None,
    output_path: Annotated[
        Path | None, Option("--out", help="Save the image with the best match here, with its boxes drawn.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Find every instance of an object, each with a tight box and a confidence."""
    from vabs_fast.cli import output_files, terminal
    from vabs_fast.media import get_picture, read_media
    from vabs_fast.media.drawing import draw_boxes
    from vabs_fast.parsing.question import validate_text
    from vabs_fast.request import trim_video
    from vabs_fast.web.evidence import EvidenceRegion

    # All input is validated before the model loads.
    if not files or os.path.isfile(target):
        raise InputError('give the files and then the target, as in: vabs find street.jpg "stop sign"')
    config = SearchOptions(depth=depth, detector=detector, setting=overrides).config()
    validate_text("the target", target)
    output_files.check_output_paths(files, output_path, crops_directory=crops_directory)
    media = read_media(files)
    trim_video(media, start, end)

    with terminal.show_progress() as progress:
        matches = model.load().find(
            media, target, config=config, start=start, end=end, timeout=timeout, progress=progress
        )
    if as_json:
        print(json.dumps([match.to_dict() for match in matches]))
    else:
        print(terminal.format_matches(target, matches, media))
    if crops_directory:
        regions = [EvidenceRegion(target, match.box, match.place) for match in matches]
        output_files.save_crops(media, regions, crops_directory)
    if output_path:
        picture = get_picture(media, position := matches[0].place if matches else 0)
        boxes = {str(number): match.box for number, match in enumerate(matches, 1) if match.place == position}
        output_files.save_image(draw_boxes(picture.to_pil(), boxes, picture.size), output_path)
