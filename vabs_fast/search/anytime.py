"""The default mode's loop: take the step with the highest expected benefit per cost, until none is worth it.

The benefit is AdaTooler-V's Tool Benefit Score, the accuracy with a step minus that without it, as predicted
by a `Policy`. The loop never calls a model itself, so recorded runs can be replayed through it.
"""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

from scipy.special import logit

from vabs_fast.scoring.calibration.policy import Features, Policy, predict_probability
from vabs_fast.scoring.confidence import NOT_FOUND_FACTOR
from vabs_fast.utils.deadline import Deadline

type StopReason = Literal["confident", "exhausted", "latency_budget"]

CONFIDENT_PROBABILITY = 0.5  # An answer that is more probably wrong than correct is in doubt.
CLEAR_PRESENCE_PROBABILITY = 0.8
FALLBACK_STEP = "native"
DETECTION_STEP = "detect"
LOSSY_DOWNSCALE = 1.75  # An overview that is downscaled this much may hide an object.
# By effort. A model's own tiling has about 13 views, which a search for an absent object should not exceed.
_MAX_COSTS = {"low": 7, "medium": 14, "high": math.inf}


class Action(NamedTuple):
    """What is known of a step before it runs."""

    group: Literal["reading", "target", "presence"]  # the pipeline that offers it
    name: str
    cost: float  # in the time of one view
    features: Features = {}  # noqa: RUF012


class Observation(NamedTuple):
    """What a step found."""

    answer_key: str | None = None  # equal for equivalent answers; None if the step drafted no answer
    probability: float = 0  # of the answer; for a choice, 0 is chance
    features: Features = {}  # noqa: RUF012
    is_final: bool = False  # whether `probability` is the detector's, which ends a presence search


class Step[Draft](NamedTuple):
    action: Action
    run: "Callable[[], Outcome[Draft]]"


class Outcome[Draft](NamedTuple):
    observation: Observation = Observation()
    draft: Draft | None = None
    next_steps: Sequence[Step[Draft]] = ()
    is_time_typical: bool = True  # whether its time predicts the next run's; False after cache hits


type History = Sequence[tuple[Action, Observation]]


class Belief(NamedTuple):
    step_index: int  # of the history entry with the best answer
    confidence: float
    presence_probability: float | None = None  # for a presence question


class SearchResult[Draft](NamedTuple):
    draft: Draft
    belief: Belief
    history: History


def run_anytime_search[Draft](
    first_step: Step[Draft],
    policy: Policy,
    effort: str,
    deadline: Deadline,
    has_fallback: bool = False,
) -> SearchResult[Draft]:
    """`first_step` must draft an answer. With `has_fallback`, a doubtful one gets direct inference."""
    history: list[tuple[Action, Observation]] = []
    drafts: list[Draft | None] = []
    pending: list[Step[Draft]] = []
    step, outcome = first_step, _run_step(first_step, deadline)
    while True:
        history.append((step.action, outcome.observation))
        drafts.append(outcome.draft)
        pending += outcome.next_steps
        belief = compute_belief(history, policy)
        if has_fallback and "chance" in (best := history[belief.step_index][1]).features:
            # A borrowed policy may not overrule a model that is itself undecided between the options.
            belief = belief._replace(confidence=min(belief.confidence, best.probability))
        if outcome.observation.is_final:
            break
        remaining_cost = _MAX_COSTS[effort] - sum(action.cost for action, _ in history[1:])
        affordable = [each for each in pending if each.action.cost <= remaining_cost]
        worthwhile = _rank_steps(affordable, history, belief, policy, policy.min_benefit[effort])
        if effort != "low" and _is_doubtful_yes(belief, policy):
            worthwhile[:0] = [each for each in affordable if each.action.name == DETECTION_STEP]
        if effort != "low" and _may_have_missed_target(history, belief, policy):
            worthwhile += [each for each in affordable if each.action.name == "zoom"]
        if has_fallback and belief.confidence < CONFIDENT_PROBABILITY:
            worthwhile += [each for each in pending if each.action.name == FALLBACK_STEP]
        allowed = (each for each in worthwhile if deadline.allows(each.action.name, each.action.cost))
        if not (next_step := next(allowed, None)):
            break
        pending.remove(step := next_step)
        if (next_outcome := deadline.run(partial(_run_step, step, deadline))) is None:
            break
        outcome = next_outcome
    draft = drafts[belief.step_index]
    assert draft is not None
    return SearchResult(draft, belief, history)


def _is_doubtful_yes(belief: Belief, policy: Policy) -> bool:
    """Among many crops of a large photo, one usually resembles an absent object."""
    return policy.presence_threshold <= (belief.presence_probability or 0) < CLEAR_PRESENCE_PROBABILITY


def _may_have_missed_target(history: History, belief: Belief, policy: Policy) -> bool:
    """Each crop of a grid has a low benefit, but only all of them show that a small object is absent."""
    if belief.presence_probability is None:
        has_found = any(action.name == "zoom" and found.answer_key is not None for action, found in history)
        return not has_found and belief.confidence < CONFIDENT_PROBABILITY
    is_lossy = history[-1][1].features["log_downscale"] >= math.log(LOSSY_DOWNSCALE)
    return is_lossy and belief.presence_probability < policy.presence_threshold


def _run_step[Draft](step: Step[Draft], deadline: Deadline) -> Outcome[Draft]:
    start_time = time.perf_counter()
    outcome = step.run()
    if outcome.is_time_typical:
        deadline.timer.record(step.action.name, step.action.cost, time.perf_counter() - start_time)
    return outcome


def _rank_steps[Draft](
    steps: Sequence[Step[Draft]], history: History, belief: Belief, policy: Policy, min_benefit: float
) -> list[Step[Draft]]:
    """Return the steps whose benefit per cost reaches `min_benefit`, the highest first."""

    def compute_rate(step: Step[Draft]) -> float:
        recovery = predict_probability(policy.recovery, build_recovery_features(step.action, history, belief))
        return (1 - belief.confidence) * recovery / step.action.cost

    rated = (step for step in steps if step.action.name != DETECTION_STEP)  # The policy has no fit for it.
    return sorted((step for step in rated if compute_rate(step) >= min_benefit), key=compute_rate)[::-1]


def compute_belief(history: History, policy: Policy) -> Belief:
    action, observation = history[-1]
    if action.group == "presence":  # Its observations are cumulative.
        if observation.is_final:  # The detector proposes no box for some objects.
            probability, absence_factor = observation.probability, NOT_FOUND_FACTOR
        else:
            probability, absence_factor = predict_probability(policy.presence, observation.features), 1
        confidence = (
            probability if probability >= policy.presence_threshold else absence_factor * (1 - probability)
        )
        return Belief(len(history) - 1, confidence, probability)
    beliefs = (
        Belief(index, predict_probability(policy.correctness, build_correctness_features(history, index)))
        for index, (_, observation) in enumerate(history)
        if observation.answer_key is not None
    )
    return max(beliefs, key=lambda belief: belief.confidence)


def build_correctness_features(history: History, index: int) -> Features:
    """Return the features of one answer, with how strongly the other steps' answers agree and disagree."""
    action, own = history[index]
    others = [other for n, (_, other) in enumerate(history) if n != index and other.answer_key is not None]
    return {
        "bias": 1,
        f"{action.group}.{action.name}": 1,
        "probability": own.probability,
        "log_odds": compute_clipped_log_odds(own.probability),
        "support": math.log1p(sum(each.probability for each in others if each.answer_key == own.answer_key)),
        "conflict": max(
            (each.probability for each in others if each.answer_key != own.answer_key), default=0
        ),
        **own.features,
    }


def build_recovery_features(action: Action, history: History, belief: Belief) -> Features:
    return {
        "bias": 1,
        f"{action.group}.{action.name}": 1,
        "confidence": belief.confidence,
        "log_step_count": math.log(len(history)),
        **action.features,
    }


def compute_clipped_log_odds(probability: float) -> float:
    """Return the log-odds, scaled to the range -1 to 1."""
    return float(logit(min(max(probability, 0.01), 0.99)) / logit(0.99))
