"""The return values of `ask`, `find` and `solve`."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from html import escape
from numbers import Real
from typing import Any, NamedTuple

from PIL import Image

from vabs_fast.errors import InputError
from vabs_fast.media import Box, MediaSource, Video, get_picture, read_media
from vabs_fast.media.drawing import draw_boxes, encode_data_url, shrink_picture
from vabs_fast.parsing.question import LETTERS
from vabs_fast.parsing.schema import Json
from vabs_fast.request import RequestContext
from vabs_fast.scoring.answer import Answer
from vabs_fast.scoring.views import LocatedImage
from vabs_fast.search.anytime import StopReason
from vabs_fast.search.node import Node, get_best_node
from vabs_fast.search.task import Task
from vabs_fast.utils.profiling import Stats

FORMAT_VERSION = 1
THUMBNAIL_SIDE = 224
_PREVIEW_SIDE = 384


class PipelineOutput(NamedTuple):
    """An answer with its evidence. A pipeline that delegates to another passes this, and not a `Result`."""

    answer: Answer
    confidence: float | None
    images: Sequence[LocatedImage]
    missing: Sequence[str] = ()
    trace: Sequence[Node] = ()
    stop_reason: StopReason | None = None  # None unless an anytime search produced it
    is_confidence_fitted: bool = False


@dataclass(frozen=True)
class Match:
    """One detected instance of an object."""

    box: Box  # in pixels of the upright image
    confidence: float  # from 0 to 1
    place: float = 0  # the index of its image or page, or the timestamp of its frame
    span: tuple[float, float] | None = None  # in a video, the interval in seconds in which it is visible
    is_confidence_fitted: bool = False  # whether `confidence` was fitted for this model and detector

    def to_dict(self) -> dict[str, Any]:
        """Return the fields, ready for `json.dumps`."""
        return asdict(self)


def crop(image: MediaSource, box: Box, place: float = 0) -> Image.Image:
    """Return `box` at full resolution. `image` is the searched media, and `place` is as in a `Match`."""
    media = read_media(image)
    if not isinstance(place, Real) or not (isinstance(media, Video) or place in range(len(media))):
        raise InputError(f"place must be an image's or a page's index from 0, or a second, not {place!r:.60}")
    picture = get_picture(media, float(place))
    return picture.to_pil(picture.validate_box(box))


@dataclass(frozen=True)
class FieldValue:
    """One extracted field of a schema, with its evidence."""

    value: Json  # None if an optional field is absent
    confidence: float | None  # None if the backend gives no log-probabilities
    box: Box | None = None  # encloses `text`; None in `direct` mode or if the value is not on the page
    place: float = 0  # as in `Match`
    truncated: bool = False
    text: str | None = None  # the value as it is printed; None unless it was found in the page's text
    needs_review: bool = False
    review_reason: str | None = None  # one sentence for the reviewer; None unless `needs_review`
    items: tuple["FieldValue", ...] = ()  # of a list that was read from text, each with its own evidence


@dataclass(frozen=True)
class Step:
    """One turn of the agent."""

    text: str  # the whole generated turn
    thought: str
    call: str | None
    answer: str  # empty unless the turn has no call
    observation: str  # the text that the tool returned
    error: str | None
    captions: list[str]  # one for each image that the tool returned
    previews: list[Image.Image] = field(repr=False, compare=False)  # thumbnails of those images


@dataclass(frozen=True, kw_only=True)
class _BaseResult:
    image_size: tuple[int, int]  # width, height
    mode: str
    model: str  # its name, device and dtype
    stats: Stats
    trace: list[Node] = field(repr=False)  # every candidate

    def to_dict(self, trace: bool = True) -> dict[str, Any]:
        """Return the fields, ready for `json.dumps`."""
        values = {f.name: getattr(self, f.name) for f in fields(self) if f.compare and f.name != "trace"}
        nodes = {"trace": [asdict(node) for node in self.trace]} if trace else {}
        return {"format_version": FORMAT_VERSION, **values, "stats": asdict(self.stats), **nodes}

    def _render_html(self, text: str, image: Image.Image | None) -> str:
        picture = f'<img src="{encode_data_url(image, 512)}" alt="">' if image else ""
        footer = escape(f"{self.mode}: {self.stats}. {self.model}")
        # These classes keep a notebook from rendering dollar signs as math.
        opening = '<div class="tex2jax_ignore mathjax_ignore"><p style="overflow-wrap:anywhere">'
        return f"{opening}<b>{escape(text)}</b></p>{picture}<p><small>{footer}</small></p></div>"


@dataclass(frozen=True, kw_only=True)
class Result(_BaseResult):
    """The return value of `ask`."""

    question: str
    answer: str
    answer_tokens: int  # the number generated; 0 for a choice
    choice: int | None  # an index into `options`
    options: tuple[str, ...]
    probabilities: list[float] | None  # of each option
    confidence: float | None  # from 0 to 1; None for a long answer, or without log-probabilities
    is_confidence_fitted: bool = False  # whether it comes from a policy that was fitted for this model
    truncated: bool  # whether the answer reached its length limit, or the latency budget ended it
    stop_reason: StopReason | None = None  # why `auto` stopped; None in another mode
    boxes: dict[str, Box]  # each found target's crop (x0, y0, x1, y1), in pixels of the upright image
    missing: list[str]  # the targets that were searched for and not found
    found_in: dict[str, float]  # for each box, its image's or page's index from 0, or its frame's timestamp
    turns: list[Step] = field(default_factory=list, repr=False)  # the agent's
    place: float  # the index or timestamp of the picture that `image_size` and `preview` describe
    preview: Image.Image = field(repr=False, compare=False)  # a thumbnail
    data: Any = None  # with a schema, an instance of the pydantic model or else the JSON value
    fields: dict[str, FieldValue] = field(default_factory=dict, repr=False)  # with a schema, by dotted name

    @classmethod
    def from_output(cls, request: RequestContext, output: PipelineOutput, **mode_fields: Any) -> "Result":
        answer, images = output.answer, output.images
        searched = [node.place for node in output.trace if node.target in output.missing and node.rank == 0]
        previewed = max(images, key=lambda image: (bool(image.boxes), image.position in searched))
        # A target that is in several frames is boxed in the first, which is the one that is previewed.
        first_images: dict[str, LocatedImage] = {}
        for image in images:
            for name in image.boxes:
                first_images.setdefault(name, image)
        # An endpoint without log-probabilities has only nominal scores, which are parsed from its text.
        is_scored = output.confidence is not None or answer.probabilities is not None
        has_logprobs = is_scored and getattr(request.backend, "has_logprobs", True)
        return cls(
            question=request.question.text,
            answer=answer.text,
            answer_tokens=answer.token_count,
            choice=answer.choice,
            options=request.question.options,
            probabilities=answer.probabilities if has_logprobs else None,
            confidence=output.confidence if has_logprobs else None,
            is_confidence_fitted=output.is_confidence_fitted and has_logprobs,
            truncated=answer.truncated,
            stop_reason=_resolve_stop_reason(request, output),
            boxes={name: image.boxes[name] for name, image in first_images.items()},
            missing=list(output.missing),
            found_in={name: image.position for name, image in first_images.items()},
            place=previewed.position,
            preview=shrink_picture(previewed.view.picture, _PREVIEW_SIDE),
            image_size=previewed.view.picture.size,
            mode=request.mode,
            model=request.backend.describe(),
            stats=request.profiler.get_stats(),  # after `preview`, so that its time is included
            trace=list(output.trace),
            **mode_fields,
        )

    def to_dict(self, trace: bool = True) -> dict[str, Any]:
        """Return the fields, ready for `json.dumps`, with a `format_version` of 1."""
        turns = [{k: v for k, v in vars(step).items() if k != "previews"} for step in self.turns]
        return super().to_dict(trace) | {
            "turns": turns,
            "data": json.loads(self.answer) if self.fields else None,
            "fields": {name: asdict(value) for name, value in self.fields.items()},
        }

    def marked(
        self, image: Image.Image, place: float | None = None, size: tuple[int, int] | None = None
    ) -> Image.Image:
        """Draw the boxes on the result's picture, at any scale. For another, give its `place` and `size`."""
        place = self.place if place is None else place
        boxes = {name: box for name, box in self.boxes.items() if self.found_in[name] == place}
        return draw_boxes(image, boxes, size or self.image_size)

    @property
    def letter(self) -> str | None:
        """The chosen option's letter."""
        return None if self.choice is None else LETTERS[self.choice]

    def _repr_html_(self) -> str:
        return self._render_html(self.answer, self.marked(self.preview.copy()))


def _resolve_stop_reason(request: RequestContext, output: PipelineOutput) -> StopReason | None:
    if not request.needs_profile:
        return None
    return "latency_budget" if request.deadline.has_limited_work else output.stop_reason or "exhausted"


@dataclass(frozen=True, kw_only=True)
class Solution(_BaseResult):
    """The return value of `solve`."""

    task: str
    solution: Any  # None if a map has no route
    searched: Task | None = field(repr=False, compare=False)  # None in `direct` mode

    @property
    def text(self) -> str:
        """The solution as a string."""
        if isinstance(self.solution, list):
            return " ".join(map(str, self.solution))
        return "no route" if self.solution is None else str(self.solution)

    def draw(self) -> Image.Image:
        """Return an image of the solution."""
        if self.searched is None:
            raise InputError("a direct answer cannot be drawn, since nothing was found in the image")
        return self.searched.draw(get_best_node(self.trace))

    def _repr_html_(self) -> str:
        return self._render_html(self.text, self.draw() if self.searched else None)
