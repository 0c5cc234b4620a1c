"""Converts one still image, from a file, from Pillow or from an array, to upright, opaque, 8-bit sRGB."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from vabs_fast.errors import InputError
from vabs_fast.media.bit_depth import to_8_bits
from vabs_fast.media.colour import to_srgb
from vabs_fast.media.files import MAX_PIXELS, MediaFile, check_size
from vabs_fast.media.formats import HEAD_BYTES, open_image
from vabs_fast.media.jpeg import decode_unterminated_jpeg
from vabs_fast.media.pillow_limit import limit_pillow_pixels
from vabs_fast.media.transparency import flatten_alpha

_BAND_PIXELS = 1 << 16
_WHITE_IS_ZERO = 0
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Pillow drops the tags by which these formats name their primaries and their transfer function.
_COLOUR_TAGS = {
    "AVIF": re.compile(rb"colrnclx\x00(.)\x00(.)", re.DOTALL),
    "PNG": re.compile(rb"\x00\x00\x00\x04cICP(.)(.)", re.DOTALL),
}


@contextmanager
def open_image_file(file: MediaFile, max_pixels: int = MAX_PIXELS) -> Iterator[Any]:
    """Yields a PIL image with only its header read, or None if Pillow does not know its format."""
    with file.open() as stream, limit_pillow_pixels(file.name, max_pixels):
        head = stream.read(HEAD_BYTES)
        image = open_image(stream)
        if image and image.format in _COLOUR_TAGS and (tags := _COLOUR_TAGS[image.format].search(head)):
            primaries, transfer = map(ord, tags.groups())
            image.info["nclx_profile"] = {"color_primaries": primaries, "transfer_characteristics": transfer}
        yield image


def decode(image: Any, file: MediaFile) -> np.ndarray:
    """Decodes the current frame of an image that has just been opened from this file."""
    is_16_bit_colour = _get_raw_mode(image).startswith("RGB;16")
    try:
        image.load()
    except OSError:
        if image.format != "JPEG" or (whole := decode_unterminated_jpeg(file.read())) is None:
            raise
        image = whole
    # Pillow keeps the top 8 bits of 16-bit colour, where a 10-bit or 12-bit sensor has next to nothing.
    if is_16_bit_colour and max(high for _, high in image.getextrema()) < 64:
        samples = np.asarray(_apply_orientation(image), np.uint16) << 8 | _read_low_bytes(file, image.tell())
        return from_pil(_copy_colour_profile(image, to_8_bits(samples)))
    return from_pil(image)


def _get_raw_mode(image: Any) -> str:
    """Returns Pillow's name for how a PNG or TIFF stores its samples. It is empty for any other format."""
    if image.format not in ("PNG", "TIFF") or not image.tile:
        return ""
    arguments = image.tile[0].args
    return arguments if image.format == "PNG" else arguments[0]


def reopen_and_decode(file: MediaFile, frame: int) -> np.ndarray:
    with open_image_file(file) as image:
        image.seek(frame)
        return decode(image, file)


def _read_low_bytes(file: MediaFile, frame: int) -> np.ndarray:
    """Pillow gives the other 8 bits when it is told the opposite byte order."""
    opposite = {"RGB;16B": "RGB;16L", "RGB;16L": "RGB;16B", "RGB;16N": "RGB;16B"}
    with open_image_file(file) as image:
        image.seek(frame)
        for index, tile in enumerate(image.tile):
            args = opposite[tile.args] if image.format == "PNG" else (opposite[tile.args[0]], *tile.args[1:])
            image.tile[index] = tile._replace(args=args)
        return np.asarray(_apply_orientation(image))


def from_pil(image: Image.Image) -> np.ndarray:
    is_inverted = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
    image = _apply_orientation(image)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these, and never inverts them.
        # Pillow widens some 16-bit files to 32 bits.
        samples = np.asarray(image, np.uint16 if image.format == "PPM" and image.mode == "I" else None)
        grey = to_8_bits(samples[:, :, None])[:, :, 0]
        image = _copy_colour_profile(image, 255 - grey if is_inverted else grey)
    if image.has_transparency_data:
        with_alpha = image if image.mode in ("RGBA", "LA") else image.convert("RGBA")
        image = flatten_alpha(to_srgb(with_alpha), with_alpha.getchannel("A"))
    else:
        image = to_srgb(image)
    return _copy_rgb_array(image)


def split_into_bands(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """Yield each band of rows with its first row's index. A band fits the CPU's cache, so copies are fast."""
    width, height = image.size
    row_count = max(1, _BAND_PIXELS // max(1, width))
    for top in range(0, height, row_count):
        yield top, image if row_count >= height else image.crop((0, top, width, min(top + row_count, height)))


class _ArrayWriter(io.RawIOBase):
    """A stream that fills `array` with the bytes that follow a header of `header_length` bytes."""

    def __init__(self, array: np.ndarray, header_length: int) -> None:
        self._buffer, self._offset = array.reshape(-1).data, -header_length

    def write(self, data: Any) -> int:
        start, self._offset = self._offset, self._offset + len(data)
        self._buffer[max(0, start) : max(0, self._offset)] = data[max(0, -start) :]
        return len(data)


def _copy_rgb_array(image: Image.Image) -> np.ndarray:
    """A PPM is a header and packed RGB rows. Pillow writes it in chunks, without a copy of the image."""
    pixels = np.empty((image.height, image.width, 3), np.uint8)
    # A conversion of the whole image would not fit the CPU's cache.
    for top, band in [(0, image)] if image.mode == "RGB" else split_into_bands(image):
        writer: Any = _ArrayWriter(pixels[top:], len(b"P6\n%d %d\n255\n" % band.size))
        (band if band.mode == "RGB" else band.convert("RGB")).save(writer, "PPM")
    return pixels


def _copy_colour_profile(original: Image.Image, pixels: np.ndarray) -> Image.Image:
    image = Image.fromarray(pixels)
    image.info["icc_profile"] = original.info.get("icc_profile")
    return image


def _apply_orientation(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also rewrites the other tags, and fails on a camera's mistyped ones."""
    image.load()  # A TIFF or a HEIC photo is turned upright as it loads.
    transpose = _EXIF_TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if transpose is None else image.transpose(transpose)


def from_array(array: np.ndarray) -> np.ndarray:
    shape = array.shape
    if array.ndim == 2:
        array = array[:, :, None]
    elif array.ndim == 3 and shape[0] in (1, 3, 4) and shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim != 3 or array.shape[2] not in (1, 3, 4):
        raise InputError(f"an image array is HW, HWC or CHW with 1, 3 or 4 channels, not {shape}")
    check_size("the array", (array.shape[1], array.shape[0]))
    array = to_8_bits(array)
    if array.shape[2] == 3:
        return array.copy()  # The caller's buffer may be memory-mapped, or reused for a camera's next frame.
    return from_pil(Image.fromarray(array[:, :, 0] if array.shape[2] == 1 else array))
