"""The fitted policy of the default mode, and its file."""

import functools
import json
import logging
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, get_args

from scipy.special import expit

from vabs_fast.backends.base import Backend
from vabs_fast.scoring.calibration.profile import (
    SHIPPED_DIRECTORY,
    get_profile_path,
    list_profile_directories,
)
from vabs_fast.utils.filesystem import translate_write_errors, write_atomically

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_SUFFIX = ".policy.json"

type Features = Mapping[str, float]
Effort = Literal["low", "medium", "high"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)


@dataclass(frozen=True)
class Policy:
    """Three logistic models, each a coefficient for each feature name, and their thresholds."""

    correctness: Features  # that a drafted answer is correct
    presence: Features  # that the target of a presence question is in the picture
    recovery: Features  # that a step's answer is correct, given that the best one so far is wrong
    presence_threshold: float  # the probability from which a presence question gets Yes
    min_benefit: Mapping[str, float]  # by effort: the accuracy that a step must gain for each view's cost


def predict_probability(coefficients: Features, features: Features) -> float:
    """A feature that was absent from the training data has no effect."""
    return float(expit(sum(coefficients.get(name, 0) * value for name, value in features.items())))


@functools.cache
def load_default_policy() -> Policy:
    """Return the policy for a model that has none of its own: that of the CPU's default model."""
    (path,) = SHIPPED_DIRECTORY.glob(f"*{_SUFFIX}")
    return _parse_policy(path)


def load_policy(backend: Backend) -> Policy | None:
    """Return the user's policy for `backend`, or else a shipped one."""
    name = get_policy_path(backend).name
    for file in filter(Path.is_file, (directory / name for directory in list_profile_directories())):
        try:
            return _parse_policy(file)
        except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
            log.warning("Ignoring the policy %s: %s", file, error)
    return None


def get_policy_path(backend: Backend) -> Path:
    return get_profile_path(backend, is_persistent=True).with_suffix(_SUFFIX)


def save_policy(policy: Policy, path: Path) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **asdict(policy)}, indent=1, sort_keys=True) + "\n"
    with translate_write_errors(path):
        write_atomically(path, lambda temporary_path: temporary_path.write_text(text))


def _parse_policy(path: Path) -> Policy:
    stored = json.loads(path.read_bytes(), parse_float=_parse_finite, parse_constant=_parse_finite)
    if stored["format_version"] != FORMAT_VERSION:
        raise ValueError(f"format_version={stored['format_version']} is from a later release")
    if not 0 < stored["presence_threshold"] < 1:
        raise ValueError("presence_threshold must be between 0 and 1")
    correctness, presence, recovery = (
        {name: float(value) for name, value in stored[model].items()}
        for model in ("correctness", "presence", "recovery")
    )
    min_benefit: dict[str, float] = {effort: float(stored["min_benefit"][effort]) for effort in EFFORTS}
    return Policy(correctness, presence, recovery, stored["presence_threshold"], min_benefit)


def _parse_finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text} is not finite")
    return value
