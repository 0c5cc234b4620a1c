"""The anytime loop, on steps with given observations and a simulated clock."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vabs_fast.scoring.calibration.policy import Policy
from vabs_fast.search.anytime import Action, Observation, Outcome, Step, run_anytime_search
from vabs_fast.utils.cancellation import check_interrupt
from vabs_fast.utils.deadline import Deadline, StepTimer

# The confidence follows the answer's probability, and every step recovers half of the wrong answers.
POLICY = Policy({"log_odds": 4.6, "support": 2}, {}, {}, 0.5, {})


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    return now


def build_step(name, probability, cost=1, children=(), answer=None, clock=None, seconds=None):
    def run():
        for _ in range(10 if clock else 0):
            check_interrupt()
            clock[0] += (seconds or cost) / 10
        return Outcome(Observation(answer or name, probability), name, children)

    return Step(Action("reading", name, cost), run)


def search(first_step, min_benefit=0.05, deadline=None, effort="high", **options):
    policy = replace(POLICY, min_benefit={effort: min_benefit})
    result = run_anytime_search(first_step, policy, effort, deadline or Deadline(), **options)
    return result, [action.name for action, _ in result.history]


def test_cheapest_step_runs_first_and_a_confident_answer_ends_the_search():
    result, names = search(
        build_step("overview", 0.2, 1, [build_step("tiling", 0.9, 5), build_step("crop", 0.95)])
    )
    assert (names, result.draft) == (["overview", "crop"], "crop")
    assert result.belief.confidence == pytest.approx(0.95, abs=0.01)


def test_worse_answer_does_not_replace_the_best_one():
    result, names = search(build_step("overview", 0.4, 1, [build_step("crop", 0.1)]))
    assert (names, result.draft) == (["overview", "crop"], "overview")


def test_effort_bounds_the_cost_of_the_later_steps():
    steps = [build_step(name, 0.1, cost) for name, cost in (("a", 2), ("b", 3), ("c", 4))]
    assert search(build_step("overview", 0.1, 9, steps), effort="low")[1] == ["overview", "a", "b"]


def test_agreement_outweighs_a_more_probable_answer():
    steps = [build_step("a", 0.5, answer="7"), build_step("b", 0.5, answer="7")]
    assert search(build_step("overview", 0.6, 1, steps))[0].draft in ("a", "b")


@pytest.mark.parametrize(
    ("probability", "has_fallback", "expected"), [(0.3, True, 2), (0.3, False, 1), (0.7, True, 1)]
)
def test_only_a_doubtful_answer_falls_back_whatever_the_cost(probability, has_fallback, expected):
    first_step = build_step("overview", probability, 1, [build_step("native", 0.9, 100)])
    assert len(search(first_step, has_fallback=has_fallback)[1]) == expected


@given(st.lists(st.tuples(st.floats(0, 1), st.floats(0.5, 20)), max_size=6), st.floats(0.001, 0.5))
def test_lower_threshold_only_adds_steps(steps, threshold):
    first_step = build_step("first", 0.1, 1, [build_step(str(n), *step) for n, step in enumerate(steps)])
    (_, few), (_, many) = search(first_step, threshold), search(first_step, threshold / 4)
    assert many[: len(few)] == few


def test_step_that_cannot_finish_is_not_started(clock):
    steps = [build_step("crop", 0.2, 1, clock=clock), build_step("tiling", 0.99, 5, clock=clock)]
    _, names = search(build_step("overview", 0.1, 1, steps, clock=clock), deadline=(deadline := Deadline(4)))
    assert (names, deadline.has_limited_work, clock[0]) == (["overview", "crop"], True, pytest.approx(2))


def test_step_that_overruns_its_estimate_is_interrupted(clock):
    slow_step, deadline = build_step("crop", 0.99, 1, clock=clock, seconds=5), Deadline(3.2)
    result, _ = search(build_step("overview", 0.1, 1, [slow_step], clock=clock), deadline=deadline)
    assert (result.draft, deadline.has_limited_work, clock[0]) == ("overview", True, pytest.approx(3.5))


def test_sufficient_budget_limits_nothing(clock):
    first_step = build_step("overview", 0.1, 1, [build_step("crop", 0.99, clock=clock)], clock=clock)
    assert search(first_step, deadline=(deadline := Deadline(3)))[0].draft == "crop"
    assert not deadline.has_limited_work


def test_one_slow_run_does_not_disable_a_step(clock):
    timer = StepTimer()
    for name, seconds in (("overview", 1), ("overview", 1), ("text", 50)):
        timer.record(name, 1, seconds)
    assert [Deadline(5, timer).allows("text", 1) for _ in range(2)] == [False, True]


def test_inner_deadline_passes_on_an_outer_ones_expiry(clock):
    outer, inner, reached = Deadline(1), Deadline(), []

    def overrun():
        clock[0] += 2
        check_interrupt()

    assert outer.run(lambda: reached.append(inner.run(overrun))) is None
    assert (reached, outer.has_limited_work, inner.has_limited_work) == ([], True, False)
