"""Fast V-ABS: a vision-language model finds small things in big pictures by beam search."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vabs_fast.errors import InputError, ModelError, TimedOut, VabsError

if TYPE_CHECKING:
    from vabs_fast import ops
    from vabs_fast.backends.base import Prompt, View
    from vabs_fast.config import Config
    from vabs_fast.integrations.transformers import accelerate
    from vabs_fast.reasoner import Reasoner, load
    from vabs_fast.result import Match, Result, Solution, crop
    from vabs_fast.search.task import Moves, Task
    from vabs_fast.web import trace_page

__version__ = "0.2.0"

__all__ = [
    "Config",
    "InputError",
    "Match",
    "ModelError",
    "Moves",
    "Prompt",
    "Reasoner",
    "Result",
    "Solution",
    "Task",
    "TimedOut",
    "VabsError",
    "View",
    "accelerate",
    "crop",
    "load",
    "ops",
    "trace_page",
]

# Imported on first use, so that importing the package does not import torch.
_MODULES = {
    "Config": "config",
    "Match": "result",
    "Moves": "search.task",
    "Prompt": "backends.base",
    "Reasoner": "reasoner",
    "Result": "result",
    "Solution": "result",
    "Task": "search.task",
    "View": "backends.base",
    "accelerate": "integrations.transformers",
    "crop": "result",
    "load": "reasoner",
    "trace_page": "web",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module("vabs_fast.ops")
    if name in _MODULES:
        return getattr(import_module(f"vabs_fast.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'vabs_fast' has no attribute {name!r}")
