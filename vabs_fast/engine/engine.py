"""The native engine: batches many prompts in one forward pass, sharing their common prefixes."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vabs_fast.backends.base import AttentionHead, Prompt, View
from vabs_fast.engine.chat_template import ChatTemplate, find_phrase, get_end_token_ids
from vabs_fast.engine.cuda_graph import CudaRecorder, GraphCache
from vabs_fast.engine.model_runner import ModelRunner
from vabs_fast.engine.prefix_cache import PrefixCache
from vabs_fast.engine.probes import Probe
from vabs_fast.engine.sampler import MAX_PATTERN_OVERRUN, Sampler
from vabs_fast.engine.scheduler import Scheduler, StepBudget
from vabs_fast.engine.sequence import EngineCall, Key, PrefillOutput, TokenSequence, count_tokens
from vabs_fast.engine.step_loop import StepLoop
from vabs_fast.engine.vision_encoder import ViewEncoding, ViewKey, VisionEncoder
from vabs_fast.errors import InputError
from vabs_fast.media import Picture
from vabs_fast.models.base import Architecture
from vabs_fast.models.decoder import Decoder
from vabs_fast.models.memory import raise_malloc_thresholds, translate_run_errors
from vabs_fast.models.weights import Weights
from vabs_fast.utils.cancellation import check_interrupt
from vabs_fast.utils.profiling import Usage, time_stage

# A CPU is fastest while a pass fits its caches. A GPU needs thousands of rows.
_CPU_BUDGET = StepBudget(
    tokens=1024,
    shared_tokens=256,
    batch_tokens=64,
    patches_per_token=1,
    min_cost_tokens=16,
    keys=1 << 15,
    draft_tokens=12,
)
_CPU_ROWS_PER_THREAD = 96
_GPU_BUDGET = StepBudget(
    tokens=8192, shared_tokens=2048, batch_tokens=2048, patches_per_token=4, min_cost_tokens=256, keys=1 << 20
)


def get_step_budget(device: torch.device) -> StepBudget:
    if device.type != "cpu":
        return _GPU_BUDGET
    # A new caller waits for the running step, so a chunk is the smallest that uses the threads efficiently.
    return _CPU_BUDGET._replace(max_prefill_tokens=_CPU_ROWS_PER_THREAD * max(2, torch.get_num_threads()))


class PrefixEngine:
    def __init__(
        self,
        model: Any,
        processor: Any,
        architecture: type[Architecture],
        weights: Weights,
        cache_bytes: int | None,
    ) -> None:
        precision = weights.precision
        self.device, self.description = precision.device, precision.description
        self.usage, self.tokenizer = Usage(self.device), processor.tokenizer
        self._chat = ChatTemplate(processor, model.config.image_token_id)
        self.opening = self._chat.opening
        self.end_token_ids: Collection[int] = get_end_token_ids(model, processor)

        self.architecture = architecture(model, processor, weights.select_vision_precision())
        decoder = Decoder(model, weights, self.architecture.rope_axes)
        self.head: Tensor | None = decoder.head
        self.heads: Sequence[AttentionHead] = decoder.heads
        self._max_positions = decoder.max_positions

        feature_bytes = self.architecture.feature_layers * self.head.shape[1] * precision.dtype.itemsize
        self.token_bytes = decoder.slot_bytes + feature_bytes
        capacity = (
            self._compute_default_capacity() if cache_bytes is None else cache_bytes // self.token_bytes
        )
        self.cache = PrefixCache(capacity)
        decoder.allocate(self.cache.scratch_slot + 1)

        supports_graphs = self.device.type == "cuda" and precision.attention_path == "Triton"
        graphs = GraphCache(partial(CudaRecorder, self.device) if supports_graphs else None)
        encoder = VisionEncoder(self.architecture, graphs, capacity)
        self.runner = ModelRunner(encoder, decoder, graphs)
        self._budget = get_step_budget(self.device)
        scheduler = Scheduler(
            self.cache, self._budget, _estimate_patch_cost(model), min(decoder.max_positions, capacity)
        )
        self._loop = StepLoop(scheduler, self.runner)
        raise_malloc_thresholds()

    @property
    def encoder(self) -> VisionEncoder:
        return self.runner.encoder

    def _compute_default_capacity(self) -> int:
        if self.device.type == "cuda":
            free, _ = torch.cuda.mem_get_info(self.device)
            unused = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
            # The token limit stops a small model from reserving most of a large GPU.
            return min(1 << 18, int(0.6 * (free + unused)) // self.token_bytes)
        return max(8192, self.architecture.native_budget + 2048)

    def clear(self) -> None:
        with self._loop.pause():
            self.cache.clear()
            self.encoder.clear()

    def get_resolution(self, view: View) -> tuple[int, int]:
        height, width = self.encoder.get_key(view).layout.size
        return width, height

    def count_remaining_tokens(self, prompt: Prompt) -> float:
        length = count_tokens(self._encode_prompt(prompt, {}))
        return min(self._max_positions, self.cache.capacity) - length - MAX_PATTERN_OVERRUN

    def prefill(self, prompts: Sequence[Prompt]) -> Tensor:
        pictures: dict[ViewKey, Picture] = {}
        sequences = [TokenSequence(self._encode_prompt(prompt, pictures)) for prompt in prompts]
        return torch.cat([output.hidden_states for output in self._run(sequences, pictures)])

    def prefill_with_attention(
        self, prompts: Sequence[Prompt], phrases: Sequence[str], heads: Sequence[AttentionHead]
    ) -> tuple[Tensor, list[Tensor]]:
        pictures: dict[ViewKey, Picture] = {}
        sequences = [TokenSequence(self._encode_prompt(prompt, pictures)) for prompt in prompts]
        for sequence, phrase in zip(sequences, phrases, strict=True):
            view, visual_rows = sequence.views[-1]
            view_start = visual_rows[0] - view.layout.visual_indices[0]
            text_ids = sequence.ids[view_start + len(view.layout.ids) :].tolist()
            offsets = [len(text_ids) - index for index in find_phrase(self.tokenizer, phrase, text_ids)]
            sequence.probe = Probe(heads, offsets or [1], view.layout.cells + view_start)
        outputs = self._run(sequences, pictures)
        maps = [output.attention_map for output in outputs if output.attention_map is not None]
        return torch.cat([output.hidden_states for output in outputs]), maps

    def prefill_continuations(
        self, prompts: Sequence[Prompt], continuations: Sequence[list[int]]
    ) -> Iterator[Tensor]:
        pictures: dict[ViewKey, Picture] = {}
        sequences = [
            TokenSequence(
                [*self._encode_prompt(prompt, pictures), *token_ids[:-1]], output_count=len(token_ids)
            )
            for prompt, token_ids in zip(prompts, continuations, strict=True)
        ]
        for output in self._run(sequences, pictures):
            yield self.runner.decoder.compute_logits(output.hidden_states)

    def decode(self, prompts: Sequence[Prompt], samplers: Sequence[Sampler]) -> list[int]:
        pictures: dict[ViewKey, Picture] = {}
        pairs = zip(prompts, samplers, strict=True)
        sequences = [
            TokenSequence(self._encode_prompt(prompt, pictures), sampler) for prompt, sampler in pairs
        ]
        prompt_token_counts = list(map(len, sequences))
        for sampler, sequence in zip(samplers, sequences, strict=True):
            sampler.set_prompt(sequence.ids)
        self._run(sequences, pictures)
        return prompt_token_counts

    @time_stage("preprocessing")
    def _encode_prompt(self, prompt: Prompt, pictures: dict[ViewKey, Picture]) -> list[Key]:
        """Return the prompt's prefix cache keys, and add each view's picture to `pictures`."""
        keys: list[Key] = []
        for atom in self._chat.encode(prompt):
            if isinstance(atom, View):
                keys.append(key := self.encoder.get_key(atom))
                pictures[key] = atom.picture
            else:
                keys.append(atom)
        return keys

    def _run(
        self, sequences: Sequence[TokenSequence], pictures: dict[ViewKey, Picture]
    ) -> list[PrefillOutput]:
        """Run `sequences` to completion, and return the outputs of those that have no sampler."""
        for sequence in sequences:
            self._check_length(len(sequence))
            sequence.encodings = {view.key: self.encoder.get_encoding(view.key) for view in sequence.views}
        pending = deque(dict.fromkeys(e for sequence in sequences for e in sequence.encodings.values()))
        samplers = [sequence.sampler for sequence in sequences if sequence.sampler]

        def between_steps() -> None:
            check_interrupt()
            self._prefetch_patches(pending, pictures)
            for sampler in samplers:
                sampler.report_text()

        call = EngineCall(deque(sequences))
        try:
            self._loop.run(call, between_steps)
        finally:
            self.usage.tokens += call.token_count
            self.usage.views += call.view_count
            self.usage.tiles += call.tile_count
        return [call.outputs[sequence] for sequence in sequences if not sequence.sampler]

    def _prefetch_patches(self, pending: deque[ViewEncoding], pictures: dict[ViewKey, Picture]) -> None:
        """Extract about one step's tiles ahead, so that memory does not grow with the view count."""
        while pending and pending[0].features is not None:
            pending.popleft()
        if not pending or pending[0].tiles is not None:
            return
        prefetched, tokens = {}, 0
        for encoding in pending:
            if encoding.features is None and encoding.tiles is None:
                prefetched[encoding] = pictures[encoding.key]
                tokens += len(encoding.key.layout.visual_indices)
            if tokens >= self._budget.tokens:
                break
        with translate_run_errors(self.device):
            self.encoder.extract_patches(prefetched)

    def _check_length(self, length: int) -> None:
        if length > self._max_positions:
            raise InputError(f"prompt length {length} exceeds max_position_embeddings={self._max_positions}")
        if length > self.cache.capacity:
            raise InputError(
                f"prompt length {length} exceeds the cache capacity of {self.cache.capacity} tokens: "
                f"load with cache_bytes={length * self.token_bytes} or more, or lower view_tokens"
            )


def _estimate_patch_cost(model: Any) -> float:
    """Estimate the vision encoder's cost per patch, relative to the decoder's per token."""

    def estimate_cost(config: Any) -> int:
        return config.hidden_size**2 * (getattr(config, "depth", None) or config.num_hidden_layers)

    return estimate_cost(model.config.vision_config) / estimate_cost(model.config.text_config)
