"""Decodes the files of a request. Each is inline, because the server fetches no URL."""

import base64
import math
import re
import threading
from collections.abc import Iterable, Sequence
from typing import Annotated, NamedTuple

from blake3 import blake3
from cachetools import LRUCache
from pydantic import BaseModel, Field

from vabs_fast.errors import InputError
from vabs_fast.media import Media, Picture, Video, get_picture, is_video, open_video, read_media
from vabs_fast.media.animation import Animation
from vabs_fast.media.files import check_size

MAX_FILES = 64
_MAX_LOADED_FRAMES = 32  # Direct inference on a video holds this many frames in memory.
_FRAME_LIMIT_DIVISOR = 10  # A frame's limit is `max_pixels` divided by this. The default admits 4K.
_MAX_CACHED_PIXELS = 50_000_000
_MIN_CACHE_COST = 100_000  # in pixels, so that tiny images do not fill the cache without limit
_UNNAMED_FILE = re.compile("the (image|video)'s bytes")  # The readers' name for a file without a path.


class Upload(NamedTuple):
    data: bytes
    name: str
    is_video: bool


class FilePart(BaseModel):
    """A file as OpenAI's APIs send it. `file_id` is not supported, because the server stores no files."""

    file_data: str
    filename: Annotated[str, Field(max_length=1000)] | None = None

    def decode_upload(self) -> Upload:
        """Accept a data URL or plain base64."""
        is_url = ":" in self.file_data[:16]
        return decode_data_url(self.file_data if is_url else "data:;base64," + self.file_data, self.filename)


Files = Annotated[list[FilePart], Field(min_length=1, max_length=MAX_FILES)]


def decode_data_url(url: str, name: str | None = None) -> Upload:
    header, separator, encoded = url.partition(";base64,")
    if not (separator and header.startswith("data:")):
        raise InputError("send the file itself, as a base64 data URL: this server fetches no address or file")
    try:
        data = base64.b64decode(encoded)
    except ValueError:
        raise InputError("the file's data URL is not valid base64") from None
    # Only the most common containers are recognized by their signature.
    return Upload(data, name or "", is_video(data) or is_video(name) or header.startswith("data:video/"))


def read_uploads(uploads: Sequence[Upload], max_pixels: int) -> Media:
    """`max_pixels` limits all decoded pixels together, because a small file can expand to any size."""
    if len(uploads) == 1:
        return _read_upload(uploads[0], max_pixels)
    if any(upload.is_video for upload in uploads):
        raise InputError("a question takes one video, or images, but not both or several videos")
    try:
        return read_media([upload.data for upload in uploads], max_pixels)
    except InputError:
        for upload in uploads:  # If one file caused the error, this raises it with its name.
            _read_upload(upload, max_pixels)
        raise


def check_total_pixels(pictures: Iterable[Picture], max_pixels: int) -> None:
    """A document's pages do not count, because they are rendered on demand."""
    if sum(math.prod(picture.size) for picture in pictures if picture.page is None) > max_pixels:
        raise InputError(f"the images of all messages may have {max_pixels / 1e6:g} megapixels in all")


class ImageCache:
    """Recently decoded images. A client that scores an image sends it again with each prompt."""

    def __init__(self, max_pixels: int) -> None:
        self._max_pixels, self._lock = max_pixels, threading.Lock()
        self._pictures: LRUCache[bytes, Picture] = LRUCache(_MAX_CACHED_PIXELS, _get_cache_cost)

    def read_pictures(self, upload: Upload) -> tuple[Picture, ...]:
        """Return an image, a document's pages, or an animation's first frame."""
        if upload.is_video:
            raise InputError('the plain model takes images and documents; send a video to the model "vabs"')
        key = blake3(upload.data).digest()
        with self._lock:
            if (picture := self._pictures.get(key)) is not None:
                return (picture,)
        media = _read_upload(upload, self._max_pixels)
        pictures = (get_picture(media, 0),) if isinstance(media, Video) else media
        if pictures[0].page is None and _get_cache_cost(pictures[0]) <= _MAX_CACHED_PIXELS:
            with self._lock:
                self._pictures[key] = pictures[0]
        return pictures


def _get_cache_cost(picture: Picture) -> int:
    return max(_MIN_CACHE_COST, math.prod(picture.size))


def _read_upload(upload: Upload, max_pixels: int) -> Media:
    try:
        media = open_video(upload.data) if upload.is_video else read_media(upload.data, max_pixels)
    except InputError as error:
        raise InputError(_UNNAMED_FILE.sub(lambda _: upload.name or "the file", str(error))) from None
    if isinstance(media, Animation):
        frame_count = min(media.frame_count, _MAX_LOADED_FRAMES)
        if frame_count * math.prod(media.size) > max_pixels:
            limit = f"{max_pixels / 1e6:g} megapixels"
            raise InputError(f"{frame_count} frames of the animation may have {limit} in all")
    elif isinstance(media, Video):
        check_size(f"a frame of {upload.name or 'the video'}", media.size, max_pixels // _FRAME_LIMIT_DIVISOR)
    return media
