"""Objects cut from COCO photos, for `needles` to hide."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image, ImageDraw

from vabs_fast.evaluate.generators.coco import read_annotations
from vabs_fast.evaluate.records import locate_errors


@dataclass(frozen=True)
class CutOut:
    name: str
    annotation: int
    photo: Path = field(repr=False)
    box: tuple[int, int, int, int] = field(repr=False)
    outline: list[float] = field(repr=False)

    @property
    def aspect(self) -> float:
        x0, y0, x1, y1 = self.box
        return (x1 - x0) / (y1 - y0)

    def image(self) -> Image.Image:
        with (
            locate_errors(self.photo),
            Image.open(self.photo) as photo,
        ):  # COCO's outlines ignore EXIF orientation.
            image = photo.convert("RGB")
        mask = Image.new("L", image.size)
        ImageDraw.Draw(mask).polygon(self.outline, 255)
        image.putalpha(mask)
        return image.crop(self.box)


def read_coco(path: Path) -> tuple[dict[str, list[CutOut]], dict[str, set[str]]]:
    """Returns the whole and large enough objects by category, and each photo's categories by file name."""
    cut_outs, present = defaultdict(list), defaultdict(set)
    for id, name, file, photo, box, outline in read_annotations(path):
        present[file].add(name)
        width, height = box[2] - box[0], box[3] - box[1]
        if outline and photo and min(width, height) >= max(64, width / 2.5, height / 2.5):
            cut_outs[name].append(CutOut(name, id, photo, box, outline))
    return dict(cut_outs), dict(present)
