"""The seeded input files of the timings. Each is written once, and kept for later runs."""

import random
from collections.abc import Callable
from pathlib import Path

import av
import numpy as np
from PIL import Image

from tests.support import scenes
from tests.support.clips import panning, write_clip
from tests.support.files import pdf
from vabs_fast.evaluate.generators.jigsaws import Shuffled
from vabs_fast.evaluate.generators.maps import Lake, Maze, generate_lake_rows, generate_maze_rows
from vabs_fast.evaluate.generators.sudokus import Sheet, generate_givens
from vabs_fast.evaluate.generators.visits import Footage, generate_visits
from vabs_fast.media import read_media
from vabs_fast.media.shapes import Shape
from vabs_fast.utils.filesystem import write_atomically
from vabs_fast.web.demo_scene import draw_scene

DIRECTORY = Path("build/timings").absolute()
# With one aspect ratio, the model's processor cuts each size into the same number of tiles.
IMAGE_SIZES = {"0.1 MP": (384, 256), "3 MP": (2112, 1408), "100 MP": (12240, 8160)}
VIDEO_SECONDS = {"1 min": 60, "10 min": 600, "1 h": 3600}
PAGE_COUNTS = {"1 page": 1, "100 pages": 100}
SEED = 11


def _write_once(name: str, write: Callable[[Path], object]) -> Path:
    if not (path := DIRECTORY / name).exists():
        write_atomically(path, write)
    return path


def get_photo(size):
    """Return a JPEG with grain, which decodes as slowly as a photograph."""

    def write(path):
        photo = scenes.photo(*min(IMAGE_SIZES[size], IMAGE_SIZES["3 MP"]), SEED)
        photo.resize(IMAGE_SIZES[size]).save(path, "JPEG", quality=90)

    return _write_once(f"photo {size}.jpg", write)


def get_scene(size):
    """Return a drawn scene with one small sailboat."""
    return _write_once(
        f"scene {size}.jpg",
        lambda path: draw_scene(SEED)[0].resize(IMAGE_SIZES[size]).save(path, "JPEG", quality=90),
    )


def get_document(length):
    """Return a PDF in which only the last page has the berth fee."""
    rng = random.Random(SEED)

    def build_page(inserted_line):
        lines = [f"Crate {rng.randrange(9999)} left on day {rng.randrange(365)}, sealed." for _ in range(44)]
        text = " ".join(f"({line}) Tj T*" for line in [*lines[:30], inserted_line, *lines[30:]])
        return f"BT /F 11 Tf 15 TL 72 730 Td {text} ET"

    lines = [""] * (PAGE_COUNTS[length] - 1) + ["Vessel: Aurora. Berth: 17. Berth fee: 482 EUR."]
    return _write_once(
        f"{length}.pdf", lambda path: path.write_bytes(pdf([*map(build_page, lines)], (612, 792)))
    )


def get_scan():
    """Return the one-page document as an image, which has no text layer."""
    return _write_once(
        "scan.png", lambda path: read_media(get_document("1 page"))[0].to_pil().save(path, "PNG")
    )


def get_footage(length):
    """Return 360p video from a fixed camera, in which a mug appears twice."""

    def write(path):
        seconds, size = VIDEO_SECONDS[length], (640, 360)
        visits = generate_visits(Shape("mug", "red"), 2, seconds, size, random.Random(SEED))
        path.write_bytes(Footage(Image.open(get_scene("3 MP")), tuple(visits), seconds, size).draw())

    return _write_once(f"footage {length}.mp4", write)


def get_clip(length):
    """Return a video that repeats ten seconds of 720p, at 30 frames a second with a keyframe every 250."""

    def write(path):
        if not (segment := DIRECTORY / "segment.mp4").exists():
            write_clip(segment, panning(300, (1280, 720)), np.arange(300) * 100 / 3, preset="veryfast")
        with av.open(path, "w", "mp4") as output:
            for start in range(0, VIDEO_SECONDS[length], 10):
                with av.open(segment) as source:
                    stream = (
                        output.streams[0] if start else output.add_stream_from_template(source.streams[0])
                    )
                    for packet in (packet for packet in source.demux() if packet.dts is not None):
                        shift = round(start / packet.time_base)
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                        output.mux(packet)

    return _write_once(f"clip {length}.mp4", write)


def draw_puzzle(task, side):
    """`side` is in pixels for a Sudoku, and otherwise in cells."""
    rng = random.Random(SEED)
    match task:
        case "jigsaw":
            order = tuple(rng.sample(range(side**2), side**2))
            return Shuffled(DIRECTORY, get_photo("3 MP").name, side, order).draw()
        case "sudoku":
            return Sheet(generate_givens(30, rng), side // 9).draw()
        case "lake":
            return Lake(generate_lake_rows(side, rng), 48).draw()
    return Maze(generate_maze_rows(side, rng), 3, 16, 9, ("black", "white")).draw()
