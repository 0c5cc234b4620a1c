"""Validates and writes a command's output files."""

import re
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from vabs_fast.errors import InputError
from vabs_fast.media import Media, MediaSource
from vabs_fast.result import Result, Solution, crop
from vabs_fast.utils.filesystem import check_writable, translate_write_errors
from vabs_fast.web import trace_page
from vabs_fast.web.evidence import EvidenceRegion


def check_output_paths(
    input_paths: Sequence[Path],
    image_path: Path | None,
    trace_path: Path | None = None,
    crops_directory: Path | None = None,
) -> None:
    """Raise `InputError` if an output could not be saved after the work. Create `crops_directory`."""
    if image_path and Image.registered_extensions().get(image_path.suffix.lower()) not in Image.SAVE:
        raise InputError(f"cannot write {image_path}: give it an image extension, such as .png or .jpg")
    if trace_path and trace_path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"cannot write {trace_path}: give it the extension .html")
    for path in filter(None, (image_path, trace_path)):
        if not path.parent.is_dir():
            raise InputError(f"cannot write {path}: there is no directory {path.parent}")
        if path.exists() and any(each.exists() and path.samefile(each) for each in input_paths):
            raise InputError(f"cannot write {path}: it would replace an input file")
        check_writable(path)
    if crops_directory:
        with translate_write_errors(crops_directory):
            crops_directory.mkdir(parents=True, exist_ok=True)
        check_writable(crops_directory / "1.png")


def save_crops(media: Media, regions: Sequence[EvidenceRegion], directory: Path) -> None:
    """Save each region as a PNG that is named by its number and label, such as 1-stop-sign.png."""
    for number, region in enumerate(regions, 1):
        stem = "-".join([str(number), *re.findall(r"\w+", region.label[:40])])
        save_image(crop(media, region.box, region.place), directory / f"{stem}.png")


def save_image(image: Image.Image, path: Path) -> None:
    with translate_write_errors(path):
        image.save(path, quality=92, compress_level=1)


def save_trace(
    result: Result | Solution, media: MediaSource, input_paths: Sequence[Path], path: Path
) -> None:
    html = trace_page(result, media, [each.name for each in input_paths])
    with translate_write_errors(path):
        path.write_text(html, "utf-8")
