"""The evidence for an answer, for the pages, the server and the MCP tools: a crop of each box."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from PIL import Image

from vabs_fast.media import Box, Media, describe_position, get_picture
from vabs_fast.media.drawing import encode_data_url, shrink_picture
from vabs_fast.result import Match, Result

_MAX_PIXELS = 40_000_000  # Crops keep their full resolution unless their total exceeds this.
MAX_JPEG_SIDE = 65_000


class EvidenceRegion(NamedTuple):
    label: str
    box: Box
    place: float  # the index of its image or page, or the timestamp of its frame
    confidence: float | None = None  # Only a `Match` has this and `span`.
    span: tuple[float, float] | None = None

    @property
    def size(self) -> tuple[int, int]:
        x0, y0, x1, y1 = self.box
        return x1 - x0, y1 - y0


def list_result_regions(result: Result) -> list[EvidenceRegion]:
    return [EvidenceRegion(target, box, result.found_in[target]) for target, box in result.boxes.items()]


def list_match_regions(matches: Sequence[Match]) -> list[EvidenceRegion]:
    """Label each region with its number, from 1."""
    return [
        EvidenceRegion(f"#{number}", match.box, match.place, match.confidence, match.span)
        for number, match in enumerate(matches, 1)
    ]


def extract_crops(
    media: Media, regions: Sequence[EvidenceRegion], max_pixels: int = _MAX_PIXELS
) -> list[Image.Image]:
    """Return each region's pixels. If their total would exceed `max_pixels`, downscale the largest."""
    images: dict[int, Image.Image] = {}
    for index, region in sorted(enumerate(regions), key=lambda entry: math.prod(entry[1].size)):
        pixel_budget = max_pixels / (len(regions) - len(images))
        side = max(region.size) * math.sqrt(pixel_budget / math.prod(region.size))
        images[index] = shrink_picture(
            get_picture(media, region.place), min(int(side), MAX_JPEG_SIDE), region.box
        )
        max_pixels -= math.prod(images[index].size)
    return [images[index] for index in range(len(regions))]


def serialize_regions(media: Media, regions: Sequence[EvidenceRegion]) -> list[dict[str, Any]]:
    """Return each region's fields, with a description of its location and its crop as a data URL."""
    return [
        region._asdict() | {"where": describe_position(media, region.place), "image": encode_data_url(crop)}
        for region, crop in zip(regions, extract_crops(media, regions), strict=True)
    ]
