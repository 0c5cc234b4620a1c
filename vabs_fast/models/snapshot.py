"""Detects changes to a model."""

import copy
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from vabs_fast.models.exports import track_exports
from vabs_fast.models.modifications import get_settings
from vabs_fast.models.write_counters import get_version, track_writes

_SAMPLE_BYTES = 64
_MAX_COMPARED_BYTES = 1 << 16
_SAVED_CONFIG_NAMES = ("architectures", "dtype", "transformers_version")  # `save_pretrained` sets these.


class ModelSnapshot:
    """Identifies a model's modules, weights and settings without reading all the weights."""

    def __init__(self, model: nn.Module) -> None:
        parameters = [parameter for parameter in model.parameters() if type(parameter) is nn.Parameter]
        self._counters = list(map(track_writes, parameters))  # This keeps their ids unique.
        modules = list_modules(model)
        self._metadata = _collect_metadata(modules)
        trackers = [track_exports(p) for p in parameters if p.is_cpu and p.layout == torch.strided]
        self._export_counts = [(tracker, tracker.count_writes()) for tracker in trackers]
        # A write through a raw pointer changes no count.
        self._sample_views = [view_sample(p) for p in parameters if is_dense(p) and p.device == model.device]
        self._samples = self._read_samples()

        self._attributes = [(vars(m), *item) for m in modules for item in get_settings(m).items()]
        configs = {id(c): c for m in modules if isinstance(c := vars(m).get("config"), PreTrainedConfig)}
        self._configs = [(config, copy.deepcopy(_get_config_values(config))) for config in configs.values()]
        self._buffer_owners = [module for module in modules if module._buffers]
        self._buffer_key = self._compute_buffer_key()

    def matches_weights(self, model: nn.Module) -> bool:
        return (
            _collect_metadata(list_modules(model)) == self._metadata
            and all(tracker.count_writes() == count for tracker, count in self._export_counts)
            and self._samples.equal(self._read_samples())
        )

    def matches_settings(self) -> bool:
        """Compare the attributes, the configs and the buffers."""
        return (
            all(
                type(current := attributes.get(name)) is type(value) and current == value
                for attributes, name, value in self._attributes
            )
            and all(_get_config_values(config) == values for config, values in self._configs)
            and self._compute_buffer_key() == self._buffer_key
        )

    def _read_samples(self) -> Tensor:
        return torch.cat(self._sample_views or [torch.empty(0)])

    def _compute_buffer_key(self) -> list[Any]:
        """Buffers are compared by value, since some models assign equal ones in each call."""
        key: list[Any] = []
        by_device = defaultdict(list)
        for module in self._buffer_owners:
            for buffer in module._buffers.values():
                if type(buffer) is not Tensor or buffer.is_meta or buffer.is_sparse:
                    key.append(id(buffer))
                elif buffer.nbytes > _MAX_COMPARED_BYTES:  # such as a quantized weight
                    key += buffer.data_ptr(), None if buffer.is_inference() else buffer._version
                elif buffer.numel():
                    by_device[buffer.device].append(
                        buffer.detach().reshape(-1).contiguous().view(torch.uint8)
                    )
        return key + [torch.cat(parts).cpu().numpy().tobytes() for parts in by_device.values()]


def _get_config_values(config: PreTrainedConfig) -> dict[str, Any]:
    """A nested config is omitted, since its own module has it."""
    omitted_names = {*config.sub_configs, *_SAVED_CONFIG_NAMES}
    return {name: value for name, value in vars(config).items() if name not in omitted_names}


def list_modules(model: nn.Module) -> list[nn.Module]:
    """Return `model` and its descendants. This runs on every call, and `model.modules()` is much slower."""
    modules = [model]
    seen = {model}
    for module in modules:
        for child in module._modules.values():
            if child is not None and child not in seen:
                seen.add(child)
                modules.append(child)
    return modules


def _collect_metadata(modules: list[nn.Module]) -> list[Any]:
    metadata: list[Any] = []
    for module in modules:
        metadata += module, type(module).forward
        for parameter in module._parameters.values():
            if type(parameter) is nn.Parameter:
                metadata += parameter.data_ptr(), parameter.dtype, parameter.shape, get_version(parameter)
    return metadata


def is_dense(parameter: nn.Parameter) -> bool:
    is_plain = type(parameter) is nn.Parameter and not parameter.is_meta
    return is_plain and parameter.numel() > 0 and parameter.is_contiguous()


def view_bytes(parameter: nn.Parameter) -> Tensor:
    return parameter.data.view(-1).view(torch.uint8)


def view_sample(parameter: nn.Parameter) -> Tensor:
    return view_bytes(parameter)[parameter.nbytes // 2 :][:_SAMPLE_BYTES]
