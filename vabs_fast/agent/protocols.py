"""What the agent is told and shown, in our own protocol or in that of AdaTooler-V's checkpoints."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from vabs_fast.agent.prompt_files import read_prompt_files
from vabs_fast.agent.tools import TOOLS, PixelSize, Shown, Tool, get_pixel_size
from vabs_fast.backends.base import Backend, Parts, Prompt, TokenBudget, View, build_prompt
from vabs_fast.config import Config
from vabs_fast.media import Media, Video
from vabs_fast.parsing.question import LETTERS, Question
from vabs_fast.scoring.views import build_whole_views

_REASON = "Reason in <think></think> first. Then "
_ANSWER = "give your final answer in <answer></answer>."
_CALL = '<tool_call>{"name": ..., "arguments": {...}}</tool_call>'
_NO_TOOLS = _REASON + _ANSWER


class AgentProtocol(Protocol):
    @property
    def budget(self) -> TokenBudget:
        """The budget of an image that a tool returns."""

    @property
    def pixel_size(self) -> PixelSize:
        """Gives the size of a view in the pixels that the model's boxes count."""

    @property
    def last_call_note(self) -> tuple[str, ...]:
        """What follows the observation of the last call that is allowed."""

    @property
    def takes_images_as_frames(self) -> bool:
        """Whether the video tools are offered for a list of images too."""

    def first_images(self, media: Media) -> list[Shown]:
        """The images that the question comes with."""

    def fitted(self, shown: Sequence[Shown]) -> list[Shown]:
        """The images of one message, each with the budget that it is shown at."""

    def prompt(self, question: Question, images: Sequence[Shown], video: Video | None) -> Prompt:
        """The system message and the user's first turn."""

    def observation(self, tool: Tool, shown: Sequence[Shown], first: int, video: Video | None) -> Parts:
        """The reply to a call that worked. The images that it returned are numbered from `first`."""


def create_protocol(config: Config, backend: Backend | None, box_scale: int | None) -> AgentProtocol:
    if config.protocol == "adatooler":
        texts = read_prompt_files(config.prompt_files or ())
        return AdaToolerProtocol(
            config, box_scale, backend.get_resolution if backend else View.fit_to_budget, texts
        )
    return LabelledProtocol(config, box_scale, backend)


@dataclass(frozen=True)
class LabelledProtocol:
    """Our own protocol. Each image follows a caption with its number, its size and a frame's time."""

    config: Config
    box_scale: int | None
    backend: Backend | None
    pixel_size = staticmethod(get_pixel_size)
    last_call_note = ("No more tools can be used. Give your final answer now.",)
    takes_images_as_frames = False

    @property
    def budget(self) -> TokenBudget:
        return self.config.view_tokens

    def first_images(self, media: Media) -> list[Shown]:
        images = _list_whole_images(media, self.config, self.budget)
        if self.backend is None or self.budget is not None or isinstance(media, Video):
            return images
        native = [Shown(view._replace(budget="native"), place) for view, place in images]
        if not keeps_size(native[0].view, self.backend.get_resolution):
            return images
        tokens_left = self.backend.count_remaining_tokens(Prompt(tuple(view for view, _ in native)))
        return native if tokens_left > self.config.turn_tokens else images

    def fitted(self, shown: Sequence[Shown]) -> list[Shown]:
        return list(shown)

    def prompt(self, question: Question, images: Sequence[Shown], video: Video | None) -> Prompt:
        text = _format_question(question)
        if video and video.start:
            text = f"The video runs from {video.start:.1f} s to {video.duration:.1f} s.\n{text}"
        elif video:
            text = f"The video lasts {video.duration:.1f} s.\n{text}"
        system = self._build_system_text(has_video=video is not None) if self.config.max_calls else _NO_TOOLS
        return build_prompt(system, (*_add_captions(images, 1, video), text))

    def _build_system_text(self, has_video: bool) -> str:
        offered = [TOOLS[key] for key in ("crop", "path", "frame by time", "clip by time", "clip by number")]
        schemas = "\n".join(
            json.dumps(_build_schema(tool, tool.names[0], self.box_scale))
            for tool in offered
            if has_video or not tool.is_for_video
        )
        return (
            f"Use a tool only when it helps. Images are numbered from 1.\n<tools>\n{schemas}\n</tools>\n"
            f"{_REASON}call one tool, as {_CALL}, or {_ANSWER}"
        )

    def observation(self, tool: Tool, shown: Sequence[Shown], first: int, video: Video | None) -> Parts:
        return _add_captions(shown, first, video)


_ADATOOLER_TOOLS = {
    "crop_image": TOOLS["crop"],
    "FrameAt": TOOLS["frame by number"],
    "VideoClip": TOOLS["clip by number"],
    "PathTracer": TOOLS["path"],
}
# The wording is ours. `read_prompt_files` returns the authors' under the same keys.
_ADATOOLER_TEXTS = {
    "guideline": (
        "First decide whether a tool would help. On any image, `crop_image` zooms and `PathTracer` draws a "
        "line. On a video, `FrameAt` and `VideoClip` also show chosen frames again. "
        f"{_REASON}put one call in <tool_call></tool_call>, or {_ANSWER}"
    ),
    "crop_image": "The crop follows. Its size is {width}x{height}.\n",
    "PathTracer": "The drawing follows. Its size is {width}x{height}.\n",
    **dict.fromkeys(("FrameAt", "VideoClip"), "Frames 1 to {count} follow. Their size is {width}x{height}."),
}
_ADATOOLER_FRAMES = 64
_ADATOOLER_IMAGE_TOKENS = 5120
_ADATOOLER_MESSAGE_TOKENS = 8192  # The question's images share this many, and so do an observation's.


@dataclass(frozen=True)
class AdaToolerProtocol:
    """The protocol of AdaTooler-V's training. Images have no captions, and frames are chosen by number."""

    config: Config
    box_scale: int | None
    # The model is not told an image's own size, so its boxes count the pixels that it is shown.
    pixel_size: PixelSize
    texts: Mapping[str, str]
    last_call_note = ()
    takes_images_as_frames = True

    @property
    def budget(self) -> int:
        return self.config.view_tokens or _ADATOOLER_IMAGE_TOKENS

    def first_images(self, media: Media) -> list[Shown]:
        config = replace(self.config, frames=self.config.frames or _ADATOOLER_FRAMES)
        return self.fitted(_list_whole_images(media, config, self.budget))

    def fitted(self, shown: Sequence[Shown]) -> list[Shown]:
        budget = self.config.view_tokens or min(self.budget, max(1, _ADATOOLER_MESSAGE_TOKENS // len(shown)))
        return [Shown(view._replace(budget=budget), place) for view, place in shown]

    def prompt(self, question: Question, images: Sequence[Shown], video: Video | None) -> Prompt:
        views, text = [view for view, _ in images], _format_question(question)
        if not self.config.max_calls:
            return build_prompt(_NO_TOOLS, (*views, text))
        ending = self.texts.get("multiple choice" if question.options else "free-form", "")
        text = f"{text}\n\n{self._text('guideline')}{ending}"
        return build_prompt(self.texts.get("system_prompt") or self._build_system_text(), (*views, text))

    def _build_system_text(self) -> str:
        schemas = "\n".join(
            json.dumps({"type": "function", "function": _build_schema(tool, name, self.box_scale)})
            for name, tool in _ADATOOLER_TOOLS.items()
        )
        return (
            "# Tools\n\nThese functions can help you to answer. Images and frames are numbered from 1.\n"
            f"<tools>\n{schemas}\n</tools>\n\nWrite a call as {_CALL}"
        )

    def observation(self, tool: Tool, shown: Sequence[Shown], first: int, video: Video | None) -> Parts:
        (name,) = set(tool.names) & set(_ADATOOLER_TOOLS)
        width, height = self.pixel_size(shown[0].view)
        sentence = self._text(name).format(width=width, height=height, count=len(shown))
        return sentence, *(view for view, _ in shown)

    def _text(self, key: str) -> str:
        return self.texts.get(key, _ADATOOLER_TEXTS[key])


def keeps_size(view: View, resolution: Callable[[View], tuple[int, int]]) -> bool:
    """Tells whether the model can see an image unscaled. Such a model gives boxes in the pixels it sees."""
    width, height = resolution(View(view.picture, (0, 0, 1400, 700), "native"))
    return abs(width - 1400) + abs(height - 700) < 64


def caption(shown: Shown, number: int, video: Video | None) -> str:
    when = f" at {shown.place:.1f} s" if video and shown.place is not None else ""
    return f"Image {number}{when}, {shown.view.size[0]}x{shown.view.size[1]}"


def _add_captions(images: Sequence[Shown], first: int, video: Video | None) -> Parts:
    parts: list[str | View] = []
    for number, shown in enumerate(images, first):
        parts += [f"{caption(shown, number, video)}:", shown.view]
    return tuple(parts)


def _list_whole_images(media: Media, config: Config, budget: TokenBudget) -> list[Shown]:
    return [Shown(image.view, image.position) for image in build_whole_views(media, config, budget)]


def _build_schema(tool: Tool, name: str, box_scale: int | None) -> dict[str, Any]:
    unit = f"from 0 to {box_scale}," if box_scale else "in pixels"
    properties = {argument.names[0]: {"type": argument.type.json_type} for argument in tool.arguments}
    return {
        "name": name,
        "description": tool.purpose.format(unit=unit),
        "parameters": {"type": "object", "properties": properties},
    }


def _format_question(question: Question) -> str:
    lines = [question.context, question.text] if question.context else [question.text]
    if question.options:
        lines += [f"{letter}. {option}" for letter, option in zip(LETTERS, question.options, strict=False)]
        lines.append("Answer with the letter.")
    return "\n".join(lines)
