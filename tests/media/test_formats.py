"""HEIC, animations, JPEGs with no end, addresses, and labels that the font cannot write."""

import re
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from tests.support.files import COLOURS, colours_of, encoded, heic, multi_frame, squares
from tests.support.scenes import photo
from vabs_fast import InputError
from vabs_fast.media import Video, open_video, read_image, read_media
from vabs_fast.media.drawing import draw_boxes

FRAMES = [Image.new("RGB", (32, 16), tuple(colour)) for colour in COLOURS.tolist()]


@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize("name", ["a.heic", "heic named.jpg", None])
def test_heic_is_upright(tmp_path, name, turns):
    source = heic(np.ascontiguousarray(np.rot90(squares(), -turns)), turns)
    if name:
        (tmp_path / name).write_bytes(source)
    (picture,) = read_media(tmp_path / name if name else source)
    assert picture.size == (128, 32)
    assert np.abs(colours_of(picture.pixels) - COLOURS).max() <= 4


def test_without_a_heic_decoder_other_formats_load_and_the_error_names_the_package(tmp_path):
    (tmp_path / "a.heic").write_bytes(heic(squares()))
    FRAMES[0].save(tmp_path / "a.avif")
    # Pillow's plug-in registry is global, so this needs a new process.
    script = """
import sys

sys.modules.update(pi_heif=None, pillow_heif=None)
from vabs_fast.media import read_image

print(read_image(sys.argv[1]).size)
read_image(sys.argv[2])
"""
    command = [sys.executable, "-c", script, tmp_path / "a.avif", tmp_path / "a.heic"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.stdout == "(32, 16)\n"
    assert re.search(r"InputError: .*a\.heic.*pip install pillow-heif", result.stderr)


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG", "AVIF"])
def test_an_animation_is_a_video_that_needs_no_extra(tmp_path, monkeypatch, kind):
    monkeypatch.setitem(sys.modules, "av", None)
    data = multi_frame(FRAMES, kind, duration=[100, 500, 200, 1000], quality=100)
    (tmp_path / "a.jpg").write_bytes(data)
    for video in (read_media(data), read_media(tmp_path / "a.jpg"), open_video(tmp_path / "a.jpg")):
        assert isinstance(video, Video)
        assert (video.size, video.duration) == ((32, 16), pytest.approx(1.8))
        for time, index in ((1.8, 3), (0, 0), (0.6, 2), (0.59, 1), (0.1, 1), (0.8, 3)):
            assert np.abs(video.frame_at(time).numpy().astype(int) - COLOURS[index]).max() <= 4


def test_frames_with_no_length_are_shown_as_a_browser_shows_them():
    assert read_media(multi_frame(FRAMES, "GIF", duration=0)).duration == pytest.approx(0.4)


def test_an_animated_pngs_fallback_still_is_no_frame():
    video = read_media(multi_frame(FRAMES, "PNG", duration=100, default_image=True))
    assert video.duration == pytest.approx(0.3)
    assert (video.frame_at(0).numpy() == COLOURS[1]).all()


def test_one_frame_and_a_photos_second_view_are_stills():
    for data in (encoded(FRAMES[0], "GIF"), multi_frame(FRAMES[:2], "MPO", quality=100)):
        (picture,) = read_media(data)
        assert np.abs(picture.pixels.numpy().astype(int) - COLOURS[0]).max() <= 2


@pytest.mark.parametrize(("kind", "cause"), [("GIF", "animation"), ("TIFF", "4 pages"), ("PDF", "4 pages")])
def test_what_takes_one_image_drops_no_others_in_silence(kind, cause):
    with pytest.raises(InputError, match=cause):
        read_image(multi_frame(FRAMES, kind))


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_mirrored_clip_is_as_ffmpegs_player_shows_it(tmp_path, degrees, mirrored):
    stored = np.zeros((32, 48, 3), np.uint8)
    stored[:16, :16] = 255
    with av.open(tmp_path / "a.mov", "w") as container:
        stream = container.add_stream("libx264", 25)
        stream.codec_context.width, stream.codec_context.height = 48, 32
        stream.set_display_rotation(degrees, hflip=mirrored)  # The flip comes after the turn.
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(stored)), *stream.encode()])
    shown = np.rot90(stored, degrees // 90)
    frame = open_video(tmp_path / "a.mov").frame_at(0).numpy()
    assert np.array_equal(frame > 128, (shown[:, ::-1] if mirrored else shown) > 128)


JPEGS = {"baseline": {}, "progressive": {"progressive": True}, "restarts": {"restart_marker_blocks": 2}}


@pytest.mark.parametrize("form", JPEGS)
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixels(form, mode):
    (exif := Image.Exif())[0x0112] = 6
    data = encoded(photo(96, 64).convert(mode), "JPEG", exif=exif, **JPEGS[form])
    assert read_image(data[:-2]) == read_image(data[:-1]) == read_image(data)
    markers = [found.start() for found in re.finditer(rb"\xff[\xc4\xd0-\xd7\xda]", data)]
    for end in (*markers, *range(200, len(data) - 8, 37), len(data) - 8):
        with pytest.raises(InputError, match="cut off"):
            read_image(data[:end])


@pytest.mark.parametrize("form", [str, Path, Path("directory").joinpath])
@pytest.mark.parametrize("url", ["https://example.invalid/a.jpg?x=1", "s3://bucket/a.mp4", "www.a.invalid/b"])
def test_an_address_is_said_not_to_be_fetched(form, url):
    with pytest.raises(InputError, match="addresses are not fetched; download"):
        read_media(form(url))


def test_a_data_url_is_not_repeated_in_its_message():
    with pytest.raises(InputError, match=r"^cannot read a data URL: .{,60}$"):
        read_media("data:image/png;base64," + "A" * 9000)


def test_running_out_of_memory_is_one_line(monkeypatch):
    def refuse(*_):
        raise MemoryError

    data = encoded(photo(40, 30))
    monkeypatch.setattr(Image.core, "new", refuse)
    with pytest.raises(InputError, match="not enough memory"):
        read_image(data)


@pytest.mark.parametrize("target", ["红色的车", "красная машина", "سيارة", "van \x1b[2J", "van 🚐"])
def test_a_name_that_the_font_lacks_is_drawn_as_its_number(target):
    def drawn(name):
        boxes = {"dog": (10, 30, 60, 60), name: (90, 50, 150, 90)}
        return draw_boxes(Image.new("RGB", (200, 100)), boxes, (200, 100)).tobytes()

    assert drawn(target) == drawn("2") != drawn("red van")
