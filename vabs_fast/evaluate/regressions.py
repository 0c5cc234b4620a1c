"""Compares the work and the answers of two benchmark records. Unlike times, these do not depend on load."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from vabs_fast.agent.episode import Episode
from vabs_fast.result import Match, Result, Solution

RECORD_VERSION = 1
WORK_COUNTS = ("views", "tiles", "scores", "tokens")

_COMPARED_COUNTS = ("tiles", "tokens")  # More views or scores can be less work.
_FLOAT_TOLERANCE = 0.01  # Batch shapes and thread counts change the rounding of scores.
_MAX_FLOAT_COUNT = 256
_ANSWER_ATTRIBUTES = {Result: "answer", Episode: "answer", Solution: "text", Match: "box"}


def summarize_answer(value: Any) -> Any:
    """Return the reproducible part of a function's result as JSON. An unknown type gives None."""
    if attribute := _ANSWER_ATTRIBUTES.get(type(value)):
        value = getattr(value, attribute)
    if isinstance(value, Mapping):  # A transformers `ModelOutput` also holds caches and hidden states.
        value = getattr(value, "sequences", getattr(value, "logits", value))
    if isinstance(value, torch.Tensor):
        is_logits = value.is_floating_point() and value.numel() > _MAX_FLOAT_COUNT
        return (value.argmax(-1) if is_logits else value).tolist()
    if isinstance(value, np.ndarray | np.generic):
        return summarize_answer(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): summarize_answer(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(summarize_answer, value))
    return value if isinstance(value, str | int | float) else None


def find_regressions(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Return a message for each work count that rose, and for the first difference in the answer."""
    messages = [
        f"{name} rose from {saved[name]} to {current[name]}"
        for name in _COMPARED_COUNTS
        if current[name] > saved[name]
    ]
    if difference := _find_difference(saved["answer"], current["answer"], "answer"):
        messages.append(difference)
    return messages


def _find_difference(saved: Any, current: Any, path: str) -> str | None:
    keys: Any = None
    if isinstance(saved, list) and isinstance(current, list) and len(saved) == len(current):
        keys = range(len(saved))
    elif isinstance(saved, dict) and isinstance(current, dict) and saved.keys() == current.keys():
        keys = saved.keys()
    if keys is not None:
        differences = (_find_difference(saved[key], current[key], f"{path}[{key!r}]") for key in keys)
        return next(filter(None, differences), None)
    if isinstance(saved, float) and isinstance(current, float):
        is_close = math.isclose(saved, current, rel_tol=_FLOAT_TOLERANCE, abs_tol=_FLOAT_TOLERANCE)
        is_equal = is_close or (math.isnan(saved) and math.isnan(current))
    else:
        is_equal = saved == current
    return None if is_equal else f"{path} changed from {saved!r:.200} to {current!r:.200}"
