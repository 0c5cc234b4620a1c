"""Reads a JPEG that lacks its end marker but none of its pixels, as some cameras write."""

import io
import re

from PIL import Image

_FRAME_HEADER = re.compile(rb"\xff[\xc0-\xc2]\x00.\x08....(.)", re.DOTALL)
_SCAN_HEADER = re.compile(rb"\xff\xda\x00.([\x01-\x04])", re.DOTALL)
_RESTART = re.compile(rb"\xff[\xd0-\xd7]")


def decode_unterminated_jpeg(data: bytes) -> Image.Image | None:
    """Returns the decoded image, or None if some of its data is missing.

    libjpeg fills in what a file lacks, and Pillow does not say when it has. So the file is decoded with
    two different endings. A whole one never reads them, and only then are the two results the same.
    """
    data = data.rstrip(b"\xff")
    if not _has_every_scan(data):
        return None
    # A file that is cut just before a restart marker reads the filler only after that marker.
    restarts = len(_RESTART.findall(data, data.rindex(b"\xff\xda")))
    restart = bytes([0xFF, 0xD0 + restarts % 8])
    endings = (filler + restart + filler + b"\xff\xd9" for filler in (b"\x00" * 16, b"\xb6" * 16))
    first, second = (Image.open(io.BytesIO(data + ending)) for ending in endings)
    return first if first.tobytes() == second.tobytes() else None


def _has_every_scan(data: bytes) -> bool:
    """A progressive file that is cut between two scans decodes cleanly, but blurred."""
    *_, frame = _FRAME_HEADER.finditer(data)  # Any earlier one is a thumbnail's.
    finished = 0
    for scan in _SCAN_HEADER.finditer(data, frame.end()):
        components = ord(scan[1])
        first, last, precision = data[scan.end() + 2 * components :][:3]
        if precision % 16 == 0:  # This scan holds these coefficients' last bit.
            finished += components * (last - first + 1)
    return finished >= 64 * ord(frame[1])
