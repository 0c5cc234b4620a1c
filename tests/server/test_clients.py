"""Requests of common clients to a real server, sent by the client itself where it can be installed."""

import base64
import io
import json
import threading
import time
from functools import partial
from typing import Literal

import openai
import pytest
from langchain_openai import ChatOpenAI
from openai.types.responses import Response, ResponseStreamEvent
from PIL import Image
from pydantic import BaseModel, TypeAdapter

from tests.support.clips import panning, write_clip
from tests.support.disc_reader import DiscReader, disc_scene
from tests.support.scenes import photo
from tests.support.scripted import AttentionBackend, build_reasoner
from tests.support.serving import (
    build_user_messages,
    create_client,
    encode_data_url,
    run_server,
    send_request,
    start_request,
)
from vabs_fast import Config, ModelError
from vabs_fast.backends.base import Prompt, SamplingParams, generate_one

IMAGE, QUESTION = photo(1500, 1000), "What is written on the van?"
URL = encode_data_url(IMAGE.resize((150, 100)).resize(IMAGE.size, Image.Resampling.NEAREST))
ACKNOWLEDGEMENT = {"role": "assistant", "content": "OK."}
VAN = (1000, 450, 1070, 520)


def build_responses_input(url):
    parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": QUESTION}]
    return [{"role": "user", "content": parts}]


INPUT = build_responses_input(URL)


@pytest.fixture(scope="module")
def model():
    return AttentionBackend({"van": VAN})


@pytest.fixture(scope="module")
def url(model):
    with run_server(build_reasoner(model)) as url:
        yield url


@pytest.fixture(scope="module")
def client(url):
    return create_client(url)


@pytest.fixture(scope="module")
def expected(model):
    result = build_reasoner(model).ask(base64.b64decode(URL.partition(",")[2]), QUESTION)
    assert (result.answer, list(result.boxes)) == ("4721", ["van"])
    return result


def test_chat_completion_includes_confidence_and_crops(client, expected):
    chat = build_user_messages(URL, QUESTION)
    reply = client.chat.completions.create(model="vabs", messages=chat, extra_body={"vabs": {"crops": True}})
    (crop,) = reply.vabs["crops"]
    x0, y0, x1, y1 = box = expected.boxes["van"]
    assert (reply.vabs["confidence"], crop["label"], crop["box"]) == (expected.confidence, "van", list(box))
    assert Image.open(io.BytesIO(base64.b64decode(crop["image"].partition(",")[2]))).size == (
        x1 - x0,
        y1 - y0,
    )


def test_request_boxes_skip_the_search(client, model):
    model.seen.clear()
    extra = {"vabs": {"boxes": {"van": VAN}}}
    reply = client.chat.completions.create(
        model="vabs", messages=build_user_messages(URL, QUESTION), extra_body=extra
    )
    assert (reply.choices[0].message.content, reply.vabs["boxes"], model.seen) == (
        "4721",
        {"van": list(VAN)},
        [],
    )


def test_tools_are_ignored_and_tool_messages_are_context(client, model):
    tools = [{"type": "function", "function": {"name": "clock", "parameters": {"type": "object"}}}]
    calls = [{"id": "1", "type": "function", "function": {"name": "clock", "arguments": "{}"}}]
    chat = [*build_user_messages(URL, QUESTION), {"role": "assistant", "content": None, "tool_calls": calls}]
    chat.append({"role": "tool", "tool_call_id": "1", "content": "It is noon."})
    reply = client.chat.completions.create(model="vabs", messages=chat, tools=tools, tool_choice="auto")
    assert reply.choices[0].message.content == "4721"
    assert model.asked[-1].parts[-1] == f"Tool: It is noon.\n{QUESTION}"


def test_chat_keeps_its_earlier_images(client, model, expected, tmp_path):
    def ask_after(*files, **options):
        chat = [
            message for file in files for message in (*build_user_messages(file, "Look."), ACKNOWLEDGEMENT)
        ]
        chat[-2:] = build_user_messages(files[-1], QUESTION)
        return client.chat.completions.create(model="vabs", messages=chat, extra_body={"vabs": options})

    small, clip = photo(30, 20), write_clip(tmp_path / "a.mp4", panning(2), range(2)).read_bytes()
    completion = ask_after(URL, small)
    assert (completion.choices[0].message.content, completion.vabs["found_in"]) == ("4721", {"van": 0})
    assert model.asked[-1].parts[-1] == f"User: [Image 1] Look.\nAssistant: OK.\nUser: [Image 2]\n{QUESTION}"
    assert ask_after(small, [photo(20, 30), URL]).vabs["found_in"] == {"van": 2}
    for files, options in [((URL, URL), {}), ((clip, URL), {}), ((small, URL), {"boxes": {"van": VAN}})]:
        assert ask_after(*files, **options).vabs["found_in"] == {"van": 0}
        assert "Image" not in model.asked[-1].parts[-1]


def test_pixel_limit_applies_to_all_messages_together(model):
    chat = [
        *build_user_messages(photo(200, 150), "Look."),
        ACKNOWLEDGEMENT,
        *build_user_messages(photo(150, 200), QUESTION),
    ]
    with run_server(build_reasoner(model), max_pixels=50_000) as url:
        for fields in ({}, {"logprobs": True}):
            status, text, _ = send_request(url, {"messages": chat} | fields)
            assert (status, "0.05 megapixels in all" in text) == (400, True)


def test_image_without_text_is_described(client):
    reply = client.chat.completions.create(model="vabs", messages=build_user_messages(URL, ""))
    assert (reply.vabs["question"], reply.vabs["missing"]) == ("Describe what you see.", [])


def test_text_only_chat_matches_backend_generation(loaded):
    reasoner = loaded("smolvlm")
    expected = generate_one(reasoner.backend, Prompt(("Be brief.\nName this chat.",)), SamplingParams(6)).text
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name this chat."}]
    with run_server(reasoner) as url:
        client = create_client(url)
        completion = client.chat.completions.create(model="vabs", messages=chat, max_tokens=6)
        chunks = list(client.chat.completions.create(model="vabs", messages=chat, max_tokens=6, stream=True))
        response = client.responses.create(
            model="vabs", instructions="Be brief.", input="Name this chat.", max_output_tokens=6
        )
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert completion.choices[0].message.content == streamed == response.output_text == expected != ""
    assert (completion.choices[0].finish_reason, completion.usage.completion_tokens) == ("length", 6)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_retrieve_model_accepts_any_name(client):
    assert {client.models.retrieve(name).id for name in ("vabs", "someone/else")} == {"vabs"}


def test_responses_api_streamed_and_not(client, expected):
    completion = client.responses.create(model="vabs", input=INPUT)
    with client.responses.stream(model="vabs", input=INPUT) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        final = stream.get_final_response()
    assert completion.output_text == "".join(deltas) == final.output_text == expected.answer
    assert completion.vabs["boxes"] == final.vabs["boxes"] == {"van": list(expected.boxes["van"])}
    follow_up = [
        *INPUT,
        *completion.output,
        {"role": "user", "content": "Which colour is the van? (A) red (B) white"},
    ]
    assert client.responses.create(model="vabs", input=follow_up).output_text == "B"
    with pytest.raises(openai.BadRequestError, match="keeps no conversations"):
        client.responses.create(model="vabs", input="And then?", previous_response_id=completion.id)


def test_responses_validate_against_openai_types(url):
    """The client constructs its objects without validation."""
    Response.model_validate_json(send_request(url, {"input": INPUT}, "/v1/responses")[1])
    lines = send_request(url, {"input": INPUT, "stream": True}, "/v1/responses")[1].splitlines()
    events = [
        TypeAdapter(ResponseStreamEvent).validate_json(line[6:]) for line in lines if line[:7] == "data: {"
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [f"event: {event.type}" for event in events] == [
        line for line in lines if line.startswith("event")
    ]


def test_responses_stream_error_is_raised(client, model, monkeypatch):
    def raise_error(*_):
        raise ModelError("NaN")

    monkeypatch.setattr(model, "score_with_attention", raise_error)
    with pytest.raises(openai.APIError, match="NaN"):
        list(client.responses.create(model="vabs", input=INPUT, stream=True))


@pytest.mark.parametrize(
    ("name", "form"),
    [("a.mp4", "video_url"), ("a.mp4", "image_url"), ("a.ts", "video_url"), ("a.ts", "file")],
)
def test_video_upload_matches_library(model, tmp_path, name, form):
    clip = write_clip(tmp_path / name, panning(50), range(0, 2000, 40))
    encoded, config = base64.b64encode(clip.read_bytes()).decode(), Config(frames=4)
    source = (
        {"filename": name, "file_data": encoded}
        if form == "file"
        else {"url": f"data:video/x;base64,{encoded}"}
    )
    chat = [{"role": "user", "content": [{"type": form, form: source}, {"type": "text", "text": QUESTION}]}]
    expected = build_reasoner(model).ask(clip, QUESTION, config=config)
    with run_server(build_reasoner(model), config=config) as url:
        fields = json.loads(send_request(url, {"messages": chat})[1])["vabs"]
    assert (fields["place"], fields["image_size"]) == (expected.place, [96, 64])


def test_video_frame_size_is_limited_and_url_is_not_fetched(model, tmp_path):
    clip = write_clip(tmp_path / "a.mp4", panning(2), range(2)).read_bytes()
    with run_server(build_reasoner(model), max_pixels=50_000) as url:
        assert "it is 96x64" in send_request(url, {"messages": build_user_messages(clip, QUESTION)})[1]
        linked = [{"role": "user", "content": [{"type": "video_url", "video_url": {"url": f"{url}/a.mp4"}}]}]
        assert "fetches no address" in send_request(url, {"messages": linked})[1]


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain(url, expected, use_responses_api):
    def get_time() -> str:
        """Return the time."""

    chat = ChatOpenAI(
        model="vabs", base_url=url + "/v1", api_key="unused", use_responses_api=use_responses_api
    )
    image = {"type": "image", "base64": URL.partition(",")[2], "mime_type": "image/png"}
    inputs = [("system", "Be brief."), ("user", [image, {"type": "text", "text": QUESTION}])]
    assert chat.bind_tools([get_time]).invoke(inputs).text == expected.answer
    assert "".join(chunk.text for chunk in chat.stream(inputs)) == expected.answer


class Van(BaseModel):
    colour: Literal["red", "white"]
    is_parked: bool


def test_schema_is_enforced_through_each_client(loaded):
    """Random weights generate valid JSON only if they are constrained by the schema."""
    reasoner, small = loaded("smolvlm"), encode_data_url(photo(60, 40))
    expected = reasoner.ask(
        base64.b64decode(small.partition(",")[2]), QUESTION, schema=Van, mode="direct"
    ).data
    chat, inputs = build_user_messages(small, QUESTION), build_responses_input(small)
    with run_server(reasoner, mode="direct") as url:
        client = create_client(url)
        langchain = ChatOpenAI(model="vabs", base_url=url + "/v1", api_key="unused")
        parsed = client.chat.completions.parse(model="vabs", messages=chat, response_format=Van)
        assert parsed.choices[0].message.parsed == expected
        assert client.responses.parse(model="vabs", input=inputs, text_format=Van).output_parsed == expected
        assert langchain.with_structured_output(Van).invoke(chat) == expected
        assert isinstance(langchain.with_structured_output(Van).invoke("Invent a van."), Van)
        invalid_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "colour"}}}
        with pytest.raises(openai.BadRequestError, match="the schema cannot be used"):
            client.chat.completions.create(model="vabs", messages=chat, response_format=invalid_format)


def test_find_matches_library():
    reasoner, scene = build_reasoner(DiscReader()), disc_scene()
    body = {"files": [{"file_data": encode_data_url(scene)}], "thing": "disc", "crops": True}
    with run_server(reasoner) as url:
        reply = create_client(url).post("/find", body=body, cast_to=object)
        assert send_request(url, body | {"thing": " "}, "/v1/find")[0] == 400
        assert "vabs_search_seconds_count 1.0" in send_request(url, path="/metrics")[1]
    expected = [list(match.box) for match in reasoner.find(scene, "disc")]
    assert [each["box"] for each in reply["matches"]] == [each["box"] for each in reply["crops"]] == expected
    assert len(expected) == 2


@pytest.fixture
def recorded():
    """A reasoner that records the effort and the latency budget of each call."""
    reasoner = build_reasoner(AttentionBackend({"van": VAN}))
    reasoner.calls, ask = [], reasoner.ask

    def record_call(*arguments, **keywords):
        reasoner.calls.append((keywords["effort"], keywords["latency_budget"]))
        return ask(*arguments, **keywords)

    reasoner.ask = record_call
    return reasoner


def test_effort_comes_from_the_request_or_the_server(recorded):
    with run_server(recorded, effort="high", latency_budget=600) as url:
        client, messages = create_client(url), build_user_messages(URL, QUESTION)
        create = partial(client.chat.completions.create, model="vabs", messages=messages)
        assert create().vabs["stop_reason"] in ("confident", "exhausted")
        create(reasoning_effort="minimal")
        create(reasoning_effort="low", extra_body={"vabs": {"effort": "medium"}})
        client.responses.create(model="vabs", input=INPUT, reasoning={"effort": "low"})
        create(reasoning_effort="xhigh", extra_body={"vabs": {"mode": "direct"}})
        for fields, cause in [
            ({"reasoning_effort": "much"}, "reasoning_effort"),
            ({"vabs": {"effort": "much"}}, "unknown effort"),
            ({"vabs": {"latency_budget": -1}}, "latency_budget"),
            ({"vabs": {"latency_budget": 1, "mode": "direct"}}, "applies only"),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause):
                create(extra_body=fields)
    efforts, budgets = zip(*recorded.calls, strict=True)
    assert efforts == ("high", "low", "medium", "low", "high")
    assert [budget and 0 < budget < 600 for budget in budgets] == [True] * 4 + [None]


def test_time_in_the_queue_counts_against_the_latency_budget(recorded):
    is_running, is_released, ask = threading.Event(), threading.Event(), recorded.ask
    recorded.ask = lambda *a, **k: is_running.set() or (is_released.wait(30) and ask(*a, **k))
    body = {"messages": build_user_messages(URL, QUESTION)}
    with run_server(recorded, parallel=1) as url:
        first = start_request(url, body)
        assert is_running.wait(30)
        second = start_request(url, body | {"vabs": {"latency_budget": 0.3}})
        while "vabs_admitted 2.0" not in send_request(url, path="/metrics")[1]:
            time.sleep(0.01)
        time.sleep(0.3)
        is_released.set()
        results = [json.load(each.getresponse())["vabs"] for each in (first, second)]
    assert recorded.calls == [("medium", None), ("medium", 0)]
    assert [result["stop_reason"] == "latency_budget" for result in results] == [False, True]
