"""Runs every step that the default mode offers for a question, and grades each step's answer."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from vabs_fast import __version__
from vabs_fast.evaluate.item import Item
from vabs_fast.evaluate.marking import grade_order
from vabs_fast.evaluate.metrics import grade
from vabs_fast.media import Video
from vabs_fast.parsing.planner import plan_question
from vabs_fast.pipelines import auto
from vabs_fast.pipelines.answer import build_native_views
from vabs_fast.pipelines.detection.counting import is_counting_request
from vabs_fast.pipelines.document.sections import is_document
from vabs_fast.pipelines.steps.drafts import DRAFT_COST, Draft, estimate_cost
from vabs_fast.reasoner import Reasoner
from vabs_fast.request import Request
from vabs_fast.scoring.calibration.policy import get_policy_path, load_default_policy
from vabs_fast.search.anytime import Action, Observation, Step
from vabs_fast.utils.cancellation import ProgressCallback, ignore_progress
from vabs_fast.utils.filesystem import translate_write_errors, write_atomically

FORMAT_VERSION = 1
_MAX_ZOOM_COUNT = 9


class RecordedStep(NamedTuple):
    parent: int | None  # the index of the step that offered it
    action: Action
    observation: Observation
    score: float  # of its answer, from 0 to 1; for a presence question, 1 if the target is present
    answer: str


@dataclass(frozen=True)
class Recording:
    steps: list[RecordedStep]
    direct_cost: float
    direct_score: float | None  # None if direct inference was not run

    @property
    def is_presence(self) -> bool:
        return self.steps[0].action.group == "presence"

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **vars(self)}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Recording":
        if stored["format_version"] != FORMAT_VERSION:
            raise ValueError(f"format_version={stored['format_version']} is from a later release")
        steps = [
            RecordedStep(parent, Action(*action), Observation(*observation), *rest)
            for parent, action, observation, *rest in stored["steps"]
        ]
        return cls(steps, stored["direct_cost"], stored["direct_score"])


def record_questions(
    reasoner: Reasoner,
    items: Sequence[Item],
    directory: Path,
    report_progress: ProgressCallback = ignore_progress,
    runs_direct: bool = False,
    skipped_steps: Sequence[str] = (),
) -> list[Recording]:
    """Record each item, unless `directory` has its recording from the same model, profile and release."""
    identity = (
        reasoner.backend.describe(),
        get_policy_path(reasoner.backend).name,
        reasoner.prepare(),
        __version__,
    )
    recordings = []
    for done, item in enumerate(items):
        report_progress("Recording", done, len(items))
        digest = item.hash_with_media((item.compute_fingerprint(), identity, runs_direct, skipped_steps))
        path = directory / f"{digest}.json"
        if path.is_file():
            recordings.append(Recording.from_dict(json.loads(path.read_bytes())))
        elif recording := record_question(reasoner, item, runs_direct, skipped_steps):
            _save_recording(recording, path)
            recordings.append(recording)
    return recordings


def _save_recording(recording: Recording, path: Path) -> None:
    with translate_write_errors(path):
        write_atomically(
            path, lambda temporary_path: temporary_path.write_text(json.dumps(recording.to_dict()))
        )


def record_question(
    reasoner: Reasoner, item: Item, runs_direct: bool = False, skipped_steps: Sequence[str] = ()
) -> Recording | None:
    """Return None if the policy has no part in `item`. Without a label, direct inference supplies one."""
    job, policy = item.build_job(with_targets=False), load_default_policy()
    direct = None
    if runs_direct or not item.expected:
        direct = reasoner.ask(
            job.image, job.question, options=job.orders[0], context=job.context, mode="direct"
        )

    def grade_answer(text: str, choice: int | None) -> float:
        if item.expected:
            return grade_order(item, 0, text, choice)
        assert direct
        return grade("anls", text, direct.answer) if choice is None else float(choice == direct.choice)

    parsed = Request.parse(job.question, job.orders[0], context=job.context)
    with reasoner.open_request(job.image, parsed) as context:
        request = replace(context, policy=policy)  # The steps are those of a model that has its own fit.
        if isinstance(request.media, Video) or is_counting_request(request):
            return None
        images, plan = auto.list_images(request), plan_question(request.question, (), request.backend)
        pipeline = auto.select_pipeline(request, images, plan, is_text := is_document(images), policy)
        is_present = bool(grade_answer("Yes", None))
        if plan.asks_presence and (is_text or not (is_present or grade_answer("No", None))):
            return None
        steps: list[RecordedStep] = []
        pending: list[tuple[int | None, Step[Draft]]] = [(None, pipeline.build_first_step())]
        while pending:
            parent, step = pending.pop(0)
            if step.action.name in skipped_steps or (step.action.name == "zoom" and _has_enough_zooms(steps)):
                continue
            observation, draft, next_steps, _ = step.run()
            text, choice = draft.answer[:2] if draft else ("", None)
            score = float(is_present) if plan.asks_presence else grade_answer(text, choice) if draft else 0
            pending += [(len(steps), each) for each in next_steps]
            steps.append(RecordedStep(parent, step.action, observation, score, text))
        direct_cost = estimate_cost(request, build_native_views(request)) + DRAFT_COST
    return Recording(steps, direct_cost, grade_answer(direct.answer, direct.choice) if direct else None)


def _has_enough_zooms(steps: list[RecordedStep]) -> bool:
    """Recording stops where no policy would continue: at two clear detections that agree."""
    zooms = [step.observation for step in steps if step.action.name == "zoom"]
    clear_keys = [
        key
        for key, probability, features, _ in zooms
        if min(features.get("evidence", 0), features.get("focus", 0)) > 1
        or (probability > 0.9 and features.get("presence", 0) > 0.5)
    ]
    return len(zooms) >= _MAX_ZOOM_COUNT or len(clear_keys) > len(set(clear_keys))
