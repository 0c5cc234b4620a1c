"""Replaces a native architecture's vision encoder, language model and head with the engine's."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast

from vabs_fast.engine.cuda_graph import CudaRecorder, GraphCache
from vabs_fast.integrations.transformers.decoder import CachingDecoder, Row
from vabs_fast.integrations.transformers.kv_cache import PooledLayer, read_rows
from vabs_fast.integrations.transformers.vision import ImageEncoder
from vabs_fast.models.base import Architecture
from vabs_fast.models.decoder import Decoder
from vabs_fast.models.loader import find_unquantized_architecture
from vabs_fast.models.modifications import matches_config
from vabs_fast.models.weights import Weights
from vabs_fast.ops.precision import Precision

_STOCK_ATTENTION = ("sdpa", "eager", "flex_attention", *(f"flash_attention_{n}" for n in (2, 3, 4)))
_MAX_INITIAL_SLOTS = 1 << 17
# Arguments that reach the language model without affecting it.
_IGNORED_ARGUMENTS = ("return_dict", "cache_position", "image_sizes", "num_items_in_batch", "token_type_ids")


def find_native_architecture(model: Any) -> type[Architecture] | None:
    """Return None if any module is not transformers' own or was edited, which the engine would ignore."""
    is_stock = all(
        getattr(type(module).forward, "__module__", "").startswith(("torch.", "transformers."))
        and getattr(getattr(module, "config", None), "_attn_implementation", None)
        in (None, *_STOCK_ATTENTION)
        for module in model.modules()
    )
    is_uniform = len({(parameter.device, parameter.dtype) for parameter in model.parameters()}) == 1
    architecture = find_unquantized_architecture(model) if is_stock and is_uniform else None
    return architecture if architecture and matches_config(model) else None


class NativeExecutor:
    def __init__(
        self,
        model: Any,
        processor: Any,
        architecture_class: type[Architecture],
        precision: Precision,
        cache_bytes: int,
    ) -> None:
        weights = Weights(precision, disposable=False)
        architecture = architecture_class(model, processor, weights.select_vision_precision())
        decoder = Decoder(model, weights, architecture.rope_axes)
        self._precision, self._dtype, self._head = precision, model.dtype, decoder.compute_logits
        self._config = model.get_decoder().config
        self._feature_layers, self._max_positions = architecture.feature_layers, decoder.max_positions
        self._cache_name = (
            "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        )

        state_bytes = self._config.hidden_size * precision.dtype.itemsize
        token_bytes = decoder.slot_bytes + (1 + architecture.feature_layers) * state_bytes
        capacity = min(max(1, cache_bytes // token_bytes), _MAX_INITIAL_SLOTS)
        supports_graphs = precision.device.type == "cuda" and precision.attention_path == "Triton"
        graphs = GraphCache(partial(CudaRecorder, precision.device) if supports_graphs else None)
        # A closure over `self` would be a reference cycle, which delays freeing the KV pool.
        self._lock_model = partial(_lock_model, threading.RLock(), precision.device)
        self._encoder = ImageEncoder(model, architecture, graphs, capacity)
        self._decoder = CachingDecoder(decoder, graphs, capacity, self._config.hidden_size, self._lock_model)

    def clear_cache(self) -> None:
        with self._lock_model():
            self._encoder.clear_cache()
            self._decoder.clear_cache()

    def intercept_ops(self, inputs: dict[str, Any]) -> AbstractContextManager[Any]:
        return nullcontext()

    def encode_images(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(stock).bind(*args, **kwargs).arguments
        with self._lock_model():
            output = self._encoder.encode(arguments)
        return stock(*args, **kwargs) if output is None else output

    def compute_logits(self, stock: Callable[..., Any], /, hidden_states: Tensor) -> Tensor:
        if not hidden_states.numel():
            return stock(hidden_states)
        logits = self._head(hidden_states.flatten(0, -2).to(self._precision.dtype))
        return logits.to(self._dtype).unflatten(0, hidden_states.shape[:-1])

    def run_decoder(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        options = {name: value for name, value in kwargs.items() if name not in _IGNORED_ARGUMENTS}
        output = None if args else self._try_decoder(options.pop(self._cache_name, None), **options)
        return stock(*args, **kwargs) if output is None else output

    def _try_decoder(
        self,
        past: Any,
        /,
        inputs_embeds: Tensor | None = None,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        use_cache: bool | None = None,
        visual_pos_masks: Tensor | None = None,
        deepstack_visual_embeds: list[Tensor] | None = None,
        **other_arguments: Any,
    ) -> BaseModelOutputWithPast | None:
        """Return the language model's output, or None if only the stock code supports these arguments."""
        if any(value is not None and value is not False for value in other_arguments.values()):
            return None
        if inputs_embeds is None or inputs_embeds.ndim != 3 or not inputs_embeds.numel():
            return None
        batch_size, length, width = inputs_embeds.shape
        if (rows := read_rows(past, self._decoder, batch_size)) is None:
            return None
        mask = _read_mask(attention_mask, rows, length)
        positions = _read_positions(position_ids, batch_size, len(rows[0].mask), length)
        if mask is None or positions is None or positions.max() >= self._max_positions:
            return None
        if past is None and attention_mask is None and _is_packed(position_ids):
            return None

        with self._lock_model():
            shape = batch_size, length, self._feature_layers, width
            embeddings = torch.zeros(shape, dtype=self._precision.dtype, device=self._precision.device)
            embeddings[:, :, 0] = inputs_embeds
            if deepstack_visual_embeds is not None:
                embeddings[:, :, 1:][visual_pos_masks] = torch.stack(deepstack_visual_embeds, 1).to(
                    embeddings
                )
            states, rows = self._decoder.extend(rows, embeddings, positions, mask)
        if past is None and (self._config.use_cache if use_cache is None else use_cache):
            past = DynamicCache()
        if past is not None:
            layer_indices = range(self._decoder.layer_count)
            past.layers[:] = [PooledLayer(self._decoder, index, rows, self._dtype) for index in layer_indices]
        fields: dict[str, Any] = {"last_hidden_state": states.to(self._dtype), self._cache_name: past}
        return BaseModelOutputWithPast(**fields)


@contextmanager
def _lock_model(lock: AbstractContextManager[Any], device: torch.device) -> Iterator[None]:
    """Cached tensors outlive the call, so they must not depend on its inference mode or its autocast."""
    with lock, torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def _read_mask(attention_mask: Any, rows: list[Row], length: int) -> np.ndarray | None:
    """Return the new tokens' (batch, length) mask, or None unless it extends the masks of `rows`."""
    past_mask = np.stack([row.mask for row in rows])
    shape = len(rows), past_mask.shape[1] + length
    if attention_mask is None:
        mask = np.ones(shape, bool)
    elif isinstance(attention_mask, Tensor) and attention_mask.shape == shape:
        mask = attention_mask.bool().cpu().numpy()
    else:
        return None
    return mask[:, -length:] if np.array_equal(mask[:, :-length], past_mask) else None


def _read_positions(
    position_ids: Tensor | None, batch_size: int, past_length: int, length: int
) -> np.ndarray | None:
    """Return (batch, length, 3) positions from 1D or M-RoPE `position_ids`, or None for another shape."""
    if position_ids is not None and position_ids.is_floating_point():
        return None
    positions = np.arange(length)[None] + past_length if position_ids is None else position_ids.cpu().numpy()
    if positions.ndim == 3:
        positions = positions[-3:]  # A fourth axis, which comes first, has the 1D positions.
    try:
        return np.broadcast_to(positions.astype(np.int64), (3, batch_size, length)).transpose(1, 2, 0)
    except ValueError:
        return None


def _is_packed(position_ids: Tensor | None) -> bool:
    """Without a mask or a cache, transformers starts a new sequence wherever the 1D positions jump."""
    if position_ids is None or (position_ids.ndim == 3 and len(position_ids) != 4):
        return False
    return bool(((position_ids[0] if position_ids.ndim == 3 else position_ids).diff() != 1).any())
