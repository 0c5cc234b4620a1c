"""Runs any architecture's own modules on our linear and attention kernels, with a feature cache."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vabs_fast.integrations.transformers.memo import OutputCache
from vabs_fast.models.adapters import list_adapted_modules
from vabs_fast.models.weights import Weights, has_plain_weight
from vabs_fast.ops.attention import Segments
from vabs_fast.ops.linear import Linear
from vabs_fast.ops.precision import Precision

_MIN_QUERY_COUNT = 16  # Below this, transposing the keys costs more than the kernel saves.
_MAX_HEAD_DIM = 256


class GenericExecutor:
    def __init__(self, model: Any, precision: Precision, cache_bytes: int) -> None:
        self._precision = precision
        # An adapter can be switched without any change to the weights, which would leave features stale.
        self._features = OutputCache(0 if list_adapted_modules(model) else cache_bytes)
        self._layers: dict[int, tuple[nn.Linear, Linear]] = {}  # by the id of the weight
        if precision.linear is Linear:
            return
        weights = Weights(precision, disposable=False)
        vision_modules = set() if (encoder := model.get_encoder("image")) is model else set(encoder.modules())
        for module in model.modules():
            if isinstance(module, nn.Linear) and has_plain_weight(module):
                builder = weights.select_vision_precision() if module in vision_modules else weights
                self._layers[id(module.weight)] = module, builder.build_linear(module)

    def clear_cache(self) -> None:
        self._features.clear()

    def intercept_ops(self, inputs: dict[str, Any]) -> AbstractContextManager[Any]:
        # Interception costs a few microseconds for each op, so it is skipped where it would replace none.
        is_decoding = getattr(inputs.get("input_ids"), "shape", ())[1:] == (1,)
        has_kernels = self._layers or (self._precision.attention_path != "torch" and not is_decoding)
        return _KernelMode(self._layers, self._precision) if has_kernels else nullcontext()

    def encode_images(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def encode() -> Any:
            with self.intercept_ops({}):  # `generate` calls this before `forward`.
                return stock(*args, **kwargs)

        # `generate` and `forward` pass the same inputs in different ways.
        arguments = inspect.signature(stock).bind(*args, **kwargs).arguments
        arguments |= arguments.pop("kwargs", {})
        inputs = {
            name: value for name, value in arguments.items() if value is not None and name != "use_cache"
        }
        return self._features.get_or_compute(inputs, encode)

    def run_decoder(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return stock(*args, **kwargs)

    compute_logits = run_decoder


class _KernelMode(TorchFunctionMode):
    """Replaces two torch functions on the current thread, so the model's modules need no changes."""

    def __init__(self, layers: dict[int, tuple[nn.Linear, Linear]], precision: Precision) -> None:
        super().__init__()
        self._layers, self._precision = layers, precision

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, output = kwargs or {}, None
        if func is F.linear:
            output = self._run_linear(*args, **kwargs)
        elif func is F.scaled_dot_product_attention:
            output = self._run_attention(*args, **kwargs)
        return func(*args, **kwargs) if output is None else output

    def _run_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        module, layer = self._layers.get(id(weight), (None, None))
        if module is None or layer is None or bias is not module.bias or not input.numel():
            return None
        rows = input.reshape(-1, input.shape[-1]).to(self._precision.dtype)
        return layer(rows).to(weight.dtype).view(*input.shape[:-1], -1)

    def _run_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor | None:
        if attn_mask is not None or dropout_p or query.ndim != 4 or self._precision.attention_path == "torch":
            return None
        batch_size, _, length, dim = query.shape
        is_self_attention = key.shape == value.shape == (batch_size, key.shape[1], length, dim)
        if not is_self_attention or length < _MIN_QUERY_COUNT or dim % 8 or dim > _MAX_HEAD_DIM:
            return None
        q, k, v = (x.transpose(1, 2).flatten(0, 1).to(self._precision.dtype) for x in (query, key, value))
        if scale is not None and scale != dim**-0.5:
            q = q * (scale * dim**0.5)
        segments = Segments.equal(batch_size, length, q.device)._replace(causal=is_causal)
        attend = self._precision.attend if is_causal else self._precision.attend_in_tower
        with torch.autocast(q.device.type, enabled=False):
            return (
                attend(q, k, v, segments).to(value.dtype).unflatten(0, (batch_size, length)).transpose(1, 2)
            )
