"""Fits a policy's logistic models to recordings."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from vabs_fast.evaluate.policy.recording import RecordedStep, Recording
from vabs_fast.evaluate.policy.replay import replay_recording, score_belief
from vabs_fast.scoring.calibration.policy import Features, Policy
from vabs_fast.search.anytime import build_correctness_features, build_recovery_features, compute_belief

_ORDER_COUNT = 4  # Each recording is sampled in this many of the orders that a search could take.
_PRIOR_PRECISION = 0.4  # of each coefficient, in questions
_PRESENCE_THRESHOLDS = np.arange(0.1, 0.71, 0.025).round(3).tolist()
_MIN_RECALL = 0.85  # Direct inference answers Yes readily, and a search must not miss many more objects.
_MIN_PRESENT_COUNT = 10  # With fewer present targets, the prior's threshold is kept.
_BENEFIT_THRESHOLDS = np.geomspace(0.002, 0.5, 40).round(4).tolist()


class _Example(NamedTuple):
    features: Features
    label: float
    weight: float


def fit_policy(recordings: Sequence[Recording], prior: Policy) -> Policy:
    """Return the policy of maximum posterior probability. With few recordings, it stays near `prior`."""
    answered = [each for each in recordings if not each.is_presence]
    searched = [each for each in recordings if each.is_presence]
    presence_examples = [
        _Example(step.observation.features, step.score, 1 / len(each.steps))
        for each in searched
        for step in each.steps
    ]
    policy = replace(
        prior,
        correctness=_fit_logistic(
            [row for each in answered for row in _sample_answers(each)], prior.correctness
        ),
        presence=_fit_logistic(presence_examples, prior.presence),
    )
    # The recovery rate and the presence threshold depend on each other.
    for _ in range(2):
        examples = [row for each in recordings for row in _sample_recoveries(each, policy)]
        policy = replace(policy, recovery=_fit_logistic(examples, prior.recovery))
        policy = _fit_presence_threshold(searched, policy)
    return policy


def fit_min_benefit(
    sets: Sequence[Sequence[Recording]], policy: Policy, cost_fractions: Mapping[str, float]
) -> Policy:
    """Give each effort the lowest threshold that keeps its mean fraction of direct inference's cost."""

    def measure_fraction(effort: str, threshold: float) -> float:
        candidate = replace(policy, min_benefit={effort: threshold})
        return fmean(
            sum(replay_recording(each, candidate, effort).cost for each in recordings)
            / sum(each.direct_cost for each in recordings)
            for recordings in sets
        )

    thresholds = {
        effort: next((each for each in _BENEFIT_THRESHOLDS if measure_fraction(effort, each) <= limit), 1)
        for effort, limit in cost_fractions.items()
    }
    return replace(policy, min_benefit=thresholds)


def _fit_presence_threshold(recordings: Sequence[Recording], policy: Policy) -> Policy:
    present = [each for each in recordings if each.steps[0].score]
    if len(present) < _MIN_PRESENT_COUNT:
        return policy

    def rate_policy(candidate: Policy) -> tuple[float, float]:
        recall, accuracy = (
            fmean(replay_recording(each, candidate, "medium").score for each in group)
            for group in (present, recordings)
        )
        return min(recall, _MIN_RECALL), accuracy

    return max((replace(policy, presence_threshold=each) for each in _PRESENCE_THRESHOLDS), key=rate_policy)


def _sample_states(recording: Recording) -> Iterator[tuple[list[RecordedStep], list[RecordedStep]]]:
    """Yield the steps taken and the steps on offer, along a few random orders that favour cheap steps."""
    steps, generator = recording.steps, random.Random(0)
    for _ in range(_ORDER_COUNT):
        taken, offered = list[RecordedStep](), [0]
        while offered:
            (index,) = generator.choices(offered, [steps[n].action.cost ** -2 for n in offered])
            offered = [n for n in offered if n != index] + [
                n for n, step in enumerate(steps) if step.parent == index
            ]
            taken = [*taken, steps[index]]
            yield taken, [steps[n] for n in offered]


def _sample_answers(recording: Recording) -> list[_Example]:
    """Each drafted answer has the same total weight, however many states it appears in."""
    states: dict[int, list[Features]] = {}
    for taken, _ in _sample_states(recording):
        history = [(step.action, step.observation) for step in taken]
        for index, step in enumerate(taken):
            if step.observation.answer_key is not None:
                states.setdefault(recording.steps.index(step), []).append(
                    build_correctness_features(history, index)
                )
    # One question's answers are correlated, so together they count as at most two questions.
    weight = min(1, 2 / len(states))
    return [
        _Example(features, recording.steps[index].score, weight / len(rows))
        for index, rows in states.items()
        for features in rows
    ]


def _sample_recoveries(recording: Recording, policy: Policy) -> Iterator[_Example]:
    for taken, offered in _sample_states(recording):
        history = [(step.action, step.observation) for step in taken]
        belief = compute_belief(history, policy)
        error = 1 - score_belief(belief, taken[belief.step_index].score, policy)
        for step in offered if error else ():
            score = step.score
            if recording.is_presence:
                score = score_belief(compute_belief([(step.action, step.observation)], policy), score, policy)
            yield _Example(build_recovery_features(step.action, history, belief), score, error / _ORDER_COUNT)


def _fit_logistic(examples: Sequence[_Example], prior: Features) -> dict[str, float]:
    names = sorted({*prior, *(name for example in examples for name in example.features)})
    if not examples:
        return dict(prior)
    inputs = np.array([[example.features.get(name, 0) for name in names] for example in examples], float)
    labels, weights = np.array([example[1:] for example in examples]).T
    mean = np.array([prior.get(name, 0) for name in names], float)

    def compute_loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        logits, offset = inputs @ coefficients, coefficients - mean
        loss = weights @ (np.logaddexp(0, logits) - labels * logits) + _PRIOR_PRECISION * offset @ offset / 2
        return loss, inputs.T @ (weights * (expit(logits) - labels)) + _PRIOR_PRECISION * offset

    return dict(
        zip(names, minimize(compute_loss, mean, jac=True, method="L-BFGS-B").x.round(3).tolist(), strict=True)
    )
