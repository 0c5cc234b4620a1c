"""The agent's tools. The prompt's schemas, a turn's pattern and the running of a call all come from `TOOLS`.

To add a tool, write its method on `Tools` and give it a row in that table.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from PIL import ImageDraw

from vabs_fast.agent.arguments import (
    BOX,
    IMAGE_NUMBER,
    IMAGE_NUMBERS,
    NUMBER,
    POINT,
    POINT_SCALE,
    ArgumentType,
)
from vabs_fast.agent.wire import Call, CallError
from vabs_fast.backends.base import TokenBudget, View
from vabs_fast.media import Video
from vabs_fast.scoring.views import FRAME_TOKENS

_CLIP_FRAMES = 8

type PixelSize = Callable[[View], tuple[int, int]]


def get_pixel_size(view: View) -> tuple[int, int]:
    return view.size


class Shown(NamedTuple):
    """One of the numbered images. Its pixels are counted from the corner of its view."""

    view: View
    place: float | None  # This is the second or the index that it comes from. A drawing has none.


@dataclass(frozen=True)
class Tools:
    """Runs calls on the images that an episode has so far. Each method is given checked arguments."""

    images: Sequence[Shown]
    video: Video | None
    budget: TokenBudget
    box_scale: int | None = None
    pixel_size: PixelSize = get_pixel_size

    def run(self, call: Call) -> list[Shown]:
        tool = find_tool(call)
        return tool.run(self, *(each.read(call.arguments, len(self.images)) for each in tool.arguments))

    def crop(self, edges: list[float], number: int) -> list[Shown]:
        view, place = self.images[number - 1]
        width, height = extent = self.pixel_size(view)
        if all(edge <= 1 for edge in edges):
            extent = 1, 1
        elif self.box_scale:
            extent = self.box_scale, self.box_scale
        box = list(view.box)
        for axis, side in enumerate(view.size):
            low, high = (edge * (side / extent[axis]) for edge in edges[axis::2])
            if not max(0, low) < min(side, high):
                raise CallError(f"the box is empty, or outside the {width}x{height} image")
            first, last = (
                int(max(0, low - _compute_padding(side))),
                int(min(side, high + _compute_padding(side))),
            )
            box[axis::2] = view.box[axis] + first, view.box[axis] + max(last, first + 1)
        return [Shown(View(view.picture, view.picture.validate_box(box), self._match_budget(view)), place)]

    def trace_path(self, number: int, *points: list[float]) -> list[Shown]:
        view, _ = self.images[number - 1]
        width, height = view.size
        start, end = ((int(x * width / POINT_SCALE), int(y * height / POINT_SCALE)) for x, y in points)
        image = view.to_pil()
        pen = ImageDraw.Draw(image)
        # The line is thicker on a large image, where the model would otherwise not see it once it is shrunk.
        thickness = max(4, max(view.size) // 500)
        pen.line([start, end], "black", thickness)
        pen.circle(start, thickness, "red")
        pen.circle(end, thickness, "blue")
        return [Shown(View.of(image, self._match_budget(view)), None)]

    def frame_at(self, time: float) -> list[Shown]:
        return [Shown(View.of(self._get_video(time).frame_at(time), self.budget), time)]

    def frames_between(self, start: float, end: float) -> list[Shown]:
        if end <= start:
            raise CallError("end_time must be after start_time")
        video, budget = self._get_video(start), self.budget or FRAME_TOKENS
        times = video.list_even_times(_CLIP_FRAMES, start, min(end, video.duration))
        return [Shown(View.of(video.frame_at(time), budget), time) for time in times]

    def enlarge(self, numbers: list[int]) -> list[Shown]:
        chosen = (self.images[number - 1] for number in numbers)
        return [Shown(view._replace(budget=self.budget), place) for view, place in chosen]

    def _match_budget(self, view: View) -> TokenBudget:
        """A model that gives boxes in an image's own pixels must see that image's crops unscaled too."""
        return "native" if view.budget == "native" else self.budget

    def _get_video(self, time: float) -> Video:
        if self.video is None:
            raise CallError("there is no video")
        if not self.video.start <= time <= self.video.duration:
            start, end = self.video.start, self.video.duration
            extent = f"runs from {start:.1f} s to {end:.1f} s" if start else f"lasts {end:.1f} s"
            raise CallError(f"{time:g} s is outside the video, which {extent}")
        return self.video


def _compute_padding(side: int) -> float:
    """Returns the pixels that a crop gains at each edge."""
    return min(0.1 * side, 600)


class Argument(NamedTuple):
    names: tuple[str, ...]  # A schema shows the first, and a call may use any.
    type: ArgumentType
    default: Any = None

    def read(self, given: dict[str, Any], images: int) -> Any:
        value = next((given[name] for name in self.names if name in given), self.default)
        return self.type.read(value, self.names[0], images)


class Tool(NamedTuple):
    """Rows may share a name. A call's arguments then tell which one it means."""

    names: tuple[str, ...]  # A call may use any of these.
    purpose: str  # In this description, {unit} stands for the unit of the model's boxes.
    arguments: tuple[Argument, ...]
    run: Callable[..., list[Shown]]
    is_for_video: bool = False


_TARGET_IMAGE = Argument(("target_image",), IMAGE_NUMBER, default=1)

TOOLS = {
    "crop": Tool(
        ("crop_image", "zoom_in", "crop_image_normalized", "CropImg"),
        "Zoom on a box, [x0, y0, x1, y1] {unit} or in fractions.",
        (Argument(("bbox_2d",), BOX), _TARGET_IMAGE),
        Tools.crop,
    ),
    "path": Tool(
        ("PathTracer",),
        f"Draw a line between two points, [x, y] from 0 to {POINT_SCALE}.",
        (_TARGET_IMAGE, Argument(("start_point_2d",), POINT), Argument(("end_point_2d",), POINT)),
        Tools.trace_path,
    ),
    "frame by time": Tool(
        ("FrameAt",),
        "Get the frame at a time in seconds.",
        (Argument(("time", "timestamp", "seconds"), NUMBER),),
        Tools.frame_at,
        is_for_video=True,
    ),
    "frame by number": Tool(
        ("FrameAt",),
        "Look closely at one frame, by its number.",
        (Argument(("target_frame", "frame_index"), IMAGE_NUMBERS),),
        Tools.enlarge,
        is_for_video=True,
    ),
    "clip by time": Tool(
        ("get_video_clip_frame", "VideoClip"),
        "Get frames between two times in seconds.",
        (Argument(("start_time",), NUMBER), Argument(("end_time",), NUMBER)),
        Tools.frames_between,
        is_for_video=True,
    ),
    "clip by number": Tool(
        ("select_frames", "VideoClip"),
        "Look closely at images by their numbers.",
        (Argument(("target_frames",), IMAGE_NUMBERS),),
        Tools.enlarge,
        is_for_video=True,
    ),
}


def find_tool(call: Call) -> Tool:
    """Of the rows with the call's name, returns the one that knows most of its arguments."""
    named = [tool for tool in TOOLS.values() if call.name in tool.names]
    if not named:
        raise CallError(f"there is no tool {call.name!r:.60}")
    return max(
        named, key=lambda tool: sum(n in call.arguments for each in tool.arguments for n in each.names)
    )
