"""Drop-in acceleration of a transformers model and its processor."""

from typing import Any

import torch
from transformers import PreTrainedModel

from vabs_fast.errors import InputError
from vabs_fast.integrations.transformers.accelerator import Accelerator, find_accelerator, unpatch_model
from vabs_fast.integrations.transformers.processor import (
    clear_processor_cache,
    patch_image_processor,
    unpatch_image_processor,
)


def accelerate[Model, Processor](
    model: Model,
    processor: Processor,
    *,
    dtype: str | torch.dtype | None = None,
    cache_bytes: int = 1 << 30,
    enabled: bool = True,
) -> tuple[Model, Processor]:
    """Patch `model` and `processor` in place to use vabs_fast's kernels and caches, and return them.

    Their methods keep their arguments and outputs. A call that needs gradients, hidden states or attention
    weights runs the stock code.

    `dtype` is the arithmetic, as in `load`; the default is the fastest that suits the model's dtype.
    `cache_bytes` is the size of the caches. `enabled=False` undoes the patch.
    """
    # A PEFT model delegates to the transformers model that it wraps.
    target: Any = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not isinstance(target, PreTrainedModel):
        raise InputError(f"model must be a transformers PreTrainedModel, not {type(model).__name__}")
    if (image_processor := getattr(processor, "image_processor", None)) is None:
        raise InputError(f"processor must be the model's AutoProcessor, not {type(processor).__name__}")
    if not isinstance(cache_bytes, int) or cache_bytes <= 0:
        raise InputError(f"cache_bytes must be a positive integer, not {cache_bytes!r}")
    unpatch_model(target)
    unpatch_image_processor(image_processor)
    if enabled:
        Accelerator(target, processor, dtype, cache_bytes).patch_model()
        patch_image_processor(image_processor)
    return model, processor


def clear_cache(model: torch.nn.Module) -> None:
    """Empty an accelerated model's caches, and the cache that all accelerated processors share."""
    clear_processor_cache()
    if accelerator := find_accelerator(model):
        accelerator.clear_cache()
