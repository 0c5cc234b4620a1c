"""Finds the cells of a tiled map from its pixels, and which of them look the same."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vabs_fast.errors import InputError
from vabs_fast.media import Box, Picture
from vabs_fast.ops import crop_resize
from vabs_fast.puzzles.puzzle import GridShape

MAX_CELLS = 128  # The limit applies to each side.
MAX_KINDS = 32
_WORKING_SIDE = 1024
_LEAST_PITCH = 4
_SHAPES_TRIED = 12
_SLACK = 0.3  # The drawn area may differ from a whole number of cells by this share of a cell.


class Axis(NamedTuple):
    """Evenly spaced cells along one side of the image. The pitch is a cell's length in pixels."""

    origin: float
    pitch: float
    cells: int

    @property
    def centres(self) -> np.ndarray:
        return self.origin + self.pitch * (np.arange(self.cells) + 0.5)

    def build_border_axis(self) -> "Axis":
        """Returns an axis whose cells are centred on the borders between this one's."""
        return Axis(self.origin + self.pitch / 2, self.pitch, self.cells - 1)

    def get_pixel_range(self, cell: int, share: float, limit: int) -> tuple[int, int]:
        """Returns the pixel range of the middle `share` of a cell. It is never empty."""
        centre, reach = self.centres[cell], share * self.pitch / 2
        low, high = round(centre - reach), round(centre + reach)
        low = min(max(low, 0), limit - 1)
        return low, min(max(high, low + 1), limit)

    def build_averaging_matrix(self, share: float, samples: int, length: int) -> Tensor:
        """Returns a (cells * samples, pixels) matrix whose rows each average one strip of a cell's middle."""
        width = share * self.pitch / samples
        low = (self.centres[:, None] + width * (np.arange(samples) - samples / 2)).reshape(-1, 1)
        cover = np.diff(np.arange(length + 1).clip(low, low + width))
        return torch.from_numpy(cover / cover.sum(1, keepdims=True).clip(1e-9)).float()


class Grid(NamedTuple):
    pixels: Tensor  # The image is float CHW, and no larger than the working size.
    down: Axis
    across: Axis

    @property
    def shape(self) -> GridShape:
        return self.down.cells, self.across.cells

    def box(self, row: int, column: int, share: float) -> Box:
        y0, y1 = self.down.get_pixel_range(row, share, self.pixels.shape[1])
        x0, x1 = self.across.get_pixel_range(column, share, self.pixels.shape[2])
        return x0, y0, x1, y1

    def compute_thumbnails(self) -> np.ndarray:
        """Returns (cells, values). Only each cell's middle is used, which leaves out walls between cells."""
        _, height, width = self.pixels.shape
        share, samples = 0.6, 4
        small = self.down.build_averaging_matrix(share, samples, height) @ self.pixels
        small = small @ self.across.build_averaging_matrix(share, samples, width).T
        cells = small.view(3, self.down.cells, samples, self.across.cells, samples).permute(1, 3, 0, 2, 4)
        return cells.reshape(-1, 3 * samples**2).numpy()


def cluster_thumbnails(
    thumbnails: np.ndarray, tolerance: float = 20, most: int = MAX_KINDS
) -> np.ndarray | None:
    """Labels each thumbnail with its kind, which is the index of the first one that looks like it.

    Two look alike if no value differs by more than the tolerance. Returns None past `most` kinds.
    """
    kinds, left = np.empty(len(thumbnails), np.int64), np.arange(len(thumbnails))
    for _ in range(most):
        if not len(left):
            break
        same = np.abs(thumbnails[left] - thumbnails[left[0]]).max(1) <= tolerance
        kinds[left[same]] = left[0]
        left = left[~same]
    return None if len(left) else kinds


def find_grid(picture: Picture, shape: GridShape | None) -> tuple[Grid, np.ndarray]:
    """Returns the grid with the fewest kinds of cell, and each cell's kind.

    Unless the shape is given, two kinds must occur only once, as the start and the goal do.
    """
    pixels = _downscale_image(picture)
    drawn = (pixels - pixels[:, :1, :1]).abs().amax(0) > 24
    if not drawn.any():
        raise InputError("cannot find a map: the image is blank")
    down, across = (_EdgeProfile(pixels, drawn, axis) for axis in (0, 1))
    found = []
    for rows, columns in [shape] if shape else _rank_shapes(down, across):
        grid = Grid(pixels, down.fit(rows)[1], across.fit(columns)[1])
        if (kinds := cluster_thumbnails(grid.compute_thumbnails())) is not None:
            counts = np.unique(kinds, return_counts=True)[1]
            if shape or ((counts == 1).sum() >= 2 and len(counts) <= 0.7 * len(kinds)):
                # The exponent keeps both a finer and a coarser grid from scoring better than the true one.
                found.append((len(counts) / len(kinds) ** 0.25, grid, kinds))
    if not found:
        advice = f"its cells do not repeat on a {shape[0]}x{shape[1]} grid" if shape else "give its grid"
        raise InputError(
            f"cannot find a map of equal cells with a start and a goal: crop to the map; {advice}"
        )
    _, grid, kinds = min(found, key=lambda entry: entry[0])
    return grid, kinds


def _downscale_image(picture: Picture) -> Tensor:
    pixels, scale = picture.pixels, _WORKING_SIDE / max(picture.size)
    if scale < 1:
        size = [max(1, round(side * scale)) for side in picture.size[::-1]]
        pixels = crop_resize(pixels, torch.tensor([picture.box]), size)[0]
    return pixels.cpu().permute(2, 0, 1).float().contiguous()


class _EdgeProfile:
    """The autocorrelation of edge strength along one axis, taken inside any plain margin."""

    def __init__(self, pixels: Tensor, drawn: Tensor, axis: int) -> None:
        inside = drawn.any(1 - axis).nonzero()
        self.start, self.length = int(inside[0]), int(inside[-1] - inside[0]) + 1
        edges = pixels.diff(dim=1 + axis).abs().mean((0, 2 - axis)).numpy()
        edges = np.pad(edges, 1)[self.start : self.start + self.length + 1]
        edges = np.convolve(edges - edges.mean(), [1, 2, 1], "full")
        self._autocorrelation = np.correlate(edges, edges, "full")[len(edges) - 1 :] / max(
            edges @ edges, 1e-9
        )

    def fit(self, cells: int) -> tuple[float, Axis]:
        """Finds the best pitch for this many cells. Returns how strongly the edges repeat, and the axis."""
        pitches = self.length / (cells + np.linspace(-_SLACK, _SLACK, 2 * (self.length // cells) + 9))
        lags = pitches[:, None] * np.arange(1, max(2, cells))
        strengths = np.interp(lags, np.arange(len(self._autocorrelation)), self._autocorrelation).mean(1)
        pitch = pitches[strengths.argmax()] if cells > 1 else self.length
        return strengths.max(), Axis(self.start + (self.length - cells * pitch) / 2, pitch, cells)


def _rank_shapes(down: _EdgeProfile, across: _EdgeProfile) -> list[GridShape]:
    """Returns the grids of square cells at whose pitch the edges repeat most strongly, best first."""
    longer, shorter = sorted((down, across), key=lambda profile: -profile.length)
    strengths = {}
    for cells in range(2, min(MAX_CELLS, longer.length // _LEAST_PITCH) + 1):
        strength, axis = longer.fit(cells)
        others = max(1, round(shorter.length / axis.pitch))
        if math.isclose(shorter.length / axis.pitch, others, abs_tol=_SLACK):
            shape = (cells, others) if longer is down else (others, cells)
            strengths[shape] = strength + shorter.fit(others)[0]
    return sorted(strengths, key=lambda shape: -strengths[shape])[:_SHAPES_TRIED]
