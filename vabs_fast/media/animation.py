"""An animated GIF, WebP, PNG or AVIF as a video. Pillow decodes it, so it needs no extra."""

import bisect
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from vabs_fast.media.files import MediaFile, translate_read_errors
from vabs_fast.media.formats import open_image
from vabs_fast.media.image import from_pil
from vabs_fast.media.pillow_limit import limit_pillow_pixels
from vabs_fast.media.video import MAX_FRAME_PIXELS, Video

ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF", "FLI")
_MAX_PIXELS_IN_ALL = 4_000_000_000  # Opening one decodes every frame, which is how Pillow learns their times.
_SHORTEST_MS, _DEFAULT_MS = 10, 100  # Browsers show a frame of 10 ms or less for 100 ms.


class Animation(Video):
    def __init__(self, file: MediaFile, max_pixels: int) -> None:
        super().__init__(file.name)
        self._data, self._max_pixels = file.read(), min(max_pixels, MAX_FRAME_PIXELS)
        with self._guard_decoding():
            self._rewind()
            count = self._image.n_frames
            if count * math.prod(self._image.size) > _MAX_PIXELS_IN_ALL:
                limit = f"{_MAX_PIXELS_IN_ALL / 1e9:g} gigapixels"
                raise file.build_error(f"its {count} frames have over {limit} in all; convert it to MP4")
            # An animated PNG may begin with a still that only older viewers show.
            self._first = int(self._image.info.get("default_image", False))
            self._starts, milliseconds = [], 0.0
            for index in range(self._first, count):
                self._load(index)
                self._starts.append(milliseconds / 1000)
                length = self._image.info.get("duration", 0)
                milliseconds += length if length > _SHORTEST_MS else _DEFAULT_MS
            self.duration, self.frame_count = milliseconds / 1000, len(self._starts)
            height, width, _ = from_pil(self._image).shape
            self.size = width, height

    def list_keyframes(self) -> list[float]:
        return [0.0]  # Each frame is drawn over the one before.

    def _decode_frame(self, seconds: float) -> np.ndarray:
        with self._guard_decoding():
            self._load(self._first + bisect.bisect_right(self._starts, seconds) - 1)
            return from_pil(self._image)

    def _release(self) -> None:
        self._image.close()

    def _rewind(self) -> None:
        self._image: Any = open_image(io.BytesIO(self._data))

    def _load(self, index: int) -> None:
        if index < self._image.tell():  # Pillow's own rewind of a PNG keeps stale state.
            self._rewind()
        self._image.seek(index)
        self._image.load()

    @contextmanager
    def _guard_decoding(self) -> Iterator[None]:
        with translate_read_errors(self.name), limit_pillow_pixels(self.name, self._max_pixels):
            yield
