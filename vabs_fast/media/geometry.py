"""Box geometry: sizes, overlaps, square crops, tilings, and the cells of an attention map."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vabs_fast.media import Box
from vabs_fast.ops.dispatch import upload

type Point = tuple[float, float]

_OVERLAP = 0.12  # of a tile's side, so that a small object on a boundary is complete in one tile
_STRETCH = 1.15  # A tile may be this much longer than requested, if that saves a row or a column.
_MAX_ASPECT_RATIO = 4


def get_size(box: Box) -> tuple[int, int]:
    return box[2] - box[0], box[3] - box[1]


def get_mean_side(box: Box) -> float:
    return math.sqrt(math.prod(get_size(box)))


def get_centre(box: Box) -> Point:
    return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2


def build_square_box(centre: Point, side: float, bounds: Box) -> Box:
    """Return a square around `centre`, shifted and clipped as little as keeps it inside `bounds`."""
    width, height = (max(1, min(round(side), limit)) for limit in get_size(bounds))
    x = min(max(round(centre[0] - width / 2), bounds[0]), bounds[2] - width)
    y = min(max(round(centre[1] - height / 2), bounds[1]), bounds[3] - height)
    return x, y, x + width, y + height


def tile_box(box: Box, width: float, height: float) -> list[Box]:
    """Return the fewest overlapping tiles of about this size that cover `box`, in row-major order."""
    rows, columns = _split_range(box[1], box[3], height), _split_range(box[0], box[2], width)
    return [(x0, y0, x1, y1) for y0, y1 in rows for x0, x1 in columns]


def split_elongated_box(box: Box, side: float) -> list[Box]:
    """Return square tiles of about `side` if `box` is too elongated for one scale, and otherwise `[box]`."""
    short_side, long_side = sorted(get_size(box))
    return tile_box(box, side, side) if long_side > _MAX_ASPECT_RATIO * short_side else [box]


def _split_range(start: int, end: int, side: float) -> list[tuple[int, int]]:
    length = end - start
    count = math.ceil((length / (max(1, side) * _STRETCH) - _OVERLAP) / (1 - _OVERLAP))
    if count <= 1:
        return [(start, end)]
    span = math.ceil(max(side, length / (count - (count - 1) * _OVERLAP)))
    offsets = (start + (length - span) * index // (count - 1) for index in range(count))
    return [(offset, offset + span) for offset in offsets]


def get_cell_centres(shape: tuple[int, ...], box: Box) -> tuple[np.ndarray, np.ndarray]:
    """Return the x and y, in the picture, of each cell of a (rows, columns) map of `box`."""
    (rows, columns), (width, height) = shape, get_size(box)
    x, y = np.meshgrid((np.arange(columns) + 0.5) / columns, (np.arange(rows) + 0.5) / rows)
    return box[0] + x * width, box[1] + y * height


class CellGrid:
    """The cells of a (rows, columns) map of `box`, in row-major order. No method waits for the device."""

    def __init__(self, attention: Tensor, box: Box) -> None:
        (rows, columns), (width, height) = attention.shape, get_size(box)
        self._device = attention.device
        self._centres = self.upload(np.stack(get_cell_centres(attention.shape, box))).flatten(1)
        self._neighbour_distance = self.upload([[1.5 * width / columns], [1.5 * height / rows]])

    def upload(self, coordinates: Sequence[Sequence[float]] | np.ndarray) -> Tensor:
        return upload(coordinates, self._device, torch.float64)

    def compute_masks(self, boxes: Tensor) -> Tensor:
        """Return which cells have their centres in each of (..., 4) `boxes`, as (..., cells)."""
        starts, ends = boxes[..., None].chunk(2, -2)
        return ((starts <= self._centres) & (self._centres < ends)).all(-2)

    def compute_centroid(self, values: Tensor, cell_index: Tensor) -> Tensor:
        """Return the x and y of the centroid of (cells,) `values` in one cell and its neighbours."""
        distances = (self._centres - self._centres.index_select(1, cell_index)).abs()
        weights = ((values + 1e-12) * (distances < self._neighbour_distance).all(0)).to(distances.dtype)
        return (self._centres * weights).sum(1) / weights.sum()


def find_peak(attention: np.ndarray, box: Box) -> Point:
    """Return the centroid of the maximum cell and its neighbours, which is finer than the map's grid."""
    values = torch.tensor(attention)
    x, y = CellGrid(values, box).compute_centroid(values.flatten(), values.argmax()).tolist()
    return x, y


def get_area(box: Box) -> int:
    return math.prod(get_size(box))


def get_intersection_area(a: Box, b: Box) -> int:
    return max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))


def compute_iou(a: Box, b: Box) -> float:
    shared = get_intersection_area(a, b)
    return shared / (get_area(a) + get_area(b) - shared)


def compute_overlap(a: Box, b: Box) -> float:
    """Return the intersection over the smaller area, which is 1 if one box contains the other."""
    return get_intersection_area(a, b) / min(get_area(a), get_area(b))


def get_union_box(a: Box, b: Box) -> Box:
    return min(a[0], b[0]), min(a[1], b[1]), max(a[2], b[2]), max(a[3], b[3])


def translate_box(box: Box, x: int, y: int) -> Box:
    return box[0] + x, box[1] + y, box[2] + x, box[3] + y


def expand_box(box: Box, fraction: float, bounds: Box) -> Box:
    """Move each edge outwards by `fraction` of the size, and clip the result to `bounds`."""
    x, y = (math.ceil(fraction * side) for side in get_size(box))
    return (
        max(box[0] - x, bounds[0]),
        max(box[1] - y, bounds[1]),
        min(box[2] + x, bounds[2]),
        min(box[3] + y, bounds[3]),
    )


def rotate_box(box: Box, quarter_turns: int, size: tuple[int, int]) -> Box:
    """Return `box` after its picture, of `size`, is rotated counterclockwise."""
    (x0, y0, x1, y1), (width, height) = box, size
    for _ in range(quarter_turns % 4):
        x0, y0, x1, y1, width, height = y0, width - x1, y1, width - x0, height, width
    return x0, y0, x1, y1
