"""The types of a tool's arguments. Each says how it is described, constrained and read.

A value is data from the model: it is checked, and nothing in it is evaluated.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from vabs_fast.agent.wire import CallError

MAX_FRAMES = 16  # One call may return this many.
POINT_SCALE = 1000

_DECIMALS = r"(?:\.[0-9]{1,4})?"
_NUMBER = rf"(?:0|[1-9][0-9]{{0,4}}){_DECIMALS}"
_UP_TO_1000 = rf"(?:1000|(?:0|[1-9][0-9]{{0,2}}){_DECIMALS})"


class ArgumentType(NamedTuple):
    json_type: str
    # This is given the number of images so far, and returns a regular expression for the value.
    pattern: Callable[[int], str]
    # This is given the value, its name and the number of images. It returns the value, or raises CallError.
    read: Callable[[Any, str, int], Any]


def _read_number(value: Any, name: str, images: int) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise CallError(f"{name} must be a number")
    return number


def _read_image_number(value: Any, name: str, images: int) -> int:
    number = _read_number(value, name, images)
    if not (number.is_integer() and 1 <= number <= images):
        raise CallError(f"there is no image {number:g}: they are numbered from 1 to {images}")
    return int(number)


def _read_coordinate(value: Any, name: str, images: int) -> float:
    coordinate = _read_number(value, name, images)
    if not 0 <= coordinate <= POINT_SCALE:
        raise CallError(f"a point's x and y run from 0 to {POINT_SCALE}")
    return coordinate


def _build_image_number_pattern(images: int) -> str:
    return f"(?:{'|'.join(map(str, range(1, images + 1)))})"


def _create_list_type(item: ArgumentType, fewest: int, most: int) -> ArgumentType:
    def pattern(images: int) -> str:
        each = item.pattern(images)
        return rf"\[{each}(?:, ?{each}){{{fewest - 1},{most - 1}}}\]"

    def read(values: Any, name: str, images: int) -> list[Any]:
        if not isinstance(values, list) or not fewest <= len(values) <= most:
            count = str(most) if fewest == most else f"{fewest} to {most}"
            raise CallError(f"{name} must be a list of {count} numbers")
        return [item.read(value, f"each of {name}", images) for value in values]

    return ArgumentType("array", pattern, read)


def _allow_single_item(listed: ArgumentType, item: ArgumentType) -> ArgumentType:
    """A list whose one item may also stand with no brackets."""

    def pattern(images: int) -> str:
        return f"(?:{listed.pattern(images)}|{item.pattern(images)})"

    def read(value: Any, name: str, images: int) -> list[Any]:
        return listed.read(value if isinstance(value, list) else [value], name, images)

    return ArgumentType("array", pattern, read)


NUMBER = ArgumentType("number", lambda _: _NUMBER, _read_number)
IMAGE_NUMBER = ArgumentType("integer", _build_image_number_pattern, _read_image_number)
IMAGE_NUMBERS = _allow_single_item(_create_list_type(IMAGE_NUMBER, 1, MAX_FRAMES), IMAGE_NUMBER)
BOX = _create_list_type(NUMBER, 4, 4)
POINT = _create_list_type(ArgumentType("number", lambda _: _UP_TO_1000, _read_coordinate), 2, 2)
