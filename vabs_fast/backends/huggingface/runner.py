"""The forward passes of a transformers model: extending a prefix, and branching from one as a batch."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vabs_fast.backends.huggingface.cache_batching import can_merge_cache, merge_caches, select_cache_row
from vabs_fast.backends.huggingface.prompts import TOKEN_TYPES, Inputs
from vabs_fast.ops.dispatch import upload
from vabs_fast.utils.nested import list_tensors
from vabs_fast.utils.profiling import time_stage


class ModelState(NamedTuple):
    """The state needed to continue after some tokens. The default is the empty state."""

    cache: Any = None  # transformers' own: keys and values, sliding windows and recurrent states
    length: int = 0
    next_position: Tensor | int = 0  # (..., 1, 1) where positions have several axes, as in M-RoPE
    is_shared: bool = False  # A forward pass changes a cache in place, so it copies one that is shared.

    @property
    def nbytes(self) -> int:
        return 0 if self.cache is None else count_storage_bytes([vars(layer) for layer in self.cache.layers])


def count_storage_bytes(structure: Any) -> int:
    """Return the bytes of storage that the tensors in the nested `structure` keep alive."""
    storages = (tensor.untyped_storage() for tensor in list_tensors(structure))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


class TransformersRunner:
    """Hooks into `model`. It is not thread-safe."""

    def __init__(self, model: Any) -> None:
        self._model, self.device = model, model.device
        # These RoPE types scale every row of a batch by the position of its longest row.
        rope = str(getattr(model.config.get_text_config(), "rope_parameters", ""))
        self._has_static_rope = "longrope" not in rope and "dynamic" not in rope
        has_cache_argument = "cache" in inspect.signature(model.forward).parameters
        self._cache_name = "cache" if has_cache_argument else "past_key_values"
        self._output_indices: Sequence[Sequence[int]] = ()
        model.get_output_embeddings().register_forward_pre_hook(self._select_outputs)
        self._features: Any = None
        if hasattr(model.base_model, "get_image_features"):
            self._encode = model.base_model.get_image_features
            model.base_model.get_image_features = self._encode_once

    def prefill(self, state: ModelState, inputs: Inputs, features: Any) -> tuple[ModelState, Any]:
        """Return the state after a segment, and its views' features. Given `features`, skip the encoder."""
        ids = inputs.pop("input_ids")
        positions = self._model._prepare_position_ids_for_generation(ids, inputs) + state.next_position
        for name in inputs.keys() & TOKEN_TYPES:
            # The bidirectional image mask indexes token types from the start of the prompt.
            inputs[name] = F.pad(inputs[name], (state.length, 0))
        try:
            self._features = features
            _, next_state = self._forward(state, ids, positions, [[ids.shape[1] - 1]], **inputs)
            return next_state._replace(is_shared=True), self._features
        finally:
            self._features = None

    def extend(
        self, state: ModelState, rows: Sequence[Sequence[int]], output_count: int = 1, **inputs: Any
    ) -> tuple[Tensor, ModelState]:
        """Return the logits of each row's last `output_count` tokens, concatenated, and the batch's state.

        Short rows are right-padded, which cannot affect a causal or recurrent layer's earlier outputs. The
        state can be extended further only if all rows have the same length.
        """
        width, device = max(map(len, rows)), self._model.device
        ids = upload([[*row, *[row[-1]] * (width - len(row))] for row in rows], device)
        positions = torch.arange(width, device=device).expand_as(ids) + state.next_position
        output_indices = [list(range(len(row)))[-output_count:] for row in rows]
        return self._forward(state, ids, positions, output_indices, **inputs)

    def can_merge(self, state: ModelState) -> bool:
        return self._has_static_rope and can_merge_cache(state.cache)

    def extend_each(
        self, states: Sequence[ModelState], rows: Sequence[Sequence[int]]
    ) -> tuple[Tensor, list[ModelState]]:
        """Like `extend`, but each row has its own state, which must pass `can_merge` and is not modified."""
        length, width = max(state.length for state in states), max(map(len, rows))
        padding = upload([[length - state.length] for state in states], self.device)
        mask = torch.arange(length + width, device=self.device) >= padding
        # With M-RoPE, a prompt that has no image has positions of one axis.
        positions = torch.cat(torch.broadcast_tensors(*(state.next_position for state in states)), -2)
        merged = ModelState(merge_caches([state.cache for state in states], length), length, positions)
        logits, extended = self.extend(merged, rows, attention_mask=mask.long())
        lengths = [state.length + width for state in states]
        return logits, [
            ModelState(select_cache_row(extended.cache, row, row_length), row_length, position + width)
            for row, (row_length, position) in enumerate(zip(lengths, positions.split(1, -2), strict=True))
        ]

    def _forward(
        self,
        state: ModelState,
        ids: Tensor,
        positions: Tensor,
        output_indices: Sequence[Sequence[int]],
        **inputs: Any,
    ) -> tuple[Tensor, ModelState]:
        cache = state.cache
        if state.is_shared:
            cache = copy.deepcopy(cache)
            # This is how beam search repeats a row, so every kind of layer supports it.
            cache.reorder_cache(ids.new_zeros(len(ids)))
        self._output_indices, inputs[self._cache_name] = output_indices, cache
        output = self._model(input_ids=ids, position_ids=positions, use_cache=True, **inputs)
        next_state = ModelState(
            output[self._cache_name], state.length + ids.shape[1], positions[..., -1:] + 1
        )
        logits = output.logits
        if logits.shape[1] > len(
            output_indices[0]
        ):  # The model used its head's weight without calling the head.
            logits = self._select_outputs(None, (logits,))
        return logits.flatten(0, 1), next_state

    def _select_outputs(self, head: Any, arguments: tuple[Tensor]) -> Tensor:
        """Select each row's `_output_indices`. `logits_to_keep` would select the same columns in all."""
        (hidden,) = arguments
        rows = torch.arange(len(hidden), device=hidden.device)
        return hidden[rows[:, None], upload(self._output_indices, hidden.device)]

    @time_stage("vision_encoder")
    def _encode_once(self, *args: Any, **kwargs: Any) -> Any:
        if self._features is None:
            self._features = self._encode(*args, **kwargs)
        return copy.copy(self._features)
