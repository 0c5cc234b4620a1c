"""Reads users' images, documents and videos."""

from vabs_fast.media.files import MAX_PIXELS
from vabs_fast.media.picture import Box, Picture, TextLine
from vabs_fast.media.positions import are_pages, describe_position, get_picture
from vabs_fast.media.sources import (
    ImageSource,
    Media,
    MediaSource,
    find_images,
    is_video,
    open_video,
    read_image,
    read_media,
)
from vabs_fast.media.video import Video

__all__ = [
    "MAX_PIXELS",
    "Box",
    "ImageSource",
    "Media",
    "MediaSource",
    "Picture",
    "TextLine",
    "Video",
    "are_pages",
    "describe_position",
    "find_images",
    "get_picture",
    "is_video",
    "open_video",
    "read_image",
    "read_media",
]
