"""Photos with boxes and outlines, in COCO's format."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from PIL import ExifTags, Image

from vabs_fast.errors import InputError
from vabs_fast.evaluate.records import locate_errors
from vabs_fast.media import Box, find_images


class Annotation(NamedTuple):
    id: int
    name: str
    file: str
    photo: Path | None  # It is None if the file is missing.
    box: Box
    outline: list[float] | None  # It is None unless it shows the object whole and in one piece.


def has_coco(directory: Path) -> bool:
    return any(directory.rglob("instances*.json"))


def read_annotations(path: Path) -> list[Annotation]:
    if path.is_dir():
        if not (files := sorted(path.rglob("instances*.json"))):
            raise InputError(f"{path} holds no COCO instances*.json")
        return [note for file in files for note in read_annotations(file)]
    root = path.parent.parent if path.parent.name == "annotations" else path.parent
    with locate_errors(path):
        return list(_parse_annotations(json.loads(path.read_bytes()), {p.name: p for p in find_images(root)}))


def _parse_annotations(data: Any, photos: dict[str, Path]) -> Iterator[Annotation]:
    names = {category["id"]: category["name"] for category in data["categories"]}
    images = {image["id"]: image for image in data["images"]}
    for note in data["annotations"]:
        image = images[note["image_id"]]
        file = Path(image["file_name"]).name
        x, y, width, height = map(round, note["bbox"])
        outlines = note.get("segmentation")
        is_whole = (
            isinstance(outlines, list)
            and len(outlines) == 1
            and min(x, y, image["width"] - x - width, image["height"] - y - height) > 2
            and note["area"] >= 0.4 * width * height  # An object that fills less of its box is partly hidden.
        )
        box = (x, y, x + width, y + height)
        outline = outlines[0] if is_whole else None
        yield Annotation(note["id"], names[note["category_id"]], file, photos.get(file), box, outline)


def read_boxes(directory: Path) -> dict[str, dict[str, list[Box]]]:
    """Returns boxes by file name and category. A photo that EXIF rotates is ambiguous, and is left out."""
    found: dict[Path, dict[str, list[Box]]] = defaultdict(lambda: defaultdict(list))
    for note in read_annotations(directory):
        if note.photo:
            found[note.photo][note.name].append(note.box)
    return {photo.name: dict(boxes) for photo, boxes in found.items() if _is_upright(photo)}


def _is_upright(path: Path) -> bool:
    with locate_errors(path), Image.open(path) as photo:
        return photo.getexif().get(ExifTags.Base.Orientation, 1) <= 1
