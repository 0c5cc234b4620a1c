"""`ask` on a clip in which a red disc appears twice, with a blue one between."""

import re
from dataclasses import replace

import pytest

from tests.support.disc_clips import DiscBackend, build_footage, build_visit
from tests.support.scripted import build_reasoner
from tests.support.scripted_agent import ScriptedAgentBackend
from vabs_fast import Config, InputError, Reasoner, trace_page
from vabs_fast.agent.wire import Call
from vabs_fast.media import open_video
from vabs_fast.parsing.temporal import Event, parse_timed_event
from vabs_fast.parsing.timestamps import parse_time_reference
from vabs_fast.pipelines.video.span_answers import SpanAnswer, select_option
from vabs_fast.web.contents import build_contents


@pytest.fixture(scope="module")
def clip():
    return build_footage(
        [build_visit("red", 13, 19), build_visit("blue", 24, 30, x=20), build_visit("red", 41, 50)], 50
    ).draw()


def ask_video(clip, question, **options):
    return build_reasoner(model := DiscBackend()).ask(clip, question, **options), model


@pytest.mark.parametrize(
    ("question", "numbers"),
    [
        ("When does the red disc first appear?", [13]),
        ("At what time does a red disc show up for the second time in this video?", [41]),
        ("When does the red disc last appear?", [41]),
        ("When is the blue disc last seen?", [30]),
        ("When is the red disc on screen?", [13, 19, 41, 50]),
        ("When do we first see the blue disc? Answer briefly.", [24]),
        ("When does the red disc leave the frame?", [19]),
        ("How many times does the red disc appear in the clip?", [2]),
        ("How often is a green disc visible?", [0]),
        ("How long is the red disc visible?", [15]),
        ("When does the red disc appear after the blue disc?", [41]),
        ("Before the blue disc appears, how long is the red disc on screen?", [6]),
        ("When is the blue disc not visible?", [0, 24, 30, 50]),
        ("When isn't the red disc on screen?", [0, 13, 19, 41]),
        ("When is there no blue disc?", [0, 24, 30, 50]),
        ("When can't we see the blue disc?", [0, 24, 30, 50]),
        ("When is the green disc out of view?", [0, 50]),
        ("When is there a blue disc?", [24, 30]),
        ("When is the blue disc no longer visible?", [30]),
        ("When is the blue disc not visible anymore?", [30]),
        ("When does the blue disc stop being visible?", [30]),
        ("How long is the red disc absent?", [35]),
        ("How many times is the red disc off-screen?", [2]),
        ("When does the red disc appear after 30 seconds?", [41]),
        ("How long is the red disc visible between 0:15 and 0:45?", [8]),
        ("In the last 20 seconds, how long is the red disc visible?", [9]),
    ],
)
def test_time_or_count_is_computed_from_spans(clip, question, numbers):
    result, _ = ask_video(clip, question)
    assert list(map(float, re.findall(r"\d+(?:\.\d)?", result.answer))) == pytest.approx(numbers, abs=0.5)


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("When does the green disc appear?", "No green disc was found."),
        ("When does the red disc last disappear?", "It is still on screen at the end."),
        ("Does a green disc ever appear?", "No."),
        ("Does a green disc never appear?", "Yes."),
        ("Is the red disc never visible?", "No."),
        ("Isn't the red disc visible?", "Yes."),
        ("Is there no green disc?", "Yes."),
        ("Is there no blue disc? (A) Yes (B) No", "No"),
        ("Is the red disc ever not visible?", "Yes."),
        ("Is the red disc always on screen?", "No."),
        ("Is the red disc always on screen after 45 s?", "Yes."),
        ("When is the red disc not visible after 45 s?", "The red disc is on screen throughout."),
        ("Is there no blue disc after the red disc last appears?", "Yes."),
        ("Does the blue disc appear while the red disc is last not visible?", "Yes."),
        ("Does the red disc appear before the blue disc?", "Yes."),
        ("Does the blue disc appear before the red disc does?", "No."),
        ("Does the blue disc appear after the red disc leaves?", "Yes."),
        ("Which appears first, the blue disc or the red disc?", "The red disc."),
        ("What appears first? (A) a blue disc (B) a red disc (C) a green disc", "a red disc"),
        ("How many times does the red disc appear? (A) never (B) twice (C) three times", "twice"),
        ("When does the red disc last appear? (A) 0:15 (B) 0:40 (C) 2 minutes in", "0:40"),
    ],
)
def test_order_absence_and_options(clip, question, answer):
    assert ask_video(clip, question)[0].answer == answer


@pytest.mark.parametrize(
    ("options", "choice"),
    [
        (["At about 10 s", "around 30 seconds in"], 1),
        (["Before 10 s", "After 10 s"], None),
        (["3 times", "More than 3 times"], None),
        (["In the first 10 seconds", "In the last 5 seconds"], None),
        (["five", "twenty-one"], None),
    ],
)
def test_only_plain_quantities_are_compared(options, choice):
    assert select_option(SpanAnswer("At 21.0 s.", 21), options) == choice


@pytest.mark.parametrize(
    ("question", "timestamps"),
    [
        ("When does the red disc appear?", {"red disc": 13, "red disc 2": 41}),
        ("When does the red disc last appear?", {"red disc": 41}),
        ("When does the red disc leave?", {"red disc": 19}),
        ("When is the blue disc last seen?", {"blue disc": 30}),
    ],
)
def test_evidence_is_each_answered_moment(clip, question, timestamps):
    result, _ = ask_video(clip, question)
    assert result.found_in == pytest.approx(timestamps, abs=1)
    assert result.place == min(result.found_in.values())
    for name, (x0, y0, x1, y1) in result.boxes.items():
        crop = open_video(clip).frame_at(result.found_in[name])[y0:y1, x0:x1].int()
        assert (crop.amax(2) - crop.amin(2)).max() > 128


def test_evidence_of_absence_is_a_frame_without_the_object(clip):
    result, _ = ask_video(clip, "When is the red disc not visible?")
    assert (result.place < 13, result.boxes, result.missing) == (True, {}, [])


@pytest.mark.parametrize("subject", ["no entry sign", "do not enter sign", "missing dog poster"])
def test_negative_word_in_a_name_is_not_a_negation(subject):
    assert parse_timed_event(f"When is the {subject} visible") == ("when", Event(subject, "stays"))


@pytest.mark.parametrize(
    ("phrase", "interval"),
    [
        ("at 36 seconds", (36, 36)),
        ("at the 36-second mark", (36, 36)),
        ("around 1:05", (65, 65)),
        ("at 1 min 20.5s", (80.5, 80.5)),
        ("at second 7", (7, 7)),
        ("2 minutes in", (120, 120)),
        ("at the end", (200, 200)),
        ("between 1 and 2 minutes", (60, 120)),
        ("between 10 s and 20 s", (10, 20)),
        ("from 0:10 to 1:10", (10, 70)),
        ("in the last minute", (140, 200)),
        ("before 5 s", (0, 5)),
        ("at 9:30 pm", None),
        ("at the end of the road", None),
        ("in the second row", None),
        ("at 10 s or 20 s", None),
    ],
)
def test_time_reference_is_parsed(phrase, interval):
    expected = interval and (*interval, "What happens")
    assert parse_time_reference(f"What happens {phrase}", 200) == expected
    assert parse_time_reference(f"{phrase}, What happens", 200) == expected


def test_named_moment_is_used_and_shown(clip):
    result, model = ask_video(clip, "What is happening at 27 seconds?")
    assert (result.answer, result.place, model.get_prompt_timestamps()) == ("blue", 27, [26, 27, 28])
    result, _ = ask_video(clip, "What is on the red disc at 0:45?")
    assert (result.answer, result.found_in) == ("red", {"red disc": 45})
    assert ask_video(clip, "What happens at the end of the video?")[0].place == pytest.approx(50, abs=0.1)
    with pytest.raises(InputError, match="outside the video's 0 s to 50 s"):
        ask_video(clip, "What happens at 2 minutes?")


def test_pronoun_refers_to_given_target(clip):
    streamed, levels = [], []
    result, _ = ask_video(
        clip,
        "When does it first appear?",
        targets="red disc",
        on_text=streamed.append,
        on_level=levels.append,
    )
    assert (streamed, result.missing, 13 <= result.found_in["red disc"] < 19) == ([result.answer], [], True)
    assert [node.place for node in result.trace if node.rank == 0] == [result.place]
    assert len(levels) == 3
    assert result.answer in trace_page(result, clip)


@pytest.mark.parametrize(
    ("question", "start", "end"),
    [
        ("Summarise this video.", 0, 50),
        ("Describe the footage", 0, 50),
        ("What is the red disc doing?", 0, 50),
        ("What happens before the red disc appears?", 0, 13),
        ("What happens after the blue disc leaves?", 30, 50),
        ("What is going on while the blue disc is visible?", 24, 30),
    ],
)
def test_activity_question_gets_evenly_spaced_frames(clip, question, start, end):
    _, model = ask_video(clip, question, config=Config(frames=5))
    assert model.get_prompt_timestamps() == pytest.approx(
        [start + (end - start) * (n + 0.5) / 5 for n in range(5)], abs=0.5
    )


@pytest.mark.parametrize(
    ("target", "start", "end"), [("blue disc", 24, 30), ("last red disc", 41, 50), ("first red disc", 13, 19)]
)
def test_object_question_is_answered_from_its_frame(clip, target, start, end):
    result, model = ask_video(clip, f"What is written on the {target} in the video?")
    (time,) = model.get_prompt_timestamps()
    assert (start <= time < end, result.answer, list(result.boxes)) == (True, target.split()[-2], [target])


def test_two_objects_are_shown_in_shared_frame():
    clip = build_footage([build_visit("red", 2, 12), build_visit("blue", 8, 18, x=20)], 20).draw()
    _, model = ask_video(clip, "Is the red disc to the left of the blue disc?")
    (time,) = model.get_prompt_timestamps()
    assert 8 <= time < 12
    assert "The red disc is on the right side of the blue disc." in model.asked[-1].parts[-1]


def test_prompt_has_spans_if_context_is_given(clip):
    _, model = ask_video(clip, "When does the blue disc appear?", context="Answer in French.")
    assert re.match(
        r"The blue disc is on screen from 2[34]\.\d s to \d\d\.\d s\.\nAnswer in", model.asked[-1].parts[-1]
    )


@pytest.mark.parametrize("question", ["Is there a green disc?", "What is on the green disc?"])
def test_missing_object_has_timestamp_within_interval(clip, question):
    result, _ = ask_video(clip, question, start=20, end=35)
    assert (result.missing, result.boxes) == (["green disc"], {})
    assert all(20 <= timestamp <= 35 for timestamp in (result.place, *(node.place for node in result.trace)))


@pytest.mark.parametrize("mode", ["auto", "search", "direct"])
def test_every_mode_respects_interval(clip, mode):
    result, model = ask_video(
        clip, "What is on the red disc?", targets="red disc", mode=mode, start=35, end=99, depth=1
    )
    assert result.answer == "red"
    assert min(model.get_prompt_timestamps()) >= 35


def test_temporal_nodes_have_spans_and_spatial_nodes_have_boxes(clip):
    reported = []
    options = {"targets": "red disc", "mode": "search", "start": 35, "depth": 1, "on_level": reported.extend}
    result, _ = ask_video(clip, "What is on the red disc?", **options)
    spans = [node.span for node in result.trace if node.target == "red disc, over time"]
    assert all(35 <= start <= end <= 50 for start, end in spans)
    assert [node.span for node in reported if node.span] == spans != []
    over_time, in_space = build_contents(replace(result, boxes={}, found_in={}), open_video(clip))["searches"]
    assert [step["span"] for level in over_time["levels"] for step in level] == spans
    assert all(step["box"] and not step["span"] for level in in_space["levels"] for step in level)


def test_agent_respects_interval(clip):
    model = ScriptedAgentBackend(
        Call("VideoClip", {"start_time": 20, "end_time": 32}), Call("FrameAt", {"time": 15}), "None"
    )
    result = Reasoner(model).ask(clip, "What?", mode="agent", start=20, end=35, config=Config(frames=2))
    times = [float(re.search(r"([\d.]+) s", caption)[1]) for caption in result.turns[0].captions]
    assert (min(times) > 20, max(times) < 32) == (True, True)
    assert open_video(clip).frame_at(15)[50, 110, 1] < 30  # The red disc is there, but it is not shown.
    assert not result.turns[1].previews
    assert "runs from 20.0 s to 35.0 s" in result.turns[1].error
