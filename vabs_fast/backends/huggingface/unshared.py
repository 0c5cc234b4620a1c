"""Runs each prompt whole, for a model whose state cannot be shared. The base of `TransformersEngine`."""

import inspect
import math
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import BatchFeature
from transformers.models.gemma4.image_processing_gemma4 import get_aspect_ratio_preserving_size

from vabs_fast.backends.base import AttentionHead, Prompt, View
from vabs_fast.backends.huggingface.prompts import (
    Inputs,
    PromptProcessor,
    count_tiles,
    get_input_size,
    get_views,
)
from vabs_fast.engine.chat_template import get_end_token_ids, render_messages
from vabs_fast.engine.sampler import Sampler
from vabs_fast.errors import InputError
from vabs_fast.models.memory import translate_run_errors
from vabs_fast.utils.cancellation import check_interrupt
from vabs_fast.utils.profiling import Usage, time_stage


class UnsharedEngine:
    head: Tensor | None = None
    heads: Sequence[AttentionHead] = ()
    _PATH = "generic path with no sharing"

    def __init__(self, model: Any, processor: Any) -> None:
        self._model, self._prompts = model, PromptProcessor(processor)
        self._image_size = getattr(processor.image_processor, "size", None) or {}
        self._image_processor = processor.image_processor
        self._lock = threading.Lock()
        self.device, self.usage, self.tokenizer = model.device, Usage(model.device), processor.tokenizer
        self.description = f"{str(model.dtype).removeprefix('torch.')}, {self._PATH}"
        self.opening = render_messages(processor, ("user", [""]))
        self.end_token_ids: Collection[int] = get_end_token_ids(model, processor)
        self._max_positions = getattr(model.config.get_text_config(), "max_position_embeddings", math.inf)

    def clear(self) -> None:
        """Do nothing, since nothing is cached."""

    def get_resolution(self, view: View) -> tuple[int, int]:
        if self._image_size.get("height") and self._image_size.get("width"):
            return self._image_size["width"], self._image_size["height"]
        width, height = get_input_size(view)
        # Gemma 4's processor scales every image to one token count.
        if token_count := getattr(images := self._image_processor, "max_soft_tokens", None):
            pooling = images.pooling_kernel_size
            height, width = get_aspect_ratio_preserving_size(
                height, width, images.patch_size, token_count * pooling**2, pooling
            )
        return width, height

    def count_remaining_tokens(self, prompt: Prompt) -> float:
        return math.inf

    def prefill(self, prompts: Sequence[Prompt]) -> Tensor:
        return torch.cat([self._compute_last_logits(self._prepare_inputs(prompt), 1) for prompt in prompts])

    def prefill_continuations(
        self, prompts: Sequence[Prompt], continuations: Sequence[list[int]]
    ) -> Iterator[Tensor]:
        for prompt, token_ids in zip(prompts, continuations, strict=True):
            yield self._compute_last_logits(self._prepare_inputs(prompt, token_ids[:-1]), len(token_ids))

    def _compute_last_logits(self, inputs: Inputs, count: int) -> Tensor:
        supports_logits_to_keep = "logits_to_keep" in inspect.signature(self._model.forward).parameters
        options = {"logits_to_keep": count} if supports_logits_to_keep else {}
        with self._lock_model():
            return self._model(**self._move_to_device(inputs), **options).logits[0, -count:].clone()

    def prefill_with_attention(
        self, prompts: Sequence[Prompt], phrases: Sequence[str], heads: Sequence[AttentionHead]
    ) -> tuple[Tensor, list[Tensor]]:
        raise InputError("this model has no attention maps")

    def decode(self, prompts: Sequence[Prompt], samplers: Sequence[Sampler]) -> list[int]:
        prompt_token_counts = []
        for prompt, sampler in zip(prompts, samplers, strict=True):
            self._generate(inputs := self._prepare_inputs(prompt), sampler)
            self.usage.tokens += len(sampler.tokens) - 1
            prompt_token_counts.append(inputs["input_ids"].shape[1])
        return prompt_token_counts

    def _generate(self, inputs: Inputs, sampler: Sampler) -> None:
        """Only `model.generate` knows the model's state between steps, so `sampler` forces its tokens."""
        start = inputs["input_ids"].shape[1]
        sampler.limit_tokens(self._max_positions - start)
        sampler.set_prompt(inputs["input_ids"][0].tolist())

        def force_sampled_token(ids: Tensor, logits: Tensor) -> Tensor:
            generated_count = ids.shape[1] - start
            if not generated_count:
                decode_stage.enter_context(time_stage("decode"))
            if generated_count == len(sampler.tokens):
                self._lock.release()  # Other threads run between this reply's forward passes.
                try:
                    check_interrupt()
                    sampler.take(logits[0])
                finally:
                    with time_stage("waiting"):
                        self._lock.acquire()
            token = ids.new_tensor(sampler.tokens[generated_count])
            return torch.full_like(logits, -math.inf).index_fill(1, token, 0)

        with self._lock_model(), ExitStack() as decode_stage:
            self._model.generate(
                **self._move_to_device(inputs),
                max_new_tokens=1 << 16,
                do_sample=False,
                repetition_penalty=1.0,  # The checkpoint's own would be applied before the sampler's.
                logits_processor=[force_sampled_token],
                stopping_criteria=[lambda ids, *_, **__: ids.new_tensor([sampler.finished]).bool()],
            )

    def _prepare_inputs(self, prompt: Prompt, appended_ids: Sequence[int] = ()) -> Inputs:
        inputs = self._prompts.process_prompt(prompt)
        if appended_ids:
            ids = inputs["input_ids"]
            # Per-token inputs, such as masks, repeat their value for the prompt's last token.
            indices = torch.arange(ids.shape[1] + len(appended_ids)).clamp(max=ids.shape[1] - 1)
            inputs |= {
                n: x[:, indices] for n, x in inputs.items() if getattr(x, "shape", ())[:2] == ids.shape
            }
            inputs["input_ids"][0, ids.shape[1] :] = ids.new_tensor(appended_ids)
        self._check_length(inputs["input_ids"].shape[1])
        self.usage.views += len(get_views(prompt))
        self.usage.tiles += count_tiles(inputs, len(get_views(prompt)))
        self.usage.tokens += inputs["input_ids"].shape[1]
        return inputs

    def _move_to_device(self, inputs: Inputs) -> Inputs:
        return dict(BatchFeature(inputs).to(self.device, self._model.dtype))

    def _check_length(self, length: int) -> None:
        if length > self._max_positions:
            raise InputError(f"prompt length {length} exceeds max_position_embeddings={self._max_positions}")

    @contextmanager
    def _lock_model(self) -> Iterator[None]:
        """Hold the model's lock for one forward pass."""
        check_interrupt()
        with translate_run_errors(self.device), time_stage("waiting"), self._lock, time_stage("prefill"):
            yield
