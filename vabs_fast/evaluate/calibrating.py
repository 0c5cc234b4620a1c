"""Calibrates a model on a user's own questions, beside the scenes that the package draws."""

import random
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from vabs_fast.backends.base import Backend
from vabs_fast.errors import InputError
from vabs_fast.evaluate.item import Item
from vabs_fast.evaluate.marking import grade_order
from vabs_fast.evaluate.policy.fitting import fit_policy
from vabs_fast.evaluate.policy.recording import record_questions
from vabs_fast.evaluate.readers import open_benchmark
from vabs_fast.media import Box, is_video, read_image, read_media
from vabs_fast.media.geometry import (
    build_square_box,
    get_centre,
    get_intersection_area,
    get_mean_side,
    get_size,
)
from vabs_fast.parsing.planner import plan_question
from vabs_fast.parsing.question import Question
from vabs_fast.pipelines.document.layout import measure_page
from vabs_fast.reasoner import Reasoner
from vabs_fast.scoring.calibration.fit import Calibration, calibrate
from vabs_fast.scoring.calibration.policy import get_policy_path, load_default_policy, save_policy
from vabs_fast.scoring.calibration.scenes import SIDE, CalibrationScene, SceneTarget
from vabs_fast.search.anytime import DETECTION_STEP
from vabs_fast.utils.cancellation import ProgressCallback
from vabs_fast.utils.filesystem import get_cache_directory

MIN_POLICY_QUESTION_COUNT = 20  # With fewer, the fit would only repeat its prior.
_MAX_SCENE_COUNT = 100
_SCENE_SCALE = 8  # A scene is this many times as wide as its target, as the generated ones are.


def read_questions(path: Path) -> list[Item]:
    """Read the questions about images and documents, and check their files."""
    all_items = open_benchmark("custom", str(path), metric="contains")()
    if not (items := [item for item in all_items if item.files and not is_video(item.files[0])]):
        raise InputError(f"{path} has no question about an image or a document to calibrate on")
    for item in items:
        has_evidence = _is_single_image(item) and item.evidence
        if has_evidence and not get_intersection_area(item.evidence[0], read_image(item.files[0]).box):
            raise InputError(f"the evidence of item {item.id!r} lies outside its image")
    return items


def fit_user_policy(
    backend: Backend, items: Sequence[Item], report: ProgressCallback
) -> tuple[Path | None, int]:
    """Fit and save the policy. Return its path, or None with too few usable questions, and their count."""
    if len(items) < MIN_POLICY_QUESTION_COUNT:
        return None, len(items)
    # A new `Reasoner` loads the profile that was just saved.
    recordings = record_questions(
        Reasoner(backend), items, get_cache_directory("recordings"), report, skipped_steps=[DETECTION_STEP]
    )
    if len(recordings) < MIN_POLICY_QUESTION_COUNT:
        return None, len(recordings)
    save_policy(fit_policy(recordings, load_default_policy()), path := get_policy_path(backend))
    return path, len(recordings)


def calibrate_profile(
    reasoner: Reasoner, items: Sequence[Item], report: ProgressCallback
) -> tuple[Calibration, int]:
    """Return the calibration, and how many of the labelled questions about one image were used for it."""
    labelled = (item for item in items if (item.evidence or item.expected) and _is_single_image(item))
    items = list(islice(labelled, _MAX_SCENE_COUNT))
    if not all(item.evidence for item in items):
        reasoner.prepare(progress=report)  # Those items are located by `ask`, which needs a profile.
    scenes = []
    for done, item in enumerate(items):
        report("Reading your questions", done, len(items))
        if scene := _build_scene(reasoner, item):
            scenes.append(scene)
    return calibrate(reasoner.backend, scenes, report), len(scenes)


def _is_single_image(item: Item) -> bool:
    media = read_media(item.files)
    return isinstance(media, tuple) and len(media) == 1


def _build_scene(reasoner: Reasoner, item: Item) -> CalibrationScene | None:
    """Return a crop that contains the question's target, or None if that cannot be located."""
    targets = plan_question(Question(item.question), item.targets, reasoner.backend).targets
    if len(targets) != 1 or not (
        box := item.evidence[0] if item.evidence else _locate_target(reasoner, item)
    ):
        return None
    picture, rng = read_image(item.files[0]), random.Random(item.id)
    side = max(_SCENE_SCALE * get_mean_side(box), 2 * max(get_size(box)))
    x, y = (middle + side * rng.uniform(-0.25, 0.25) for middle in get_centre(box))
    crop = build_square_box((x, y), side, picture.box)
    scale = SIDE / max(get_size(crop))
    width, height = (max(1, round(scale * each)) for each in get_size(crop))
    x0, y0, x1, y1 = (round(scale * (edge - crop[axis % 2])) for axis, edge in enumerate(box))
    target = SceneTarget(targets[0], item.question, (x0, y0, x1, y1))
    return CalibrationScene(
        picture.to_pil(crop, (width, height)), [target], is_text=measure_page(picture) is not None
    )


def _locate_target(reasoner: Reasoner, item: Item) -> Box | None:
    """Return the centre of the crop that led to the correct answer, as a substitute for labelled evidence."""
    job = item.build_job(with_targets=True)
    result = reasoner.ask(
        job.image, job.question, options=job.orders[0], targets=job.targets, context=job.context
    )
    if len(result.boxes) != 1 or not grade_order(item, 0, result.answer, result.choice):
        return None
    (crop,) = result.boxes.values()
    return build_square_box(get_centre(crop), get_mean_side(crop) / 3, crop)
