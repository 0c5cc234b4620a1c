"""Chooses the formats that Pillow may open, and explains why any other file cannot be read."""

import functools
import importlib
import re
from importlib.util import find_spec
from typing import BinaryIO

from PIL import Image, UnidentifiedImageError

HEAD_BYTES = 1024

_HEIC_SIGNATURE = rb"....ftyp(hei|hev|mif1|msf1)"
# pi-heif has no Python 3.15 build. pillow-heif has the same API, but is optional because its encoder is GPL.
_HEIC_DECODERS = ("pi_heif", "pillow_heif")

# The first pattern that matches the start of a file gives the reason.
_UNREADABLE = {
    rb"\Z": "it is empty",
    rb"\xff\xd8\xff": "the JPEG is cut off or damaged",
    rb"\x89PNG": "the PNG is cut off or damaged",
    _HEIC_SIGNATURE: "the HEIC photo is cut off or damaged",
    rb"....ftypcrx |FUJIFILMCCD|IIRO|IIU\x00": "it is a camera's RAW file; export it as JPEG",
    rb"II[*+]\x00|MM\x00[*+]": "the TIFF is cut off, damaged or of a rare kind; export it as PNG or PDF",
    rb"\xff\x0a|....JXL ": "it is a JPEG XL image; export it as PNG or JPEG",
    rb"II\xbc": "it is a JPEG XR image; export it as PNG or JPEG",
    rb"v/1\x01": "it is an OpenEXR image; export it as PNG",
    rb"#\?(RADIANCE|RGBE)": "it is a Radiance HDR image; export it as PNG",
    rb".{128}DICM": "it is a DICOM image; export it as PNG",
    rb"gimp xcf": "it is a GIMP project; export it as PNG",
    rb"AT&TFORM": "it is a DjVu document; export it as PDF",
    rb"%!PS|\xc5\xd0\xd3\xc6": "it is PostScript, not an image; export it as PDF",
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "it is an Office file or a ZIP archive; export it as PDF, or unpack it",
    rb"version https://git-lfs": "it is a Git LFS pointer; run git lfs pull",
    rb"(?i:.*<(!doctype )?html)": "it is a web page, not an image",
    rb".*<svg": "it is an SVG drawing; export it as PNG or PDF",
}


def explain_unreadable(head: bytes) -> str:
    if re.match(_HEIC_SIGNATURE, head, re.DOTALL) and _find_heic_decoder() is None:
        return "a HEIC photo needs pillow-heif: pip install pillow-heif, or vabs_fast's [heic] extra"
    causes = (cause for pattern, cause in _UNREADABLE.items() if re.match(pattern, head, re.DOTALL))
    return next(causes, "it is not an image, or it is cut off")


def open_image(stream: BinaryIO) -> Image.Image | None:
    """Reads only the header. None means that Pillow does not know the format."""
    _register_formats()
    try:
        return Image.open(stream, formats=_order_formats(tuple(Image.ID)))
    except UnidentifiedImageError:
        return None


@functools.lru_cache(maxsize=1)
def _order_formats(registered: tuple[str, ...]) -> tuple[str, ...]:
    """The commonest are tried first. EPS is left out, since Pillow reads it by running Ghostscript."""
    return "JPEG", "PNG", *(kind for kind in registered if kind not in ("JPEG", "PNG", "EPS"))


def _find_heic_decoder() -> str | None:
    """Returns the name of the first installed module in `_HEIC_DECODERS`, or None."""
    return next(filter(find_spec, _HEIC_DECODERS), None)


@functools.cache
def _register_formats() -> None:
    # Pillow's own plug-ins go first, since an AVIF file may bear the same brand as a HEIC one.
    Image.init()
    if module_name := _find_heic_decoder():
        importlib.import_module(module_name).register_heif_opener()
