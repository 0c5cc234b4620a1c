"""Lays a transparent image on a background against which it can be seen."""

import numpy as np
from PIL import Image

_BACKGROUNDS = (255, 0, 128)  # Of those that do equally well, the first is taken.
_CLEAR = 32  # Alpha under this shows little but the background.
_CONTRAST = 48  # A grey level within this of the background is hard to see.


def flatten_alpha(colours: Image.Image, alpha: Image.Image) -> Image.Image:
    if alpha.getextrema() == (255, 255):
        return colours
    canvas = Image.new("RGB", colours.size, (_choose_background(colours, alpha),) * 3)
    canvas.paste(colours.convert("RGB"), mask=alpha)
    return canvas


def _choose_background(colours: Image.Image, alpha: Image.Image) -> int:
    """Picks the grey that hides least of the outline. What is inside an outline shows on any background."""
    is_clear = np.asarray(alpha) < _CLEAR
    padded = np.pad(is_clear, 1)
    is_outline = ~is_clear & (padded[:-2, 1:-1] | padded[2:, 1:-1] | padded[1:-1, :-2] | padded[1:-1, 2:])
    counts = colours.convert("L").histogram(Image.fromarray(is_outline))
    return min(_BACKGROUNDS, key=lambda grey: sum(counts[max(0, grey - _CONTRAST) : grey + _CONTRAST]))
