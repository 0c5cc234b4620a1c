"""A validated request, and the context in which a pipeline runs it."""

import functools
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import Annotated, Any, cast, get_args

from annotated_types import Ge

from vabs_fast.backends.base import Backend, TextCallback, TokenBudget
from vabs_fast.config import Config
from vabs_fast.errors import InputError
from vabs_fast.media import Box, Media, Video
from vabs_fast.media.video import VideoPart
from vabs_fast.parsing.question import Question, parse_question, validate_text, validate_texts
from vabs_fast.parsing.schema import Schema, SchemaSource
from vabs_fast.parsing.targets import MAX_TARGETS
from vabs_fast.scoring.calibration.policy import EFFORTS, Effort, Policy
from vabs_fast.scoring.calibration.profile import Profile
from vabs_fast.scoring.crop_scorer import CropScorer
from vabs_fast.scoring.prompts import get_scoring_rule
from vabs_fast.search.node import Node
from vabs_fast.search.task import Guide
from vabs_fast.utils.deadline import Deadline
from vabs_fast.utils.profiling import Profiler
from vabs_fast.utils.validation import check_type, validate_value

log = logging.getLogger(__name__)

MODES = ("auto", "search", "direct", "agent")
SOLVING_MODES = (*get_args(Guide), "direct")


@dataclass(frozen=True, kw_only=True)
class Request:
    """The validated arguments of `ask`. Building one needs no model and reads no media."""

    question: Question
    config: Config
    mode: str
    targets: Sequence[str] = ()  # given by the caller; usually empty
    schema: Schema | None = None
    boxes: Mapping[str, Box] | None = None
    effort: Effort = "medium"
    latency_budget: float | None = None

    @staticmethod
    def parse(
        question: str,
        options: Sequence[str] | None = None,
        targets: str | Sequence[str] | None = None,
        mode: str = "auto",
        config: Config | str | None = None,
        context: str = "",
        schema: SchemaSource | None = None,
        boxes: Mapping[str, Box] | None = None,
        effort: str = "medium",
        latency_budget: float | None = None,
    ) -> "Request":
        check_mode(mode)
        if not isinstance(effort, str) or effort not in EFFORTS:
            raise InputError(f"unknown effort {effort!r:.60}: use one of {', '.join(EFFORTS)}")
        if hasattr(options, "tolist"):  # a NumPy array or a pandas Series
            options = cast(Any, options).tolist()
        check_type("options", options, Sequence | None, "a list of texts")
        names = validate_text_list("a target", () if targets is None else targets)
        names = list(dict.fromkeys(name.strip() for name in names))
        if len(names) > MAX_TARGETS:
            raise InputError(f"there are {len(names)} targets; the limit is {MAX_TARGETS}")
        check_type("context", context, str, "text")
        context = validate_text("the context", context).strip() if context.strip() else ""
        if schema is not None and (names or mode == "agent" or options):
            raise InputError("a schema does not go with options, targets or the agent")
        if boxes is not None and not (
            isinstance(boxes, Mapping) and all(isinstance(box, Sized) for box in boxes.values())
        ):
            raise InputError(f"boxes must be a dict of names and (x0, y0, x1, y1), not {boxes!r:.60}")
        config = resolve_config(config)
        mode = resolve_mode(mode, config)
        if latency_budget is not None and (mode != "auto" or boxes is not None):
            raise InputError('latency_budget applies only to mode="auto" without boxes: use timeout')
        return Request(
            question=parse_question(question, options if schema is None else ())._replace(context=context),
            config=config,
            mode=mode,
            targets=names,
            schema=None if schema is None else Schema.parse(schema),
            boxes=boxes,
            effort=effort,
            latency_budget=validate_seconds("latency_budget", latency_budget),
        )

    @property
    def needs_profile(self) -> bool:
        return self.mode == "auto" and self.boxes is None


@dataclass(frozen=True, kw_only=True)
class RequestContext(Request):
    """A request with its media, model and callbacks: the input of every pipeline."""

    media: Media
    backend: Backend
    profiler: Profiler
    profile: Profile = field(default_factory=Profile)
    policy: Policy | None = None  # None if the model has no fit of its own
    direct_budget: TokenBudget = "native"  # of each view in direct inference
    deadline: Deadline = field(default_factory=Deadline)
    draft_texts: list[str] = field(default_factory=list)  # A later answer often repeats one, which is faster.
    on_level: Callable[[list[Node]], None] | None = None
    on_text: TextCallback | None = None

    def __post_init__(self) -> None:
        is_single_image = not isinstance(self.media, Video) and len(self.media) == 1
        if self.boxes is not None and (self.mode == "agent" or self.schema or not is_single_image):
            raise InputError("boxes go with one image, and not with the agent or a schema")

    @property
    def needs_fallback(self) -> bool:
        """A policy that was fitted for another model is not trusted to stop early."""
        return self.policy is None and self.effort != "low"

    @property
    def scorer(self) -> CropScorer:
        return CropScorer(self.backend, self.profile, get_scoring_rule(self.config))

    @property
    def report_progress(self) -> Callable[..., None]:
        """The profiler's method, which compares equal across copies of this request, as a cache key needs."""
        return self.profiler.report_progress

    def report_nodes(self, nodes: list[Node], done: int) -> None:
        """Pass newly scored nodes to the callbacks."""
        # A search that stops early has no known total, so one more step is reported as remaining.
        self.report_progress("Searching", done, done + 1)
        if self.on_level:
            self.on_level(nodes)


def validate_text_list(name: str, texts: Any) -> list[str]:
    """Accept one text or an iterable of them."""
    return validate_texts(name, texts if isinstance(texts, Iterable) else [texts])


def validate_pairs(questions: Any) -> list[tuple[Any, str]]:
    pairs: list[Any] = list(questions) if isinstance(questions, Iterable) else [None]
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise InputError("ask_many takes a list of (image, question) pairs")
    return [(image, validate_text("a question", question)) for image, question in pairs]


def validate_seconds(name: str, seconds: float | None) -> float | None:
    return None if seconds is None else validate_value(name, seconds, Annotated[float, Ge(0)])


def check_callbacks(**callbacks: object) -> None:
    for name, callback in callbacks.items():
        check_type(name, callback, Callable | None, "a function")


def trim_video(media: Media, start: float | None, end: float | None) -> Media:
    """Limit a video to the interval from `start` to `end` seconds, if either is given."""
    if start is None and end is None:
        return media
    if not isinstance(media, Video):
        raise InputError("start and end apply only to a video")
    start, end = validate_seconds("start", start), validate_seconds("end", end)
    return VideoPart(media, start or 0, math.inf if end is None else end)


def check_mode(mode: str, modes: Sequence[str] = MODES) -> None:
    if not isinstance(mode, str) or mode not in modes:
        raise InputError(f"unknown mode {mode!r:.60}: use one of {', '.join(modes)}")


def resolve_config(config: Config | str | None) -> Config:
    check_type("config", config, Config | str | None, "a Config or the name of a preset")
    return config if isinstance(config, Config) else Config.preset(config or "default")


def resolve_mode(mode: str, config: Config) -> str:
    """Return "search" for "auto" if `config` sets a field that only the beam search uses."""
    if mode != "auto" or not (names := config.list_beam_overrides()):
        return mode
    _warn_of_mode_change(", ".join(names))
    return "search"


@functools.cache
def _warn_of_mode_change(names: str) -> None:
    log.warning('Running the full search, since auto has no %s. Give mode "search" to confirm that.', names)
