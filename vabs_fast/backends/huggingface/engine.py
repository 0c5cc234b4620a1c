"""Prefills each view once, keeps the state, and runs the text that follows it as a batch of branches."""

import threading
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from cachetools import LRUCache
from PIL import Image
from torch import Tensor
from transformers import GenerationMixin

from vabs_fast.backends.base import AttentionHead, Prompt, View
from vabs_fast.backends.huggingface.attention import (
    AttentionRecorder,
    find_cells,
    has_token_grid,
    hook_attention,
    supports_attention_hook,
)
from vabs_fast.backends.huggingface.prompts import TOKEN_TYPES, PromptProcessor, Segment, count_tiles
from vabs_fast.backends.huggingface.runner import ModelState, TransformersRunner, count_storage_bytes
from vabs_fast.backends.huggingface.scheduler import (
    MAX_BATCH_ROWS,
    Job,
    JobRunner,
    JobScheduler,
    TransformersCall,
)
from vabs_fast.backends.huggingface.unshared import UnsharedEngine
from vabs_fast.engine.chat_template import find_phrase
from vabs_fast.engine.engine import get_step_budget
from vabs_fast.engine.sampler import Sampler
from vabs_fast.engine.step_loop import StepLoop
from vabs_fast.errors import InputError
from vabs_fast.models.memory import translate_run_errors
from vabs_fast.utils.cancellation import check_interrupt

_BATCH_TOKENS = 8192
_CPU_BYTES = 2 << 30


class Prefix(NamedTuple):
    """A prompt up to the end of a view."""

    state: ModelState = ModelState()
    carry: str | None = None  # see PromptProcessor.process
    cells: np.ndarray | None = None  # (rows, columns): the token that shows each part of that view
    token_ids: tuple[int, ...] = ()


class _Batch(NamedTuple):
    """Prompts that share a prefix."""

    prefix: Prefix
    indices: list[int]  # each prompt's index in the call
    rows: list[list[int]]  # each prompt's tokens after the prefix


class TransformersEngine(UnsharedEngine):
    _PATH = "generic path"

    def __init__(self, model: Any, processor: Any, by_view: bool, cache_bytes: int | None) -> None:
        """Hook into `model`. With `by_view`, a prompt's views are prefilled one at a time."""
        super().__init__(model, processor)
        self._runner, self._by_view = TransformersRunner(model), by_view
        self._image_token = getattr(model.config, "image_token_id", None)
        is_cuda = self.device.type == "cuda"
        self._batch_bytes = torch.cuda.mem_get_info(self.device)[0] // 3 if is_cuda else _CPU_BYTES
        # Prefixes and image features share one budget. Each entry is a value and its size.
        self._cache: LRUCache[Hashable, tuple[Any, int]] = LRUCache(
            cache_bytes or self._batch_bytes, getsizeof=lambda entry: entry[1]
        )
        self._cache_lock = threading.Lock()
        budget = get_step_budget(self.device)
        scheduler = JobScheduler(self._runner, budget, self._batch_bytes, self._check_length)
        self._loop = StepLoop(scheduler, JobRunner(self._runner, self.clear))
        if by_view and supports_attention_hook(model) and has_token_grid(self._prompts, self._image_token):
            self.heads = self._find_heads()

    @torch.inference_mode()
    def _find_heads(self) -> list[AttentionHead]:
        """Run one token and return the attention heads. Recurrent layers have none."""
        heads: list[AttentionHead] = []

        def record_heads(layer: int, q: Tensor, *_: Any) -> None:
            heads.extend((layer, head) for head in range(q.shape[1]))

        with self._lock_model(), hook_attention(self._model, record_heads):
            self._runner.extend(ModelState(), [[self.tokenizer.eos_token_id]])
        return heads

    def clear(self) -> None:
        with self._cache_lock:
            self._cache.clear()

    def prefill(self, prompts: Sequence[Prompt]) -> Tensor:
        logits: dict[int, Tensor] = {}
        for batch in self._iterate_batches(prompts):
            batch_logits = self._extend(batch.prefix.state, batch.rows)
            logits.update(zip(batch.indices, batch_logits, strict=True))
        return torch.stack([logits[index] for index in range(len(prompts))])

    def prefill_with_attention(
        self, prompts: Sequence[Prompt], phrases: Sequence[str], heads: Sequence[AttentionHead]
    ) -> tuple[Tensor, list[Tensor]]:
        logits: dict[int, Tensor] = {}
        maps: dict[int, Tensor] = {}
        for batch in self._iterate_batches(prompts):
            if not self.heads or batch.prefix.cells is None:
                raise InputError("this model has no attention map for that prompt")
            tokens = [
                find_phrase(self.tokenizer, phrases[index], row) or [len(row) - 1]
                for index, row in zip(batch.indices, batch.rows, strict=True)
            ]
            recorder = AttentionRecorder(heads, tokens, batch.prefix.state.length)
            batch_logits = self._extend(batch.prefix.state, batch.rows, recorder)
            logits.update(zip(batch.indices, batch_logits, strict=True))
            maps.update(zip(batch.indices, recorder.get_maps(batch.prefix.cells), strict=True))
        order = range(len(prompts))
        return torch.stack([logits[index] for index in order]), [maps[index] for index in order]

    def prefill_continuations(
        self, prompts: Sequence[Prompt], continuations: Sequence[list[int]]
    ) -> Iterator[Tensor]:
        for prompt, token_ids in zip(prompts, continuations, strict=True):
            (batch,) = self._iterate_batches([prompt])
            yield self._extend(batch.prefix.state, [batch.rows[0] + token_ids[:-1]], None, len(token_ids))

    def decode(self, prompts: Sequence[Prompt], samplers: Sequence[Sampler]) -> list[int]:
        """Decode replies together, in groups whose prefixes fit in memory."""
        prompt_token_counts = [0] * len(prompts)
        jobs: list[Job] = []
        group_bytes = 0
        for batch in self._iterate_batches(prompts):
            for index, tokens in zip(batch.indices, batch.rows, strict=True):
                prompt_token_counts[index] = batch.prefix.state.length + len(tokens)
                samplers[index].limit_tokens(self._max_positions - prompt_token_counts[index])
                samplers[index].set_prompt([*batch.prefix.token_ids, *tokens])
                jobs.append(Job(batch.prefix.state, [tokens], samplers[index]))
                group_bytes += batch.prefix.state.nbytes
                if len(jobs) == MAX_BATCH_ROWS or 2 * group_bytes > self._batch_bytes:
                    self._run_jobs(jobs)
                    jobs, group_bytes = [], 0
        self._run_jobs(jobs)
        return prompt_token_counts

    def _iterate_batches(self, prompts: Sequence[Prompt]) -> Iterator[_Batch]:
        """Prefill each prefix lazily, so that a call need not fit in the cache."""
        groups: dict[tuple[Segment, ...], list[tuple[int, str]]] = defaultdict(list)
        for index, prompt in enumerate(prompts):
            segments, rest = self._prompts.split(prompt, self._by_view)
            groups[tuple(segments)].append((index, rest))
        for shared, members in groups.items():
            prefix = self._get_prefix(shared)
            indices = [index for index, _ in members]
            rows = [self._prompts.tokenize(rest, prefix.carry) for _, rest in members]
            max_copy_count = self._batch_bytes // max(
                1, prefix.state.nbytes
            )  # Each row has a copy of the prefix.
            size = max(1, min(MAX_BATCH_ROWS, _BATCH_TOKENS // max(map(len, rows)), max_copy_count))
            for start in range(0, len(rows), size):
                yield _Batch(prefix, indices[start : start + size], rows[start : start + size])

    def _get_prefix(self, segments: Sequence[Segment]) -> Prefix:
        """Prefill `segments`, starting from their longest cached prefix."""
        keys = tuple((segment.text, segment.view_keys) for segment in segments)
        prefix, cached_count = Prefix(), 0
        for count in range(len(keys), 0, -1):
            if (cached := self._get_cached(keys[:count])) is not None:
                prefix, cached_count = cached, count
                break
        for count, segment in enumerate(segments[cached_count:], cached_count + 1):
            prefix = self._prefill_segment(prefix, segment)
            # Each state holds all the keys before it, so keeping every one would take quadratic memory.
            if count in (1, len(segments)):
                self._put_cached(keys[:count], prefix, prefix.state.nbytes)
        return prefix

    def _prefill_segment(self, prefix: Prefix, segment: Segment) -> Prefix:
        inputs, carry = self._prompts.process(segment, prefix.carry)
        cells = find_cells(inputs, self._image_token)
        cached = self._get_cached(segment.view_keys)
        job = Job(
            prefix.state,
            inputs["input_ids"].tolist(),
            run_alone=lambda: self._runner.prefill(prefix.state, self._move_to_device(inputs), cached),
        )
        self._run_jobs([job])
        state, features = job.result
        if cached is None:
            self.usage.views += len(segment.views)
            self.usage.tiles += count_tiles(inputs, len(segment.views))
            if features is not None:
                self._put_cached(segment.view_keys, features, count_storage_bytes(features))
        cells = None if cells is None else cells + prefix.state.length
        return Prefix(state, carry, cells, (*prefix.token_ids, *job.rows[0]))

    def _extend(
        self,
        state: ModelState,
        rows: list[list[int]],
        recorder: AttentionRecorder | None = None,
        output_count: int = 1,
    ) -> Tensor:
        """Return the logits of each row's last `output_count` tokens."""

        def run_alone() -> Tensor:
            with hook_attention(self._model, recorder) if recorder else nullcontext():
                return self._runner.extend(state, rows, output_count)[0]

        job = Job(state, rows, run_alone=run_alone if recorder or output_count > 1 else None)
        self._run_jobs([job])
        return job.result

    def _run_jobs(self, jobs: list[Job]) -> None:
        for job in jobs:
            self._check_length(job.state.length + job.width)
        call, samplers = TransformersCall(list(jobs)), [job.sampler for job in jobs if job.sampler]

        def between_steps() -> None:
            check_interrupt()
            for sampler in samplers:
                sampler.report_text()

        try:
            with translate_run_errors(self.device):
                self._loop.run(call, between_steps)
        finally:
            self.usage.tokens += call.token_count

    def _get_cached(self, key: Hashable) -> Any:
        with self._cache_lock:
            return self._cache.get(key, (None, 0))[0]

    def _put_cached(self, key: Hashable, value: Any, nbytes: int) -> None:
        with self._cache_lock:
            if nbytes <= self._cache.maxsize:
                self._cache[key] = value, nbytes


def create_transformers_engine(model: Any, processor: Any, cache_bytes: int | None) -> UnsharedEngine:
    """Return the engine that shares the most work without changing the model's outputs."""
    prompts = PromptProcessor(processor)
    has_boundaries = prompts.image_end and processor.tokenizer.eos_token
    if has_boundaries and _has_only_cache_state(model):
        for by_view in (True, False) if _has_causal_images(model) else (False,):
            if _check_split_tokens(prompts, by_view):
                return TransformersEngine(model, processor, by_view, cache_bytes)
    return UnsharedEngine(model, processor)


def _has_only_cache_state(model: Any) -> bool:
    """A model with more state, such as a cross-attention mask, overrides the update between steps."""
    has_default_update = (
        type(model)._update_model_kwargs_for_generation is GenerationMixin._update_model_kwargs_for_generation
    )
    return has_default_update and not model.config.is_encoder_decoder and bool(model.get_output_embeddings())


def _has_causal_images(model: Any) -> bool:
    """Return whether no image attends to a later one. In Molmo, all images attend to each other."""
    return not model.config.model_type.startswith("molmo")


def _check_split_tokens(prompts: PromptProcessor, by_view: bool) -> bool:
    """Return whether a prompt with two views has the same tokens in segments as it has whole."""
    wide, tall = (View.of(Image.new("RGB", size)) for size in ((96, 64), (64, 96)))
    prompt = Prompt((wide, "\nA close-up: ", tall, "\nWhat is this?"))
    try:
        whole_inputs = prompts.process_prompt(prompt)
        segments, rest = prompts.split(prompt, by_view)
    except ValueError:  # The processor or its template takes only one image.
        return False
    # It is not known how to continue any other per-token input.
    shape, known = whole_inputs["input_ids"].shape, {"input_ids", "attention_mask", *TOKEN_TYPES}
    if any(getattr(whole_inputs[name], "shape", ())[:2] == shape for name in whole_inputs.keys() - known):
        return False
    ids, carry = [], None
    for segment in segments:
        inputs, carry = prompts.process(segment, carry)
        ids += inputs["input_ids"][0].tolist()
    return bool(rest) and ids + prompts.tokenize(rest, carry) == whole_inputs["input_ids"][0].tolist()
