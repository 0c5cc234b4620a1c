"""The prompt that requests bounding boxes, and the parser of its reply."""

import math
import re

from vabs_fast.backends.base import View
from vabs_fast.backends.box_format import BoxFormat
from vabs_fast.media import Box

DEFAULT_BOX_FORMAT = BoxFormat()  # It is requested of a model whose own format is unknown.
_MAX_EDGE = 1.05  # as a fraction of the side; a server may round an image's size up
_NUMBER = r"\s*(\d{1,5}(?:\.\d+)?)\s*"
_BOX = re.compile(rf"[\[(]{_NUMBER},{_NUMBER}(?:\),\s*\(|,){_NUMBER},{_NUMBER}[\])]")


def format_box_request(subject: str, box_format: BoxFormat = DEFAULT_BOX_FORMAT) -> str:
    order = "[y0, x0, y1, x1]" if box_format.is_y_first else "[x0, y0, x1, y1]"
    unit = f"on a scale of 0 to {box_format.scale}" if box_format.scale else "in pixels"
    return f"Give the bounding box of {subject} as {order}, {unit}."


def parse_boxes(reply: str) -> list[list[float]]:
    """Return each box's four coordinates, in the model's own unit."""
    return [list(map(float, coordinates)) for coordinates in _BOX.findall(reply)]


def parse_view_boxes(reply: str, view: View, box_format: BoxFormat, resolution: tuple[int, int]) -> list[Box]:
    """Return the distinct valid boxes in pixels of the picture. The model saw `view` at `resolution`."""
    # The key `box_2d` implies this order, unlike `bbox_2d`.
    is_y_first = box_format.is_y_first or re.search(r"\bbox_2d", reply)
    extent = (box_format.scale, box_format.scale) if box_format.scale else resolution
    (left, top, right, bottom), (width, height) = view.box, view.size
    boxes = []
    for a0, b0, a1, b1 in parse_boxes(reply):
        edges = (b0, a0, b1, a1) if is_y_first else (a0, b0, a1, b1)
        x0, y0, x1, y1 = (edge if max(edges) <= 1 else edge / extent[n % 2] for n, edge in enumerate(edges))
        if x0 < min(x1, 1) and y0 < min(y1, 1) and max(x1, y1) <= _MAX_EDGE:
            end = min(right, left + math.ceil(x1 * width)), min(bottom, top + math.ceil(y1 * height))
            boxes.append((left + int(x0 * width), top + int(y0 * height), *end))
    return list(dict.fromkeys(boxes))
