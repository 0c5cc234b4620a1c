"""Seeded clips in which things come and go at known times, for measuring `find` on video."""

import io
import math
import random
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from vabs_fast.evaluate.generators.needles import Placed, fit_box
from vabs_fast.evaluate.generators.sprites import CutOut
from vabs_fast.media.shapes import Shape

_PIECE_SECONDS = 10  # This is the time from one keyframe to the next.
_QUIET_PIECES = 3
_GRAIN = 3  # This is the sensor noise's standard deviation, in levels.
_SCALE = (0.08, 0.16)  # An object's long side takes this share of the frame's width.
_STAY, _APART = (3, 7), 3  # These are the seconds that a visit lasts, and the fewest between two.


class Visit(NamedTuple):
    placed: Placed
    start: float
    end: float
    speed: float = 0  # in pixels a second, to the right


@dataclass(frozen=True)
class Footage:
    """A grainy camera's view of a photo, as H.264 with B-frames."""

    photo: Image.Image
    visits: tuple[Visit, ...]
    seconds: int
    size: tuple[int, int] = (640, 360)
    rate: int = 10
    pan: int = 0  # in pixels a frame

    def list_spans(self, name: str) -> list[tuple[float, float]]:
        return sorted((visit.start, visit.end) for visit in self.visits if visit.placed.sprite.name == name)

    def draw(self) -> bytes:
        """Encodes piece by piece. Those in which nothing happens repeat, so an hour is quick."""
        import av

        width, height = self.size
        ground = ImageOps.fit(self.photo, (width + self.pan * self.rate * self.seconds, height))
        pieces: dict[int, bytes] = {}
        with av.open(file := io.BytesIO(), "w", "mp4") as whole:
            stream: Any = None
            for start in range(0, self.seconds, _PIECE_SECONDS):
                end = min(start + _PIECE_SECONDS, self.seconds)
                has_visit = any(visit.start < end and start < visit.end for visit in self.visits)
                is_quiet = not (has_visit or self.pan or end == self.seconds)
                key = -1 - start // _PIECE_SECONDS % _QUIET_PIECES if is_quiet else start
                if key not in pieces:
                    pieces[key] = self._encode(ground, start, end)
                with av.open(io.BytesIO(pieces[key]), "r") as piece:
                    stream = stream or whole.add_stream_from_template(piece.streams[0])
                    for packet in piece.demux():
                        if packet.pts is not None and packet.dts is not None:
                            shift = round(start / packet.time_base)
                            packet.pts, packet.dts, packet.stream = (
                                packet.pts + shift,
                                packet.dts + shift,
                                stream,
                            )
                            whole.mux(packet)
        return file.getvalue()

    def _encode(self, ground: Image.Image, start: int, end: int) -> bytes:
        import av

        (width, height), rng = self.size, np.random.default_rng(start)
        grain = rng.normal(0, _GRAIN, (2 * height, width, 1)).round().astype(np.int16).repeat(3, 2)
        with av.open(file := io.BytesIO(), "w", "mp4") as container:
            options = {"preset": "veryfast", "g": str(_PIECE_SECONDS * self.rate), "threads": "1"}
            stream = container.add_stream("libx264", self.rate, options)
            stream.codec_context.width, stream.codec_context.height = self.size
            for index in range(start * self.rate, end * self.rate):
                frame, time = (
                    ground.crop((self.pan * index, 0, self.pan * index + width, height)),
                    index / self.rate,
                )
                for placed, first, last, speed in self.visits:
                    if first <= time < last:
                        (x0, y0, x1, y1), moved = placed.box, round(speed * (time - first))
                        placed._replace(box=(x0 + moved, y0, x1 + moved, y1)).paste_on(frame)
                pixels = np.asarray(frame) + grain[rng.integers(height) :][:height]
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels.clip(0, 255).astype(np.uint8))))
            container.mux(stream.encode())
        return file.getvalue()


def generate_visits(
    sprite: Shape | CutOut, count: int, seconds: int, size: tuple[int, int], rng: random.Random
) -> list[Visit]:
    """Each visit has a position and a size of its own. In about half of them the object drifts."""
    visits, slot = [], seconds / max(count, 1)
    for index in range(count):
        stay, side = rng.uniform(*_STAY), round(size[0] * rng.uniform(*_SCALE))
        start = index * slot + rng.uniform(0, slot - stay - _APART)
        speed = rng.choice([0, 0, -0.02, 0.02]) * size[0]
        margin = math.ceil(abs(speed) * stay)
        box = fit_box(
            sprite, rng.randrange(margin, size[0] - side - margin), rng.randrange(size[1] - side), side
        )
        visits.append(Visit(Placed(sprite, box), start, start + stay, speed))
    return visits
