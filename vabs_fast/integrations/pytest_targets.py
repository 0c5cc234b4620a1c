"""The models that `vabs_benchmark` can measure: a `Reasoner`, or a transformers model."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from vabs_fast.backends.huggingface.prompts import count_tiles
from vabs_fast.errors import InputError
from vabs_fast.integrations.transformers import clear_cache
from vabs_fast.reasoner import Reasoner
from vabs_fast.utils.profiling import EngineStage, Usage, time_stage


class Target(NamedTuple):
    name: str
    dtype: str | None  # None for an endpoint
    device: torch.device
    usage: Usage
    clear_cache: Callable[[], None]
    instrument: Callable[[], AbstractContextManager[None]] = nullcontext  # `usage` counts inside this block


def find_target(call: partial[Any], model: Any) -> Target:
    """If `model` is None, use the first model among the function, its `self` and its arguments."""
    candidates = (call.func, getattr(call.func, "__self__", None), *call.args, *call.keywords.values())
    for candidate in candidates if model is None else (model,):
        if isinstance(candidate, Reasoner):
            return _build_reasoner_target(candidate)
        # A PEFT model delegates to the transformers model that it wraps.
        for module in candidate.modules() if isinstance(candidate, torch.nn.Module) else ():
            if isinstance(module, PreTrainedModel):
                return _build_transformers_target(module)
    raise InputError(
        "vabs_benchmark found no Reasoner or transformers model: pass one of its methods, pass it as an "
        "argument of the function, or call vabs_benchmark.pedantic(function, model=reasoner)"
    )


def _build_reasoner_target(reasoner: Reasoner) -> Target:
    backend = reasoner.backend
    # A local backend's description is "NAME on DEVICE, DTYPE, ...".
    name, _, details = backend.describe().rpartition(f" on {backend.device.type}, ")
    dtype = details.partition(",")[0] if name else None
    return Target(name or details, dtype, backend.device, backend.usage, reasoner.clear_cache)


def _build_transformers_target(model: Any) -> Target:
    usage = Usage(model.device)

    def count_tokens(inputs: dict[str, Any]) -> EngineStage:
        tokens = inputs.get("inputs_embeds") if inputs.get("input_ids") is None else inputs["input_ids"]
        batch_size, length = (0, 0) if tokens is None else tokens.shape[:2]
        usage.tokens += batch_size * length
        return "decode" if length == 1 else "prefill"

    def count_images(inputs: dict[str, Any]) -> EngineStage:
        grids = inputs.get("image_grid_thw")
        usage.tiles += count_tiles(inputs, 1 if grids is None else len(grids))
        return "vision_encoder"

    @contextmanager
    def instrument() -> Iterator[None]:
        # A hook on a submodule would make an accelerated model run the stock code.
        with (
            _time_method(model, "forward", count_tokens),
            _time_method(model.base_model, "get_image_features", count_images),
        ):
            yield

    name, dtype = model.name_or_path or type(model).__name__, str(model.dtype).removeprefix("torch.")
    return Target(name, dtype, model.device, usage, partial(clear_cache, model), instrument)


@contextmanager
def _time_method(module: Any, name: str, count: Callable[[dict[str, Any]], EngineStage]) -> Iterator[None]:
    """Inside the block, pass each call's arguments to `count`, and time the call as the stage it returns."""
    if not (method := getattr(module, name, None)):
        yield
        return
    signature, shadowed = inspect.signature(method), vars(module).get(name)

    @wraps(method, updated=())
    def timed_method(*args: Any, **kwargs: Any) -> Any:
        with time_stage(count(signature.bind_partial(*args).arguments | kwargs)):
            return method(*args, **kwargs)

    setattr(module, name, timed_method)
    try:
        yield
    finally:
        delattr(module, name)
        if shadowed:
            setattr(module, name, shadowed)
