"""Converts scores into the probability that a target is present, and that an answer is correct."""

import math
from typing import NamedTuple

from scipy.special import expit

# These two were chosen, not fitted. Each is a factor for `compute_confidence`.
UNVERIFIED_FACTOR = 0.6  # for an answer that no verified crop supports
NOT_FOUND_FACTOR = 0.8  # for an answer that relies on a search having found nothing


class PresenceFeatures(NamedTuple):
    """A crop's scores on the profile's scales: 0 is typical of an absent target and 1 of a clear one."""

    evidence: float
    focus: float | None = None  # None if the profile has no scale for it
    is_calibrated: bool = True  # whether the scale of `evidence` was measured for this model


class PresenceWeights(NamedTuple):
    """The coefficients of a logistic model of `PresenceFeatures`."""

    evidence: float
    bias: float
    focus: float = 0
    overview: float = 0  # of the whole image's evidence, which measures the model's bias for this scene


class PresenceModel(NamedTuple):
    """Coefficients for each set of available features. `default` applies where an entry is None."""

    default: PresenceWeights
    uncalibrated: PresenceWeights | None = None
    with_focus: PresenceWeights | None = None


# This one is a logistic fit on the tuning sets. The others were chosen.
SEARCH_PRESENCE = PresenceModel(
    PresenceWeights(3.3, -1.5, overview=-0.99),
    uncalibrated=PresenceWeights(3.5, -3),
    with_focus=PresenceWeights(1.2, -1.5, focus=2.1, overview=-0.36),
)
FIELD_PRESENCE = PresenceModel(
    PresenceWeights(1, -0.5),
    uncalibrated=PresenceWeights(3.5, -1.5),
    with_focus=PresenceWeights(0.5, -0.5, focus=0.5),
)
OBJECT_PRESENCE = PresenceModel(PresenceWeights(5, -4.5))
FRAME_PRESENCE = PresenceModel(PresenceWeights(4, -2.4))


def estimate_presence(
    model: PresenceModel, features: PresenceFeatures, overview_evidence: float = 0
) -> float:
    """Return the probability that a crop contains the target."""
    if not features.is_calibrated:
        weights = model.uncalibrated
    elif features.focus is None:
        weights = None
    else:
        weights = model.with_focus
    weights = weights or model.default
    logit = (
        weights.bias
        + weights.evidence * features.evidence
        + weights.focus * (features.focus or 0)
        + weights.overview * overview_evidence
    )
    return float(expit(logit))


def compute_confidence(*factors: float | None) -> float | None:
    """Return the product of the probabilities that an answer depends on, or None if none is known."""
    known = [factor for factor in factors if factor is not None]
    return math.prod(known) if known else None
