"""A layer of transformers' `DynamicCache` whose keys and values stay in the engine's pool until read."""

from collections.abc import Sequence
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from vabs_fast.integrations.transformers.decoder import CachingDecoder, Row
from vabs_fast.utils.nested import map_tensors


def _define_tensor_property(name: str) -> Any:
    return property(
        lambda layer: getattr(layer.materialize(), name),
        lambda layer, value: setattr(layer.materialize(), name, value),
    )


class PooledLayer(DynamicLayer):
    """It records only its tokens. Any access to its tensors turns it into a plain `DynamicLayer`."""

    keys = _define_tensor_property("keys")
    values = _define_tensor_property("values")

    def __init__(self, decoder: CachingDecoder, index: int, rows: Sequence[Row], dtype: torch.dtype) -> None:
        self.decoder, self.index, self.rows, self.length = decoder, index, rows, len(rows[0].mask)
        self.is_initialized, self.dtype, self.device = True, dtype, decoder.device

    def get_seq_length(self) -> int:
        return self.length

    def get_rows(self) -> list[Row]:
        return [row.truncate(self.length) for row in self.rows]

    def materialize(self) -> DynamicLayer:
        layer: Any = DynamicLayer()
        if self.length:
            layer.update(*(x.to(self.dtype) for x in self.decoder.read_kv(self.get_rows(), self.index)))
        self.__dict__, self.__class__ = vars(layer), type(layer)
        return self

    def _select(self, method_name: str, *args: Any, **kwargs: Any) -> None:
        """Apply a stock method that selects rows or a prefix, by running it on a tensor of row indices."""
        if not self.length:
            return
        proxy: Any = DynamicLayer()
        indices = torch.arange(len(self.rows), dtype=torch.float32, device="cpu").view(-1, 1, 1, 1)
        proxy.update(*[indices.expand(-1, 1, self.length, 1)] * 2)
        args, kwargs = map_tensors(Tensor.cpu, (args, kwargs))
        getattr(proxy, method_name)(*args, **kwargs)
        self.length = proxy.get_seq_length()
        if self.length:
            self.rows = [self.rows[index] for index in proxy.keys[:, 0, 0, 0].long().tolist()]

    crop: Any = partialmethod(_select, "crop")
    reorder_cache: Any = partialmethod(_select, "reorder_cache")
    batch_repeat_interleave: Any = partialmethod(_select, "batch_repeat_interleave")
    batch_select_indices: Any = partialmethod(_select, "batch_select_indices")

    def reset(self) -> None:
        self.materialize().reset()

    def __deepcopy__(self, memo: dict[int, Any]) -> "PooledLayer":
        duplicate = object.__new__(PooledLayer)
        vars(duplicate).update(vars(self))  # Rows are immutable.
        return duplicate

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.materialize().__reduce_ex__(protocol)


def read_rows(cache: Any, decoder: CachingDecoder, batch_size: int) -> list[Row] | None:
    """Return the tokens that `cache` holds, or None if it holds anything that `decoder` cannot continue."""
    if cache is None:
        return [Row()] * batch_size
    if type(cache) is not DynamicCache or cache.offloading:
        return None
    layers: list[Any] = cache.layers
    if all(type(layer) in (DynamicLayer, PooledLayer) and not layer.get_seq_length() for layer in layers):
        return [Row()] * batch_size
    first = layers[0]
    is_consistent = len(layers) == decoder.layer_count and all(
        isinstance(layer, PooledLayer)
        and (layer.decoder, layer.index, layer.rows, layer.length)
        == (decoder, index, first.rows, first.length)
        for index, layer in enumerate(layers)
    )
    return first.get_rows() if is_consistent and len(first.rows) == batch_size else None
