"""Builds the views of a request's media, and the captions that go with them in a prompt."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vabs_fast.backends.base import Parts, TokenBudget, View
from vabs_fast.config import Config
from vabs_fast.media import Box, Media, Video, are_pages, get_picture
from vabs_fast.parsing.targets import strip_article

FRAME_TOKENS = 128  # the default token budget of each frame in a prompt of many frames
_MAX_FRAMES, _FRAMES_PER_SECOND = 32, 4
_RELATIONS = (("on the left side of", "on the right side of"), ("above", "below"))


class LocatedImage(NamedTuple):
    """An image, a page or a frame, with the boxes of the targets that were found in it."""

    view: View
    boxes: Mapping[str, Box]
    position: float = 0  # the index of an image or a page, or the timestamp of a frame
    label: str = ""


def build_whole_views(media: Media, config: Config, budget: TokenBudget) -> list[LocatedImage]:
    """Return one view of each image, or of evenly spaced frames of a video."""
    if isinstance(media, Video):
        count = config.frames or max(1, min(_MAX_FRAMES, math.ceil(_FRAMES_PER_SECOND * media.length)))
        budget = config.view_tokens or FRAME_TOKENS
        return [build_frame_view(media, timestamp, budget) for timestamp in media.list_even_times(count)]
    noun = "Page" if are_pages(media) else "Image"
    return [
        LocatedImage(View.of(picture, budget), {}, index, f"{noun} {index + 1}:" if len(media) > 1 else "")
        for index, picture in enumerate(media)
    ]


def build_frame_view(video: Video, timestamp: float, budget: TokenBudget) -> LocatedImage:
    view = View.of(get_picture(video, timestamp), budget)
    return LocatedImage(view, {}, timestamp, f"Frame at {timestamp:.1f} s:")


def build_image_parts(images: Sequence[LocatedImage]) -> Parts:
    """Return each image followed by its crops. A caption never names a target: the model would believe it.

    A single image has no label, so that it reuses the cached prefix that the search left.
    """
    parts: list[str | View] = []
    for view, boxes, _, label in images:
        parts += [label, view] if label else [view]
        for box in dict.fromkeys(box for box in boxes.values() if box != view.box):
            caption = f"A close-up from the {describe_position(box, view)} of that image:"
            parts += [caption, view._replace(box=box)]
    return tuple(parts)


def describe_layout(*boxes_by_image: Mapping[str, Box]) -> str:
    """Describe each image's first target relative to its other targets, which separate crops cannot show."""
    sentences = []
    for (name, box), *others in (boxes.items() for boxes in boxes_by_image if boxes):
        for other_name, other_box in others:
            for axis, relations in enumerate(_RELATIONS):
                (a0, a1), (b0, b1) = box[axis::2], other_box[axis::2]
                # A target may be anywhere in its box, so an overlap of more than half is inconclusive.
                if 2 * (min(a1, b1) - max(a0, b0)) <= min(a1 - a0, b1 - b0):
                    relation = relations[a0 + a1 > b0 + b1]
                    sentences.append(
                        f"The {strip_article(name)} is {relation} the {strip_article(other_name)}."
                    )
    return " ".join(sentences)


def describe_position(box: Box, view: View) -> str:
    width, height = view.size
    row = ("top", "", "bottom")[3 * (box[1] + box[3]) // (2 * height)]
    column = ("left", "", "right")[3 * (box[0] + box[2]) // (2 * width)]
    return f"{row} {column}".strip() or "centre"
