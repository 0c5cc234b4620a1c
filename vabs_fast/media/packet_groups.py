"""Detects static groups of pictures from their packet sizes, without decoding them.

Sizes can only rule a change out: sensor noise varies them as much as a small object's appearance does.
"""

from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import Any

# These are fractions of the keyframe's size. A padded stream has constant sizes, but exceeds the first.
_MAX_INTER_SIZE = 0.01
_MAX_SIZE_DIFFERENCE = 0.001  # An object of this fraction of the frame covers about two thumbnail cells.


def classify_packet_groups(packets: Iterable[Any]) -> Iterator[tuple[int, bool]]:
    """Yield each keyframe's `pts`, and whether the picture is static until the next keyframe.

    It is if each inter packet is tiny, and matches the size of that at its index in the previous group.
    """
    previous_sizes: list[int] = []
    for pts, (keyframe_size, *sizes) in _split_at_keyframes(packets):
        differences = (abs(a - b) for a, b in zip_longest(sizes, previous_sizes, fillvalue=0))
        is_tiny = max(sizes, default=0) <= _MAX_INTER_SIZE * keyframe_size
        yield pts, is_tiny and max(differences, default=0) <= _MAX_SIZE_DIFFERENCE * keyframe_size
        previous_sizes = sizes


def _split_at_keyframes(packets: Iterable[Any]) -> Iterator[tuple[int, list[int]]]:
    """Yield each keyframe's `pts`, and the packet sizes from it up to the next keyframe."""
    pts, sizes = None, list[int]()
    for packet in packets:
        if packet.is_keyframe and packet.pts is not None:
            if pts is not None:
                yield pts, sizes
            pts, sizes = packet.pts, []
        sizes.append(packet.size)
    if pts is not None:
        yield pts, sizes
