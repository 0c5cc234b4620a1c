"""Scripted turns, in each spelling of each tool, against Pillow; and whatever else a model may write."""

import json
import re
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ImageDraw

from tests.support.clips import decoded, panning, write_clip
from tests.support.scenes import photo
from vabs_fast import Config
from vabs_fast.agent import wire
from vabs_fast.agent.episode import AgentInput, Episode
from vabs_fast.agent.pattern import build_turn_pattern
from vabs_fast.agent.tools import TOOLS, Tools, find_tool
from vabs_fast.backends.base import Generation, View
from vabs_fast.media import read_media
from vabs_fast.parsing.question import Question

IMAGE, OTHER = photo(800, 600), photo(300, 500, 1)
CONFIG = Config(frames=4)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """Eight seconds, at five frames a second."""
    return write_clip(tmp_path_factory.mktemp("clips") / "a.mp4", panning(41), range(0, 8001, 200))


def play(media, *calls, config=CONFIG):
    """As a released checkpoint lays out its turns."""
    episode = Episode(AgentInput.of(read_media(media), config), Question("What?"), config)
    for call in calls:
        text = call if isinstance(call, str) else json.dumps({"name": call[0], "arguments": call[1]})
        episode.step(Generation(f"<think>Let me look.</think>\n<tool_call>\n{text}\n</tool_call>"))
    return episode


def assert_observed(episode, *expected):
    views = [part for part in episode.prompt.messages[-1].parts if isinstance(part, View)]
    for view, image in zip(views, expected, strict=True):
        np.testing.assert_array_equal(view.to_pil(), image)


@pytest.mark.parametrize("name", ["crop_image", "zoom_in", "crop_image_normalized", "CropImg"])
@pytest.mark.parametrize(
    ("box", "padded"),
    [
        ([200, 150, 400, 300], (120, 90, 480, 360)),
        ([0.25, 0.25, 0.5, 0.5], (120, 90, 480, 360)),
        ([200.9, "150", 400.2, 300], (120, 90, 480, 360)),
        ([0, 0, 1, 1], (0, 0, 800, 600)),
        ([0, 0, 1, 2], (0, 0, 81, 62)),
        ([700, -20, 1000, 30], (620, 0, 800, 90)),
    ],
)
def test_a_crop_is_padded_by_a_tenth(name, box, padded):
    arguments = {"bbox_2d": box, "target_image": 2}
    for spelled in (arguments, [arguments]):
        assert_observed(play([OTHER, IMAGE], (name, spelled)), IMAGE.crop(padded))


@pytest.mark.parametrize("box", [[250, 250, 500, 500], [0.25, 0.25, 0.5, 0.5]])
@pytest.mark.parametrize("family", ["qwen3_vl", "internvl"])
def test_some_families_count_to_a_thousand(family, box, loaded):
    episode = Episode(
        AgentInput.of(read_media(IMAGE), CONFIG, loaded(family).backend), Question("What?"), CONFIG
    )
    episode.step(Generation(wire.write_turn("", wire.Call("zoom_in", {"bbox_2d": box}))))
    assert "from 0 to 1000, or in fractions" in episode.prompt.messages[0].text
    assert_observed(episode, IMAGE.crop((120, 90, 480, 360)))
    assert episode.images[1].view.budget == episode.images[0].view.budget


def test_padding_stops_at_600_pixels():
    wide = photo(7000, 100)
    episode = play(wide, ("zoom_in", {"bbox_2d": [3000, 40, 3100, 60]}))
    assert_observed(episode, wide.crop((2400, 30, 3700, 70)))


def test_a_crop_of_a_crop_counts_from_its_corner():
    first = "zoom_in", {"bbox_2d": [200, 150, 400, 300], "target_image": 1}
    episode = play(IMAGE, first, ("zoom_in", {"bbox_2d": [100, 100, 200, 260], "target_image": 2}))
    assert_observed(episode, IMAGE.crop((120, 90, 480, 360)).crop((64, 73, 236, 270)))
    assert episode.prompt.messages[-1].parts[0] == "Image 3, 172x197:"


def test_a_path_is_drawn_on_a_copy():
    points = {"start_point_2d": [100, 200], "end_point_2d": [750, 1000]}
    episode = play(IMAGE, ("PathTracer", {"target_image": 1, **points}))
    pen = ImageDraw.Draw(expected := IMAGE.copy())
    pen.line((80, 120, 600, 600), "black", 4)
    pen.ellipse((76, 116, 84, 124), "red")
    pen.ellipse((596, 596, 604, 604), "blue")
    assert_observed(episode, expected)
    np.testing.assert_array_equal(episode.images[0].view.to_pil(), IMAGE)


@pytest.mark.parametrize(
    ("name", "arguments", "indexes"),
    [
        ("FrameAt", {"time": 2.5}, [12]),
        ("FrameAt", {"timestamp": "2.6"}, [13]),
        ("FrameAt", {"seconds": 0, "target_video": 1}, [0]),
        ("FrameAt", {"target_frame": 2}, [15]),
        ("FrameAt", {"frame_index": 4}, [35]),
        ("FrameAt", {"target_frame": [4, 2]}, [35, 15]),
        ("get_video_clip_frame", {"start_time": 1, "end_time": 4.2}, range(6, 21, 2)),
        ("VideoClip", {"start_time": 6.45, "end_time": 99}, range(32, 40)),
        ("select_frames", {"target_frames": [3, 1]}, [25, 5]),
        ("VideoClip", {"target_frames": [4]}, [35]),
    ],
)
def test_frames(clip, name, arguments, indexes):
    frames = [image for _, image in decoded(clip)]
    assert_observed(play(clip, (name, arguments)), *(frames[index] for index in indexes))


def test_a_frame_can_be_cropped(clip):
    crop = "crop_image", {"bbox_2d": [0.5, 0.5, 1, 1], "target_image": 5}
    episode = play(clip, ("FrameAt", {"time": 2.5}), crop)
    assert_observed(episode, list(decoded(clip))[12][1].crop((38, 25, 96, 64)))
    assert episode.prompt.messages[-1].parts[0] == "Image 6 at 2.5 s, 58x39:"


BOX = [1, 2, 30, 40]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ('{"name": "zoom_in", "arguments": {', "one JSON object"),
        ("crop_image(bbox_2d=[1, 2, 3, 4])", "one JSON object"),
        ("", "one JSON object"),
        pytest.param("[" * 9000, "one JSON object", id="nested"),
        (("zoom_in", 3), '"arguments" must be'),
        (("__import__", {}), "no tool '__import__'"),
        (("zoom_in", {"bbox_2d": BOX, "target_image": 0}), "no image 0: they are numbered from 1 to 4"),
        (("zoom_in", {"bbox_2d": BOX, "target_image": 5}), "no image 5"),
        (("zoom_in", {"bbox_2d": BOX, "target_image": 1.5}), "no image 1.5"),
        (("zoom_in", {"bbox_2d": BOX, "target_image": True}), "must be a number"),
        (("zoom_in", {"bbox_2d": BOX[:3]}), "list of 4 numbers"),
        (("zoom_in", {"bbox_2d": [1, 2, "3 + 4", 40]}), "must be a number"),
        (("zoom_in", {"bbox_2d": [1, 2, float("inf"), 40]}), "must be a number"),
        (("zoom_in", {"bbox_2d": [30, 2, 30, 40]}), "box is empty"),
        (("zoom_in", {"bbox_2d": [30, 40, 1, 2]}), "box is empty"),
        (("zoom_in", {"bbox_2d": [96, 2, 200, 40]}), "outside the 96x64 image"),
        (("PathTracer", {"start_point_2d": [0, 0], "end_point_2d": [0, 1001]}), "from 0 to 1000"),
        (("FrameAt", {"time": 9}), "9 s is outside the video, which lasts 8.0 s"),
        (("FrameAt", {}), "time must be a number"),
        (("VideoClip", {"start_time": 3, "end_time": 3}), "after start_time"),
        (("select_frames", {"target_frames": [1] * 17}), "1 to 16 numbers"),
    ],
)
def test_a_bad_call_is_explained_and_the_episode_goes_on(clip, call, cause):
    episode = play(clip, call)
    (observation,) = episode.prompt.messages[-1].parts
    assert re.fullmatch(rf"Error: .*{re.escape(cause)}.*\.", observation)
    assert (episode.calls, episode.failed_calls, len(episode.images), episode.finished) == (1, 1, 4, False)


EXAMPLES = {"bbox_2d": BOX, "start_point_2d": [1, 2], "end_point_2d": [3, 4], "end_time": 3}


@pytest.mark.parametrize("tool", TOOLS.values(), ids=list(TOOLS))
def test_each_spelling_in_the_table_is_admitted_and_runs(clip, tool):
    for name, *spelled in product(tool.names, *(argument.names for argument in tool.arguments)):
        call = wire.Call(name, {key: EXAMPLES.get(key, 2) for key in spelled})
        turn = wire.write_turn("Look.", call)
        assert find_tool(call) is tool
        assert re.fullmatch(build_turn_pattern(4, True, 0, True, False), turn)
        assert bool(re.fullmatch(build_turn_pattern(4, False, 0, True, False), turn)) != tool.is_for_video
        assert play(clip, call).turns[0].shown


def test_an_image_has_no_times():
    assert play(IMAGE, ("FrameAt", {"time": 1})).turns[0].error == "there is no video"


def test_the_last_call_says_so_and_one_more_ends_the_episode():
    episode = play(IMAGE, *[("zoom_in", {"bbox_2d": BOX})] * 3, config=Config(max_calls=2))
    told = ["No more tools" in str(turn.observation) for turn in episode.turns]
    assert (told, len(episode.images), episode.finished) == ([False, True, False], 3, True)
    assert (episode.failed_calls, episode.answer, episode.well_formed) == (1, "", False)


@pytest.mark.parametrize(
    ("text", "reading"),
    [
        ("<think> a < b </think>\n<answer>B</answer>", ("a < b", None, "B", True)),
        ("<think></think><tool_call> {} </tool_call>", ("", "{}", "", True)),
        ("<think>a</think><answer>cut o", ("a", None, "cut o", False)),
        ("<think>a</think><answer> </answer>", ("a", None, "", False)),
        ("<think>5 or <answer>7", ("5 or <answer>7", None, "", False)),
        ("<think>a</think> It is red.", ("a", None, "It is red.", False)),
        ("<think>a</think><answer>B</answer><tool_call>{}</tool_call>", ("a", None, "B", False)),
        ("<think>a <tool_call>{}</think><answer>B</answer>", ("a <tool_call>{}", None, "B", False)),
        ("So <tool_call>{}</tool_call>", ("So", "{}", "", True)),
        ("<thinking>a</thinking>\n<answer>B</answer>", ("a", None, "B", True)),
        ("<reasoning>a</reasoning><tool_call>\n{}\n</tool_call>", ("a", "{}", "", True)),
        ("<tool_call>\nIt is far.\n</tool_call>\n<answer>B</answer>", ("It is far.", None, "B", True)),
        ("<tool_call>It is far.\n<tool_call>{}</tool_call>", ("It is far.", "{}", "", True)),
        ("<tool_call></tool_call><answer>B</answer>", ("", None, "B", True)),
        ("<tool_call>It is far.</tool_call>\nB", ("It is far.", None, "B", False)),
        ("<tool_call>It is cut o", ("It is cut o", None, "", False)),
        ("a</think><answer>B</answer>", ("a", None, "B", True)),
        ("<answer>B</answer>", ("", None, "B", True)),
        ("<answer>B</answer> or C", ("", None, "B", False)),
        ("<number> of them", ("", None, "<number> of them", False)),
        ("Red.", ("", None, "Red.", False)),
    ],
)
def test_reading_a_turn(text, reading):
    assert wire.read_turn(text) == reading


@pytest.mark.parametrize("space", ["", " ", "\n"])
def test_a_turn_stops_after_a_call_and_not_after_a_thought_in_its_tags(space):
    assert any(stop in f'<tool_call>{{"name": "zoom_in"}}{space}</tool_call>' for stop in wire.STOPS)
    assert not any(stop in f"<tool_call>It is far.{space}</tool_call>" for stop in wire.STOPS)


TAGS = [f"<{end}{tag}>" for tag in ("think", "tool_call", "answer") for end in ("", "/")]
NUMBERS = st.integers(-1, 9) | st.floats(0, 1) | st.floats(0, 120) | st.floats() | st.just(10**400)
JSON = st.recursive(
    st.none() | st.booleans() | NUMBERS | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)
SHAPES = {
    "zoom_in": {"bbox_2d": 4, "target_image": 0},
    "PathTracer": {"start_point_2d": 2, "end_point_2d": 2},
    "FrameAt": {"time": 0},
    "select_frames": {"target_frames": 2},
    "VideoClip": {"start_time": 0, "end_time": 0},
}


@settings(max_examples=150)
@given(st.lists(st.sampled_from([*TAGS, " ", "<", "{}"]) | st.text(max_size=3)).map("".join))
def test_any_text_is_a_turn(given_clip, text):
    episode = Episode(given_clip, Question("What?"), CONFIG)
    episode.step(Generation(text))
    reading = episode.turns[0].reading
    assert episode.finished == (reading.call is None)
    if reading.well_formed and reading.answer:
        assert wire.read_turn(wire.write_turn(reading.thought, reading.answer)) == reading


@settings(max_examples=300)
@given(st.sampled_from(sorted(SHAPES)), st.booleans(), st.data())
def test_any_call_gives_images_or_one_line(given_clip, name, is_shaped, data):
    def value(count):
        return (
            (st.lists(NUMBERS, min_size=count, max_size=count) if count else NUMBERS) if is_shaped else JSON
        )

    arguments = {key: data.draw(value(count)) for key, count in SHAPES[name].items()}
    text = json.dumps({"name": name, "arguments": arguments})
    text = data.draw(st.sampled_from([text] * 6 + [text[:-2], json.dumps(list(arguments.values()))]))
    try:
        shown, message = Tools(given_clip.images, given_clip.video, None).run(wire.read_call(text)), ""
    except wire.CallError as error:
        shown, message = [], str(error)
    assert bool(shown) != bool(re.fullmatch(".{10,100}", message))
    assert all(view.picture.validate_box(view.box) for view, _ in shown)


@pytest.fixture(scope="module")
def given_clip(clip):
    return AgentInput.of(read_media(clip), CONFIG)


@pytest.mark.parametrize("piece", [*TAGS, "<", " ", "\n", "[", "9", "<think><answer><tool_call>"])
def test_a_very_long_turn_is_read(piece):
    """In quadratic time this would not end."""
    text = "<tool_call>" + piece * (1_000_000 // len(piece))
    assert not wire.read_turn(text).well_formed
    with pytest.raises(wire.CallError):
        wire.read_call(text)
