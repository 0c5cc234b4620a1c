"""AdaTooler-V's protocol, and the files that hold a checkpoint's exact wording."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

from tests.support.clips import panning, write_clip
from tests.support.scenes import photo
from vabs_fast import Config, InputError
from vabs_fast.agent.episode import AgentInput, Episode
from vabs_fast.agent.wire import Call, write_turn
from vabs_fast.backends.base import Generation, View
from vabs_fast.media import read_media
from vabs_fast.parsing.question import Question

ADATOOLER = Config(protocol="adatooler", max_calls=1)
IMAGE = photo(840, 560)
CROP = Call("crop_image", {"bbox_2d": [210, 140, 420, 280], "target_image": 1})

# These two have the structure of the authors' files, with other words.
PROMPTS = '''
import a_package_that_is_not_installed
raise SystemExit("this file must not be run")
TYPE_TEMPLATE = {"multiple choice": " One letter.", "free-form": " A few words."}
system_prompt = """Use {these} tools."""
guideline = "Think it over."
'''
TOOL_SERVER = """
class Server:
    async def conduct_zoom_in_action_async(self, parameters):
        observation = {"obs": f"{{Cut}} to {image_width} by {image_height}.\\n<image>", "image": encoded}

    async def conduct_VideoClip_action_async(self, parameters):
        observation = {"obs": f"{num_frames} of {frame_width} by {frame_height}:" + "<image>" * len(frames)}
"""


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clips") / "a.mp4", panning(10), range(0, 2000, 200))


def play(media, config, *calls, question=None, backend=None):
    given = AgentInput.of(read_media(media), config, backend)
    episode = Episode(given, question or Question("What?"), config)
    for call in calls:
        episode.step(Generation(write_turn("Look.", call)))
    return episode


def test_the_four_tools_are_offered_as_functions_and_the_guideline_follows_the_question():
    prompt = play([IMAGE, IMAGE], ADATOOLER).prompt
    lines = re.search("<tools>\n(.*)\n</tools>", prompt.messages[0].text, re.DOTALL)[1].splitlines()
    functions = [json.loads(line)["function"] for line in lines]
    assert {each["name"]: set(each["parameters"]["properties"]) for each in functions} == {
        "crop_image": {"bbox_2d", "target_image"},
        "FrameAt": {"target_frame"},
        "VideoClip": {"target_frames"},
        "PathTracer": {"start_point_2d", "end_point_2d", "target_image"},
    }
    *views, text = prompt.messages[1].parts
    assert [view.budget for view in views] == [4096, 4096]
    assert re.fullmatch(r"What\?\n\n.*crop_image.*</answer>\.", text)
    assert "crop_image" not in str(play(IMAGE, replace(ADATOOLER, max_calls=0)).prompt)


def test_an_observation_is_one_sentence_with_the_size_and_then_the_image():
    episode = play(IMAGE, ADATOOLER, CROP)
    sentence, view = episode.prompt.messages[3].parts
    assert "378x252" in sentence
    assert (view.budget, episode.turns[0].captions) == (5120, ["Image 2, 378x252"])
    np.testing.assert_array_equal(view.to_pil(), IMAGE.crop((126, 84, 504, 336)))


def test_a_video_is_64_frames_that_are_chosen_by_number(clip):
    episode = play(clip, ADATOOLER, Call("FrameAt", {"target_frame": [64, 1]}))
    assert [part.budget for part in episode.prompt.messages[1].parts if isinstance(part, View)] == [128] * 64
    sentence, *views = episode.prompt.messages[3].parts
    assert "1 to 2" in sentence
    assert views == [episode.images[index].view._replace(budget=4096) for index in (63, 0)]


def test_the_frames_of_a_published_record_may_come_as_a_list_of_images():
    call = Call("VideoClip", {"target_frames": [2]})
    assert re.fullmatch(play([IMAGE, IMAGE], ADATOOLER).pattern(), write_turn("Look.", call))
    assert play([IMAGE, IMAGE], ADATOOLER, call).turns[0].shown


def test_boxes_count_the_pixels_that_the_model_is_shown(loaded):
    backend, config = loaded("qwen2_5_vl").backend, replace(ADATOOLER, view_tokens=150)
    halved = Call("crop_image", {"bbox_2d": [105, 70, 210, 140], "target_image": 1})
    first, second = play(IMAGE, config, halved, backend=backend).images
    assert (backend.get_resolution(first.view), second.view.box) == ((420, 280), (126, 84, 504, 336))


@pytest.mark.parametrize("protocol", ["labelled", "adatooler"])
def test_a_given_box_scale_takes_the_place_of_pixels(protocol):
    call = Call("crop_image", {"bbox_2d": [250, 250, 500, 500]})
    episode = play(IMAGE, Config(protocol=protocol, box_scale=1000), call)
    assert episode.images[1].view.box == (126, 84, 504, 336)
    assert "from 0 to 1000, or in fractions" in episode.prompt.messages[0].text


def test_a_model_runs_under_the_protocol(loaded):
    config = replace(ADATOOLER, min_calls=1, turn_tokens=8, view_tokens=16)
    result = loaded("qwen2_5_vl").ask(IMAGE, "Which? (A) red (B) blue", mode="agent", config=config)
    assert [turn.call is not None for turn in result.turns] == [True, False]


def test_the_wording_comes_from_the_authors_files(clip, tmp_path):
    (tmp_path / "prompts.py").write_text(PROMPTS, "utf-8-sig", newline="\r\n")
    (tmp_path / "server.py").write_text(TOOL_SERVER)
    config = replace(ADATOOLER, prompt_files=[tmp_path / "prompts.py", tmp_path / "server.py"])
    prompt = play(IMAGE, config, CROP).prompt
    assert prompt.messages[0].text == "Use {these} tools."
    assert prompt.messages[1].parts[1] == "What?\n\nThink it over. A few words."
    assert prompt.messages[3].parts[0] == "{Cut} to 378 by 252.\n"
    call, question = Call("VideoClip", {"target_frames": [1, 2, 3]}), Question("Which?", ("a", "b"))
    prompt = play(clip, config, call, question=question).prompt
    assert prompt.messages[1].parts[-1].endswith("over. One letter.")
    assert prompt.messages[3].parts[0] == "3 of 96 by 64:"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("You are an assistant.", "as a Python file"),
        ("other = 'text'", "sets no system_prompt"),
        ("def zoom_in():\n    return {'obs': f'{secret}'}", "line 2 holds more than a size"),
        pytest.param("#" * 2_000_000, "larger than", id="large"),
    ],
)
def test_a_file_with_no_prompts_is_explained(text, cause, tmp_path):
    (path := tmp_path / "prompts.py").write_text(text)
    with pytest.raises(InputError, match=cause):
        play(IMAGE, replace(ADATOOLER, prompt_files=str(path)))


def test_prompt_files_must_exist_and_need_the_protocol(tmp_path):
    with pytest.raises(InputError, match="there is no file"):
        replace(ADATOOLER, prompt_files=str(tmp_path / "gone.py"))
    with pytest.raises(InputError, match="only with the protocol"):
        Config(prompt_files=__file__)
