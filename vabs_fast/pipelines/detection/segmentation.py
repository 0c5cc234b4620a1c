"""Converts a view's attention into tight boxes: attention locates an object, and colour gives its extent."""

import math
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from vabs_fast.backends.base import View
from vabs_fast.media import Box
from vabs_fast.scoring.crop_scorer import GRID_SIZE, normalize_maps

_CELL_SIDE = 20  # thumbnail pixels per attention cell
_THUMBNAIL_SIDE = GRID_SIZE * _CELL_SIDE
_HEAD_WEIGHT_EXPONENT = 8  # A higher value favours the heads that attend to textured cells.
_MIN_PEAK_RATIO = 0.15  # of the highest peak's attention
_MIN_BLOB_RATIO = 0.25  # of a peak's attention, for an adjacent cell to join its blob
_BIN_COUNT = 6  # per colour channel
_MAX_GROWTH = 12  # thumbnail pixels by which an object may extend past the attended cells
_BLUR_SIGMA = 1.5  # in thumbnail pixels
_EDGE_THRESHOLD = 0.45  # An object's edge is at this fraction of the range from background to peak.
_SATURATION_CONTRAST = 0.25  # A pixel with this fraction of the seed's contrast gets a prior of 1.
_MIN_AGREEMENT_IOU = 0.35  # between the colour and attention regions
_ITERATION_COUNT = 2  # Each iteration starts from the previous one's box.

type Region = tuple[slice, slice]
"""Rows and columns of the thumbnail."""


class Proposal(NamedTuple):
    """A box that may contain the target."""

    box: Box
    weight: float  # its fraction of the view's attention


def propose_boxes(view: View, maps: np.ndarray, is_zoomed: bool) -> list[Proposal]:
    """Return a proposal for each peak of the (heads, rows, columns) attention, by descending weight.

    If `is_zoomed`, attention may cover only a part of the object, so a box may grow without limit.
    """
    pixels = np.asarray(view.to_pil((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE)), int)
    remaining = _fuse_head_maps(maps, pixels)
    min_peak, proposals = _MIN_PEAK_RATIO * remaining.max(), []
    while remaining.max() >= min_peak:
        is_peak = np.arange(GRID_SIZE**2).reshape(GRID_SIZE, GRID_SIZE) == remaining.argmax()
        blob = ndimage.binary_propagation(is_peak, mask=remaining >= _MIN_BLOB_RATIO * remaining.max())
        estimate = np.sqrt(remaining * blob / remaining.max())
        region = _segment_by_colour(pixels, _upsample_cells(estimate), _upsample_cells(is_peak), is_zoomed)
        if is_zoomed:
            region = _reconcile_regions(region, _segment_by_attention(remaining, region))
        is_covered = is_peak | _build_mask(region).reshape(GRID_SIZE, _CELL_SIDE, GRID_SIZE, _CELL_SIDE).any(
            (1, 3)
        )
        proposals.append(Proposal(_convert_to_box(region, view), float(remaining[is_covered].sum())))
        remaining[is_covered] = 0
    return sorted(proposals, key=lambda proposal: -proposal.weight)


def _fuse_head_maps(maps: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Combine the heads' maps, suppressing attention sinks.

    A vision encoder stores global information in tokens of uniform background, and some heads attend to
    them. So both cells and heads are weighted by the texture that they cover.
    """
    maps = normalize_maps(maps)
    detail = pixels.reshape(GRID_SIZE, _CELL_SIDE, GRID_SIZE, _CELL_SIDE, 3).std((1, 3)).mean(-1) + 1
    detail_by_head = (maps * detail).sum((1, 2))
    weights = (detail_by_head / detail_by_head.max()) ** _HEAD_WEIGHT_EXPONENT
    return normalize_maps(np.tensordot(weights, maps, 1) * detail)


def _segment_by_colour(pixels: np.ndarray, estimate: np.ndarray, seed: np.ndarray, is_zoomed: bool) -> Region:
    """Return the connected component at `seed`, by histogram back-projection of `estimate`'s colours."""
    colours = (pixels * _BIN_COUNT // 256) @ (_BIN_COUNT ** np.arange(3))
    surround = _dilate(estimate, _CELL_SIDE) & (estimate == 0)
    # A small object fills little of its cell, so pixels that resemble the background are discounted.
    contrast = np.linalg.norm(pixels - np.median(pixels[surround if surround.any() else seed], 0), axis=2)
    prior = np.minimum(1, (contrast + 1) / (_SATURATION_CONTRAST * contrast[seed].max() + 1))
    if not is_zoomed:  # In a wide view, a component would otherwise spread into the surrounding clutter.
        prior *= ndimage.gaussian_filter(estimate, _CELL_SIDE) * _dilate(estimate, _MAX_GROWTH)
    for _ in range(_ITERATION_COUNT):
        neighbourhood = _dilate(estimate, 2 * _CELL_SIDE if is_zoomed else _CELL_SIDE)
        inside, overall = (
            np.bincount(colours.ravel(), each.ravel(), _BIN_COUNT**3) for each in (estimate, neighbourhood)
        )
        # The constant in the denominator suppresses colours that only a few pixels have.
        likelihood = ndimage.gaussian_filter(
            (inside / (overall + 2))[colours] * prior * neighbourhood, _BLUR_SIGMA
        )
        best, background = likelihood[seed].max(), likelihood[neighbourhood & (estimate == 0)]
        baseline = min(best, np.median(background)) if background.size else 0
        components, _ = ndimage.label(likelihood >= best - (1 - _EDGE_THRESHOLD) * (best - baseline))
        label = np.bincount(components[seed], likelihood[seed])[1:].argmax()
        region = ndimage.find_objects(components)[label]
        estimate = _build_mask(region)
    return region


def _segment_by_attention(attention: np.ndarray, region: Region) -> Region:
    """Bound the attended components that intersect `region`. A uniform object is attended at its edges."""
    heatmap = ndimage.zoom(np.sqrt(attention), _CELL_SIDE, order=1, mode="nearest", grid_mode=True)
    background = np.percentile(heatmap, 30)
    is_foreground = heatmap >= background + _EDGE_THRESHOLD * (heatmap.max() - background)
    seeds = is_foreground & (_build_mask(region) | (heatmap == heatmap.max()))
    return ndimage.find_objects(ndimage.binary_propagation(seeds, mask=is_foreground).astype(int))[0]


def _reconcile_regions(by_colour: Region, by_attention: Region) -> Region:
    """Return `by_colour` if the regions agree, and otherwise their mean.

    Colour is exact on a uniform background, but elsewhere under- or over-segments. Attention is coarse.
    """
    a, b = _build_mask(by_colour), _build_mask(by_attention)
    is_below_grid_resolution = a.sum() < b.sum() <= (2 * _CELL_SIDE) ** 2
    if is_below_grid_resolution or (a & b).sum() >= _MIN_AGREEMENT_IOU * (a | b).sum():
        return by_colour
    rows, columns = (
        slice((first.start + second.start) // 2, (first.stop + second.stop) // 2)
        for first, second in zip(by_colour, by_attention, strict=True)
    )
    return rows, columns


def _dilate(mask: np.ndarray, radius: int) -> np.ndarray:
    return ndimage.maximum_filter(mask > 0, 2 * radius + 1)


def _upsample_cells(cells: np.ndarray) -> np.ndarray:
    return cells.repeat(_CELL_SIDE, 0).repeat(_CELL_SIDE, 1)


def _build_mask(region: Region) -> np.ndarray:
    mask = np.zeros((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), bool)
    mask[region] = True
    return mask


def _convert_to_box(region: Region, view: View) -> Box:
    (rows, columns), (x, y, _, _), (width, heatmap) = region, view.box, view.size
    return (
        x + columns.start * width // _THUMBNAIL_SIDE,
        y + rows.start * heatmap // _THUMBNAIL_SIDE,
        x + math.ceil(columns.stop * width / _THUMBNAIL_SIDE),
        y + math.ceil(rows.stop * heatmap / _THUMBNAIL_SIDE),
    )
