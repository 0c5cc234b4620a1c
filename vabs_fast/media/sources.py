"""Reads what a question can be about: an image, several images, a document's pages, or a video."""

import math
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from vabs_fast.errors import InputError
from vabs_fast.media.animation import ANIMATED_FORMATS, Animation
from vabs_fast.media.ffmpeg import FfmpegVideo
from vabs_fast.media.files import (
    MAX_PAGES,
    MAX_PIXELS,
    FileSource,
    MediaFile,
    check_size,
    translate_read_errors,
)
from vabs_fast.media.formats import HEAD_BYTES, explain_unreadable
from vabs_fast.media.image import decode, from_array, from_pil, open_image_file
from vabs_fast.media.jpeg_gpu import read_gpu_picture
from vabs_fast.media.picture import DecodedPicture, LazyPicture, Picture, PixelCache
from vabs_fast.media.pillow_limit import limit_pillow_pixels
from vabs_fast.media.scans import PAGED_FORMATS, decode_frame, find_page_frames, read_scanned_pages
from vabs_fast.media.video import Video

MAX_IMAGES = 256

type ImageSource = FileSource | Image.Image | np.ndarray | torch.Tensor | Picture
type Media = tuple[Picture, ...] | Video
type MediaSource = ImageSource | Sequence[ImageSource] | Video

_IMAGE_SUFFIXES = (".avif", ".bmp", ".heic", ".heif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
_VIDEO_SUFFIXES = (
    ".3gp .avi .flv .m2ts .m3u .m3u8 .m4v .mkv .mov .mp4 .mpd .mpeg .mpg .mts .mxf .ogv .ts .webm .wmv .y4m"
)
_STILLS_IN_MP4 = (b"avif", b"avis", b"crx ", b"heic", b"heim", b"heis", b"heix", b"mif1", b"msf1")


def read_media(source: MediaSource, max_pixels: int | None = None) -> Media:
    """Reads a video, or every image and page in order.

    `max_pixels` is a tighter limit, on the images together and on each page or frame by itself.
    """
    sources: list[Any] = list(source) if isinstance(source, list | tuple) else [source]
    count = sum(not (isinstance(each, Picture) and each.page) for each in sources)
    if not sources or count > MAX_IMAGES:
        raise InputError(f"a question takes from 1 to {MAX_IMAGES} images, not {count}")
    if len(sources) == 1:
        return _read(sources[0], max_pixels or MAX_PIXELS)
    pictures: list[Picture] = []
    cache, pixels = PixelCache(), 0
    for each in sources:
        if is_video(each) or isinstance(media := _read(each, max_pixels or MAX_PIXELS, cache), Video):
            raise InputError("a question takes one video, or images, but not both or several videos")
        pictures += media
        pixels += sum(math.prod(picture.size) for picture in media if picture.page is None)
        if max_pixels and pixels > max_pixels:
            raise InputError(f"the images may have {max_pixels / 1e6:g} megapixels in all")
        if len(pictures) > MAX_PAGES:
            raise InputError(f"a question takes up to {MAX_PAGES} pages in all")
    return tuple(pictures)


def read_image(source: ImageSource, max_pixels: int = MAX_PIXELS) -> Picture:
    """Reads exactly one picture. `max_pixels` is a tighter limit for files, checked from their headers."""
    media = _read(source, max_pixels)
    if isinstance(media, tuple) and len(media) == 1:
        return media[0]
    found = f"has {len(media)} pages" if isinstance(media, tuple) else "is a video or an animation"
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the file"
    raise InputError(f"{name} {found}, and this takes one image: export the page or frame that you mean")


def open_video(source: FileSource) -> Video:
    """Opens a video or an animation from a local file, or from its bytes."""
    if not is_video(source):
        with open_image_file(file := MediaFile(source)) as image:
            if image and image.format in ANIMATED_FORMATS:
                return Animation(file, MAX_PIXELS)
    return FfmpegVideo(MediaFile(source, "the video's bytes"))


def is_video(source: object) -> bool:
    """A path is judged by its extension. Bytes are a video if they are MP4, QuickTime, Matroska or AVI."""
    if isinstance(source, bytes):
        is_mp4 = source[4:8] == b"ftyp" and source[8:12] not in _STILLS_IN_MP4
        return is_mp4 or source.startswith(b"\x1aE\xdf\xa3") or source[8:12] == b"AVI "
    if isinstance(source, str | os.PathLike):
        return os.path.splitext(source)[1].lower() in _VIDEO_SUFFIXES.split()
    return isinstance(source, Video)


def find_images(directory: Path) -> list[Path]:
    """Lists the images below a directory, sorted. Hidden files, such as macOS's ._ copies, are left out."""
    return sorted(
        p for p in directory.rglob("*") if p.suffix.lower() in _IMAGE_SUFFIXES and not p.name.startswith(".")
    )


def _read(source: Any, max_pixels: int, cache: PixelCache | None = None) -> Media:
    """A cache is given when the source is one of several, so that its pixels must not be held."""
    if isinstance(source, Picture):
        return (source,)
    if isinstance(source, Video):
        return source
    if isinstance(source, bytearray | memoryview):
        source = bytes(source)
    if isinstance(source, str | os.PathLike | bytes):
        if is_video(source):
            return open_video(source)
        return _read_file(MediaFile(source), min(max_pixels, MAX_PIXELS), cache)
    if isinstance(source, torch.Tensor):
        tensor = source.detach().cpu()
        source = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    if isinstance(source, np.ndarray):
        return (DecodedPicture.of(from_array(source)),)
    if isinstance(source, Image.Image):
        with translate_read_errors("the image"), limit_pillow_pixels("the image"):
            check_size("the image", source.size)
            return (DecodedPicture.of(from_pil(source)),)
    raise InputError(f"an image is a path, bytes, a PIL image, an array or a tensor, not {type(source)}")


def _read_file(file: MediaFile, max_pixels: int, cache: PixelCache | None) -> Media:
    """A file's format is recognised by its content, whatever its name."""
    with open_image_file(file, max_pixels) as image:
        if image is None:
            return _read_document(file, max_pixels)
        if image.format in PAGED_FORMATS:
            frames = find_page_frames(image, file)
            if len(frames) > 1:
                return read_scanned_pages(file, frames, max_pixels, cache or PixelCache())
            image.seek(*frames)
        check_size(file.name, image.size, max_pixels)
        if image.format in ANIMATED_FORMATS and image.is_animated:
            return Animation(file, max_pixels)
        if cache is None and (gpu_picture := read_gpu_picture(image, file)):
            return (gpu_picture,)
        # Even one of many is decoded now, so that a bad file is found before any model runs.
        frame, picture = image.tell(), DecodedPicture.of(decode(image, file))
    if cache is None:
        return (picture,)
    cache.get(picture, lambda: picture.pixels)
    return (LazyPicture(picture.size, picture.digest, partial(decode_frame, file, frame), cache),)


def _read_document(file: MediaFile, max_pixels: int) -> Media:
    head = file.read(HEAD_BYTES)
    if is_video(head):
        raise file.build_error("it is a video; give it its own extension, such as .mp4")
    if b"%PDF" not in head or head.startswith(b"PK"):  # A ZIP archive may begin with a PDF that it holds.
        raise file.build_error(explain_unreadable(head))
    from vabs_fast.media.pdf import read_pdf_pages  # PDFium is slow to import.

    return read_pdf_pages(file, max_pixels)
