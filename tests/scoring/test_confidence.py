"""Presence, confidence, and the probability of an answer's content."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vabs_fast.backends.base import Generation
from vabs_fast.scoring.answer import compute_content_probability
from vabs_fast.scoring.calibration.profile import Profile, Scale
from vabs_fast.scoring.confidence import (
    FIELD_PRESENCE,
    SEARCH_PRESENCE,
    PresenceFeatures,
    compute_confidence,
    estimate_presence,
)


def compute_probability(tokens, question):
    texts, logprobs = zip(*tokens, strict=True)
    return compute_content_probability(Generation("".join(texts), tokens=texts, logprobs=logprobs), question)


def test_sentence_that_only_repeats_the_question_has_probability_zero():
    echo = [(text, -0.01) for text in (" An", " error", " is", " raised", " for", " g", "zip", ".")]
    question = "Which error is raised for gzip?"
    assert compute_probability(echo, question) == 0
    assert compute_probability([*echo, (" Bad", -1), ("File", -1)], question) == pytest.approx(math.exp(-2))


def test_function_words_and_question_words_do_not_lower_the_probability():
    question = "What colour is the van?"
    sentence = [(" The", -1), (" van", -1), (" is", -1), (" red", -0.1), (".", -1), ("", -1)]
    assert compute_probability(sentence, question) == pytest.approx(math.exp(-0.1))
    assert compute_probability([(" Left", -0.7), (".", -1)], "Left or right?") == pytest.approx(
        math.exp(-0.7)
    )
    assert compute_probability([("", -0.1)], question) == 0
    assert compute_content_probability(Generation("red"), question) is None


@pytest.mark.parametrize(
    ("factors", "expected"), [((0.6, 0.0), 0), ((0.6, None), 0.6), ((0.5, 0.5), 0.25), ((None,), None)]
)
def test_confidence_distinguishes_zero_from_unknown(factors, expected):
    assert compute_confidence(*factors) == expected


@given(log_odds=st.floats(-20, 20))
def test_uncalibrated_presence_depends_only_on_the_raw_log_odds(log_odds):
    features = PresenceFeatures(Profile().normalize_evidence(log_odds), focus=3, is_calibrated=False)
    assert estimate_presence(FIELD_PRESENCE, features, 2) == pytest.approx(1 / (1 + math.exp(-log_odds)))
    assert estimate_presence(SEARCH_PRESENCE, features, 2) == pytest.approx(
        1 / (1 + math.exp(1.5 - log_odds))
    )


def test_narrow_focus_scale_does_not_amplify_noise():
    wide, narrow = (Profile(focus=Scale(-3 - gap, -3 + gap)) for gap in (1, 0.05))
    assert [wide.normalize_focus(value) for value in (-4, -2)] == [0, 1]
    assert 0.5 < narrow.normalize_focus(-2.9) < 0.6
