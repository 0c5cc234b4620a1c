"""The public calls. Each validates its arguments, reads the media, and delegates to a pipeline."""

import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import Context
from dataclasses import replace
from numbers import Integral, Real
from typing import Annotated, Any, cast

import torch
from annotated_types import Interval

from vabs_fast.agent.episode import AgentInput, Episode
from vabs_fast.agent.loop import run_episodes
from vabs_fast.backends.base import Backend, Parts, Prompt, TextCallback, TokenBudget, View, require_finite
from vabs_fast.config import Config
from vabs_fast.detectors.registry import clear_detector_caches, get_detector
from vabs_fast.errors import InputError, require_extra
from vabs_fast.media import Box, ImageSource, MediaSource, Picture, Video, read_image, read_media
from vabs_fast.ocr import clear_text_cache
from vabs_fast.ops.dispatch import release_cpu_threads
from vabs_fast.parsing.question import Question, parse_question, validate_text
from vabs_fast.parsing.schema import SchemaSource
from vabs_fast.pipelines.detection.pipeline import find_instances
from vabs_fast.pipelines.router import run_pipeline
from vabs_fast.pipelines.video.spans import find_spans
from vabs_fast.puzzles.puzzle import PuzzleInput
from vabs_fast.puzzles.registry import find_puzzle
from vabs_fast.request import (
    SOLVING_MODES,
    Request,
    RequestContext,
    check_callbacks,
    check_mode,
    resolve_config,
    resolve_mode,
    trim_video,
    validate_pairs,
    validate_seconds,
    validate_text_list,
)
from vabs_fast.result import Match, Result, Solution
from vabs_fast.scoring.calibration.fit import load_or_calibrate
from vabs_fast.scoring.calibration.policy import Policy, load_policy
from vabs_fast.scoring.calibration.profile import Profile
from vabs_fast.scoring.crop_scorer import CropScorer
from vabs_fast.scoring.prompts import get_scoring_rule
from vabs_fast.search.driver import run_searches
from vabs_fast.search.node import Node, get_best_node
from vabs_fast.search.task import Guide, Task
from vabs_fast.search.trace import read_trace
from vabs_fast.utils.cancellation import ProgressCallback, run_in_thread, run_in_threads
from vabs_fast.utils.deadline import Deadline, StepTimer
from vabs_fast.utils.profiling import Profiler
from vabs_fast.utils.validation import check_type, validate_value


def load(
    model: str | os.PathLike[str] | tuple[Any, Any] | None = None,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    kv_dtype: str | None = None,
    cache_bytes: int | None = None,
    base_url: str | None = None,
    concurrency: int = 8,
    timeout: float = 120,
    extra_body: Mapping[str, object] | None = None,
) -> "Reasoner":
    """Load a hub name, a directory, a LoRA adapter, or a transformers `(model, processor)` pair.

    The default is Qwen3-VL-2B-Instruct on CUDA, and otherwise SmolVLM2-500M-Video-Instruct.
    `cache_bytes` limits the cached keys, values and image features. With `base_url`, or a URL as `model`,
    it calls an endpoint: `concurrency` requests at once, `timeout` seconds each, with `extra_body` added.
    """
    check_type(
        "model", model, str | os.PathLike | tuple | None, "a name, a directory or a (model, processor) pair"
    )
    check_type("device", device, str | torch.device | None, "a name or a torch.device")
    check_type("dtype", dtype, str | torch.dtype | None, "a name or a torch.dtype")
    check_type("cache_bytes", cache_bytes, Real | None, "a number")
    check_type("base_url", base_url, str | None, "text")
    check_type("concurrency", concurrency, Integral, "a whole number")
    check_type("timeout", timeout, Real, "a number")
    if cache_bytes is not None:
        if not math.isfinite(cache_bytes):
            raise InputError(f"cache_bytes must be finite, not {cache_bytes}")
        cache_bytes = int(cache_bytes)
    if base_url is None and isinstance(model, str) and "://" in model:
        model, base_url = None, model
    if base_url is not None:
        if device or dtype or kv_dtype or not isinstance(model, str | None):
            raise InputError("an endpoint takes a model's name, and chooses its own device and dtype")
        require_extra("openai", "remote", "calling an endpoint")
        from vabs_fast.backends.openai.backend import OpenAIBackend

        return Reasoner(
            OpenAIBackend(base_url, model, concurrency, timeout, cache_bytes or 64 << 20, extra_body)
        )
    if extra_body is not None:
        raise InputError("extra_body is for an endpoint: give base_url too")
    from vabs_fast.backends.factory import PairLoader, load_backend  # transformers takes seconds to import

    if isinstance(model, tuple):
        return _PairReasoner(PairLoader(model, device, dtype, cache_bytes, kv_dtype).get_backend)
    return Reasoner(load_backend(model, device, dtype, cache_bytes, kv_dtype))


class Reasoner:
    """A model with its caches. Calls from several threads share forward passes."""

    def __init__(self, backend: Backend, score_budget: TokenBudget = None) -> None:
        """`score_budget` is the token budget of each image in `score`, unless `Config.view_tokens` is set."""
        self.backend, self._score_budget = backend, score_budget
        self._profile: Profile | None = None
        self._policy: Policy | None = None
        self._step_timer = StepTimer()
        self._calibration_lock = threading.Lock()

    def __repr__(self) -> str:
        return f"<Reasoner: {self.backend.describe()}>"

    def prepare(
        self, mode: str = "auto", config: Config | str | None = None, progress: ProgressCallback | None = None
    ) -> Profile | None:
        """Calibrate a new model now, not on its first question. Return its profile; None outside `auto`."""
        config = resolve_config(config)
        if config.detector not in ("auto", "none"):  # A wrong name then fails at a server's start.
            get_detector(config.detector, self.backend.device)
        return self._get_profile(progress) if resolve_mode(mode, config) == "auto" else None

    def ask(
        self,
        image: MediaSource,
        question: str,
        *,
        options: Sequence[str] | None = None,
        targets: str | Sequence[str] | None = None,
        context: str = "",
        mode: str = "auto",
        effort: str = "medium",
        latency_budget: float | None = None,
        beam_width: int | None = None,
        depth: int | None = None,
        config: Config | str | None = None,
        boxes: Mapping[str, Box] | None = None,
        schema: SchemaSource | None = None,
        start: float | None = None,
        end: float | None = None,
        timeout: float | None = None,
        progress: ProgressCallback | None = None,
        on_level: Callable[[list[Node]], None] | None = None,
        on_text: TextCallback | None = None,
    ) -> Result:
        """Answer a question about images, a document or a video, with one of `options` or with free text.

        - `mode`: "auto", "search", "direct" or "agent"
        - `effort`: "low", "medium" or "high"; how much time `auto` spends on an uncertain answer
        - `latency_budget`: the seconds after which `auto` returns its best answer so far
        - `timeout`: the seconds after which `TimedOut` is raised, excluding calibration
        - `targets`: the objects to zoom on; by default they are parsed from the question
        - `context`: instructions or earlier turns, which only the answer's prompt contains
        - `config`: a `Config` or a preset's name; `beam_width` and `depth` override it
        - `boxes`: crops that replace the search, such as an earlier `result.boxes`
        - `schema`: a pydantic model or a JSON Schema for the answer
        - `start`, `end`: an interval of a video, in seconds
        - `progress`: called with (stage, completed steps, total steps); it may raise to cancel the call
        - `on_level`, `on_text`: called with each level's nodes, and with the open answer so far
        """
        config = resolve_config(config).override_beam(beam_width, depth)
        parsed = Request.parse(
            question, options, targets, mode, config, context, schema, boxes, effort, latency_budget
        )
        check_callbacks(on_level=on_level, on_text=on_text)
        with self.open_request(image, parsed, start, end, timeout, progress) as request:
            return run_pipeline(replace(request, on_level=on_level, on_text=on_text))

    @contextmanager
    def open_request(
        self,
        image: MediaSource,
        request: Request,
        start: float | None = None,
        end: float | None = None,
        timeout: float | None = None,
        progress: ProgressCallback | None = None,
    ) -> Iterator[RequestContext]:
        """Read the media, and yield the context in which `ask` runs a pipeline. This is not public API."""
        with self._start_call(progress, timeout) as profiler:
            deadline = Deadline(request.latency_budget, self._step_timer)
            media = trim_video(read_media(image), start, end)
            with profiler.pause(), deadline.pause():
                profile = self._get_profile(progress) if request.needs_profile else Profile()
            profiler.start_stage("Searching")
            yield RequestContext(
                **vars(request),
                media=media,
                backend=self.backend,
                profiler=profiler,
                profile=profile,
                policy=self._policy,
                deadline=deadline,
            )

    def ask_many(
        self, questions: Iterable[tuple[MediaSource, str]], *, concurrency: int = 8, **options: Any
    ) -> list[Result]:
        """Call `ask` for each (image, question), in order. Up to `concurrency` calls share forward passes.

        `options` are passed to every `ask`. The first error cancels the other calls and is raised.
        """
        pairs = validate_pairs(questions)
        concurrency = validate_value("concurrency", concurrency, Annotated[int, Interval(ge=1, le=256)])
        results = dict(run_in_threads(lambda pair: self.ask(*pair, **options), enumerate(pairs), concurrency))
        return [results[index] for index in range(len(pairs))]

    async def ask_async(self, image: MediaSource, question: str, **options: Any) -> Result:
        """Call `ask` on another thread. Cancellation or a `timeout` returns at once and stops the work."""
        timeout = validate_seconds("timeout", options.get("timeout"))
        return await run_in_thread(lambda: self.ask(image, question, **options), timeout)

    def find(
        self,
        image: MediaSource,
        thing: str,
        *,
        config: Config | str | None = None,
        start: float | None = None,
        end: float | None = None,
        timeout: float | None = None,
        progress: ProgressCallback | None = None,
    ) -> list[Match]:
        """Return every instance of `thing` in an image, a list of them or a document, most confident first.

        In a video, or its interval from `start` to `end`, each match is one appearance and has a `span`.
        """
        name, config = validate_text("the thing to find", thing), resolve_config(config)
        with self._start_call(progress, timeout) as profiler:
            media = trim_video(read_media(image), start, end)
            with profiler.pause():
                scorer = CropScorer(self.backend, self._get_profile(progress), get_scoring_rule(config))
            if isinstance(media, Video):
                return find_spans(media, name, scorer, config, profiler)
            return find_instances(media, name, scorer, config, profiler)

    def episodes(
        self,
        image: MediaSource,
        questions: Sequence[str | Question],
        config: Config | None = None,
        progress: ProgressCallback | None = None,
    ) -> list[Episode]:
        """Run the agent on each question, as one batch. Repeat a question, with `sampling`, for rollouts."""
        config = resolve_config(config)
        parsed = [parse_question(each) if isinstance(each, str) else each for each in questions]
        with self._start_call(progress) as profiler:
            agent_input = AgentInput.of(read_media(image), config, self.backend)
            episodes = [Episode(agent_input, question, config) for question in parsed]
            run_episodes(episodes, self.backend, config, profiler.report_progress)
        return episodes

    def solve(
        self,
        task: str | Callable[[Picture], Task],
        image: ImageSource,
        *,
        grid: int | tuple[int, int] | None = None,
        mode: str = "auto",
        beam_width: int | None = None,
        depth: int | None = None,
        config: Config | str | None = None,
        progress: ProgressCallback | None = None,
    ) -> Solution:
        """Solve a lake, roads, maze, jigsaw or sudoku from its image, or a `Task` that is built from one.

        `grid` gives the rows and columns, for when they cannot be detected.
        """
        check_mode(mode, SOLVING_MODES)
        check_callbacks(task=None if isinstance(task, str) else task)
        config, backend = resolve_config(config).override_beam(beam_width, depth), self.backend
        if not isinstance(task, str) and (mode == "direct" or grid is not None):
            raise InputError("grid and the direct mode apply only to the built-in tasks")
        if config.strategy != "beam" or config.sure is not None:
            raise InputError("solve runs the plain beam search: mcts and sure apply only to ask")
        name = task if isinstance(task, str) else getattr(task, "__name__", "task")
        with self._start_call(progress) as profiler:
            picture, progress = read_image(image).to(backend.device), profiler.report_progress
            progress("Reading", 0, 1)
            if mode == "direct":
                puzzle = PuzzleInput(View.of(picture, "native"), backend, "model", grid)
                searched, trace, solution = None, [], find_puzzle(name).solve_directly(puzzle)
            else:
                puzzle = PuzzleInput(View.of(picture, config.view_tokens), backend, cast(Guide, mode), grid)
                searched = find_puzzle(task).make(puzzle) if isinstance(task, str) else task(picture)
                levels = run_searches({name: searched}, backend, config, progress, puzzle.guide)[name]
                trace = read_trace(name, levels)
                solution = searched.solution(get_best_node(trace))
            return Solution(
                task=name,
                solution=solution,
                searched=searched,
                image_size=picture.size,
                mode=mode,
                model=backend.describe(),
                stats=profiler.get_stats(),
                trace=trace,
            )

    def score(
        self,
        image: ImageSource | list[ImageSource] | tuple[ImageSource, ...],
        prompts: str | Sequence[str],
        *,
        config: Config | str | None = None,
    ) -> list[float]:
        """Return the log-odds of Yes against No for each prompt, as written, after one or several images."""
        texts, config = validate_text_list("a prompt", prompts), resolve_config(config)
        sources = image if isinstance(image, list | tuple) else [image]
        views: Parts = tuple(View.of(each, config.view_tokens or self._score_budget) for each in sources)
        scores = self.backend.score([Prompt((*views, text)) for text in texts], get_scoring_rule(config))
        require_finite(values := scores.tolist())
        return values

    def clear_cache(self) -> None:
        """Discard the cached image features, keys, values and OCR text."""
        self.backend.clear_cache()
        clear_text_cache()
        clear_detector_caches()

    @contextmanager
    def _start_call(
        self, progress: ProgressCallback | None, timeout: float | None = None
    ) -> Iterator[Profiler]:
        check_callbacks(progress=progress)
        profiler = Profiler(self.backend.usage, progress, validate_seconds("timeout", timeout))
        try:
            with profiler, torch.inference_mode():
                yield profiler
        finally:
            release_cpu_threads()

    def _get_profile(self, progress: ProgressCallback | None) -> Profile:
        with self._calibration_lock:
            if self._profile is None:
                # Later calls need the profile too, so an empty context hides this call's timeout.
                self._profile = Context().run(load_or_calibrate, self.backend, progress)
                self._policy = load_policy(self.backend)
            return self._profile


class _PairReasoner(Reasoner):
    """Follows the changes to a caller's model: each call behaves as it would after a new `load`."""

    def __init__(self, get_backend: Callable[[], Backend]) -> None:
        self._get_backend = get_backend
        super().__init__(get_backend(), score_budget="native")

    @property
    def backend(self) -> Backend:
        return self._get_backend()

    @backend.setter
    def backend(self, backend: Backend) -> None:
        """Record the backend to which the profile belongs, without keeping its memory allocated."""
        self._profiled_backend = weakref.ref(backend)

    def _get_profile(self, progress: ProgressCallback | None) -> Profile:
        with self._calibration_lock:
            if (backend := self.backend) is not self._profiled_backend():
                self.backend, self._profile = backend, None
        return super()._get_profile(progress)
