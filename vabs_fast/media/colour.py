"""Converts a PIL image to sRGB, by the ICC profile or the video-style tags that it carries."""

import functools
import io
import itertools
import struct

import numpy as np
from PIL import Image, ImageCms

from vabs_fast.media.tone_mapping import HDR_TRANSFERS, apply_tone_mapping

_SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
_PROFILE_MODES = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}
_COLOUR_SPACES = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK", "LAB": "LAB"}  # Any other mode is RGB.
_SRGB_TOLERANCE = 2  # Vendors' sRGB profiles differ from each other by this many levels.

# The XYZ of red, green and blue under D50, for the wide gamuts that ITU-T H.273 numbers.
_COLORANTS = {
    9: ((0.6735, 0.2790, -0.0019), (0.1657, 0.6753, 0.0300), (0.1250, 0.0456, 0.7968)),  # BT.2020
    12: ((0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)),  # Display P3
}


def to_srgb(image: Image.Image) -> Image.Image:
    """An image that needs no conversion is returned as it is. Any other comes back as RGB, without alpha."""
    tags = image.info.get("nclx_profile") or {}
    primaries, transfer = tags.get("color_primaries", 1), tags.get("transfer_characteristics", 1)
    if transfer in HDR_TRANSFERS:
        return apply_tone_mapping(image.convert("RGB"), primaries, transfer)
    profile = image.info.get("icc_profile")
    if not profile and primaries in _COLORANTS:
        profile = _build_profile(primaries)
    if not isinstance(profile, bytes):
        return image
    mode = _PROFILE_MODES.get(profile[16:20])
    # Viewers ignore a profile that is damaged, or that was left behind by a change of mode.
    own_mode = _COLOUR_SPACES.get(image.mode, "RGB")
    if mode != own_mode or (transform := _create_transform(profile, own_mode)) is None:
        return image
    return transform.apply(image if image.mode == mode else image.convert(mode))


@functools.lru_cache(maxsize=8)
def _create_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Returns None for a damaged profile, and for sRGB itself, which spares most files a conversion."""
    intent, flags = ImageCms.Intent.RELATIVE_COLORIMETRIC, ImageCms.Flags.BLACKPOINTCOMPENSATION
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), _SRGB, mode, "RGB", intent, flags)
    except ImageCms.PyCMSError:
        return None
    colours = np.array([list(itertools.product(range(0, 256, 51), repeat=3))], np.uint8)
    probe = Image.fromarray(colours).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > _SRGB_TOLERANCE else None


@functools.cache
def _build_profile(primaries: int) -> bytes:
    """Writes other colorants into sRGB's profile, since Pillow can make no other RGB profile."""
    profile = bytearray(_SRGB.tobytes())
    for tag, xyz in zip((b"rXYZ", b"gXYZ", b"bXYZ"), _COLORANTS[primaries], strict=True):
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 65536) for value in xyz))
    return bytes(profile)
