"""Patches a model's methods, and decides for each call whether it is accelerated.

The stock `forward` and `generate` always run, so they define the arguments, the outputs and the loss. An
accelerated call only replaces inner methods, such as the language model's `forward`, on its own thread.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import MethodType
from typing import Any, Protocol

import torch
from torch import nn
from transformers import GenerationConfig

from vabs_fast.integrations.transformers.generic import GenericExecutor
from vabs_fast.integrations.transformers.native import NativeExecutor, find_native_architecture
from vabs_fast.integrations.transformers.offloading import offload_parameters
from vabs_fast.models.registry import ARCHITECTURES
from vabs_fast.models.snapshot import ModelSnapshot, list_modules
from vabs_fast.models.write_counters import untrack_writes
from vabs_fast.ops.linear import Linear, WidenedLinear
from vabs_fast.ops.precision import Precision, has_integers
from vabs_fast.utils.nested import list_tensors

log = logging.getLogger(__name__)

_INSPECTION_FLAGS = ("output_hidden_states", "output_attentions")


class Executor(Protocol):
    """Replaces inner methods. Each replacement receives the stock method, to call for unsupported inputs."""

    def intercept_ops(self, inputs: dict[str, Any]) -> AbstractContextManager[Any]:
        """Return the context in which the model's `forward` runs."""

    def encode_images(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any: ...

    def run_decoder(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any: ...

    def compute_logits(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any: ...

    def clear_cache(self) -> None: ...


class MethodPatch:
    """An instance attribute that shadows a method. Unlike a closure, it is copied and pickled with it."""

    def __init__(self, module: nn.Module, name: str, accelerator: "Accelerator", handler_name: str) -> None:
        self.__self__, self.__name__ = module, name
        self._accelerator, self._handler_name = accelerator, handler_name
        self.shadowed = vars(module).get(name)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The stock method. `generate` inspects the signatures of the methods that it calls."""
        return self.shadowed or MethodType(getattr(type(self.__self__), self.__name__), self.__self__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and not self.shadowed:  # `torch.compile` traces the stock code.
            return getattr(type(self.__self__), self.__name__)(self.__self__, *args, **kwargs)
        return self._accelerator.dispatch(self._handler_name, self.__wrapped__, args, kwargs)


def unpatch_model(model: nn.Module) -> None:
    for parameter in model.parameters():
        untrack_writes(parameter)
    for module in model.modules():
        for name, patch in list(vars(module).items()):
            if isinstance(patch, MethodPatch):
                delattr(module, name)
                if patch.shadowed:
                    setattr(module, name, patch.shadowed)


def find_accelerator(model: nn.Module) -> "Accelerator | None":
    patches = (vars(module).get("_apply") for module in model.modules())
    return next((patch._accelerator for patch in patches if isinstance(patch, MethodPatch)), None)


class _ThreadState(threading.local):
    is_in_call = False
    executor: Executor | None = None  # None while a call runs the stock code


class Accelerator:
    def __init__(self, model: Any, processor: Any, dtype: str | torch.dtype | None, cache_bytes: int) -> None:
        self.__setstate__((model, processor, dtype, cache_bytes))

    def __getstate__(self) -> tuple[Any, ...]:
        """A copy of the model builds its own executor on its first call."""
        return self._model, self._processor, self._dtype, self._cache_bytes

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._model, self._processor, self._dtype, self._cache_bytes = state
        self._lock, self._thread = threading.Lock(), _ThreadState()
        self._built: tuple[Executor, ModelSnapshot] | None = None

    def patch_model(self) -> None:
        model = self._model
        if _has_user_hooks(model):
            log.warning("The model runs the stock code while its modules have hooks or patched methods")
        elif _has_supported_weights(model):
            self._get_executor(may_offload=True)
        for name in ("forward", "generate", "_apply"):
            self._patch(model, name, name)
        self._patch(model.base_model, "get_image_features", "encode_images")
        self._patch_language_model()

    def clear_cache(self) -> None:
        if built := self._built:
            built[0].clear_cache()

    def _patch_language_model(self) -> None:
        self._patch(self._model.get_decoder(), "forward", "run_decoder")
        self._patch(self._model.get_output_embeddings(), "forward", "compute_logits")

    def _patch(self, module: Any, name: str, handler_name: str) -> None:
        if hasattr(type(module), name) and not isinstance(getattr(module, name), MethodPatch):
            setattr(module, name, MethodPatch(module, name, self, handler_name))

    @torch.compiler.disable
    def dispatch(self, name: str, stock: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if name == "_apply":  # This is `model.to`, which must not leave the old weights allocated.
            result = stock(*args, **kwargs)
            with self._lock:
                self._discard_stale_executor()
            return result
        if name == "generate":
            with self._enter_call(self._can_accelerate(args, kwargs, self._model.generation_config)):
                return stock(*args, **kwargs)
        if name == "forward":
            is_supported = self._can_accelerate(args, kwargs) and not self._needs_gradients(args, kwargs)
            with (
                self._enter_call(is_supported) as executor,
                executor.intercept_ops(kwargs) if executor else nullcontext(),
            ):
                return stock(*args, **kwargs)
        if executor := self._thread.executor:
            return getattr(executor, name)(stock, *args, **kwargs)
        return stock(*args, **kwargs)

    @contextmanager
    def _enter_call(self, is_supported: bool) -> Iterator[Executor | None]:
        """The model is checked for changes once for each outermost call, not at each step of `generate`."""
        thread = self._thread
        previous = thread.is_in_call, thread.executor
        if not is_supported:
            thread.executor = None
        elif not thread.is_in_call and not _has_user_hooks(self._model):
            thread.executor = self._get_executor()
        thread.is_in_call = True
        try:
            yield thread.executor
        finally:
            thread.is_in_call, thread.executor = previous

    def _can_accelerate(self, args: Any, kwargs: dict[str, Any], *configs: Any) -> bool:
        model, config = self._model, self._model.config
        configs += (config, *(getattr(config, name) for name in config.sub_configs))
        configs += tuple(value for value in (*args, *kwargs.values()) if isinstance(value, GenerationConfig))
        for flag in _INSPECTION_FLAGS:
            if kwargs.get(flag) or any(getattr(config, flag, False) for config in configs):
                return False
        if model.training or not _has_supported_weights(model):
            return False
        device_type = model.device.type
        return (
            not torch.is_autocast_enabled(device_type) or torch.get_autocast_dtype(device_type) == model.dtype
        )

    def _needs_gradients(self, args: Any, kwargs: dict[str, Any]) -> bool:
        if not torch.is_grad_enabled():
            return False
        inputs = list_tensors((args, kwargs))
        return any(tensor.requires_grad for tensor in (*inputs, *self._model.parameters()))

    def _discard_stale_executor(self) -> None:
        if not self._built:
            return
        executor, snapshot = self._built
        if not snapshot.matches_weights(self._model):
            self._built = None
        elif not snapshot.matches_settings():
            self._built = None
            # Any other architecture runs its own modules, so only its cached features depend on them.
            if self._model.config.model_type not in ARCHITECTURES:
                executor.clear_cache()
                self._built = executor, ModelSnapshot(self._model)

    def _get_executor(self, may_offload: bool = False) -> Executor:
        """Only `accelerate` itself offloads. Later, that would detach the caller's views of the weights."""
        with self._lock:
            self._discard_stale_executor()
            if not self._built:
                with torch.inference_mode(False), torch.no_grad():
                    executor = self._build_executor(may_offload)
                    self._built = executor, ModelSnapshot(self._model)
            return self._built[0]

    def _build_executor(self, may_offload: bool) -> Executor:
        model = self._model
        precision = Precision.choose(model.device, self._dtype or _select_default_dtype(model))
        copies_weights = precision.linear not in (Linear, WidenedLinear) or precision.dtype != model.dtype
        with offload_parameters(model) if may_offload and copies_weights else nullcontext():
            if architecture := find_native_architecture(model):
                self._patch_language_model()  # `resize_token_embeddings` may have replaced the head.
                return NativeExecutor(model, self._processor, architecture, precision, self._cache_bytes)
            return GenericExecutor(model, precision, self._cache_bytes)


def _has_supported_weights(model: Any) -> bool:
    return model.device.type in ("cpu", "cuda") and model.dtype in (
        torch.float32,
        torch.bfloat16,
        torch.float16,
    )


def _select_default_dtype(model: Any) -> str | torch.dtype | None:
    if model.device.type != "cpu" or not has_integers("int16"):
        return model.dtype
    # None selects the fastest arithmetic that is as exact as bfloat16.
    return None if model.dtype == torch.bfloat16 else "int16"


def _has_user_hooks(model: nn.Module) -> bool:
    """Return whether any code expects to observe or change a submodule's call."""
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return True
    for module in list_modules(model)[1:]:
        forward = vars(module).get("forward")
        if isinstance(forward, MethodPatch):
            forward = forward.shadowed
        if forward or module._forward_pre_hooks:
            return True
        # transformers leaves inactive hooks behind after a call with `output_hidden_states`.
        if any(
            getattr(hook, "__name__", "") != "output_capturing_hook"
            for hook in module._forward_hooks.values()
        ):
            return True
    return False
