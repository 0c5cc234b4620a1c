"""Finds the frames that show a brief change, which uniformly spaced frames could miss."""

from collections.abc import Iterator, Sequence
from itertools import compress

import numpy as np
from scipy import ndimage

from vabs_fast.pipelines.video.thumbnails import Thumbnails

_MIN_CELL_COUNT = 4  # A smaller change is usually a flickering edge or a clock's digit.
_LINK_SIZE = (1, 5, 5)  # in samples, rows and columns; it joins a moving object's changes into one event
_MIN_CUT_FRACTION, _MIN_CUT_RATIO = 0.5, 1.5  # of the cells, and over the preceding change
_CHUNK_SIZE = 256  # samples that are labelled at once, which bounds the memory


def find_event_frames(
    thumbnails: Thumbnails,
    timestamps: Sequence[float],
    changes: np.ndarray,
    max_seconds: float,
    previous_fraction: float,
) -> set[float]:
    """Return the first timestamp after each cut, and that of each event's largest change.

    `changes[i]` is the mask of the cells that differ between `timestamps[i]` and `timestamps[i + 1]`.
    An event is a connected component of these masks that lasts at most `max_seconds`.
    `previous_fraction` is the mean of the mask that precedes `changes[0]`.
    """
    fractions = changes.mean((1, 2))
    is_cut = fractions > np.maximum(
        _MIN_CUT_FRACTION, _MIN_CUT_RATIO * np.append(previous_fraction, fractions[:-1])
    )
    event_times = set(compress(timestamps[1:], is_cut))
    for start in range(0, len(changes), _CHUNK_SIZE):
        end = start + _CHUNK_SIZE
        if fractions[start:end].any():
            event_times.update(
                _iter_peaks(thumbnails, timestamps[start : end + 1], changes[start:end], max_seconds)
            )
    return event_times


def _iter_peaks(
    thumbnails: Thumbnails, timestamps: Sequence[float], changes: np.ndarray, max_seconds: float
) -> Iterator[float]:
    labels, _ = ndimage.label(ndimage.maximum_filter(changes, _LINK_SIZE))
    for label, region in enumerate(ndimage.find_objects(labels), 1):
        interval, rows, columns = region
        before, *during = timestamps[interval.start : interval.stop + 1]
        cells = ((labels[region] == label) & changes[region]).any(0)
        if during[-1] - during[0] <= max_seconds and cells.sum() >= _MIN_CELL_COUNT:
            changed = thumbnails.find_changed_cells(before, during)[:, rows, columns] & cells
            yield during[changed.sum((1, 2)).argmax()]
