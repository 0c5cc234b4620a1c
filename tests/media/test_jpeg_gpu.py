import io
import re
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
import torchvision
from PIL import ExifTags, Image, ImageCms, ImageOps
from torchvision.io import decode_image

from tests.support.scenes import photo
from vabs_fast.media import jpeg_gpu, read_image
from vabs_fast.media.files import MediaFile

SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
SWAPPED_PRIMARIES_PROFILE = re.sub(
    b"[rg]XYZ", lambda tag: b"gXYZ" if tag[0] == b"rXYZ" else b"rXYZ", SRGB_PROFILE
)


def encode_jpeg(image, orientation=1, **options):
    file, exif = io.BytesIO(), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image.save(file, "JPEG", quality=95, exif=exif, **options)
    return file.getvalue()


def draw_noise(width=65, height=47):
    return Image.fromarray(np.random.default_rng(1).integers(64, 192, (height, width, 3), np.uint8))


def convert_to_planes(image):
    return torch.tensor(np.asarray(image)).permute(2, 0, 1)


@pytest.mark.parametrize("subsampling", [1, 2])
def test_interpolated_chroma_matches_libjpeg(subsampling):
    """FFmpeg supplies the stored planes, whose chroma is then replicated as nvJPEG does."""
    av = pytest.importorskip("av")
    data = encode_jpeg(draw_noise(), subsampling=subsampling)
    (frame,) = av.CodecContext.create("mjpeg", "r").decode(av.Packet(data))
    luma, *chroma = (
        np.frombuffer(plane, np.uint8).reshape(-1, plane.line_size)[: plane.height, : plane.width]
        for plane in frame.planes
    )
    chroma = [plane.repeat(subsampling, 0).repeat(2, 1)[: frame.height, : frame.width] for plane in chroma]
    replicated = convert_to_planes(
        Image.merge("YCbCr", [*map(Image.fromarray, (luma, *chroma))]).convert("RGB")
    )
    expected = convert_to_planes(Image.open(io.BytesIO(data))).float()
    assert (replicated - expected).abs().max() > 20
    assert (jpeg_gpu.interpolate_chroma(replicated, subsampling) - expected).abs().max() <= 4


@pytest.mark.parametrize("orientation", range(10))
def test_orientation_matches_pillow(orientation):
    image = Image.open(io.BytesIO(encode_jpeg(draw_noise(), orientation)))
    pixels = jpeg_gpu.orient_planes(convert_to_planes(image), orientation)
    assert np.array_equal(pixels, ImageOps.exif_transpose(image))


@pytest.mark.parametrize(
    ("mode", "options", "expected"),
    [
        ("RGB", {}, True),
        ("RGB", {"subsampling": 0}, True),
        ("RGB", {"progressive": True}, False),
        ("RGB", {"keep_rgb": True}, False),
        ("RGB", {"icc_profile": SRGB_PROFILE}, True),
        ("RGB", {"icc_profile": SWAPPED_PRIMARIES_PROFILE}, False),
        ("L", {}, False),
        ("CMYK", {}, False),
    ],
)
def test_only_files_without_colour_conversion_are_supported(mode, options, expected):
    data = encode_jpeg(draw_noise().convert(mode), **options)
    assert jpeg_gpu.is_supported(Image.open(io.BytesIO(data))) == expected


def read_on_gpu(data):
    return jpeg_gpu.read_gpu_picture(Image.open(io.BytesIO(data)), MediaFile(data))


@pytest.fixture
def enable_decoder(monkeypatch, device):
    """On a CPU, torchvision's libjpeg replaces nvJPEG, and the streams are mocks."""
    monkeypatch.setenv(jpeg_gpu.GPU_JPEG_VARIABLE, "1")
    if device.type == "cpu":
        monkeypatch.setattr(torch, "cuda", MagicMock(current_device=lambda: 0))
        monkeypatch.setattr(torch.Tensor, "record_stream", MagicMock())
        monkeypatch.setattr(torchvision.io, "decode_jpeg", lambda data, mode, _: decode_image(data, mode))
    jpeg_gpu._replicates_chroma.cache_clear()
    jpeg_gpu._get_stream.cache_clear()


@pytest.mark.parametrize("subsampling", range(3))
@pytest.mark.parametrize("orientation", [1, 6])
def test_pixels_are_close_to_pillows(enable_decoder, device, subsampling, orientation):
    for image in (draw_noise(641, 479), photo(2250, 1500)) if device.type == "cuda" else [draw_noise()]:
        data = encode_jpeg(image, orientation, subsampling=subsampling)
        expected = torch.tensor(np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data)))))
        assert (read_on_gpu(data).pixels.cpu().float() - expected).abs().mean() < 1


def test_read_image_uses_the_decoder_only_if_enabled(enable_decoder, monkeypatch):
    data = encode_jpeg(draw_noise())
    assert read_image(data) == read_on_gpu(data)
    gpu_picture = read_image(data)
    monkeypatch.delenv(jpeg_gpu.GPU_JPEG_VARIABLE)
    assert read_image(data) != gpu_picture


def test_concurrent_decodes_share_one_stream_and_match_serial_ones(enable_decoder):
    files = [encode_jpeg(photo(320, 240, seed)) for seed in range(8)]
    expected = [read_on_gpu(data).pixels for data in files]
    with ThreadPoolExecutor(8) as threads:
        pictures = list(threads.map(read_on_gpu, files * 5))
    assert all(torch.equal(each.pixels, pixels) for each, pixels in zip(pictures, expected * 5, strict=True))
    assert jpeg_gpu._get_stream.cache_info().misses == 1


def test_file_is_left_to_pillow_if_gpu_memory_is_exhausted(enable_decoder, monkeypatch):
    monkeypatch.setattr(jpeg_gpu, "orient_planes", MagicMock(side_effect=torch.OutOfMemoryError))
    assert read_on_gpu(encode_jpeg(draw_noise())) is None


def test_truncated_file_is_left_to_pillow(enable_decoder):
    assert read_on_gpu(encode_jpeg(draw_noise())[:-99]) is None
