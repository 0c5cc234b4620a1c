"""Selects each step's work from the pending calls, and applies its output. It never runs the model."""

import operator
import sys
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from torch import Tensor

from vabs_fast.engine.batch import BatchPlan
from vabs_fast.engine.prefix_cache import PrefixCache
from vabs_fast.engine.sampler import Draw
from vabs_fast.engine.sequence import EngineCall, PrefillOutput, TokenSequence
from vabs_fast.engine.step_loop import CallErrors
from vabs_fast.engine.vision_encoder import ViewEncoding
from vabs_fast.errors import InputError, ModelError

_MIN_CHUNK_TOKENS = 64
_SINGLE_CALLER_STEPS = 32  # The single-caller budget applies again after this many steps with one caller.


class StepBudget(NamedTuple):
    """The limits of one step on a device."""

    tokens: int  # prefill tokens with a single caller
    shared_tokens: int  # prefill tokens with concurrent callers
    batch_tokens: int  # Other calls' work is batched into a step up to this size.
    patches_per_token: int  # converts those limits to patches, for the vision encoder
    min_cost_tokens: int  # A pass is memory-bound below this many tokens, so it is charged at least this.
    keys: int  # the total context length of one pass
    draft_tokens: int = 0  # Speculative tokens fill a decoding step up to this size.
    max_prefill_tokens: int = sys.maxsize  # limits the decoder's chunks, but not the vision encoder's


class EncoderStep(NamedTuple):
    tiles: dict[ViewEncoding, int]
    owners: dict[ViewEncoding, EngineCall]


class DecoderStep(NamedTuple):
    plan: BatchPlan
    owners: dict[TokenSequence, EngineCall]


type Step = EncoderStep | DecoderStep


class StepOutput(NamedTuple):
    encoded_views: Sequence[ViewEncoding] = ()  # those whose last tile was in the step
    prefills: Sequence[tuple[TokenSequence, PrefillOutput]] = ()
    draws: Sequence[tuple[TokenSequence, list[Draw], Tensor]] = ()  # one for each row of its logits


class Scheduler:
    """Fair queueing: each step serves the call with the least virtual time.

    Every decoding sequence joins each decoder step, ahead of any prefill. Other calls' prefills only fill
    a small step, so a short request is never batched into a long pass.
    """

    def __init__(self, cache: PrefixCache, budget: StepBudget, patch_cost: float, max_length: int) -> None:
        """`patch_cost` is the vision encoder's cost per patch, relative to the decoder's per token."""
        self._cache, self._budget, self._patch_cost = cache, budget, patch_cost
        self._max_length = max_length
        self._calls: list[EngineCall] = []  # in order of arrival
        self._virtual_time = 0.0  # of the call that was scheduled last
        self._single_caller_steps = _SINGLE_CALLER_STEPS
        self._halving_count = 0  # of the budget, after running out of memory

    def add(self, call: EngineCall) -> None:
        """An idle caller has up to a few steps' credit, and the shorter its call the more it may use."""
        max_credit = 4 * self._budget.shared_tokens
        if not self._calls:  # Model time that no other caller was waiting for is not held against a thread.
            self._virtual_time += max_credit
        credit = max(self._budget.shared_tokens, max_credit - sum(map(len, call.waiting)))
        call.virtual_time = max(call.virtual_time, self._virtual_time - credit)
        self._calls.append(call)

    def schedule(self) -> Step | None:
        """Return the next step, or None if all calls are waiting for patch extraction."""
        self.release_finished()
        self._admit()
        self._single_caller_steps = 0 if len(self._calls) > 1 else self._single_caller_steps + 1
        calls = sorted(self._calls, key=lambda call: call.virtual_time)
        for first in calls:
            others = [c for c in calls if c is not first and not (c.is_isolated or first.is_isolated)]
            if step := self._schedule_encoder(first, others) or self._schedule_decoder(first, others):
                return step
        return None

    def postprocess(self, step: Step, output: StepOutput) -> CallErrors:
        """Apply `output` to the sequences of `step`, and return the errors of the calls that failed."""
        if isinstance(step, EncoderStep):
            for encoding in output.encoded_views:
                step.owners[encoding].view_count += 1
            for encoding, tile_count in step.tiles.items():
                step.owners[encoding].tile_count += tile_count
            return {}
        for chunk in step.plan.chunks:
            step.owners[chunk.sequence].token_count += chunk.end - chunk.start
        for sequence, prefill in output.prefills:
            step.owners[sequence].outputs[sequence] = prefill
            sequence.is_finished = True
        errors: CallErrors = {}
        for sequence, draws, logits in output.draws:
            try:
                step.owners[sequence].token_count -= self._append_tokens(sequence, draws, logits)
            except Exception as error:  # The rest of the batch is unaffected.
                errors[step.owners[sequence]] = error
            except BaseException:  # The sampler and the sequence may be inconsistent.
                step.owners[sequence].error = ModelError("generation was interrupted on another thread")
                raise
        return errors

    def _append_tokens(self, sequence: TokenSequence, draws: list[Draw], logits: Tensor) -> int:
        """Replace the sequence's draft by the sampled tokens. Return the number of rejected draft tokens."""
        assert sequence.sampler is not None
        draft = sequence.draft
        sequence.remove_draft(self._cache)
        tokens = sequence.sampler.verify_draft(draft, draws, logits)
        sequence.extend(tokens)
        sequence.is_decoding, sequence.is_finished = True, sequence.sampler.finished
        if len(sequence) > self._max_length and not sequence.is_finished:
            raise InputError(
                f"the prompt and its reply exceed the context length or cache capacity of {self._max_length} "
                "tokens: lower view_tokens, or raise cache_bytes"
            )
        return len(draft) - sum(takewhile(bool, map(operator.eq, draft, tokens[:-1])))

    def release_finished(self) -> None:
        """Unpin finished, failed and cancelled sequences. No step may be running."""
        for call in self._calls:
            for sequence in [s for s in call.running if call.is_done or s.is_finished]:
                sequence.unpin(self._cache)
                sequence.encodings = {}
                call.running.remove(sequence)
        self._calls = [call for call in self._calls if call.running or not call.is_done]
        if not self._calls:
            self._halving_count = 0

    def _admit(self) -> None:
        """Allocate slots for new tokens, and admit the waiting sequences that fit."""
        for call in self._calls:
            for sequence in list(call.running):
                while sequence.path and not sequence.pin(self._cache):
                    self._preempt_newest()
        for call in self._calls:
            # A call with many prompts leaves half of the cache for others.
            limit = self._cache.capacity // 2 if len(self._calls) > 1 else self._cache.capacity
            while call.waiting and (self._cache.pinned_count < limit or not call.running):
                if not call.waiting[0].pin(self._cache):
                    break
                call.running.append(call.waiting.popleft())
            if not call.running:  # Block later calls, or a long prompt could starve.
                return

    def _preempt_newest(self) -> None:
        """The oldest sequence is never preempted for another, so one of them always finishes."""
        call = next(call for call in reversed(self._calls) if call.running)
        call.running[-1].unpin(self._cache)
        call.waiting.appendleft(call.running.pop())

    @property
    def _chunk_tokens(self) -> int:
        tokens = (
            self._budget.tokens
            if self._single_caller_steps >= _SINGLE_CALLER_STEPS
            else self._budget.shared_tokens
        )
        return tokens >> self._halving_count

    def _schedule_encoder(self, first: EngineCall, others: list[EngineCall]) -> EncoderStep | None:
        """A call's views are all encoded before its prefill, so that both stages are batched."""
        step, patches, size = EncoderStep({}, {}), 0, None
        for call in (first, *others):
            tokens = (
                self._chunk_tokens if call is first else min(self._chunk_tokens, self._budget.batch_tokens)
            )
            for encoding in _iterate_pending_encodings(call):
                tiles, tile_size = encoding.tiles, encoding.key.layout.tile
                if tiles is None or encoding in step.tiles or size not in (None, tile_size):
                    continue
                max_tile_count = (tokens * self._budget.patches_per_token - patches) // tiles.shape[1]
                count = min(
                    encoding.pending_tile_count, max_tile_count if step.tiles else max(max_tile_count, 1)
                )
                if count <= 0:
                    break
                step.tiles[encoding], step.owners[encoding], size = count, call, tile_size
                patches += count * tiles.shape[1]
                self._charge(call, count * tiles.shape[1] * self._patch_cost, call is first)
            if not step.tiles:
                return None
        return step

    def _schedule_decoder(self, first: EngineCall, others: list[EngineCall]) -> DecoderStep | None:
        prefills = _get_ready_prefills(first)
        if not prefills and not any(sequence.is_decoding for sequence in first.running):
            return None
        step = DecoderStep(BatchPlan(self._cache), {})
        decodes = [(c, s) for c in (first, *others) for s in c.running if s.is_decoding]
        for _, sequence in decodes:
            self._add_draft(sequence, self._budget.draft_tokens // len(decodes) - 1)
        self._add_sequences(step, decodes, self._chunk_tokens)
        # The first call has its own budget, or other calls' decoding could starve it.
        first_prefills = [(first, sequence) for sequence in prefills]
        prefill_tokens = min(self._chunk_tokens, self._budget.max_prefill_tokens)
        self._add_sequences(
            step,
            first_prefills,
            max(prefill_tokens, step.plan.token_count + self._budget.min_cost_tokens),
            step.plan.key_count,
        )
        fill_tokens = self._budget.batch_tokens if prefills else self._budget.min_cost_tokens
        self._add_sequences(
            step,
            [(c, s) for c in others for s in _get_ready_prefills(c)],
            min(self._chunk_tokens, fill_tokens),
        )
        self._charge(first, max(0, self._budget.min_cost_tokens - step.plan.token_count), True)
        return step

    def _add_draft(self, sequence: TokenSequence, max_length: int) -> None:
        assert sequence.sampler is not None
        max_length = min(max_length, self._max_length - len(sequence))
        if not sequence.draft and (draft := sequence.sampler.propose_draft(sequence.ids, max_length)):
            sequence.add_draft(draft, self._cache)

    def _add_sequences(
        self,
        step: DecoderStep,
        sequences: list[tuple[EngineCall, TokenSequence]],
        tokens: int,
        exempt_keys: int = 0,
    ) -> None:
        plan = step.plan
        for call, sequence in sequences:
            keys = plan.key_count - exempt_keys
            if plan.token_count >= tokens or (keys and keys + len(sequence) > self._budget.keys):
                return
            step.owners[sequence] = call
            self._charge(call, plan.add(sequence, tokens - plan.token_count), False)

    def _charge(self, call: EngineCall, cost: float, is_first: bool) -> None:
        call.virtual_time += cost
        if is_first:
            self._virtual_time = max(self._virtual_time, call.virtual_time)

    def halve_budget(self) -> bool:
        """Halve the step size until the engine is next idle. Return False if it is at its minimum."""
        if self._chunk_tokens < 2 * _MIN_CHUNK_TOKENS:
            return False
        self._halving_count += 1
        return True

    def restart(self) -> None:
        """Reset the cache, and return every unfinished sequence to its waiting queue."""
        self._cache.reset()
        for call in self._calls:
            for sequence in (*call.running, *call.waiting):
                sequence.clear_slots()
            call.waiting.extendleft(s for s in reversed(call.running) if not s.is_finished)
            call.running.clear()


def _iterate_pending_encodings(call: EngineCall) -> Iterator[ViewEncoding]:
    prefills = (sequence for sequence in call.running if not sequence.is_decoding)
    return (
        encoding
        for sequence in prefills
        for encoding in sequence.encodings.values()
        if encoding.features is None
    )


def _get_ready_prefills(call: EngineCall) -> list[TokenSequence]:
    """Return the sequences to prefill, or [] while any of them waits for the vision encoder."""
    if any(_iterate_pending_encodings(call)):
        return []
    return [sequence for sequence in call.running if not sequence.is_decoding]
