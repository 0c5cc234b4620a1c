"""`ask`, `find` and `extract` as MCP tools. Each returns its result as JSON, and its evidence as images."""

import functools
import json
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Annotated, Any

from anyio import from_thread
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, ContentBlock, ImageContent, TextContent, ToolAnnotations
from pydantic import Field

from vabs_fast import __version__
from vabs_fast.config import Config
from vabs_fast.errors import InputError, VabsError
from vabs_fast.media import Media, describe_position, read_media
from vabs_fast.media.drawing import encode_data_url
from vabs_fast.reasoner import Reasoner
from vabs_fast.request import Request
from vabs_fast.scoring.calibration.policy import Effort
from vabs_fast.utils.cancellation import ProgressCallback, register_interrupt_check
from vabs_fast.utils.filesystem import resolve_unicode_path
from vabs_fast.web import evidence
from vabs_fast.web.evidence import EvidenceRegion

# An agent pays for each pixel, and some clients refuse a result of over a megabyte.
_MAX_IMAGES, _MAX_PIXELS = 8, 1_500_000
_ASK_FIELDS = ("answer", "confidence", "truncated", "stop_reason", "boxes", "found_in", "missing")

_PathList = Annotated[
    list[str],
    Field(min_length=1, description="Images, PDFs or one video. Paths are relative to the first directory."),
]
_Effort = Annotated[Effort | None, Field(description="How much time to spend on a doubtful answer.")]
_LatencyBudget = Annotated[
    float | None, Field(ge=0, description="Seconds after which the best answer so far is returned.")
]


class _Tools:
    """The SDK runs each call on a thread of its own, and shows the agent each tool's docstring."""

    def __init__(
        self,
        load_reasoner: Callable[[], Reasoner],
        config: Config,
        roots: Sequence[Path],
        defaults: Mapping[str, Any],
    ) -> None:
        self._load_reasoner, self._load_lock = functools.cache(load_reasoner), threading.Lock()
        self._config, self._roots, self._defaults = config, roots, defaults

    def ask(
        self,
        paths: _PathList,
        question: str,
        context: Context,
        options: Annotated[list[str] | None, Field(description="The answers to choose among.")] = None,
        targets: Annotated[
            list[str] | None, Field(description="The objects to zoom on. Default: from the question.")
        ] = None,
        effort: _Effort = None,
        latency_budget: _LatencyBudget = None,
    ) -> CallToolResult:
        """Answer a question about a small detail of a large image, a PDF or a video, by zooming in on it.

        It returns the answer, a confidence from 0 to 1, each target's box as x0, y0, x1, y1 in pixels, and
        each box's crop. Look at the crops yourself: they may show more than the answer says.
        """
        with self._start_call(paths, context) as (reasoner, media, progress):
            settings = self._get_ask_settings(effort=effort, latency_budget=latency_budget)
            result = reasoner.ask(
                media, question, options=options, targets=targets, progress=progress, **settings
            )
            fields = {name: getattr(result, name) for name in _ASK_FIELDS}
            return _build_tool_result(fields, media, evidence.list_result_regions(result))

    def find(
        self,
        paths: _PathList,
        thing: Annotated[str, Field(description='Such as "stop sign".')],
        context: Context,
    ) -> CallToolResult:
        """Find every instance of an object, however small.

        It returns the matches, best first, and the first few as crops. A match has a box as x0, y0, x1, y1
        in pixels, a confidence from 0 to 1, and a place: a page index from 0, or a timestamp in seconds.
        """
        with self._start_call(paths, context) as (reasoner, media, progress):
            matches = reasoner.find(media, thing, config=self._config, progress=progress)
            fields = {"matches": [match.to_dict() for match in matches]}
            return _build_tool_result(fields, media, evidence.list_match_regions(matches))

    def extract(
        self,
        paths: _PathList,
        schema: Annotated[dict[str, Any], Field(description="A JSON Schema with a property for each field.")],
        context: Context,
        instruction: str = "Read this.",
        effort: _Effort = None,
        latency_budget: _LatencyBudget = None,
    ) -> CallToolResult:
        """Read fields from a document or an image, such as an invoice's date and total.

        It returns data that fits the schema, each field's confidence and box, and the first few as crops.
        """
        with self._start_call(paths, context) as (reasoner, media, progress):
            settings = self._get_ask_settings(effort=effort, latency_budget=latency_budget)
            result = reasoner.ask(media, instruction, schema=schema, progress=progress, **settings)
            result_dict = result.to_dict(trace=False)
            fields = {name: result_dict[name] for name in ("data", "fields", "stop_reason")}
            return _build_tool_result(fields, media, evidence.list_result_regions(result))

    def _get_ask_settings(self, **arguments: Any) -> dict[str, Any]:
        given = {name: value for name, value in arguments.items() if value is not None}
        return {"config": self._config, **self._defaults, **given}

    @contextmanager
    def _start_call(
        self, paths: list[str], context: Context
    ) -> Iterator[tuple[Reasoner, Media, ProgressCallback]]:
        """Read the media, and load the model at the first call, so that an idle server needs no memory."""
        steps = count(1)

        def report_progress(stage: str, *_: int) -> None:
            from_thread.run(context.report_progress, next(steps), None, stage)

        try:
            media = read_media([self._resolve_path(path) for path in paths])
            with self._load_lock:
                reasoner = self._load_reasoner()
            with register_interrupt_check(from_thread.check_cancelled):
                yield reasoner, media, report_progress
        except VabsError as error:  # The SDK shows the agent no other error's message.
            raise ToolError(str(error)) from None

    def _resolve_path(self, path: str) -> Path:
        """Resolve symlinks and require a file under a root. The error does not reveal what exists outside."""
        with suppress(OSError, ValueError):
            requested = resolve_unicode_path(self._roots[0] / os.path.expanduser(path))
            # Without `strict`, resolution stops at a symlink loop and leaves the rest of the path unresolved.
            resolved = Path(os.path.realpath(requested, strict=True))
            if any(map(resolved.is_relative_to, self._roots)) and os.path.isfile(resolved):
                return resolved
        raise InputError(f"{path!r:.300} is not a file under {' or '.join(map(str, self._roots))}")


def _build_tool_result(
    fields: dict[str, Any], media: Media, regions: Sequence[EvidenceRegion]
) -> CallToolResult:
    regions = regions[:_MAX_IMAGES]
    content: list[ContentBlock] = [TextContent(text=json.dumps(fields, ensure_ascii=False))]
    for region, crop in zip(regions, evidence.extract_crops(media, regions, _MAX_PIXELS), strict=True):
        location = describe_position(media, region.place) or "the image"
        content.append(TextContent(text=f"{region.label}: {list(region.box)} of {location}"))
        content.append(ImageContent(data=encode_data_url(crop).partition(",")[2], mime_type="image/jpeg"))
    return CallToolResult(content=content, structured_content=fields)


def create_mcp_server(
    load_reasoner: Callable[[], Reasoner],
    config: Config,
    directories: Sequence[Path],
    effort: str = "medium",
    latency_budget: float | None = None,
) -> MCPServer:
    """`effort` and `latency_budget` are the defaults for each call."""
    defaults: dict[str, Any] = {"effort": effort, "latency_budget": latency_budget}
    Request.parse("?", config=config, **defaults)
    roots = [directory.resolve() for directory in directories]
    instructions = (
        f"These tools inspect details of the images, PDFs and videos under: {', '.join(map(str, roots))}"
    )
    server: MCPServer = MCPServer("vabs", instructions=instructions, version=__version__, log_level="WARNING")
    tools = _Tools(load_reasoner, config, roots, defaults)
    for tool in (tools.ask, tools.find, tools.extract):
        server.add_tool(tool, annotations=ToolAnnotations(read_only_hint=True, open_world_hint=False))
    return server
