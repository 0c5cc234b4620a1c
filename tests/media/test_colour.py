"""Colours keep their names, whatever space, depth or transparency they were saved with."""

from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageCms

from tests.support import files
from tests.support.files import COLOURS, colours_of, encoded, squares
from tests.support.scenes import photo
from vabs_fast.media import open_video, read_image

# Linear RGB to XYZ under D50.
SRGB = np.array([[0.4361, 0.3851, 0.1431], [0.2225, 0.7169, 0.0606], [0.0139, 0.0971, 0.7141]])
PROPHOTO = np.array([[0.7977, 0.1352, 0.0313], [0.2880, 0.7119, 0.0001], [0, 0, 0.8249]])
# Linear sRGB to other linear RGB.
TO_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])
TO_2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
LINEAR = ((COLOURS / 255 + 0.055) / 1.055) ** 2.4
GREY = np.asarray(photo(64, 48).convert("L")).clip(0, 230)


def pixels(source):
    return read_image(source).pixels.numpy().astype(int)


def as_bytes(signal):
    return np.rint(255 * signal).astype(np.uint8)


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("JPEG", "RGB"), ("PNG", "RGB"), ("PNG", "RGBA"), ("PNG", "P"), ("TIFF", "RGB"), ("WEBP", "RGB")],
)
def test_an_icc_profile_is_applied(kind, mode):
    stored = as_bytes((LINEAR @ (np.linalg.inv(PROPHOTO) @ SRGB).T) ** (1 / 1.8))
    image = Image.fromarray(squares(stored)).convert(mode, palette=Image.Palette.ADAPTIVE)
    data = encoded(image, kind, icc_profile=files.rgb_profile(PROPHOTO, 1.8), quality=100)
    assert np.abs(stored.astype(int) - COLOURS).max() > 60
    assert np.abs(colours_of(pixels(data)) - COLOURS).max() <= 6


def test_a_press_profile_decides_what_its_inks_look_like():
    lab = Image.fromarray(COLOURS[None, :1]).convert("LAB").getpixel((0, 0))
    data = encoded(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG", icc_profile=files.cmyk_profile(lab))
    assert np.abs(pixels(data) - COLOURS[0]).max() <= 6


def test_a_grey_profile_is_applied():
    assert (pixels(encoded(Image.new("L", (4, 4), 55), icc_profile=files.grey_profile(1))) == 128).all()


@pytest.mark.parametrize(
    "profile",
    [
        ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
        files.rgb_profile(PROPHOTO, 1.8)[:140],
        files.grey_profile(1),
    ],
    ids=["sRGB", "damaged", "of another mode"],
)
def test_a_profile_that_says_nothing_changes_nothing(profile):
    assert read_image(encoded(photo(40, 30), icc_profile=profile)) == read_image(photo(40, 30))


def with_cicp(data, primaries, transfer):
    return data[:33] + files.png_chunk(b"cICP", bytes([primaries, transfer, 0, 1])) + data[33:]


@pytest.mark.parametrize("kind", ["HEIC", "PNG"])
@pytest.mark.parametrize(("primaries", "matrix"), [(12, TO_P3), (9, TO_2020)])
def test_wide_primaries_that_are_only_named(kind, primaries, matrix):
    stored = squares(as_bytes(1.055 * (LINEAR @ matrix.T) ** (1 / 2.4) - 0.055))
    data = files.heic(stored, 0, primaries) if kind == "HEIC" else with_cicp(encoded(stored), primaries, 13)
    assert np.abs(colours_of(pixels(data)) - COLOURS).max() <= 8


def pq(nits):
    power = (nits / 10000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def hlg(nits):
    luminance = nits @ [0.2627, 0.6780, 0.0593] / 1000
    scene = nits / 1000 * luminance[:, None] ** (1 / 1.2 - 1)
    high = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), high)


# Paper is at 203 nits. After the colours come two highlights, which must not both clip to white.
NITS = np.vstack([203 * (COLOURS / 255) ** 2.4 @ TO_2020.T, [[300] * 3, [900] * 3]])


def assert_tone_mapped(frame):
    *colours, bright, brighter = colours_of(frame, 6)
    assert np.abs(np.array(colours) - COLOURS).max() <= 20
    assert 225 < bright.min() <= bright.max() < brighter.min() - 6


@pytest.mark.parametrize(("transfer", "encode"), [(16, pq), (18, hlg)], ids=["PQ", "HLG"])
def test_hdr_video_is_tone_mapped(tmp_path, transfer, encode):
    frame = av.VideoFrame.from_ndarray(squares(np.rint(65535 * encode(NITS)).astype(np.uint16)), "rgb48le")
    frame = frame.reformat(format="yuv420p10le", dst_colorspace="ITU709", dst_color_range="MPEG")
    with av.open(tmp_path / "a.mov", "w") as container:
        stream = container.add_stream("libx264", 25, {"crf": "1"})
        stream.codec_context.width, stream.codec_context.height, stream.codec_context.pix_fmt = (
            frame.width,
            frame.height,
            "yuv420p10le",
        )
        codec = stream.codec_context
        codec.colorspace, codec.color_primaries, codec.color_trc = 1, 9, transfer
        for index in range(3):
            frame.pts, frame.time_base = index, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    with open_video(tmp_path / "a.mov") as video:
        for time in (0.1, 0):
            assert_tone_mapped(video.frame_at(time))


def test_an_hdr_photo_is_tone_mapped():
    assert_tone_mapped(pixels(files.heic(squares(as_bytes(hlg(NITS))), primaries=9, transfer=18)))


@pytest.mark.parametrize("form", ["RGBA", "LA", "palette"])
@pytest.mark.parametrize("inks", [(255,), (235,), (0, 255), (128,), (0, 128)], ids=str)
def test_ink_of_any_grey_shows_on_a_clear_ground(form, inks):
    rgba = np.zeros((9, 9, 4), np.uint8)
    for index, ink in enumerate(inks):
        rgba[2 + 4 * index, 1:8] = ink, ink, ink, 255
    image = Image.fromarray(rgba)
    seen = pixels(encoded(image.quantize() if form == "palette" else image.convert(form)))
    for index, ink in enumerate(inks):
        assert (seen[2 + 4 * index, 4] == ink).all()
        assert abs(seen[0, 0, 0] - ink) > 100


def test_white_inside_a_dark_outline_stays_on_white():
    rgba = np.zeros((20, 20, 4), np.uint8)
    rgba[2:18, 2:18, 3], rgba[3:17, 3:17] = 255, 255
    assert (pixels(rgba)[0, 0] == 255).all()


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_fewer_bits_kept_in_sixteen(kind, bits):
    stored = np.rint(GREY / 255 * (2**bits - 1)).astype(np.uint16)
    assert np.array_equal(pixels(encoded(stored, kind))[:, :, 0], GREY)
    stored[5, 5] = 65535
    assert (pixels(encoded(stored, kind))[:, :, 0] != GREY).sum() == 1


@pytest.mark.parametrize(
    ("codec", "options"),
    [("png", {}), ("tiff", {"compression_algo": "raw"}), ("tiff", {"compression_algo": "lzw"})],
)
@pytest.mark.parametrize("bits", [10, 12, 16])
def test_fewer_bits_kept_in_sixteen_in_colour(codec, options, bits):
    samples = squares(np.rint(COLOURS / 255 * (2**bits - 1)).astype(np.uint16))
    encoder = av.CodecContext.create(codec, "w")  # Pillow cannot write 16-bit colour.
    encoder.width, encoder.height, encoder.options = 128, 32, options
    encoder.pix_fmt = "rgb48be" if codec == "png" else "rgb48le"
    (packet,) = *encoder.encode(av.VideoFrame.from_ndarray(samples, encoder.pix_fmt)), *encoder.encode()
    data = bytes(packet)
    assert np.array_equal(colours_of(pixels(data)), COLOURS)


def test_a_deep_tiff_in_which_zero_is_white():
    white_is_zero = b"\x06\x01\x03\x00\x01\x00\x00\x00\x00"
    data = encoded(65535 - GREY.astype(np.uint16) * 257, "TIFF")
    data = data.replace(white_is_zero[:-1] + b"\x01", white_is_zero, 1)
    assert np.array_equal(pixels(data)[:, :, 0], GREY)


@pytest.mark.parametrize("white", [1, 255, 4095])
@pytest.mark.parametrize("stray", [1.6, 1e9, -9999, np.inf, np.nan])
def test_stray_floats_spoil_only_their_own_pixels(white, stray):
    stored = (GREY / 255 * white).astype(np.float32)
    stored[5, 5] = stored[20:22, 20:22] = stray * white
    is_wrong = pixels(encoded(stored, "TIFF"))[:, :, 0] != GREY
    assert is_wrong.sum() == 5


@pytest.mark.parametrize("top", [0.01, 3])
def test_floats_in_no_usual_range_are_not_black(top):
    seen = pixels(encoded((GREY / GREY.max() * top).astype(np.float32), "TIFF"))[:, :, 0]
    assert seen.max() == 255
    assert np.corrcoef(seen.flat, GREY.flat)[0, 1] > 0.99
