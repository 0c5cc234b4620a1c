"""What a search needs of any moving picture, and a part of one."""

import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Generator, Sequence
from numbers import Real
from typing import Self

import numpy as np
import torch
from PIL import Image

from vabs_fast.errors import InputError

MAX_FRAME_PIXELS = 100_000_000
ROUNDING_SECONDS = 1e-6  # A frame's time may have come through a float.


class Video(ABC):
    """Times are in seconds from the file's first frame. Threads may share a video."""

    size: tuple[int, int]  # This is the upright width and height.
    start: float = 0  # Only a `VideoPart` starts later.
    duration: float  # This is the time at which it ends.

    def __init__(self, name: str) -> None:
        self.name, self._lock, self._is_open = name, threading.Lock(), True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Video: {self.name}, {self.size[0]}x{self.size[1]}, {self.length:.1f} s>"

    @property
    def length(self) -> float:
        """The seconds from its start to its end."""
        return self.duration - self.start

    def close(self) -> None:
        with self._lock:
            self._is_open = False
            self._release()

    def frame_at(self, seconds: float) -> torch.Tensor:
        """Returns the frame on screen at that time: upright, uint8, HWC."""
        return torch.from_numpy(self._read(seconds, None))

    def read_thumbnail(self, seconds: float, size: tuple[int, int]) -> np.ndarray:
        """Returns that frame averaged down to a width and height. It is for comparing, not for showing."""
        return self._read(seconds, size)

    def read_thumbnails(
        self, timestamps: Sequence[float], size: tuple[int, int]
    ) -> Generator[tuple[float, np.ndarray]]:
        """Yield each of the ascending `timestamps` with its `read_thumbnail`, in any order."""
        return ((timestamp, self.read_thumbnail(timestamp, size)) for timestamp in timestamps)

    def list_even_times(self, count: int, start: float = 0, end: float | None = None) -> list[float]:
        """Returns the middles of so many equal stretches."""
        start, end = max(start, self.start), max(self.duration if end is None else end, self.start)
        step = (end - start) / count
        return [start + step * (index + 0.5) for index in range(count)]

    @abstractmethod
    def list_keyframes(self) -> list[float]:
        """Returns the times of the frames that are cheapest to decode."""

    def list_static_intervals(self) -> list[tuple[float, float]]:
        """Return the pairs of consecutive keyframe times between which the picture is known not to change."""
        return []

    @abstractmethod
    def _decode_frame(self, seconds: float) -> np.ndarray: ...

    def _decode_thumbnail(self, seconds: float, size: tuple[int, int]) -> np.ndarray:
        return np.asarray(Image.fromarray(self._decode_frame(seconds)).resize(size, Image.Resampling.BOX))

    @abstractmethod
    def _release(self) -> None: ...

    def _read(self, seconds: float, size: tuple[int, int] | None) -> np.ndarray:
        if not (isinstance(seconds, Real) and 0 <= seconds <= self.duration + ROUNDING_SECONDS):
            raise InputError(f"{seconds!r} is no time in {self.name}, which lasts {self.duration:g} s")
        with self._lock:
            self._require_open()
            seconds = float(seconds) + ROUNDING_SECONDS
            return self._decode_thumbnail(seconds, size) if size else self._decode_frame(seconds)

    def _require_open(self) -> None:
        if not self._is_open:
            raise InputError(f"cannot read {self.name}: it has been closed")


class VideoPart(Video):
    """A video between two times, which stay those of the whole file.

    No frame from outside it can be read: an earlier time gives its first frame.
    """

    def __init__(self, whole: Video, start: float, end: float) -> None:
        super().__init__(whole.name)
        self._whole, self.size = whole, whole.size
        self.start, self.duration = max(start, whole.start), min(end, whole.duration)
        if self.length <= 0:
            raise InputError(f"start must come before end, and {self.name} ends at {whole.duration:g} s")

    def list_keyframes(self) -> list[float]:
        return [time for time in self._whole.list_keyframes() if self.start <= time <= self.duration]

    def list_static_intervals(self) -> list[tuple[float, float]]:
        intervals = self._whole.list_static_intervals()
        return [(start, end) for start, end in intervals if self.start <= start and end <= self.duration]

    def read_thumbnails(
        self, timestamps: Sequence[float], size: tuple[int, int]
    ) -> Generator[tuple[float, np.ndarray]]:
        requested = defaultdict(list)
        for timestamp in timestamps:
            requested[self._clamp_timestamp(timestamp)].append(timestamp)
        for inside, thumbnail in self._whole.read_thumbnails(list(requested), size):
            yield from ((timestamp, thumbnail) for timestamp in requested[inside])

    def _decode_frame(self, seconds: float) -> np.ndarray:
        return self._whole.frame_at(self._clamp_timestamp(seconds)).numpy()

    def _decode_thumbnail(self, seconds: float, size: tuple[int, int]) -> np.ndarray:
        return self._whole.read_thumbnail(self._clamp_timestamp(seconds), size)

    def _clamp_timestamp(self, seconds: float) -> float:
        """A frame that comes on screen exactly at the end belongs to what follows the part."""
        return max(self.start, min(seconds, self.duration - 2 * ROUNDING_SECONDS))

    def _release(self) -> None:
        """The whole video stays open for whoever opened it."""
