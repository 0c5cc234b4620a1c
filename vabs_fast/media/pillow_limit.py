"""Replaces Pillow's pixel limit with ours, in the current thread only.

Pillow checks each size before it allocates, even one that no header shows, such as a GIF's later frame's.
Its own limit is a global that is below ours, and changing that would affect the caller's other threads.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from PIL import Image

from vabs_fast.media.files import MAX_PIXELS, check_size
from vabs_fast.media.picture import Size

_LIMIT: ContextVar[tuple[str, int] | None] = ContextVar("pillow_limit", default=None)
_check_pillow_limit = Image._decompression_bomb_check


@contextmanager
def limit_pillow_pixels(name: str, max_pixels: int = MAX_PIXELS) -> Iterator[None]:
    """In the block, Pillow raises an `InputError` about `name` for a size above `max_pixels`."""
    token = _LIMIT.set((name, max_pixels))
    try:
        yield
    finally:
        _LIMIT.reset(token)


def _check_limit(size: Size, **options: Any) -> None:
    if (limit := _LIMIT.get()) is None:
        _check_pillow_limit(size, **options)
    elif size[0] * size[1] > limit[1]:
        check_size(limit[0], size, limit[1])


Image._decompression_bomb_check = _check_limit
