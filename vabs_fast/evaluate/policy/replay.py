"""Runs the default mode's own loop on a recording, without a model."""

from typing import NamedTuple

from vabs_fast.evaluate.policy.recording import Recording
from vabs_fast.scoring.calibration.policy import Policy
from vabs_fast.search.anytime import Belief, Outcome, Step, run_anytime_search
from vabs_fast.utils.deadline import Deadline


class Replay(NamedTuple):
    score: float
    confidence: float
    cost: float


def replay_recording(recording: Recording, policy: Policy, effort: str) -> Replay:
    steps = recording.steps

    def build_step(index: int) -> Step[int]:
        children = [build_step(n) for n, step in enumerate(steps) if step.parent == index]
        return Step(steps[index].action, lambda: Outcome(steps[index].observation, index, children))

    result = run_anytime_search(build_step(0), policy, effort, Deadline())
    score = score_belief(result.belief, steps[result.draft].score, policy)
    return Replay(score, result.belief.confidence, sum(action.cost for action, _ in result.history))


def score_belief(belief: Belief, recorded_score: float, policy: Policy) -> float:
    if belief.presence_probability is None:
        return recorded_score
    return float((belief.presence_probability >= policy.presence_threshold) == recorded_score)
