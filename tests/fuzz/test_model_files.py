"""Corrupted files that accompany a model: its calibration profile and its prompts."""

import json
from pathlib import Path

import pytest
from hypothesis import example, given

from tests.support.fuzzing import (
    create_directory_with,
    fuzz,
    may_refuse,
    versions,
)
from tests.support.scenes import photo
from tests.support.scripted import PROFILE, AttentionBackend
from vabs_fast import Config
from vabs_fast.agent.episode import AgentInput, Episode
from vabs_fast.agent.wire import Call, write_turn
from vabs_fast.backends.base import Generation
from vabs_fast.media import read_media
from vabs_fast.parsing.question import Question
from vabs_fast.scoring.calibration.profile import load_profile, save_profile

PROMPTS = """
TYPE_TEMPLATE = {"free-form": " A few words.", "OCR": " The {text}."}
system_prompt = "Use {these} tools."
guideline = "Think it over."
def zoom_in():
    return {"obs": f"{{Cut}} to {image_width} by {image_height}." + "<image>"}
"""
CROP = write_turn("Look.", Call("crop_image", {"bbox_2d": [2, 2, 20, 20], "target_image": 1}))


@pytest.mark.filterwarnings("ignore:invalid (octal )?escape")
def test_prompt_files():
    media = read_media(photo(32, 32))

    def render_episode(data):
        """Return the model's input text for an episode with one call, encoded as for a tokenizer."""
        with create_directory_with({"prompts.py": data}) as directory:
            config = Config(protocol="adatooler", prompt_files=[Path(directory, "prompts.py")])
            episode = Episode(AgentInput.of(media, config), Question("What?"), config)
        episode.step(Generation(CROP))
        return "".join(part for part in episode.prompt.parts if isinstance(part, str)).encode()

    @fuzz
    @given(versions("prompts.py", PROMPTS))
    @example(rb'guideline = "\ud800"')
    @example(b'TYPE_TEMPLATE = {"crop_image": "{text}"}')
    def check(data):
        with may_refuse():
            assert b"What?" in render_episode(data)

    assert b"{Cut} to " in render_episode(PROMPTS.encode())
    check()


def test_profiles(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    path = save_profile(PROFILE, model := AttentionBackend({}))
    assert load_profile(model) == PROFILE

    @fuzz
    @given(versions("profile.json", json.loads(path.read_text())))
    def check(data):
        path.write_bytes(data)
        if profile := load_profile(model):
            assert set(profile.heads) <= set(model.heads)
            assert all(scale.absent < scale.present for scale in (profile.evidence, profile.focus) if scale)

    check()
