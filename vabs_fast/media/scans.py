"""The pages of a multi-page bitmap, such as a scanner's TIFF. Each is decoded when it is first needed."""

import itertools
from functools import partial
from typing import Any

import torch
from blake3 import blake3
from PIL import ExifTags, ImageSequence

from vabs_fast.media.files import MAX_PAGES, MediaFile, check_size
from vabs_fast.media.image import reopen_and_decode
from vabs_fast.media.picture import LazyPicture, Picture, PixelCache, Size

# In any other format, the frames after the first are layers, icon sizes, or a photo's depth and gain maps.
PAGED_FORMATS = ("TIFF", "HEIF", "DCX")
_PREVIEW_OR_MASK = 0b101  # These are bits of a TIFF's NewSubfileType.


def find_page_frames(image: Any, file: MediaFile) -> dict[int, Size]:
    """Returns the upright size of each frame that is a page. Only the headers are read."""
    sizes = {}
    for frame in itertools.islice(ImageSequence.Iterator(image), 4 * MAX_PAGES):
        if not getattr(frame, "tag_v2", {}).get(ExifTags.Base.NewSubfileType, 0) & _PREVIEW_OR_MASK:
            sizes[frame.tell()] = frame.size
    if not sizes:
        raise file.build_error("only its preview can be read, as in a camera's RAW file; export it as JPEG")
    return sizes


def read_scanned_pages(
    file: MediaFile, frames: dict[int, Size], max_pixels: int, cache: PixelCache
) -> tuple[Picture, ...]:
    pictures = []
    for number, (frame, size) in enumerate(frames.items(), 1):
        check_size(f"page {number} of {file.name}", size, max_pixels)
        page = file.page(number)
        digest = blake3(page.document + b"frame %d" % frame).digest()
        pictures.append(LazyPicture(size, digest, partial(decode_frame, file, frame), cache, page))
    return tuple(pictures)


def decode_frame(file: MediaFile, frame: int) -> torch.Tensor:
    return torch.from_numpy(reopen_and_decode(file, frame))
