"""Detects edits to a loaded model that the native engine would ignore, since it follows the config."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel

# These do not affect inference within the context length.
_IGNORED_ATTRIBUTES = {
    *("training", "gradient_checkpointing", "name_or_path", "padding_idx"),
    *("vocab_size", "num_embeddings", "max_seq_len_cached", "original_max_seq_len"),
}
_BUFFER_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def get_settings(module: nn.Module) -> dict[str, Any]:
    """Return the module's public scalars and sequences of scalars, such as an attention scale."""
    return {
        name: copy.copy(value)
        for name, value in vars(module).items()
        if name[0] != "_" and name not in _IGNORED_ATTRIBUTES and _is_setting(value)
    }


def _is_setting(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_setting, value))
    return isinstance(value, int | float | str)


def matches_config(model: Any) -> bool:
    """Return whether the modules, attributes and buffers are those of a new model with the same config."""
    modules = dict(model.base_model.named_modules(remove_duplicate=False))
    reference_modules = dict(_build_reference(model.config).named_modules(remove_duplicate=False))
    return modules.keys() == reference_modules.keys() and all(
        _matches_module(modules[name], reference) for name, reference in reference_modules.items()
    )


def _build_reference(config: Any) -> nn.Module:
    """Return a base model in which only the buffers have values."""
    with torch.device("meta"):
        model = AutoModel.from_config(copy.deepcopy(config), attn_implementation="eager", dtype=torch.float32)
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.empty_like(buffer, device="cpu"))
    model.initialize_weights()
    return model


def _matches_module(module: nn.Module, reference: nn.Module) -> bool:
    return (
        isinstance(module, type(reference))
        and get_settings(reference).items() <= get_settings(module).items()
        and all(
            _is_rounding_of(getattr(module, name, None), expected)
            for name, expected in reference.named_buffers(recurse=False)
        )
    )


def _is_rounding_of(buffer: Any, expected: Tensor) -> bool:
    """Casting a model rounds its buffers, and a GPU computes their last bits differently."""
    if not isinstance(buffer, Tensor) or buffer.is_meta or buffer.shape != expected.shape:
        return False
    values = buffer.to("cpu", torch.float32)
    roundings = torch.stack([expected.to(dtype).float() for dtype in _BUFFER_DTYPES])
    return bool(((values - roundings).abs() <= 1e-5 * roundings.abs()).any(0).all())
