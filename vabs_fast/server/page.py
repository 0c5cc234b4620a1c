"""The handlers of the live page. Their routes are private to the page, and change with it."""

import base64
import io
import math
from abc import abstractmethod
from functools import cache
from typing import Annotated

from pydantic import BaseModel, Field

from vabs_fast.errors import InputError
from vabs_fast.media import Media, Video
from vabs_fast.parsing.question import validate_text
from vabs_fast.request import resolve_mode
from vabs_fast.search.node import Node
from vabs_fast.server.handler import Channel, Handler, Json, ServerState, parse_body
from vabs_fast.server.protocol import Text
from vabs_fast.server.uploads import Files, read_uploads
from vabs_fast.utils.cancellation import ProgressCallback
from vabs_fast.utils.profiling import Profiler
from vabs_fast.web import contents
from vabs_fast.web.demo_scene import QUESTION, draw_scene


class _FilesBody(BaseModel):
    files: Files

    def list_filenames(self) -> list[str]:
        return [file.filename for file in self.files if file.filename]


class _PreviewBody(_FilesBody):
    place: float | None = None
    trace_places: Annotated[list[float], Field(min_length=1)] | None = None


class _QuestionBody(_FilesBody):
    text: Text
    mode: str = "auto"
    effort: str | None = None  # None selects the server's setting, as for `latency_budget`.
    latency_budget: float | None = None


class PreviewHandler(Handler):
    """Renders the files as they are decoded for the model, so an invalid one is reported on selection.

    With `place`, it returns that picture at full resolution. With `trace_places`, the places that a card
    shows, it returns the pictures that the card's trace embeds.
    """

    pool_name = "preview"

    def __init__(self, state: ServerState, body: bytearray) -> None:
        request = parse_body(_PreviewBody, body)
        self._uploads = [file.decode_upload() for file in request.files]
        self._filenames, self._max_pixels = request.list_filenames(), state.settings.max_pixels
        self._place, self._trace_places = request.place, request.trace_places

    def run(self, channel: Channel) -> Json:
        media = read_uploads(self._uploads, self._max_pixels)
        if self._place is not None:
            _check_places(media, [self._place])
            return {"pictures": contents.serialize_source_pictures(media, [self._place], math.inf)}
        if self._trace_places:
            _check_places(media, self._trace_places)
            positions = contents.list_trace_positions(self._trace_places)
            return {"pictures": contents.serialize_source_pictures(media, positions)}
        return contents.build_preview(media, self._filenames)


def _check_places(media: Media, places: list[float]) -> None:
    """A video checks a timestamp itself, when it reads the frame."""
    if not isinstance(media, Video) and not set(places).issubset(range(len(media))):
        raise InputError(f"a place must be an index from 0 to {len(media) - 1}")


class _CardHandler(Handler):
    """Streams each stage with its completed step count, and then the contents of the answer's card."""

    def __init__(self, state: ServerState, body: bytearray) -> None:
        request = parse_body(_QuestionBody, body)
        self._state, self._mode, self._filenames = state, request.mode, request.list_filenames()
        self._effort, self._latency_budget = request.effort, request.latency_budget
        self._text = validate_text("the question", request.text)
        self._uploads = [file.decode_upload() for file in request.files]

    def run(self, channel: Channel) -> None:
        def send_progress(stage: str, done: int, total: int) -> None:
            channel.send({"stage": stage, "done": done})

        channel.send({"stage": "Reading"})
        media = read_uploads(self._uploads, self._state.settings.max_pixels)
        channel.send({"contents": self._build_contents(media, send_progress, channel)})

    @abstractmethod
    def _build_contents(self, media: Media, progress: ProgressCallback, channel: Channel) -> Json: ...


class PageAskHandler(_CardHandler):
    """Also streams the partial answer and, for a single image, the boxes of each level."""

    def _build_contents(self, media: Media, progress: ProgressCallback, channel: Channel) -> Json:
        def send_boxes(nodes: list[Node]) -> None:
            channel.send({"boxes": [node.state for node in nodes]})

        reasoner, settings, metrics, _ = self._state
        is_single_image = not isinstance(media, Video) and len(media) == 1
        effort = self._effort or settings.effort
        is_anytime = resolve_mode(self._mode, settings.config) == "auto"
        latency_budget = settings.latency_budget if self._latency_budget is None else self._latency_budget
        result = reasoner.ask(
            media,
            self._text,
            mode=self._mode,
            effort=effort,
            latency_budget=latency_budget if is_anytime else None,
            config=settings.config,
            progress=progress,
            on_level=send_boxes if is_single_image else None,
            on_text=lambda text: channel.send({"text": text}),
        )
        metrics.record_stats(result.stats)
        card = contents.build_contents(result, media, self._filenames)
        return card | {"effort": effort if is_anytime else None}


class PageFindHandler(_CardHandler):
    def _build_contents(self, media: Media, progress: ProgressCallback, channel: Channel) -> Json:
        reasoner, settings, metrics, _ = self._state
        with Profiler(reasoner.backend.usage) as profiler:
            matches = reasoner.find(media, self._text, config=settings.config, progress=progress)
        metrics.record_stats(stats := profiler.get_stats())
        model = reasoner.backend.describe()
        return contents.build_match_contents(
            self._text, matches, media, self._filenames, model, stats.seconds
        )


@cache
def get_example() -> Json:
    """Return the demo's scene and question, for a user who has no file to upload."""
    scene, _ = draw_scene()
    scene.save(file := io.BytesIO(), "PNG", compress_level=1)
    encoded = base64.b64encode(file.getvalue()).decode()
    return {"files": [{"filename": "lake.png", "file_data": encoded}], "text": QUESTION}
