"""The search targets that are derived from a question's words."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vabs_fast.backends.base import Generation
from vabs_fast.parsing.noun_phrases import FUNCTION_WORDS
from vabs_fast.parsing.planner import Plan, extract_query, plan_question
from vabs_fast.parsing.question import Question

MODEL = SimpleNamespace(generate=lambda *_: [Generation("coche")])


def build_plan(text, given_targets=()):
    return plan_question(Question(text), given_targets, MODEL)


@pytest.mark.parametrize(
    "question",
    [
        "Describe this image.",
        "What is the weather like?",
        "Is this a kitchen?",
        "What animal is this?",
        "Summarise the video.",
        "Transcribe all the text on the sign.",
        "How many chairs are there?",
        "Which bar is the highest?",
        "Was it taken at night?",
        "Is there anything unusual here?",
        "Are there more cars than bikes?",
    ],
)
def test_global_question_has_no_target(question):
    assert build_plan(question).targets == ()


@pytest.mark.parametrize(
    ("question", "target"),
    [
        ("What's the colour of the soda can?", "soda can"),
        ("What does the parking sign say?", "parking sign"),
        ("What is the woman holding?", "woman"),
        ("How tall is the red building?", "red building"),
        ("What is the serial number on this form?", "serial number"),
        ("Which firm is named on the green and white van by the wall?", "green and white van"),
        ("Read the label on the bottle.", "bottle"),
        ("How many people are in the boat?", "boat"),
        ("What is on the shelf? Answer with a single word.", "shelf"),
        ("Look at the street. What is on the van?", "van"),
        ("There is a plaque here. What does it say?", "plaque"),
    ],
)
def test_detail_question_has_one_target(question, target):
    assert build_plan(question) == Plan((target,), asks_presence=False, is_local=True)


@pytest.mark.parametrize(
    ("question", "target"),
    [
        ("Is there an owl?", "owl"),
        ("Are there cars in the photo?", "cars"),
        ("Does this picture have a dog on the sofa?", "dog on the sofa"),
        ("Could you spot any ducks?", "ducks"),
    ],
)
def test_indefinite_object_in_yes_no_question_asks_presence(question, target):
    assert build_plan(question)[:2] == ((target,), True)


@pytest.mark.parametrize(
    ("question", "targets"),
    [
        ("Where is the statue?", ("statue",)),
        ("Is the van left or right of the dog?", ("van", "dog")),
        ("Is the cup at the edge of the table left or right of the cat?", ("cup", "cat")),
        ("Is the cup, beside the jug, to the left or right of the cat on the sofa?", ("cup", "cat")),
        ("Is the kite above or below the roof of the barn?", ("kite", "roof")),
        ("Is the boy in red left or right of the boy with a ball?", ("boy in red", "boy with a ball")),
        ("Where is the gate in relation to the shed?", ("gate", "shed")),
    ],
)
def test_location_question_targets_only_located_objects(question, targets):
    assert build_plan(question) == Plan(targets, asks_location=True)


def test_comparison_is_not_local():
    assert build_plan("Is the cup left of the cat?") == Plan(("cup", "cat"))
    assert build_plan("Is the man wearing a hat?") == Plan(("man", "hat"))
    assert build_plan("Is the left tower taller than the right tower?") == Plan(("left tower", "right tower"))
    assert build_plan("Which is nearer, the cup, the cat or the dog?") == Plan(("cup", "cat", "dog"))


def test_model_extracts_non_english_targets_and_given_targets_override():
    assert build_plan("¿De qué color es el coche?").targets == ("coche",)
    assert build_plan("Describe this image.", ["van"]).targets == ("van",)


@given(
    st.lists(
        st.sampled_from([*sorted(FUNCTION_WORDS), "dog", "red", "?", ",", "left", '"', "sitting"]), min_size=1
    )
    | st.lists(st.text(min_size=1), min_size=1)
)
def test_targets_are_substrings_of_question(words):
    question = " ".join([*words, "x"]).strip()
    assert all(target and target in question for target in build_plan(question).targets)


@pytest.mark.parametrize(
    ("question", "query"),
    [
        ("Who wrote Linux? Answer in English.", "Who wrote Linux?"),
        ("Answer briefly.\nWho wrote Linux?", "Who wrote Linux?"),
        ("Name the author\nAnswer with one word.", "Name the author"),
    ],
)
def test_query_omits_instructions(question, query):
    assert extract_query(question) == query
