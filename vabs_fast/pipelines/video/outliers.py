"""Finds the frames that show a brief appearance amid motion, where every cell changes anyway."""

from bisect import bisect
from collections.abc import Sequence
from functools import partial
from itertools import groupby

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from vabs_fast.pipelines.video.thumbnails import NOISE_THRESHOLD, Thumbnails
from vabs_fast.utils.cancellation import check_interrupt

_PATCH_SIDE, _QUERY_STRIDE = 3, 2  # in cells
_MIN_MEDIAN_RATIO = 2  # Motion alone causes the median distance, through blur and deformation.


def rank_outlier_frames(
    thumbnails: Thumbnails, timestamps: Sequence[float], selected_times: Sequence[float]
) -> list[float]:
    """Return the `timestamps` with a patch that the adjacent `selected_times` lack, most distant first.

    A patch may match at any position, so a moving camera or object is no outlier. Both arguments ascend.
    Each gap between `selected_times` gives at most one timestamp.
    """
    peaks = []
    for index, group in groupby(timestamps, partial(bisect, selected_times)):
        check_interrupt()
        neighbours = map(thumbnails.get_thumbnail, selected_times[max(0, index - 1) : index + 1])
        references = np.concatenate([_extract_patches(each, 1) for each in neighbours])
        peaks.append(
            max((_measure_distance(thumbnails.get_thumbnail(each), references), each) for each in group)
        )
    if not peaks:
        return []
    threshold = max(NOISE_THRESHOLD, _MIN_MEDIAN_RATIO * np.median([distance for distance, _ in peaks]))
    return [timestamp for distance, timestamp in sorted(peaks, reverse=True) if distance > threshold]


def _measure_distance(thumbnail: np.ndarray, references: np.ndarray) -> float:
    """Return the largest root-mean-square distance, in levels, from a patch to its nearest reference."""
    patches = _extract_patches(thumbnail, _QUERY_STRIDE)
    # With the extra column, one product gives |r|² - 2 p·r for every patch p and reference r.
    left = np.column_stack([-2 * patches, np.ones(len(patches), np.float32)])
    right = np.column_stack([references, np.square(references).sum(1)])
    squared_distances = (left @ right.T).min(1) + np.square(patches).sum(1)
    return float(np.sqrt(squared_distances.max(initial=0) / patches.shape[1]))


def _extract_patches(thumbnail: np.ndarray, stride: int) -> np.ndarray:
    windows = sliding_window_view(thumbnail, tuple(np.minimum(thumbnail.shape, _PATCH_SIDE)))[
        0, ::stride, ::stride
    ]
    return windows.reshape(-1, windows[0, 0].size).astype(np.float32)
