"""A position is a video's timestamp in seconds, or the index from 0 of an image or a page."""

from vabs_fast.media.picture import DecodedPicture, Picture
from vabs_fast.media.sources import Media
from vabs_fast.media.video import Video


def get_picture(media: Media, position: float) -> Picture:
    return (
        DecodedPicture.of(media.frame_at(position).numpy())
        if isinstance(media, Video)
        else media[int(position)]
    )


def are_pages(media: Media) -> bool:
    """Says whether every picture is a page of the same document."""
    if isinstance(media, Video) or (first := media[0].page) is None:
        return False
    return all(picture.page and picture.page.document == first.document for picture in media)


def describe_position(media: Media, position: float) -> str:
    """Names a position, such as "page 37", "image 2" or "the frame at 3.5 s". A lone image has no name."""
    if isinstance(media, Video):
        return f"the frame at {position:.1f} s"
    image, page = f"image {int(position) + 1}", media[int(position)].page
    if page is None:
        return image if len(media) > 1 else ""
    if are_pages(media):
        return f"page {page.number}"
    return f"{image} (page {page.number} of {page.name or 'its file'})"
