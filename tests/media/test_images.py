"""Images as users really save them."""

import io
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.scenes import photo
from vabs_fast import InputError
from vabs_fast.media import read_image, read_media

CLEAN = photo(24, 16)
PIXELS = np.asarray(CLEAN)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def pixels(source):
    return read_image(source).pixels.numpy().astype(int)


UPRIGHT = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.transpose(1, 0, 2),
    6: lambda a: np.rot90(a, -1),
    7: lambda a: np.rot90(a, -1)[::-1],
    8: lambda a: np.rot90(a),
}


@pytest.mark.parametrize("orientation", UPRIGHT)
@pytest.mark.parametrize("kind", ["JPEG", "TIFF", "WEBP", "PNG"])
def test_exif_orientation(orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(CLEAN, kind, exif=exif)
    expected = UPRIGHT[orientation](np.asarray(Image.open(io.BytesIO(encoded(CLEAN, kind)))))
    assert read_image(data).size == ((16, 24) if orientation > 4 else (24, 16))
    assert np.array_equal(pixels(data), expected)
    assert np.array_equal(pixels(Image.open(io.BytesIO(data))), expected)


def test_a_mistyped_tag_does_not_stop_the_turn():
    tags = struct.pack(">HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack(">HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0MM\0*" + struct.pack(">IH", 8, 2) + tags + bytes(4)
    assert read_image(encoded(CLEAN, "JPEG", exif=exif)).size == (16, 24)


def test_boxes_are_in_upright_pixels(loaded):
    exif = Image.Exif()
    exif[0x0112] = 6
    results = [
        loaded("smolvlm").ask(image, "Which? (A) red (B) blue", targets="van", depth=2)
        for image in (encoded(CLEAN, exif=exif), np.rot90(PIXELS, -1))
    ]
    assert results[0].image_size == (16, 24)
    assert results[0].trace == results[1].trace != []


@pytest.mark.parametrize("form", ["RGBA", "LA", "palette", "GIF", "array"])
def test_black_on_transparent_black_is_black_on_white(form):
    ink = np.eye(8, dtype=np.uint8)
    rgba = np.dstack([0 * ink] * 3 + [255 * ink])
    palette = Image.frombytes("P", (8, 8), ink.tobytes())
    palette.putpalette([0] * 6)
    sources = {
        "RGBA": encoded(Image.fromarray(rgba)),
        "LA": encoded(Image.fromarray(rgba).convert("LA")),
        "palette": encoded(palette, transparency=0),
        "GIF": encoded(palette, "GIF", transparency=0, optimize=False),
        "array": rgba,
    }
    assert np.array_equal(pixels(sources[form]), np.dstack([255 * (1 - ink)] * 3))


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
@pytest.mark.parametrize(("value", "grey"), [(32768, 128), (65535, 255), (200, 1)])
def test_sixteen_bit_grey(kind, value, grey):
    assert (pixels(encoded(Image.fromarray(np.full((4, 5), value, np.uint16)), kind)) == grey).all()


@pytest.mark.parametrize(
    ("name", "mode", "options", "tolerance"),
    [
        ("a.jpg", "CMYK", {"quality": 100}, 4),
        ("a.jpeg", "RGB", {"quality": 100, "subsampling": 0, "progressive": True}, 4),
        ("a.webp", "RGB", {"lossless": True}, 0),
        ("a.tif", "RGB", {"compression": "tiff_lzw"}, 0),
        ("a.bmp", "RGB", {}, 0),
        ("grey.png", "L", {}, 0),
        ("my café (1).PNG", "RGB", {}, 0),
        ("a png named.jpg", "RGB", {"format": "PNG"}, 0),
    ],
)
def test_other_formats_read_as_the_rgb_png(tmp_path, name, mode, options, tolerance):
    CLEAN.convert(mode).save(tmp_path / name, **options)
    expected = np.asarray(CLEAN.convert("L").convert("RGB")) if mode == "L" else PIXELS
    assert np.abs(pixels(tmp_path / name) - expected).max() <= tolerance


@pytest.mark.parametrize(
    "source",
    [
        PIXELS,
        PIXELS / 255,
        PIXELS.astype(np.int64),
        PIXELS.astype(np.uint16) * 257,
        np.ascontiguousarray(PIXELS[:, :, ::-1])[:, :, ::-1],
        torch.tensor(PIXELS),
        torch.tensor(PIXELS).permute(2, 0, 1),
        (torch.tensor(PIXELS).permute(2, 0, 1) / 255).requires_grad_(),
    ],
)
def test_arrays_and_tensors(source):
    assert read_image(source) == read_image(CLEAN)


def png_header(width, height):
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (encoded(photo(200, 200), "JPEG")[:2000], "cut off"),
        (encoded(photo(200, 200), "JPEG")[:30], "cut off"),
        (encoded(photo(200, 200))[:2000], "cut off"),
        (encoded(photo(200, 200), "WEBP")[:500], "cut off"),
        (b"", "empty"),
        (encoded(CLEAN, "PDF")[:300], "PDF is cut off"),
        (b"\xff\x0a" + bytes(99), "JPEG XL.*export"),
        (b"\0\0\0\x0cJXL \r\n\x87\n" + bytes(99), "JPEG XL"),
        (bytes(128) + b"DICM" + bytes(99), "DICOM"),
        (b"<?xml?>\n<svg></svg>", "SVG"),
        (b"<!DOCTYPE html><svg></svg>", "web page"),
        (b"PK\x03\x04 a.pdf %PDF-1.4", "ZIP"),
        (b"\0\0\0\x18ftypisom" + bytes(99), "it is a video"),
        (encoded(CLEAN, "EPS"), "not an image"),
        (None, "No such file"),
        (png_header(30000, 20000), "30000x20000.*400 megapixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_one_line_naming_it_and_the_cause(tmp_path, data, cause):
    path, limit = tmp_path / "photo.jpg", Image.MAX_IMAGE_PIXELS
    if data is not None:
        path.write_bytes(data)
    with pytest.raises(InputError, match=rf"^cannot read .*photo\.jpg: .*{cause}.*$"):
        read_image(path)
    assert limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize("frame_index", [0, 1])
def test_oversized_gif_frame_is_refused_before_allocation(monkeypatch, frame_index):
    frames = [Image.new("P", (8, 8), colour) for colour in ("red", "blue")]
    parts = encoded(frames[0], "GIF", save_all=True, append_images=frames[1:], disposal=2).split(
        descriptor := b",\0\0\0\0\x08\0\x08\0"
    )
    descriptors = [descriptor] * 2
    descriptors[frame_index] = descriptor[:5] + (3000).to_bytes(2, "little") * 2
    data = parts[0] + descriptors[0] + parts[1] + descriptors[1] + parts[2]
    sizes, fill = [], Image.core.fill
    monkeypatch.setattr(Image.core, "fill", lambda *args: sizes.append(args[1]) or fill(*args))
    with pytest.raises(InputError, match=r"3000x3000.* 1 megapixels"):
        read_media(data, max_pixels=10**6)
    assert (3000, 3000) not in sizes


def test_pillow_keeps_its_own_limit_for_the_caller():
    with pytest.raises(Image.DecompressionBombError):
        Image.open(io.BytesIO(png_header(30000, 20000)))


@pytest.mark.parametrize(
    "source", [np.zeros((5, 5, 7)), np.zeros((0, 5, 3)), np.full((5, 5), -2.0), np.full((5, 5), np.nan), None]
)
def test_what_is_no_image_is_refused(source):
    with pytest.raises(InputError):
        read_image(source)


def test_two_hundred_megapixels(loaded):
    data = encoded(Image.new("L", (16320, 12240), 90), "JPEG")
    result = loaded("smolvlm").ask(data, "Which? (A) red (B) blue", targets="van", depth=1, mode="search")
    assert result.image_size == (16320, 12240)
    assert {node.state[2] - node.state[0] for node in result.trace} == {11424}
