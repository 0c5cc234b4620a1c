"""The logistic models of whether a candidate is a match. bench/fit_find.py fits them."""

import functools
import json
from pathlib import Path
from typing import NamedTuple

from vabs_fast.scoring.calibration.policy import Features

FORMAT_VERSION = 1
MIN_CONFIDENCE = 0.5  # A match is more probably right than wrong.
WEIGHTS_PATH = Path(__file__).with_name("weights.json")


class MatchModel(NamedTuple):
    detector_fingerprint: str  # of the detector whose logits `prior` and `posterior` were fitted on
    observer_fingerprint: str  # of the model whose evidence they were fitted on
    prior: Features  # from the detector's features alone
    posterior: Features  # with the observer's evidence too
    portable_posterior: Features  # without the features whose scales differ between detectors


@functools.cache
def load_match_model() -> MatchModel:
    stored = json.loads(WEIGHTS_PATH.read_bytes())
    if (version := stored.pop("format_version")) != FORMAT_VERSION:
        raise ValueError(f"{WEIGHTS_PATH} has format_version={version}, expected {FORMAT_VERSION}")
    return MatchModel(**stored)
