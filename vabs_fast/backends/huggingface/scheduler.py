"""Fair queueing and continuous batching of a transformers model's forward passes, for `StepLoop`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from vabs_fast.backends.huggingface.cache_batching import count_cache_bytes
from vabs_fast.backends.huggingface.runner import ModelState, TransformersRunner
from vabs_fast.engine.sampler import Draw, Sampler, draw_tokens
from vabs_fast.engine.scheduler import StepBudget
from vabs_fast.engine.step_loop import Call, CallErrors
from vabs_fast.errors import ModelError
from vabs_fast.utils.profiling import time_stage

MAX_BATCH_ROWS = 32


@dataclass(eq=False)
class Job:
    """A forward pass of `rows` after `state`. With a sampler, it is repeated until the reply is finished."""

    state: ModelState
    rows: list[list[int]]
    sampler: Sampler | None = None
    run_alone: Callable[[], Any] | None = None  # replaces the pass, if it has images or hooks
    result: Any = None  # the logits of each row's last token, or the result of `run_alone`

    @property
    def width(self) -> int:
        return max(map(len, self.rows))


@dataclass(eq=False)
class TransformersCall(Call):
    jobs: list[Job]  # those that are unfinished
    token_count: int = 0

    @property
    def has_work(self) -> bool:
        return bool(self.jobs)


class TransformersStep(NamedTuple):
    owners: dict[Job, TransformersCall]


class JobOutput(NamedTuple):
    result: Any
    state: ModelState = ModelState()  # after the pass, if the job has a sampler
    draw: Draw | None = None


class JobRunner:
    def __init__(self, runner: TransformersRunner, free_memory: Callable[[], None]) -> None:
        self._runner, self.device, self.free_memory = runner, runner.device, free_memory

    def run(self, step: TransformersStep) -> list[JobOutput]:
        jobs = list(step.owners)
        samplers = [job.sampler for job in jobs if job.sampler]
        with time_stage("decode" if any(sampler.tokens for sampler in samplers) else "prefill"):
            if jobs[0].run_alone:
                return [JobOutput(jobs[0].run_alone())]
            logits, states = self._extend(jobs)
            if samplers:
                return list(map(JobOutput, logits, states, draw_tokens(samplers, logits)))
            return [JobOutput(job_logits) for job_logits in logits.split([len(job.rows) for job in jobs])]

    def _extend(self, jobs: list[Job]) -> tuple[Tensor, list[ModelState]]:
        if len(jobs) == 1:
            logits, state = self._runner.extend(jobs[0].state, jobs[0].rows)
            return logits, [state]
        states = [job.state for job in jobs for _ in job.rows]
        return self._runner.extend_each(states, [row for job in jobs for row in job.rows])


class JobScheduler:
    """Each step serves the call with the least virtual time. Compatible jobs of any call join its pass."""

    def __init__(
        self,
        runner: TransformersRunner,
        budget: StepBudget,
        batch_bytes: int,
        check_length: Callable[[int], None],
    ) -> None:
        self._runner, self._budget, self._batch_bytes = runner, budget, batch_bytes
        self._check_length = check_length
        self._calls: list[TransformersCall] = []
        self._virtual_time = 0.0  # of the call that was scheduled last
        self._max_row_count = MAX_BATCH_ROWS
        self._step = TransformersStep({})  # the step in progress

    def add(self, call: TransformersCall) -> None:
        call.virtual_time = max(call.virtual_time, self._virtual_time - self._budget.shared_tokens)
        self._calls.append(call)

    def schedule(self) -> TransformersStep:
        calls = sorted((call for call in self._calls if not call.is_done), key=lambda call: call.virtual_time)
        first = calls[0]
        # Replies are batched only at equal widths, so one with more new tokens runs first.
        first_job = max(first.jobs, key=lambda job: job.width)
        owners = {first_job: first}
        candidates = {
            job: call
            for call in calls
            if call is first or not (call.is_isolated or first.is_isolated)
            for job in call.jobs
            if job is not first_job and self._can_batch(first_job, job)
        }
        if candidates:
            row_count, width = len(first_job.rows), first_job.width
            row_bytes = count_cache_bytes(first_job.state.cache)
            for job, call in candidates.items():
                row_count, width = row_count + len(job.rows), max(width, job.width)
                row_bytes = max(row_bytes, count_cache_bytes(job.state.cache))
                is_too_large = (
                    row_count > self._max_row_count or row_count * width > self._budget.batch_tokens
                )
                if is_too_large or 2 * row_count * row_bytes > self._batch_bytes:  # A pass copies its cache.
                    break
                owners[job] = call
        for job, call in owners.items():
            call.virtual_time += sum(map(len, job.rows))
        first.virtual_time += self._budget.min_cost_tokens
        self._virtual_time = max(self._virtual_time, first.virtual_time)
        self._step = TransformersStep(owners)
        return self._step

    def _can_batch(self, first: Job, other: Job) -> bool:
        if any(job.run_alone or not self._runner.can_merge(job.state) for job in (first, other)):
            return False
        if first.sampler and other.sampler:  # Right padding would enter the states that they continue from.
            return first.width == other.width
        return not (first.sampler or other.sampler)

    def postprocess(self, step: TransformersStep, outputs: list[JobOutput]) -> CallErrors:
        errors: CallErrors = {}
        for (job, call), output in zip(step.owners.items(), outputs, strict=True):
            call.token_count += sum(map(len, job.rows))
            if not job.sampler:
                job.result = output.result
            else:
                assert output.draw is not None
                try:
                    job.state, job.rows = output.state, [job.sampler.accept(output.draw, output.result)]
                    if not job.sampler.finished:
                        self._check_length(job.state.length + job.width)
                        continue
                except Exception as error:  # The rest of the batch is unaffected.
                    errors[call] = error
                    continue
            job.state = ModelState()  # Free the cache.
            call.jobs.remove(job)
        return errors

    def release_finished(self) -> None:
        self._step = TransformersStep({})
        self._calls = [call for call in self._calls if not call.is_done]
        if not self._calls:
            self._max_row_count = MAX_BATCH_ROWS

    def halve_budget(self) -> bool:
        """Return False if the step had one job. Its cache may have changed, so it cannot be retried."""
        if len(self._step.owners) == 1:
            return False
        self._max_row_count = sum(len(job.rows) for job in self._step.owners) // 2
        return True

    def restart(self) -> None:
        """Fail the calls of an interrupted step, whose caches and samplers may be inconsistent."""
        for call in self._step.owners.values():
            call.error = ModelError("the forward pass was interrupted on another thread")
