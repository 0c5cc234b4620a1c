"""Decodes a JPEG with nvJPEG, for the files whose pixels need no conversion afterwards."""

import io
import logging
import os
import threading
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from blake3 import blake3
from PIL import ExifTags, Image, JpegImagePlugin
from torch import Tensor

from vabs_fast.media.colour import to_srgb
from vabs_fast.media.files import MediaFile
from vabs_fast.media.picture import DecodedPicture

log = logging.getLogger(__name__)

GPU_JPEG_VARIABLE = "VABS_GPU_JPEG"
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_SUBSAMPLED_AXES = {0: (), 1: (2,), 2: (1, 2)}  # of CHW, for Pillow's codes of 4:4:4, 4:2:2 and 4:2:0
# The axes of CHW to flip for each EXIF orientation. From 5 on, rows and columns are swapped first.
_FLIPPED_AXES = {2: (2,), 3: (1, 2), 4: (1,), 5: (), 6: (2,), 7: (1, 2), 8: (1,)}
_decoder_lock = threading.Lock()


def read_gpu_picture(image: Any, file: MediaFile) -> DecodedPicture | None:
    """Return the picture on the current CUDA device, or None if Pillow must decode the opened `image`."""
    if os.environ.get(GPU_JPEG_VARIABLE) != "1" or not torch.cuda.is_available() or not is_supported(image):
        return None
    data = file.read()
    if not data.endswith(b"\xff\xd9"):  # nvJPEG does not report a truncated file.
        return None
    try:
        pixels = decode_on_gpu(image, data)
    except RuntimeError as error:  # Pillow then decodes the file, or reports its defect.
        log.info("nvJPEG did not decode %s: %s", file.name, error)
        return None
    # The pixels are not Pillow's bit for bit, so they have a digest of their own.
    return DecodedPicture(pixels, blake3(data, derive_key_context="vabs_fast nvJPEG").digest())


def decode_on_gpu(image: Any, data: bytes) -> Tensor:
    """Return the upright HWC pixels of `data`. `image` is that file, opened, and must be supported."""
    subsampling, stream = JpegImagePlugin.get_sampling(image), _get_stream(torch.cuda.current_device())
    # nvJPEG writes its output without waiting for `stream`, whose queued kernels may still read that memory.
    # So `stream` must be idle whenever a decode starts.
    with _decoder_lock, torch.cuda.stream(stream):
        try:
            needs_interpolation = _replicates_chroma(subsampling)
            planes = _decode_planes(data)
            if needs_interpolation:
                planes = interpolate_chroma(planes, subsampling)
            pixels = orient_planes(planes, image.getexif().get(ExifTags.Base.Orientation, 1))
        finally:
            stream.synchronize()
    pixels.record_stream(torch.cuda.current_stream())
    return pixels


@cache
def _get_stream(device_index: int) -> torch.cuda.Stream:
    """On the model's stream, decoding would wait for other requests' forward passes.

    torch cycles through 32 streams for each priority, so one of the default priority could be the stream on
    which another thread is capturing a CUDA graph.
    """
    return torch.cuda.Stream(device_index, priority=-1)


def is_supported(image: Any) -> bool:
    """Return whether `image` is a baseline YCbCr JPEG in sRGB, with a common subsampling."""
    probe = Image.new("RGB", (1, 1))
    probe.info["icc_profile"] = image.info.get("icc_profile")
    return (
        image.format == "JPEG"
        and image.mode == "RGB"
        and [component[0] for component in image.layer] == [1, 2, 3]
        and image.info.get("adobe_transform", 1) == 1
        and not image.info.get("progressive")
        and to_srgb(probe) is probe
        and JpegImagePlugin.get_sampling(image) in _SUBSAMPLED_AXES
    )


def interpolate_chroma(planes: Tensor, subsampling: int) -> Tensor:
    """Convert uint8 CHW pixels with replicated chroma samples to libjpeg's linearly interpolated ones.

    On samples that are each repeated twice, the filter [1, 2, 1] / 4 is libjpeg's [3, 1] / 4.
    """
    rgb = planes.float()
    luma = sum(weight * plane for weight, plane in zip(_LUMA_WEIGHTS, rgb, strict=True))
    chroma = rgb - luma
    for axis in _SUBSAMPLED_AXES[subsampling]:
        padded = F.pad(chroma, (1, 1, 0, 0) if axis == 2 else (0, 0, 1, 1), "replicate")
        before, after = (padded.narrow(axis, start, chroma.shape[axis]) for start in (0, 2))
        chroma = chroma.lerp_(before.lerp(after, 0.5), 0.5)
    return chroma.add_(luma).round_().clamp_(0, 255).to(torch.uint8)


def orient_planes(planes: Tensor, orientation: int) -> Tensor:
    """Return CHW `planes` as upright, contiguous HWC pixels."""
    if orientation in _FLIPPED_AXES:
        planes = (planes.mT if orientation >= 5 else planes).flip(_FLIPPED_AXES[orientation])
    return planes.permute(1, 2, 0).contiguous()


def _decode_planes(data: bytes) -> Tensor:
    # torchvision 0.29 deprecates this for TorchCodec, which offline GPU hosts do not have.
    from torchvision.io import ImageReadMode, decode_jpeg

    encoded = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    return decode_jpeg(encoded, ImageReadMode.RGB, torch.device("cuda", torch.cuda.current_device()))


@cache
def _replicates_chroma(subsampling: int) -> bool:
    """Test the decoder against Pillow, since its upsampling depends on the GPU and on nvJPEG's version."""
    if not _SUBSAMPLED_AXES[subsampling]:
        return False
    noise, file = np.random.default_rng(0).integers(64, 192, (256, 256, 3), np.uint8), io.BytesIO()
    Image.fromarray(noise).save(file, "JPEG", quality=95, subsampling=subsampling)
    expected = torch.tensor(np.asarray(Image.open(file))).permute(2, 0, 1).float()
    planes = _decode_planes(file.getvalue()).cpu()
    return bool(expected.dist(interpolate_chroma(planes, subsampling)) < expected.dist(planes))
