"""The prompts and replies of the lmms-eval plug-in. These tests do not need lmms-eval."""

import pytest

from tests.support.scenes import photo
from tests.support.scripted import AttentionBackend, build_reasoner
from tests.support.scripted_agent import grey_clip
from vabs_fast import Config, InputError, View
from vabs_fast.backends.base import Generation
from vabs_fast.integrations.lmms_requests import Conversation, build_messages
from vabs_fast.integrations.lmms_responder import Responder

VAN_BOX = (1500, 900, 1560, 960)
QUESTION = "What colour is the van?\nA. red\nB. white"
TAG_INSTRUCTION = "Give the final answer in <answer></answer> tags."
IMAGE = photo(2000, 1400)


class FixedReplyBackend(AttentionBackend):
    """Chooses option B if it sees a crop of the van, and generates `reply`, which a later turn follows."""

    def __init__(self, reply):
        super().__init__({"van": VAN_BOX})
        self.reply, self.generate_calls = reply, []

    def generate_reply(self, prompt, params):
        if "only your final answer" in prompt.parts[-1]:
            return Generation(prompt.messages[-2].text.split()[-1])
        self.generate_calls.append((prompt, params))
        return Generation(self.reply)

    def score_choices(self, prompts, words):
        if "only your final answer" in prompts[0].parts[-1]:
            return [[0.9, 0.1] if "red" in prompts[0].messages[-2].text else [0.1, 0.9]]
        return super().score_choices(prompts, words)


def generate_reply(backend, messages, mode="auto", depth=None):
    conversation = Conversation.parse(messages)
    responder = Responder(build_reasoner(backend), mode, Config(frames=4, depth=depth))
    return responder.generate_reply(conversation, conversation.read_media(), 5000, ["\n\n", "END"])


def add_system_message(text, messages):
    return [{"role": "system", "content": text}, *messages]


def test_choice_without_a_format_request_is_a_bare_letter():
    messages = add_system_message("You are a helpful assistant.", build_messages([IMAGE], QUESTION))
    assert generate_reply(FixedReplyBackend("unused"), messages) == "B"


@pytest.mark.parametrize(
    ("instruction", "model_reply", "expected"),
    [
        (TAG_INSTRUCTION, "It is red.\n\n<answer>A</answer>", "It is red.\n\n<answer>A</answer>"),
        (TAG_INSTRUCTION, "<answer>It is red", "It is red\n<answer>A</answer>"),
        (TAG_INSTRUCTION, "A", "A\n<answer>A</answer>"),
        (TAG_INSTRUCTION, "So \\boxed{A}", "So \\boxed{A}"),
        (TAG_INSTRUCTION, "It is red.", "It is red.\n<answer>A</answer>"),
        (TAG_INSTRUCTION, "It is white.", "It is white.\n<answer>B</answer>"),
        ("Put the answer in \\boxed{}.", "", "\\boxed{B}"),
        ("Explain your reasoning.", "It is white.", "It is white."),
        ("Reply in JSON.", '{"answer": "A"}', '{"answer": "A"}'),
    ],
)
@pytest.mark.parametrize("is_system_text", [True, False])
def test_format_request_is_generated_from_the_crop(instruction, model_reply, expected, is_system_text):
    messages = build_messages([IMAGE], f"{QUESTION}\n\n{instruction}")
    if is_system_text:
        messages = add_system_message(instruction, build_messages([IMAGE], QUESTION))
    backend = FixedReplyBackend(model_reply)
    assert generate_reply(backend, messages) == expected
    prompt, params = backend.generate_calls[-1]
    assert [message.role for message in prompt.messages] == [message["role"] for message in messages]
    assert (params.max_tokens, params.stop, params.allow_thinking) == (5000, ("END",), True)
    overview, _, crop, text = prompt.messages[-1].parts
    assert (overview.size, text) == (IMAGE.size, messages[-1]["content"][-1]["text"])
    assert backend.shown(crop, "van", backend.legible) == VAN_BOX


def test_model_states_a_missing_final_answer_except_in_direct_mode():
    messages = add_system_message(TAG_INSTRUCTION, build_messages([IMAGE], "What is on the van?"))
    backend = FixedReplyBackend("It says 4721")
    assert generate_reply(backend, messages) == "It says 4721\n<answer>4721</answer>"
    assert generate_reply(backend, messages, mode="direct") == "It says 4721"


def test_earlier_turns_and_interleaved_images_keep_their_order():
    first, second = ({"type": "image", "url": photo(width, 20)} for width in (30, 40))
    before, after = ({"type": "text", "text": text} for text in ("Is", "wider?"))
    messages = [
        {"role": "user", "content": [first]},
        {"role": "assistant", "content": "A photo."},
        {"role": "user", "content": [before, second, after]},
    ]
    backend = FixedReplyBackend("Yes")
    assert generate_reply(backend, messages, mode="direct") == "Yes"
    ((prompt, _),) = backend.generate_calls
    assert [
        (message.role, [part.size if isinstance(part, View) else part for part in message.parts])
        for message in prompt.messages
    ] == [("user", [(30, 20)]), ("assistant", ["A photo."]), ("user", ["Is", (40, 20), "wider?"])]


def test_text_only_item_is_answered_without_a_search():
    backend = FixedReplyBackend("4")
    assert generate_reply(backend, build_messages(None, "2 + 2?")) == "4"
    assert ([prompt.parts for prompt, _ in backend.generate_calls], backend.seen) == ([("2 + 2?",)], [])


@pytest.mark.parametrize("mode", ["direct", "search"])
def test_video_is_limited_to_its_interval(mode, tmp_path):
    video = {"path": str(grey_clip(tmp_path / "clip.mp4")), "video_start": 2, "video_end": 4}
    backend = FixedReplyBackend("van")  # This is also its reply when it is asked for the targets.
    backend.things = {"van": (20, 20, 60, 60)}
    generate_reply(
        backend, build_messages([video], f"What colour is the van? {TAG_INSTRUCTION}"), mode, depth=1
    )
    parts = backend.generate_calls[-1][0].parts
    timestamps = [float(part.split()[2]) for part in parts if str(part).startswith("Frame at")]
    assert len(timestamps) >= 4
    assert all(2 <= timestamp <= 4 for timestamp in timestamps)
    assert any("close-up" in str(part) for part in parts) == (mode == "search")


def test_continuations_are_scored_after_the_crop_that_the_search_found(loaded, monkeypatch):
    reasoner, conversation = (
        loaded("smolvlm"),
        Conversation.parse(build_messages([IMAGE], "What is on the van?")),
    )
    result = build_reasoner(FixedReplyBackend("4721")).ask(IMAGE, conversation.question)
    monkeypatch.setattr(reasoner, "ask", lambda *_, **__: result)
    monkeypatch.setattr(reasoner.backend, "score_continuations", lambda prompts, _: prompts)
    responder = Responder(reasoner, "auto", Config())
    prompts = responder.score_continuations(conversation, conversation.read_media(), ["1", "2"])
    assert [prompt.parts[2].box for prompt in prompts] == list(result.boxes.values()) * 2


@pytest.mark.parametrize("text", [QUESTION, f"{QUESTION}\n{TAG_INSTRUCTION}"])
def test_effort_and_latency_budget_reach_the_search(text):
    reasoner, calls = build_reasoner(FixedReplyBackend("A")), []
    reasoner.ask = lambda *a, ask=reasoner.ask, **k: calls.append(k) or ask(*a, **k)
    conversation = Conversation.parse(build_messages([IMAGE], text))
    Responder(reasoner, "auto", Config(), "low", 0).generate_reply(
        conversation, conversation.read_media(), 9, []
    )
    assert [(call["effort"], call["latency_budget"]) for call in calls] == [("low", 0)]


def test_audio_is_refused():
    with pytest.raises(InputError, match="'audio' is not supported"):
        Conversation.parse([{"role": "user", "content": [{"type": "audio", "url": "a.wav"}]}])
