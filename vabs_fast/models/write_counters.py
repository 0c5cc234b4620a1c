"""Counts the writes through `.data` and by fused optimizers, which torch omits from a parameter's version.

Each access to `.data` normally creates an alias with a new version counter. For a tracked parameter, all the
aliases share one counter instead. The parameter's own version, which autograd checks, is unaffected.

The property is replaced on `nn.Parameter` itself, since torch and other libraries treat a subclass as a
different kind of tensor. It behaves as before for every parameter that is not tracked.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

_COUNTER_NAME = "_vabs_write_counter"  # an empty tensor, of which only the version matters
_STOCK_DATA: Any = Tensor.data


@torch.inference_mode(False)
@torch.no_grad()
def track_writes(parameter: nn.Parameter) -> Tensor:
    """Return the counter, which is shared by all callers until `untrack_writes`."""
    _install_hooks()
    if parameter.is_inference():  # It has no version at all, so it becomes a normal tensor in place.
        values = torch.empty(0, dtype=parameter.dtype, device=parameter.device)
        values.set_(
            parameter.untyped_storage(), parameter.storage_offset(), parameter.shape, parameter.stride()
        )
        replacement = nn.Parameter(values, parameter.requires_grad)
        vars(replacement).update(vars(parameter))
        torch.utils.swap_tensors(parameter, replacement)
    counter = vars(parameter).get(_COUNTER_NAME)
    if counter is None or counter.is_inference():  # It may have been unpickled in inference mode.
        vars(parameter)[_COUNTER_NAME] = parameter.new_empty(0)
    return vars(parameter)[_COUNTER_NAME]


def untrack_writes(parameter: nn.Parameter) -> None:
    vars(parameter).pop(_COUNTER_NAME, None)


def get_version(parameter: nn.Parameter) -> tuple[int, ...] | None:
    """Return a value that each write to the parameter or to its `.data` changes, or None if not tracked."""
    counter = vars(parameter).get(_COUNTER_NAME)
    if counter is None or parameter.is_inference():
        return None
    return parameter._version, id(counter), counter._version


@functools.cache
def _install_hooks() -> None:
    nn.Parameter.data = _TRACKED_DATA  # type: ignore[assignment]
    register_optimizer_step_post_hook(_observe_optimizer_step)


def _observe_optimizer_step(optimizer: Optimizer, *_: Any) -> None:
    """A compiled step counts its own writes unless it is fused, and must not get a graph break."""
    if not torch.compiler.is_compiling() or any(group.get("fused") for group in optimizer.param_groups):
        _count_optimizer_step(optimizer)


@torch.compiler.disable
def _count_optimizer_step(optimizer: Optimizer) -> None:
    parameters = (p for group in optimizer.param_groups for p in group["params"] if p.grad is not None)
    counters = [vars(p)[_COUNTER_NAME] for p in parameters if _COUNTER_NAME in vars(p)]
    torch.autograd.graph.increment_version(counters)


def _share_version(source: Tensor, values: Tensor) -> Tensor:
    """`detach` shares the version counter, and assigning `.data` keeps it."""
    alias = source.detach()
    alias.data = values
    return alias


def _get_data(parameter: nn.Parameter) -> Tensor:
    data, counter = _STOCK_DATA.__get__(parameter), vars(parameter).get(_COUNTER_NAME)
    return data if counter is None or data.is_inference() else _share_version(counter, data)


def _set_data(parameter: nn.Parameter, values: Tensor) -> None:
    previous = _STOCK_DATA.__get__(parameter) if _COUNTER_NAME in vars(parameter) else None
    _STOCK_DATA.__set__(parameter, values)
    if previous is not None and previous.data_ptr() != parameter.data_ptr():
        untrack_writes(parameter)
        if type(values) in (Tensor, nn.Parameter) and not values.is_inference():
            with torch.inference_mode(False):  # The caller may keep `values`, and write to it later.
                vars(parameter)[_COUNTER_NAME] = _share_version(values, values.new_empty(0))


_TRACKED_DATA = property(_get_data, _set_data)
