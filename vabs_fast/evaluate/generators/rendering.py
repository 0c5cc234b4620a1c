"""The input and the output that the HTML and PDF renderers share."""

from typing import NamedTuple

from PIL import Image

from vabs_fast.media import Box


class Insertion(NamedTuple):
    """A sentence to add at the end of a paragraph."""

    text: str
    position: float  # From 0, for the first paragraph with room for it, to 1 for the last.


class Rendering(NamedTuple):
    image: Image.Image
    boxes: list[Box]  # One for each insertion, in the image's pixels.
