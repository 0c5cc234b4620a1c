"""Detects changed regions between frames from their thumbnails, without a model."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing

import numpy as np

from vabs_fast.media import Box, Video

_CELL_COUNT = 64 * 36  # approximate pixels per thumbnail; each is the mean of one cell of the frame
NOISE_THRESHOLD = 20  # Sensor noise, compression and slight camera shake change a cell by fewer levels.
_MAX_EXPOSURE_SHIFT = 16  # A global brightness shift of up to this many levels is ignored.
_CHUNK_SIZE = 32  # thumbnails compared at once, so that they stay in the CPU's cache


class Thumbnails:
    """A cache of a video's thumbnails."""

    def __init__(self, video: Video) -> None:
        self.video = video
        width, height = video.size
        scale = min(1, math.sqrt(_CELL_COUNT / (width * height)))
        self._size = max(1, round(width * scale)), max(1, round(height * scale))
        self._decoded: dict[float, np.ndarray] = {}
        self._brightness: dict[float, float] = {}  # each thumbnail's mean level

    def load_thumbnails(self, timestamps: Sequence[float], report_count: Callable[[int], None]) -> None:
        """Decode the ascending `timestamps` in one pass, which is faster than one by one."""
        if not (timestamps := [timestamp for timestamp in timestamps if timestamp not in self._decoded]):
            return
        with closing(self.video.read_thumbnails(timestamps, self._size)) as thumbnails:
            for done, (timestamp, thumbnail) in enumerate(thumbnails):
                if done % 16 == 0:
                    report_count(done)
                self._add_thumbnail(timestamp, thumbnail)

    def evict_thumbnails(self, timestamps: Iterable[float]) -> None:
        for timestamp in timestamps:
            del self._decoded[timestamp], self._brightness[timestamp]

    def get_thumbnail(self, timestamp: float) -> np.ndarray:
        """Return an array of (channels, rows, columns)."""
        if timestamp not in self._decoded:
            self._add_thumbnail(timestamp, self.video.read_thumbnail(timestamp, self._size))
        return self._decoded[timestamp]

    def _add_thumbnail(self, timestamp: float, thumbnail: np.ndarray) -> None:
        self._decoded[timestamp] = thumbnail.transpose(2, 0, 1).copy()
        self._brightness[timestamp] = self._decoded[timestamp].mean()

    def find_changed_cells(self, timestamp: float, others: list[float]) -> np.ndarray:
        """Return, for each of `others`, the mask of the cells that differ from the frame at `timestamp`."""
        return np.concatenate([np.empty((0, *self._size[::-1]), bool), *self._iter_masks(timestamp, others)])

    def measure_changed_fractions(self, timestamp: float, others: list[float]) -> np.ndarray:
        """Return the mean of each mask of `find_changed_cells`, without holding all the masks."""
        return np.concatenate([[], *(masks.mean((1, 2)) for masks in self._iter_masks(timestamp, others))])

    def _iter_masks(self, timestamp: float, others: list[float]) -> Iterator[np.ndarray]:
        reference = self.get_thumbnail(timestamp).astype(np.int16)
        for start in range(0, len(others), _CHUNK_SIZE):
            chunk = others[start : start + _CHUNK_SIZE]
            difference = np.array([self.get_thumbnail(other) for other in chunk], np.int16)
            exposure = np.array([self._brightness[other] for other in chunk]) - self._brightness[timestamp]
            difference -= reference
            difference -= exposure.clip(-_MAX_EXPOSURE_SHIFT, _MAX_EXPOSURE_SHIFT).astype(np.int16)[
                :, None, None, None
            ]
            yield np.abs(difference, difference).max(1) > NOISE_THRESHOLD

    def get_bounding_box(self, cells: np.ndarray) -> Box:
        """Return the box, in frame pixels, that contains every cell of the mask."""
        rows, columns = np.nonzero(cells)
        edges = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        x0, y0, x1, y1 = (edges * np.tile(self.video.size, 2) // np.tile(self._size, 2)).tolist()
        return x0, y0, x1, y1

    def get_cell_slices(self, box: Box) -> tuple[slice, slice]:
        """Return the rows and columns of the cells that `box` intersects."""
        x0, y0, x1, y1 = np.array(box) * np.tile(self._size, 2) / np.tile(self.video.size, 2)
        return slice(int(y0), math.ceil(y1)), slice(int(x0), math.ceil(x1))


def split_at_widest_gap(cells: np.ndarray) -> list[np.ndarray]:
    """Split the mask at its widest interior band of empty rows or columns, if it has one."""
    indices = np.indices(cells.shape)
    max_gap, is_before_gap = 1, None
    for axis in (0, 1):
        occupied = np.flatnonzero(cells.any(1 - axis))
        if (gaps := np.diff(occupied)).max(initial=0) > max_gap:
            max_gap, is_before_gap = int(gaps.max()), indices[axis] <= occupied[gaps.argmax()]
    return [cells] if is_before_gap is None else [cells & is_before_gap, cells & ~is_before_gap]
