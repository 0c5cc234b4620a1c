"""Builds a local backend from a hub name, a directory or a loaded model."""

import copy
import gc
import math
import os
import threading
from typing import Any

import torch

from vabs_fast.backends.box_format import infer_box_format
from vabs_fast.backends.huggingface.engine import create_transformers_engine
from vabs_fast.backends.local import Engine, LocalBackend
from vabs_fast.engine.engine import PrefixEngine
from vabs_fast.engine.tool_calls import create_tool_call_parser
from vabs_fast.errors import InputError
from vabs_fast.models.adapters import (
    get_adapter_switches,
    is_peft_model,
    iterate_merged_parameters,
    list_adapted_modules,
    unwrap_peft_model,
)
from vabs_fast.models.base import RESIZE_FILTERS, Architecture
from vabs_fast.models.checkpoint import compute_checkpoint_key
from vabs_fast.models.loader import (
    find_architecture,
    find_unquantized_architecture,
    read_model,
    resolve_model_name,
    translate_load_errors,
)
from vabs_fast.models.memory import translate_run_errors
from vabs_fast.models.modifications import matches_config
from vabs_fast.models.snapshot import ModelSnapshot
from vabs_fast.models.weight_cache import WeightCache
from vabs_fast.models.weights import (
    Weights,
    cast_weights,
    compute_fingerprint,
    disable_unaligned_repacking,
    is_quantized,
)
from vabs_fast.ops.dispatch import release_cpu_threads
from vabs_fast.ops.linear import Int16Linear
from vabs_fast.ops.precision import Precision

type ModelSource = str | os.PathLike[str] | tuple[Any, Any] | None


@torch.no_grad()
def load_backend(
    source: ModelSource,
    device: str | torch.device | None,
    dtype: str | torch.dtype | None,
    cache_bytes: int | None,
    kv_dtype: str | None = None,
) -> LocalBackend:
    if cache_bytes is not None and cache_bytes <= 0:
        raise InputError(f"cache_bytes must be positive, not {cache_bytes}")
    weight_cache = None
    if isinstance(source, tuple):
        model, processor = source
        precision = Precision.choose(device or model.device, dtype or model.dtype, kv_dtype)
        name, owns_model = model.config.name_or_path or type(model).__name__, False
        if is_peft_model(model):  # Merging would change the caller's PEFT model.
            model, owns_model = unwrap_peft_model(copy.deepcopy(model), precision.dtype), True
    else:
        precision = Precision.choose(device, dtype, kv_dtype)
        name, owns_model = resolve_model_name(source, precision), True
        with translate_load_errors(name):
            key = compute_checkpoint_key(name)
            if key and issubclass(precision.linear, Int16Linear):
                weight_cache = WeightCache(key, precision.name)
            model, processor = read_model(name, precision.dtype, precision.device)
            # If the key changed meanwhile, it could identify other weights than were read.
            if key != compute_checkpoint_key(name):
                weight_cache = None
        if weight_cache:
            weight_cache.load(model)
        is_generic = not find_unquantized_architecture(model) and not is_quantized(model)
        if is_generic and dtype is None and precision.device.type == "cpu":
            # The integer kernels are not used, so upcasting the weights would only cost memory.
            precision = Precision.choose(precision.device, model.dtype, kv_dtype)
    if not getattr(processor, "chat_template", None):
        raise InputError(f"cannot use {name}: its processor has no chat template")
    # Creating the engine frees the original weights.
    fingerprint = compute_fingerprint(iterate_merged_parameters(model))
    with translate_run_errors(precision.device):
        engine = _create_engine(model, processor, name, precision, owns_model, weight_cache, cache_bytes)
        box_format = infer_box_format(model.config.model_type)
        backend = LocalBackend(engine, name, fingerprint, box_format, create_tool_call_parser(processor))
    if weight_cache:
        weight_cache.save()
    backend.detect_thinking()
    release_cpu_threads()
    return backend


class PairLoader:
    """Loads a caller's `(model, processor)` pair, and loads it again after each change to the model."""

    def __init__(self, pair: tuple[Any, Any], *options: Any) -> None:
        """`options` are the other arguments of `load_backend`."""
        self._pair, self._options, self._lock = pair, options, threading.Lock()
        self._backend: LocalBackend | None = None

    def get_backend(self) -> LocalBackend:
        with self._lock:
            if self._backend and not self._is_current():
                self._backend = None
                gc.collect()  # The new engine sizes its cache by the free memory.
            self._backend = self._backend or self._load()
            return self._backend

    def _is_current(self) -> bool:
        return (
            self._snapshot.matches_weights(self._pair[0])
            and self._snapshot.matches_settings()
            and get_adapter_switches(self._adapted_modules) == self._adapter_switches
        )

    @torch.inference_mode(False)
    def _load(self) -> LocalBackend:
        backend, model = load_backend(self._pair, *self._options), self._pair[0]
        self._snapshot, self._adapted_modules = ModelSnapshot(model), list_adapted_modules(model)
        self._adapter_switches = copy.deepcopy(get_adapter_switches(self._adapted_modules))
        return backend


@torch.no_grad()
def create_native_backend(
    model: Any,
    processor: Any,
    architecture: type[Architecture],
    precision: Precision,
    cache_bytes: int | None,
) -> LocalBackend:
    """Run a model in training on the native engine, without copying it or merging its adapters."""
    with translate_run_errors(precision.device):
        engine = PrefixEngine(model, processor, architecture, Weights(precision, False), cache_bytes)
        box_format = infer_box_format(model.config.model_type)
        backend = LocalBackend(
            engine, model.config.name_or_path, compute_fingerprint(model.parameters()), box_format
        )
    backend.detect_thinking()
    return backend


def _has_native_preprocessing(processor: Any) -> bool:
    """Return whether our image ops compute what the image processor does."""
    settings = getattr(processor, "image_processor", None)
    return (
        getattr(settings, "resample", None) in RESIZE_FILTERS
        and all(getattr(settings, name, False) for name in ("do_rescale", "do_normalize"))
        and math.isclose(getattr(settings, "rescale_factor", 0), 1 / 255, rel_tol=1e-4)
    )


def _create_engine(
    model: Any,
    processor: Any,
    name: str,
    precision: Precision,
    owns_model: bool,
    weight_cache: WeightCache | None,
    cache_bytes: int | None,
) -> Engine:
    """Unless `owns_model`, `model` is not modified."""
    architecture = find_architecture(model) if _has_native_preprocessing(processor) else None
    adapted_modules = list_adapted_modules(model)
    if is_quantized(model) or (adapted_modules and not owns_model):
        # These layers are called where they are, and the native engine uses one device.
        if any(item.device != precision.device for item in model.parameters()):
            architecture = None
    elif owns_model:
        for module in adapted_modules if architecture else ():
            module.to(precision.device).base_layer.to(precision.dtype)
    elif architecture and not matches_config(model):
        architecture = None
    if not owns_model and (is_quantized(model) or adapted_modules or not architecture):
        model = _copy_modules(model).eval()
    if is_quantized(model):
        disable_unaligned_repacking(model)
        # Some formats initialize their layers on the model's first call.
        model(input_ids=torch.zeros(1, 1, dtype=torch.int64, device=model.device), use_cache=False)
    if architecture:
        engine = PrefixEngine(
            model, processor, architecture, Weights(precision, owns_model, weight_cache), cache_bytes
        )
        if is_quantized(model):
            engine.description += ", quantized weights"
        return engine
    if precision.kv_name:
        raise InputError(f"kv_dtype does not apply to {name}, which runs on transformers' own caches")
    if owns_model:
        if not is_quantized(model):
            cast_weights(model, precision.dtype)
        model.to(precision.device)
    return create_transformers_engine(model, processor, cache_bytes)


def _copy_modules(model: Any) -> Any:
    """Return a copy that shares the tensors of `model`, so that it can be hooked."""
    # accelerate's hooks hold the weights that are offloaded.
    hooks = [module._hf_hook for module in model.modules() if hasattr(module, "_hf_hook")]
    return copy.deepcopy(model, {id(item): item for item in (*model.parameters(), *model.buffers(), *hooks)})
