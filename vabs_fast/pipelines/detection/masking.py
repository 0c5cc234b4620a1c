"""Masks detected instances, so that the model's score and attention reflect only the remaining ones."""

import numpy as np

from vabs_fast.backends.base import View
from vabs_fast.media import Box
from vabs_fast.media.geometry import expand_box, get_intersection_area, translate_box

_MASK_MARGIN = 0.15  # of a box's size, since a box may exclude the object's border


def mask_boxes(view: View, boxes: list[Box]) -> View:
    """Return `view` with each box filled with its border's median colour, as a view of a new picture."""
    patches = [
        expand_box(box, _MASK_MARGIN, view.box) for box in boxes if get_intersection_area(box, view.box)
    ]
    if not patches:
        return view
    pixels = np.array(view.to_pil())
    for patch in patches:
        x0, y0, x1, y1 = translate_box(patch, -view.box[0], -view.box[1])
        region = pixels[y0:y1, x0:x1]
        region[:] = np.median(np.concatenate([region[0], region[-1], region[:, 0], region[:, -1]]), 0)
    return View.of(pixels, view.budget)
