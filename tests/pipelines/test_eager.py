"""The eager search and its gate, on a scripted model whose every answer is known."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import oracle
from tests.support.scripted_search import IMAGE, Scripted, holds, sees_the_van
from vabs_fast import Config, InputError, ModelError, Reasoner
from vabs_fast.search.node import get_best_node

WHOLE = (0, 0, 1000, 1000)
OPTIONS = ["red", "white"]


def ask(backend, targets="van", options=OPTIONS, **arguments):
    return Reasoner(backend).ask(
        IMAGE, "What colour?", options=options, targets=targets, mode="search", **arguments
    )


def run_reference_search(rate, depth, width, sure, margin):
    """The best box and every box observed, where the observer alone ranks."""
    beam, observed = [WHOLE], [WHOLE]
    for _ in range(depth):
        scores = {}
        threshold = max(sure, rate(beam[0], "Is there a van") - margin)
        for parent in beam:
            for name in sorted(oracle.CORNERS, key=lambda name: -rate(parent, f"Is the van in the {name}")):
                box = oracle.corner(parent, name, 56)
                scores[box] = rate(box, "Is there a van")
                if scores[box] >= threshold:
                    break
            if max(scores.values()) >= sure:
                break
        observed += scores
        eligible = [box for box in scores if scores[box] >= max(scores.values()) - margin]
        beam = sorted(eligible, key=scores.get, reverse=True)[:width]
    return beam[0], observed


@given(
    seed=st.integers(0, 10**6),
    width=st.integers(1, 4),
    sure=st.sampled_from([-9.0, 0.0, 1.5, 9.0]),
    margin=st.sampled_from([0.0, 1.0, 20.0]),
)
def test_eager_search_matches_the_reference(seed, width, sure, margin):
    def rate(box, text):
        corner = next((name for name in oracle.CORNERS if name in text), "")
        return random.Random(f"{seed} {box} {corner}").gauss(0, 1.5)

    model = Scripted(rate)
    config = Config(zoom=0.56, sure=sure, margin=margin, beam_width=width, depth=3, prior_weight=0)
    result = ask(model, config=config)
    assert (get_best_node(result.trace).state, model.observed) == run_reference_search(
        rate, 3, width, sure, margin
    )
    assert {node.state for node in result.trace if node.observer_evidence is not None} == set(
        model.observed[1:]
    )


def test_confident_thinker_cannot_keep_an_unobserved_or_empty_crop():
    result = ask(
        Scripted(lambda box, text: 9.0 * ("top-left" in text) + sees_the_van(box, text)), config="eager"
    )
    assert all(holds(node.state) for node in result.trace if node.rank is not None)


@pytest.mark.parametrize(
    ("rate", "reply", "depth"),
    [
        (sees_the_van, lambda box: [0.99, 0.01], 1),
        (sees_the_van, lambda box: [0.6, 0.4] if box == WHOLE else [0.99, 0.01], 1),
        (sees_the_van, lambda box: [0.9, 0.1], 4),
        (sees_the_van, lambda box: [0.99, 0.01] if box == WHOLE else [0.01, 0.99], 2),
        (lambda box, text: -2.0, lambda box: [0.99, 0.01], 4),
    ],
    ids=["stable", "probability rises", "improbable", "choice changes", "target not detected"],
)
def test_gate_needs_a_detected_target_and_a_repeated_probable_answer(rate, reply, depth):
    assert ask(Scripted(rate, reply), config="eager").trace[-1].depth == depth


@pytest.mark.parametrize("arguments", [{"options": None}, {"targets": ["van", "dog"]}], ids=str)
def test_no_gate_stops_an_open_question_or_one_about_several_targets(arguments):
    model = Scripted(sees_the_van, lambda box: [0.99, 0.01])
    assert ask(model, config="eager", **arguments).trace[-1].depth == 4


def test_open_answer_pads_a_tight_crop():
    for preset, box in [("eager", (370, 0, 1000, 630)), ("default", (300, 0, 1000, 700))]:
        assert ask(Scripted(sees_the_van), options=None, depth=1, config=preset).boxes["van"] == box


def test_the_gate_sees_the_same_prompt_in_any_order_of_options():
    prompts = []
    for options in (OPTIONS, OPTIONS[::-1]):
        model = Scripted(sees_the_van)
        model.score_choices = lambda prompt, _: prompts.append(prompt) or [[0.99, 0.01]]
        ask(model, config="eager", options=options)
    assert prompts[:2] == prompts[3:5]
    assert prompts[2] != prompts[5]


def test_nan_score_raises_model_error():
    with pytest.raises(ModelError, match="NaN"):
        ask(Scripted(lambda box, text: 0.0 if box == WHOLE else math.nan), config="eager")


@pytest.mark.parametrize(
    "settings",
    [
        {"sure": 3, "delta": 1},
        {"sure": 3, "strategy": "mcts"},
        {"settled": 0.9},
        {"margin": 2},
        {"zoom": 0.4},
    ],
    ids=str,
)
def test_conflicting_settings_are_rejected(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        Config(**settings)
