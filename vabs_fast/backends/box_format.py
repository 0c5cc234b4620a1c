"""The unit and the axis order in which each family of models writes a bounding box."""

import re
from typing import NamedTuple

from vabs_fast.backends.base import Backend


class BoxFormat(NamedTuple):
    scale: int | None = 1000  # the length of an image's side, or None for the pixels of the model's input
    is_y_first: bool = False


# A pattern matches both a config's `model_type` and a served model's name, which is all that an API exposes.
_FORMATS = {
    r"qwen[-_ ]?2[._]5": BoxFormat(scale=None),
    r"qwen[-_ ]?(?:2[-_ ]?vl|[3-9](?![0-9]*b))|internvl": BoxFormat(),
    r"gemma[-_ ]?[4-9](?![0-9]*b)|gemini": BoxFormat(is_y_first=True),
}


def infer_box_format(model: str) -> BoxFormat | None:
    """Return None for a model that is not known to write boxes."""
    return next((each for pattern, each in _FORMATS.items() if re.search(pattern, model, re.I)), None)


def get_box_format(backend: Backend) -> BoxFormat | None:
    """A backend may declare a `box_format`. Otherwise only its `box_scale` is known."""
    return getattr(backend, "box_format", None) or (
        BoxFormat(backend.box_scale) if backend.box_scale else None
    )
