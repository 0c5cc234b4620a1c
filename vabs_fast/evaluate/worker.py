"""A model that answers jobs. It never sees a label."""

import hashlib
import math
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from glob import glob
from typing import Any, NamedTuple, Protocol

import torch

from vabs_fast.config import Config
from vabs_fast.errors import InputError, ModelError, VabsError
from vabs_fast.evaluate.item import WorkerJob
from vabs_fast.media import read_media
from vabs_fast.parsing.question import parse_question
from vabs_fast.pipelines import agent
from vabs_fast.puzzles.maps.task import Navigation
from vabs_fast.reasoner import Reasoner, load
from vabs_fast.request import MODES, SOLVING_MODES, Request, RequestContext, check_mode, resolve_mode
from vabs_fast.result import Result
from vabs_fast.scoring.calibration.policy import load_policy
from vabs_fast.search.node import Node
from vabs_fast.utils.cancellation import ProgressCallback, run_in_threads
from vabs_fast.utils.profiling import Profiler

type Outcome = dict[str, Any]

_MIN_ENDPOINT_CONCURRENCY = 8  # One question's search sends several requests at once.


@dataclass(frozen=True)
class Method:
    """The model to load, and how to ask it."""

    model: str | None = None
    device: str | None = None
    dtype: str | None = None
    cache_bytes: int | None = None
    mode: str = "auto"
    config: Config = field(default_factory=Config)
    solves: bool = False  # whether the items are puzzles
    base_url: str | None = None
    extra_body: dict[str, Any] | None = None
    kv_dtype: str | None = None
    schema: dict[str, Any] | None = None  # a JSON Schema that every answer must fit
    timeout: float | None = None  # in seconds, for each question
    # With a number, so many jobs run at once and share the caches. With none, each runs alone from cold.
    concurrency: int | None = None
    effort: str = "medium"
    latency_budget: float | None = None  # in seconds, for each question

    def __post_init__(self) -> None:
        check_mode(self.mode, SOLVING_MODES if self.solves else MODES)
        if self.effort != Method.effort or self.latency_budget is not None:
            if self.solves or resolve_mode(self.mode, self.config) != "auto":
                raise InputError("effort and latency_budget apply only to questions in the auto mode")
            # This validates both values before a model loads.
            Request.parse("Why?", effort=self.effort, latency_budget=self.latency_budget)

    def load_reasoner(self) -> Reasoner:
        return load(
            self.model,
            device=self.device,
            dtype=self.dtype,
            kv_dtype=self.kv_dtype,
            cache_bytes=self.cache_bytes,
            base_url=self.base_url,
            concurrency=max(_MIN_ENDPOINT_CONCURRENCY, self.concurrency or 1),
            extra_body=self.extra_body,
        )


class MethodIdentity(NamedTuple):
    """What a method turns into on this machine."""

    model: str
    policy: str | None  # which calibration `auto` works with
    weights: str | None  # tells new weights in a directory from old


class Pool(Protocol):
    def describe(self) -> MethodIdentity: ...

    def run[T](self, jobs: Iterable[tuple[T, WorkerJob]]) -> Iterator[tuple[T, Outcome]]:
        """Each job's outcome with its tag, as it finishes."""


class Worker:
    def __init__(
        self,
        method: Method,
        progress: ProgressCallback | None = None,
        reasoner: Reasoner | None = None,
        streams: bool = False,
    ) -> None:
        """`reasoner` defaults to a newly loaded one. With `streams`, `first_token_seconds` is measured."""
        self._method, self._streams = method, streams
        self._reasoner = reasoner or method.load_reasoner()
        self._config = method.config
        self._profile = (
            None if method.solves else self._reasoner.prepare(method.mode, method.config, progress)
        )

    def describe(self) -> MethodIdentity:
        fitted = load_policy(self._reasoner.backend) if self._profile else None
        policy = f"profile {self._profile.compute_digest(fitted)}" if self._profile else None
        weights = _hash_weights(self._method.model) if self._method.model else None
        return MethodIdentity(self._reasoner.backend.describe(), policy, weights)

    def run[T](self, jobs: Iterable[tuple[T, WorkerJob]]) -> Iterator[tuple[T, Outcome]]:
        if self._method.concurrency:  # While one thread decodes its image, the others keep the model busy.
            return run_in_threads(self.solve, jobs, self._method.concurrency)
        return ((tag, self.solve(job)) for tag, job in jobs)

    def solve(self, job: WorkerJob) -> Outcome:
        if not self._method.concurrency:  # A measurement must not depend on what this worker did before.
            self._reasoner.clear_cache()
        try:
            if job.task and not (job.orders[0] and self._method.mode == "direct"):
                return self._solve_puzzle(job)
            return self._act(job) if self._method.mode == "agent" else self._answer(job)
        except torch.AcceleratorError as error:  # every later item would fail too, and count as wrong
            raise ModelError(
                f"the device failed ({build_failure(error)['error']}); run again to resume"
            ) from error
        except Exception as error:  # one item must not end a long run
            return build_failure(error)

    def _solve_puzzle(self, job: WorkerJob) -> Outcome:
        assert not isinstance(job.image, list)
        result = self._reasoner.solve(job.task, job.image, mode=self._method.mode, config=self._config)
        answer = result.solution
        if options := job.orders[0]:
            assert isinstance(result.searched, Navigation)
            answer = result.searched.select_route(options)
        return {"answers": [answer], "image_size": result.image_size, "stats": asdict(result.stats)}

    def _act(self, job: WorkerJob) -> Outcome:
        """Runs an episode for each order of the options, as one batch."""
        backend, config = self._reasoner.backend, self._config
        questions = [parse_question(job.question, options) for options in job.orders]
        with Profiler(backend.usage, timeout=self._method.timeout) as profiler:
            media = read_media(job.image)
            episodes = self._reasoner.episodes(media, questions, config, profiler.report_progress)
            build_request = partial(
                RequestContext, config=config, mode="agent", media=media, backend=backend, profiler=profiler
            )
            results = [agent.build_result(build_request(question=each.question), each) for each in episodes]
        transcripts = [
            {
                "turns": [turn.text for turn in episode.turns],
                "calls": episode.calls,
                "well_formed": episode.well_formed,
                "box_scale": episode.box_scale,
            }
            for episode in episodes
        ]
        # The episodes share one profiler, so the last reading of it covers them all.
        return self._build_outcome(results) | {"episodes": transcripts, "stats": asdict(results[-1].stats)}

    def _answer(self, job: WorkerJob) -> Outcome:
        start_time, text_times = time.perf_counter(), []
        ask = partial(
            self._reasoner.ask,
            job.image,
            job.question,
            context=job.context,
            mode=self._method.mode,
            config=self._method.config,
            schema=self._method.schema,
            timeout=self._method.timeout,
            effort=self._method.effort,
            latency_budget=self._method.latency_budget,
            on_text=(lambda _: text_times.append(time.perf_counter())) if self._streams else None,
        )
        # Later orders find the first one's views in the cache.
        results = [ask(options=options, targets=job.targets) for options in job.orders]
        # A choice is not streamed, so its first token is its whole answer.
        first_token_seconds = text_times[0] - start_time if text_times else results[0].stats.seconds
        return self._build_outcome(results) | {"first_token_seconds": first_token_seconds}

    def _build_outcome(self, results: Sequence[Result]) -> Outcome:
        """The plain values of one result for each order of the options."""
        first = results[0]
        return {
            "answers": [result.answer for result in results],
            "choices": [result.choice for result in results],
            "probabilities": [result.probabilities for result in results],
            "confidence": [result.confidence for result in results],
            "boxes": first.boxes,
            "missing": first.missing,
            "truncated": first.truncated,
            "stop_reason": first.stop_reason,
            "fields": {name: asdict(value) for name, value in first.fields.items()},
            "found_in": first.found_in,
            "image_size": first.image_size,
            # An observer that stops once it agrees with the thinker leaves no fair sample.
            "agreement": compute_agreement(first.trace)
            if first.mode == "search" and self._config.sure is None
            else None,
            "stats": asdict(first.stats),
        }


def _hash_weights(directory: str) -> str | None:
    """A digest of the directory's weights. It reads only samples, since they may be many gigabytes."""
    digest, files = hashlib.sha256(), sorted(glob("*.safetensors", root_dir=directory))
    for name in files:
        with open(os.path.join(directory, name), "rb") as file:
            size = file.seek(0, os.SEEK_END)
            for start in range(0, size, size // 1024 + 1):
                file.seek(start)
                digest.update(file.read(256))
    return digest.hexdigest()[:16] if files else None


def build_failure(error: Exception) -> Outcome:
    text = str(error) if isinstance(error, VabsError) else f"{type(error).__name__}: {error}"
    return {"error": text.strip().partition("\n")[0]}


def compute_agreement(trace: Sequence[Node]) -> float | None:
    """The paper's IAO measure: the cosine between siblings' priors and their observations, on average.

    Both are centred and the cosine is scaled to run from 0 to 1, so 0.5 means unrelated.
    """
    families = defaultdict(list)
    for node in trace:
        if node.observer_evidence is not None:
            families[node.target, node.path[:-1]].append((node.prior, node.observation))
    cosines = []
    for siblings in families.values():
        prior, seen = (
            [x - sum(column) / len(column) for x in column] for column in zip(*siblings, strict=True)
        )
        if length := math.hypot(*prior) * math.hypot(*seen):
            cosines.append(sum(a * b for a, b in zip(prior, seen, strict=True)) / length)
    return (1 + sum(cosines) / len(cosines)) / 2 if cosines else None
