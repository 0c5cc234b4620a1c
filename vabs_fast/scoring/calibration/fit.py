"""Fits a profile on scenes with known answers, and checks it on held-out scenes."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from vabs_fast.backends.base import AttentionHead, Backend, View, require_finite
from vabs_fast.config import Config
from vabs_fast.errors import InputError, ModelError
from vabs_fast.media import Box
from vabs_fast.media.geometry import find_peak, get_cell_centres, get_size
from vabs_fast.scoring.calibration.profile import (
    Profile,
    Scale,
    get_heads,
    load_profile,
    save_profile,
)
from vabs_fast.scoring.calibration.scenes import CalibrationScene, draw_scene
from vabs_fast.scoring.crop_scorer import (
    AttentionQuery,
    measure_focus,
    normalize_maps,
    pool_attention,
    run_queries,
)
from vabs_fast.scoring.prompts import get_scoring_rule
from vabs_fast.utils.cancellation import ProgressCallback

log = logging.getLogger(__name__)

TRAINING_SCENE_COUNT, VALIDATION_SCENE_COUNT = 16, 8
_HEAD_COUNT = 12
_HIT_MARGIN = 1 / 8  # A peak within this fraction of a view's side from the target's box is a hit.
_MIN_HIT_RATE = 0.35  # Chance is about 0.15.
_MIN_AUC = 0.7  # of a signal, for present against absent targets. Chance is 0.5.


class Measurement(NamedTuple):
    """The model's log-odds and attention maps for one target of one scene."""

    log_odds: float | None  # None on a page, where only the question is asked
    maps: Tensor  # (queries, all heads, rows, columns), on the host
    view_box: Box
    target_box: Box | None  # None if the target is absent


class Calibration(NamedTuple):
    profile: Profile
    checks: dict[str, float]  # by `Profile` field, on held-out scenes: a hit rate for heads, else an AUC

    @property
    def failed_checks(self) -> dict[str, float]:
        return {name: score for name, score in self.checks.items() if not getattr(self.profile, name)}

    def describe_failures(self) -> str:
        return ", ".join(f"{name} ({score:.0%})" for name, score in self.failed_checks.items())

    def save(self, backend: Backend, is_persistent: bool = False) -> Path:
        """Store the profile. Raise `ModelError` if no check passed, so that a later run calibrates again."""
        if self.profile.is_empty:
            raise ModelError(
                f"calibration of {backend.describe()} failed every check, so no profile was saved: "
                f"{self.describe_failures()}. Try another dtype, or an instruction-tuned model"
            )
        return save_profile(
            self.profile, backend, is_partial=bool(self.failed_checks), is_persistent=is_persistent
        )


def load_or_calibrate(backend: Backend, progress: ProgressCallback | None) -> Profile:
    """Return the stored profile. Without one, calibrate a model whose attention is readable."""
    if profile := load_profile(backend):
        return profile
    if not get_heads(backend):
        return Profile()
    with tqdm(desc="Calibrating", unit="scene", leave=False, disable=progress is not None) as bar:

        def update_bar(_: str, done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        calibration = calibrate(backend, (), progress or update_bar)
    try:
        calibration.save(backend)
    except (InputError, ModelError) as error:
        log.warning("The next run will calibrate again: %s", error)
    if calibration.failed_checks and not calibration.profile.is_empty:
        log.warning(
            "Calibration of %s failed these checks, and auto runs without those signals: %s",
            backend.describe(),
            calibration.describe_failures(),
        )
    return calibration.profile


def calibrate(
    backend: Backend, user_scenes: Sequence[CalibrationScene], progress: ProgressCallback
) -> Calibration:
    """Fit on generated scenes and `user_scenes`, of which every third is held out."""
    generated = map(draw_scene, range(TRAINING_SCENE_COUNT + VALIDATION_SCENE_COUNT))
    scenes = [(scene, index >= TRAINING_SCENE_COUNT) for index, scene in enumerate(generated)]
    scenes += [(scene, index % 3 == 2) for index, scene in enumerate(user_scenes)]
    training, validation = list[Measurement](), list[Measurement]()
    for done, (scene, is_held_out) in enumerate(scenes):
        progress("Calibrating", done, len(scenes))
        (validation if is_held_out else training).extend(_measure_scene(backend, scene))
    return fit_profile(training, validation, get_heads(backend))


def _measure_scene(backend: Backend, scene: CalibrationScene) -> list[Measurement]:
    view, heads = View.of(scene.image), get_heads(backend)
    queries = [] if scene.is_text else [AttentionQuery.from_target(target.name) for target in scene.targets]
    if heads:
        queries += [AttentionQuery.from_question(target.question) for target in scene.targets]
    if not queries:
        return []
    scores, maps = run_queries(backend, [(view, each) for each in queries], heads, get_scoring_rule(Config()))
    require_finite(log_odds := scores.tolist())
    measurements = []
    for index, target in enumerate(scene.targets):
        own = torch.stack(maps[index :: len(scene.targets)]).cpu() if heads else torch.empty(0)
        measurements.append(
            Measurement(None if scene.is_text else log_odds[index], own, view.box, target.box)
        )
    return measurements


def fit_profile(
    training: Sequence[Measurement], validation: Sequence[Measurement], heads: Sequence[AttentionHead]
) -> Calibration:
    """Each field of the profile stays empty unless it passes its check on `validation`."""
    evidence, auc = _fit_scale(training, validation, lambda each: cast(float, each.log_odds))
    checks = {"evidence": auc}
    if not heads:
        return Calibration(Profile(evidence=evidence), checks)
    best, checks["heads"] = _select_heads(training, validation)
    if checks["heads"] < _MIN_HIT_RATE:
        return Calibration(Profile(evidence=evidence), checks)
    focus, checks["focus"] = _fit_scale(training, validation, lambda m: float(measure_focus(m.maps[:, best])))
    return Calibration(Profile(tuple(heads[index] for index in best), evidence, focus), checks)


def _select_heads(
    training: Sequence[Measurement], validation: Sequence[Measurement]
) -> tuple[list[int], float]:
    """Return the indices of the heads that attend most to the targets, and their hit rate."""
    on_target = [
        normalize_maps(m.maps.numpy())[..., _mask_target(m)].sum(2) for m in training if m.target_box
    ]
    best = np.argsort(-np.concatenate(on_target).mean(0), kind="stable")[:_HEAD_COUNT].tolist()
    return best, float(np.mean([_is_hit(m, best) for m in validation if m.target_box]))


def _fit_scale(
    training: Sequence[Measurement], validation: Sequence[Measurement], signal: Callable[[Measurement], float]
) -> tuple[Scale | None, float]:
    """Return the scale of `signal`, or None if it fails its check, and its AUC on `validation`."""

    def get_values(measurements: Sequence[Measurement], is_present: bool) -> list[float]:
        return [
            signal(m) for m in measurements if m.log_odds is not None and bool(m.target_box) == is_present
        ]

    absent, present = (round(float(np.median(get_values(training, kind))), 2) for kind in (False, True))
    auc = float(np.greater.outer(get_values(validation, True), get_values(validation, False)).mean())
    return (None if auc < _MIN_AUC or absent >= present else Scale(absent, present)), auc


def _mask_target(measurement: Measurement) -> np.ndarray:
    """Return the mask of the map's cells that the target's box substantially overlaps."""
    assert measurement.target_box
    (x0, y0, x1, y1), (rows, columns) = measurement.target_box, measurement.maps.shape[2:]
    x, y = get_cell_centres((rows, columns), measurement.view_box)
    width, height = get_size(measurement.view_box)
    dx, dy = 0.4 * width / columns, 0.4 * height / rows
    return (x0 - dx <= x) & (x <= x1 + dx) & (y0 - dy <= y) & (y <= y1 + dy)


def _is_hit(measurement: Measurement, head_indices: list[int]) -> bool:
    assert measurement.target_box
    x0, y0, x1, y1 = measurement.target_box
    dx, dy = (_HIT_MARGIN * side for side in get_size(measurement.view_box))
    x, y = find_peak(pool_attention(measurement.maps[:, head_indices]).numpy(), measurement.view_box)
    return x0 - dx <= x <= x1 + dx and y0 - dy <= y <= y1 + dy
