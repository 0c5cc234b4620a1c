"""Seeded videos for tests, and their frames by a plain decode from start to end."""

from fractions import Fraction

import numpy as np
import pytest

from tests.support.scenes import photo

av = pytest.importorskip("av")  # `make gpu-check` does not need it.

TICK = Fraction(1, 1000)


def panning(count, size=(96, 64)):
    """No two frames are alike."""
    ground = np.asarray(photo(size[0] + count, size[1]))
    return (ground[:, index : index + size[0]] for index in range(count))


def write_clip(path, frames, times, codec="libx264", rotation=0, tick=TICK, **options):
    """`times` are in ticks: milliseconds, by default."""
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 25, options)
        stream.time_base = stream.codec_context.time_base = tick
        if rotation:
            stream.set_display_rotation(rotation)
        for index, (pixels, time) in enumerate(zip(frames, times, strict=True)):
            if index == 0:
                stream.codec_context.height, stream.codec_context.width, _ = pixels.shape
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))
            frame.pts, frame.time_base = int(time), tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def decoded(path):
    """Each frame's time from the first, and its upright image."""
    with av.open(path) as container:
        start = None
        for frame in container.decode(container.streams.best("video")):
            start = frame.time if start is None else start
            yield frame.time - start, frame.to_image().rotate(frame.rotation, expand=True)
