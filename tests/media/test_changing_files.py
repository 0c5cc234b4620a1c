"""A file that changes during a call gives the pixels of one version, or an error that says so."""

import os

import numpy as np
import pytest
from PIL import Image, ImageFile

from tests.support.clips import panning, write_clip
from vabs_fast import InputError
from vabs_fast.media import open_video, read_image, read_media


def overwrite_end(path, data):
    """Write in place. A coarse clock needs several attempts."""
    before = path.stat()
    while path.stat().st_mtime_ns == before.st_mtime_ns:
        with path.open("r+b") as file:
            file.seek(-len(data), os.SEEK_END)
            file.write(data)


@pytest.mark.parametrize("name", ["a.bmp", "a.png"])
def test_write_during_decoding_is_reported(tmp_path, monkeypatch, name):
    """The BMP would decode to mixed pixels, and the PNG would be reported as damaged."""
    noise = np.random.default_rng(0).integers(256, size=(300, 300, 3), dtype=np.uint8)
    Image.fromarray(noise).save(path := tmp_path / name)
    load = ImageFile.ImageFile.load
    monkeypatch.setattr(
        ImageFile.ImageFile, "load", lambda self: overwrite_end(path, bytes(9000)) or load(self)
    )
    with pytest.raises(InputError, match=f"{name}: it has changed"):
        read_image(path)


def test_write_between_pages_is_reported_despite_equal_size(tmp_path):
    first, second = (Image.new("RGB", (40, 40), colour) for colour in ("red", "blue"))
    first.save(path := tmp_path / "a.tiff", save_all=True, append_images=[second])
    pages = read_media(path)
    overwrite_end(path, bytes(900))
    with pytest.raises(InputError, match="has changed"):
        pages[1].to_pil()


@pytest.mark.parametrize(
    "read", [lambda video: video.frame_at(1), lambda video: list(video.read_thumbnails([0, 1], (8, 8)))]
)
def test_write_to_open_video_is_reported(tmp_path, read):
    video = open_video(path := write_clip(tmp_path / "a.ts", panning(30), range(0, 1200, 40)))
    overwrite_end(path, bytes(188))
    with pytest.raises(InputError, match=r"a\.ts: it has changed"):
        read(video)


def test_memory_mapped_array_is_read_once(tmp_path):
    array = np.memmap(tmp_path / "a.raw", np.uint8, "w+", shape=(8, 8, 3))
    picture = read_image(array)
    array[:] = 255
    assert not picture.pixels.any()


def append_packet(path):
    with path.open("ab") as file:
        file.write(bytes(188))


@pytest.mark.parametrize("change", [append_packet, os.remove, lambda path: path.chmod(0o400)])
def test_open_video_outlives_changes_that_keep_its_frames(tmp_path, change):
    with open_video(path := write_clip(tmp_path / "a.ts", panning(30), range(0, 1200, 40))) as video:
        expected_frame, expected_thumbnails = video.frame_at(1), dict(video.read_thumbnails([0, 1], (8, 8)))
        change(path)
        np.testing.assert_equal(dict(video.read_thumbnails([0, 1], (8, 8))), expected_thumbnails)
        assert video.frame_at(1).equal(expected_frame)


def test_longer_replacement_of_open_video_is_reported(tmp_path):
    video = open_video(path := write_clip(tmp_path / "a.ts", panning(30), range(0, 1200, 40)))
    path.write_bytes(bytes(path.stat().st_size + 188))
    with pytest.raises(InputError, match="it has changed"):
        video.frame_at(1)


def test_new_permissions_are_not_a_change(tmp_path):
    Image.new("RGB", (40, 40)).save(
        path := tmp_path / "a.tiff", save_all=True, append_images=[Image.new("RGB", (40, 40), "blue")]
    )
    pages = read_media(path)
    path.chmod(0o400)
    assert pages[1].to_pil().getpixel((0, 0)) == (0, 0, 255)
