"""Fuzzes the parsers of questions, options, settings and replies."""

import json
from types import SimpleNamespace

from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.fuzzing import (
    NUMBERS,
    TEXT,
    VALUES,
    fuzz,
    may_refuse,
    spoilt,
)
from vabs_fast import Config
from vabs_fast.backends.base import Generation
from vabs_fast.cli.options import SearchOptions, parse_grid
from vabs_fast.config import PRESETS
from vabs_fast.parsing import temporal
from vabs_fast.parsing.boxes import parse_boxes
from vabs_fast.parsing.planner import plan_question
from vabs_fast.parsing.question import LETTERS, match_option, parse_question
from vabs_fast.parsing.targets import MAX_PARSED_TARGETS
from vabs_fast.pipelines.detection.counting import parse_counted_object


@fuzz
@given(TEXT, TEXT, st.none() | st.lists(TEXT | NUMBERS, max_size=4))
def test_parse_question(text, reply, options):
    with may_refuse():
        question = parse_question(text, options)
        assert question.text.strip()
        assert all(question.options)
        assert len(question.options) in (0, *range(2, 27))
        assert match_option(reply, question.options) in (None, *range(len(question.options)))


@fuzz
@given(
    st.lists(st.text("xyz019-", min_size=1), min_size=2, max_size=26),
    st.sampled_from(["({}) {}", "{}. {}", "{}) {}", "{}: {}"]),
    st.sampled_from([LETTERS, LETTERS.lower()]),
    st.sampled_from([" ", "\n", "\r\n", "\n  "]),
)
def test_inline_options_round_trip(options, style, letters, separator):
    list_text = "".join(separator + style.format(*each) for each in zip(letters, options, strict=False))
    assert parse_question("Which?" + list_text) == parse_question("Which?", options)


SETTINGS = st.tuples(st.sampled_from(list(vars(Config()))) | TEXT, VALUES.map(json.dumps) | TEXT).map(
    "=".join
)


@fuzz
@given(st.sampled_from(list(PRESETS)), st.lists(SETTINGS | TEXT, min_size=1, max_size=2))
def test_config_overrides_round_trip(preset, overrides):
    with may_refuse():
        config = SearchOptions(preset=preset, setting=overrides).config()
        serialized = [f"{name}={json.dumps(value)}" for name, value in vars(config).items()]
        assert SearchOptions(setting=serialized).config() == config


@fuzz
@given(spoilt("4x5").map(str))
def test_grid_round_trips(text):
    with may_refuse():
        rows, columns = parse_grid(text)
        assert parse_grid(f"{rows}x{columns}") == (rows, columns)


QUESTIONS = [
    "What's the colour of the man with a hat? Answer briefly.",
    'Look. Is the "STOP" sign left of the soda can or right of it?',
    "Is there a dog on the green and white sofa?",
    "What does the sign say?",
    "How many red buses are there in the picture?",
    "Please count the number of people.",
    "When does the dog first appear in the video?",
    "How long is the van visible for the second time?",
    "Just after the last man leaves, what happens?",
    "Which appears first, the dog or the cat?",
]
WORDS = sorted({word for question in QUESTIONS for word in question.split()})
# A case-insensitive regex matches these as i and s, but `str.lower` does not map them to those.
CASE_FOLDING_VARIANTS = [{"i": "\u0131"}, {"i": "\u0130"}, {"s": "\u017f"}]


@st.composite
def mutate_question(draw):
    """Replace or drop a few words of a question, and substitute case-folding variants."""
    words = draw(st.sampled_from(QUESTIONS)).split()
    for _ in range(draw(st.integers(0, 2))):
        index = draw(st.integers(0, len(words)))
        words[index : index + draw(st.integers(0, 3))] = draw(
            st.lists(st.sampled_from(WORDS) | TEXT, max_size=2)
        )
    letters = str.maketrans(draw(st.sampled_from([{}, *CASE_FOLDING_VARIANTS])))
    index = draw(st.integers(0, len(words)))
    return " ".join([*words[:index], *(word.translate(letters) for word in words[index:])])


@fuzz
@given(mutate_question())
def test_plan_and_count_parsers(text):
    with may_refuse():
        question = parse_question(text)
        plan = plan_question(question, (), SimpleNamespace(generate=lambda *_: [Generation("coche")]))
        assert len(plan.targets) <= MAX_PARSED_TARGETS
        assert all(target.strip() and target in f"coche {question.text}" for target in plan.targets)
        target = parse_counted_object(question.text)
        assert target is None or target.strip()


@fuzz
@given(mutate_question())
@example("Which appears f\u0131rst, the dog or the cat?")
@example("\u017fecond car")
def test_temporal_parsers(text):
    core_question, events = temporal.extract_core_question(text), [temporal.parse_ordinal_event(text)]
    if timed_event := temporal.parse_timed_event(core_question):
        events.append(timed_event[1])
    if clause := temporal.parse_temporal_clause(core_question):
        assert clause.main_clause in core_question
        events.append(clause.event)
    assert {event.ordinal_index for event in events} <= {None, -1, 0, 1, 2}
    if order_question := temporal.parse_order_question(core_question, ()):
        assert order_question[0] in (0, -1)
        assert all(name in core_question for name in order_question[1])


@fuzz
@given(spoilt("It is at [1, 20.5, 300, 400], or at (1,2),(3,4).").map(str))
def test_parse_boxes(reply):
    assert all(len(box) == 4 and 0 <= min(box) <= max(box) <= 1e5 for box in parse_boxes(reply))
