"""PEFT adapters. They are merged only into float32 weights, since fewer bits round small updates away."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from vabs_fast.errors import InputError
from vabs_fast.models.weights import cast_weights, has_plain_weight, is_quantized

_SWITCH_NAMES = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")


def is_peft_model(model: Any) -> bool:
    return hasattr(model, "active_peft_config")


def list_adapted_modules(model: Any) -> list[Any]:
    """Return the wrappers that PEFT has injected into `model`."""
    return [m for m in model.modules() if "base_layer" in m._modules or "original_module" in m._modules]


def get_adapter_switches(adapted_modules: list[Any]) -> list[Any]:
    """Return the state that selects and scales adapters. It changes the outputs, but no weight."""
    return [attributes.get(name) for attributes in map(vars, adapted_modules) for name in _SWITCH_NAMES]


def adapts_only_linears(model: Any) -> bool:
    """The native engine calls a linear layer's wrapper, but would read past any other."""
    return all(isinstance(m._modules.get("base_layer"), nn.Linear) for m in list_adapted_modules(model))


def iterate_merged_parameters(module: Any) -> Iterator[nn.Parameter]:
    """Yield the parameters as they would be after a float32 merge, copying one adapted layer at a time."""
    if "base_layer" not in module._modules:
        yield from module.parameters(recurse=False)
        for child in module.children():
            yield from iterate_merged_parameters(child)
    elif module.disable_adapters or module.merged:
        yield from module.base_layer.parameters()
    elif has_plain_weight(module.base_layer):
        (layer := copy.deepcopy(module).float()).merge()
        yield from layer.base_layer.parameters()
    else:
        yield from module.parameters()


def unwrap_peft_model(peft_model: Any, dtype: torch.dtype) -> Any:
    """Return the transformers model, to run in `dtype`. `peft_model` is modified, unless it is that model."""
    if not is_peft_model(peft_model):
        return peft_model
    if peft_model.active_peft_config.is_prompt_learning:
        raise InputError(
            "a prompt-tuning adapter is not supported: use one that adapts weights, such as LoRA"
        )
    model = peft_model.get_base_model().eval()
    if any(module.disable_adapters for module in list_adapted_modules(model)):
        return model  # Merging would apply them.
    if dtype != torch.float32 or is_quantized(model):
        _unwrap_saved_modules(model)
        return model
    cast_weights(model, dtype)
    return peft_model.merge_and_unload()


def _unwrap_saved_modules(model: Any) -> None:
    """Replace each `modules_to_save` wrapper with the module that it calls, which rounds nothing."""
    for name, module in list(model.named_modules()):
        if (saved := module._modules.get("modules_to_save")) is not None:
            adapter = next((each for each in module.active_adapters if each in saved), None)
            model.set_submodule(name, saved[adapter] if adapter else module.original_module)
