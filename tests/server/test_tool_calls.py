"""The plain model's tool calls, through the official client, on real chat templates and scripted tokens."""

import json
from contextlib import ExitStack
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

import vabs_fast
from tests.support import checkpoints
from tests.support.scenes import photo
from tests.support.serving import build_user_messages, create_client, run_server
from vabs_fast.engine.sampler import Draw, Sampler

pytestmark = pytest.mark.skipif(not find_spec("trl"), reason="TRL provides the chat templates")

PARAMETERS = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "description": "A postal code."},
        "days": {"type": "integer", "description": "A count."},
    },
}
TOOL = {
    "type": "function",
    "function": {"name": "get_rain", "description": "Rain.", "parameters": PARAMETERS},
}
QUESTION = [{"role": "user", "content": "Rain?"}]
ARGUMENTS = {"code": "750", "days": 2}
JSON_CALL = '<tool_call>\n{"name": "get_rain", "arguments": {"code": "750", "days": 2}}\n</tool_call>'
XML_CALL = (
    "<tool_call>\n<function=get_rain>\n<parameter=code>\n750\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
)
GEMMA_CALL = '<|tool_call>call:get_rain{code:<|"|>750<|"|>,days:2}<tool_call|>'
# For each template: the tiny architecture that runs it, and a call in its format.
FORMATS = {
    "qwen3_vl": ("qwen3_vl", JSON_CALL),
    "qwen3_5_think": ("qwen3_vl_moe", XML_CALL),
    "gemma4": ("gemma4", GEMMA_CALL),
}


@pytest.fixture(scope="module")
def get_server():
    @cache
    def start(name):
        model, processor = checkpoints.tiny(FORMATS.get(name, ["qwen3_vl"])[0])
        processor.chat_template = (
            Path(find_spec("trl").origin).parent / f"chat_templates/{name}.jinja"
        ).read_text()
        tokenizer = processor.tokenizer
        tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"])
        tokenizer.add_tokens(["<|tool_call>", "<tool_call|>", '<|"|>'], special_tokens=True)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        url = servers.enter_context(run_server(vabs_fast.load((model, processor)), mode="passthrough"))
        return SimpleNamespace(client=create_client(url), processor=processor, prompts=[])

    with ExitStack() as servers:
        yield start


@pytest.fixture
def script_reply(get_server, monkeypatch):
    """Return a server whose model generates `text`, and whose `prompts` gets each prompt's token ids."""
    accept = Sampler.accept

    def script(name, text):
        server = get_server(name)
        tokenizer = server.processor.tokenizer
        token_ids = [*tokenizer.encode(text), tokenizer.eos_token_id]

        def accept_scripted(sampler, _, logits):
            while not sampler.finished:  # One forward pass streams the whole reply, token by token.
                accept(sampler, Draw(token_ids[len(sampler.tokens)], 0), logits)
                sampler.report_text()
            return sampler.tokens

        monkeypatch.setattr(Sampler, "accept", accept_scripted)
        monkeypatch.setattr(Sampler, "propose_draft", lambda *_: [])
        monkeypatch.setattr(Sampler, "set_prompt", lambda _, ids: server.prompts.append(list(map(int, ids))))
        return server

    return script


def complete(server, stream=False, **fields):
    """Return the first choice. A stream is assembled by the client."""
    completions, fields = server.client.chat.completions, {"messages": QUESTION, "tools": [TOOL]} | fields
    if not stream:
        return completions.create(model="any", **fields).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in completions.create(model="any", stream=True, **fields):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


def list_calls(choice):
    return [
        (call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()
    ]


def build_history(arguments, result):
    call = {"id": "a1", "type": "function", "function": {"name": "get_rain", "arguments": arguments}}
    answer = {"role": "tool", "tool_call_id": "a1", "content": result}
    return [*QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, answer]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_calls_are_returned_apart_from_the_text(script_reply, name, stream):
    call = FORMATS[name][1]
    choice = complete(script_reply(name, f"Is 1 < 2?\n{call}\n{call}"), stream)
    assert (choice.message.content, choice.finish_reason) == ("Is 1 < 2?", "tool_calls")
    assert list_calls(choice) == [("get_rain", ARGUMENTS)] * 2
    assert len({call.id for call in choice.message.tool_calls}) == 2


@pytest.mark.parametrize("thinks", [True, False])
@pytest.mark.parametrize("name", FORMATS)
def test_prompt_has_the_stock_tokens(script_reply, name, thinks):
    server, options = script_reply(name, ""), {} if thinks else {"enable_thinking": False}
    messages = build_history(json.dumps(ARGUMENTS), "Dry.")
    complete(server, messages=messages, extra_body={"chat_template_kwargs": options})
    expected = server.processor.apply_chat_template(
        build_history(ARGUMENTS, "Dry."), tools=[TOOL], add_generation_prompt=True, **options
    )
    assert server.prompts[-1] == server.processor.tokenizer.encode(expected)


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("It is <tool", {}),
        ('See\n<tool_call>{"name": 1}</tool_call>', {}),
        ("<tool_call>Prose</tool_call>", {}),
        (f"<think>{JSON_CALL}</think>No.", {}),
        (JSON_CALL, {"tool_choice": "none"}),
    ],
)
def test_reply_without_a_valid_call_stays_text(script_reply, text, fields):
    choice = complete(script_reply("qwen3_vl", text), stream=True, **fields)
    assert (choice.message.content, list_calls(choice), choice.finish_reason) == (text, [], "stop")


def test_truncated_call_is_not_returned(script_reply):
    choice = complete(script_reply("qwen3_5_think", XML_CALL), max_tokens=45)
    assert (list_calls(choice), choice.finish_reason) == ([], "length")


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"$ref": "#/$defs/Period"}, '{"days": 1}', {"days": 1}),
        ({"anyOf": [{"allOf": [{"$ref": "#/$defs/Period"}]}, {"type": "null"}]}, "{}", {}),
        ({"enum": [1, 2]}, "2", 2),
        ({"const": "2"}, "2", "2"),
        ({"$ref": "#/properties/code"}, "2", "2"),
        ({"type": "string"}, "a </tool_call> b", None),
    ],
    ids=str,
)
def test_unquoted_argument_has_the_type_of_its_schema(script_reply, schema, text, expected):
    parameters = {"properties": {"code": schema}, "$defs": {"Period": {"type": "object"}}}
    call = f"<tool_call>\n<function=f>\n<parameter=code>\n{text}\n</parameter>\n</function>\n</tool_call>"
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    calls = list_calls(complete(script_reply("qwen3_5_think", call), tools=tools))
    assert calls == ([] if expected is None else [("f", {"code": expected})])


def test_result_without_a_matching_call_reaches_the_prompt(script_reply):
    server = script_reply("gemma4", "")
    question, turn, result = build_history(ARGUMENTS, "Dry.")
    image = build_user_messages(photo(32, 32), "Dry.")[0]["content"]
    for messages in (
        [question, result],
        [question, turn, result | {"tool_call_id": "other"}],
        [question, turn, result | {"content": image}],
        [question, turn | {"tool_calls": [{"id": None, "type": "custom"}]}, result],
    ):
        complete(server, messages=messages)
        assert "Dry." in server.processor.decode(server.prompts[-1])


def test_template_without_tool_support_ignores_tools(script_reply):
    server = script_reply("qwen2_5_vl", "Dry.")
    assert complete(server, tools=[1], messages=build_history("{", "Wet.")).message.content == "Dry."
    assert "user\nWet." in server.processor.decode(server.prompts[-1])
    with pytest.raises(openai.BadRequestError, match="calls no tools"):
        complete(server, tool_choice="required")


class Period(BaseModel):
    is_daily: bool


class Forecast(BaseModel):
    period: Period


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "Forecast"}}], ids=str
)
def test_required_call_matches_its_schema(get_server, choice):
    tools = [openai.pydantic_function_tool(Forecast), *([] if choice == "required" else [TOOL])]
    reply = complete(get_server("qwen3_vl"), True, tools=tools, tool_choice=choice, parallel_tool_calls=False)
    ((name, arguments),) = list_calls(reply)
    assert (name, reply.message.content) == ("Forecast", "")
    assert Forecast.model_validate(arguments).model_dump() == arguments


def test_required_call_may_have_no_parameters(get_server):
    tool = {"type": "function", "function": {"name": "get_time"}}
    reply = complete(get_server("qwen3_vl"), tools=[TOOL, tool], tool_choice=tool)
    assert list_calls(reply) == [("get_time", {})]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"function": {"name": "<|im_end|"}}]}, "name"),
        ({"tool_choice": {"function": {"name": "absent"}}}, "tool_choice"),
        ({"messages": build_history("[1", "Dry.")}, "arguments"),
        ({"tools": [{"function": {"name": "f", "description": "a" * 2_000_001}}]}, "limit"),
    ],
)
def test_invalid_tool_field_returns_400(get_server, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        complete(get_server("qwen3_vl"), **fields)


@pytest.mark.parametrize("name", FORMATS)
def test_tool_data_adds_no_control_token(script_reply, name):
    server = script_reply(name, "")
    controls = server.processor.tokenizer.get_added_vocab()

    def list_controls(first, second):
        tool = {"type": "function", "function": TOOL["function"] | {"description": first + second}}
        result = [{"type": "text", "text": text} for text in (first, second)]
        complete(server, tools=[tool], messages=build_history(json.dumps({first: first + second}), result))
        return [token for token in server.prompts[-1] if token in controls.values()]

    expected = list_controls("a", "b")

    @settings(max_examples=2)
    @given(st.permutations(sorted(controls)))
    def check_tokens(tokens):
        text = "".join(tokens)
        assert list_controls(text[:-1], text[-1]) == expected

    check_tokens()


@pytest.mark.parametrize("stream", [False, True])
def test_responses_api_returns_calls_and_accepts_their_results(script_reply, stream):
    server = script_reply("qwen3_vl", JSON_CALL + JSON_CALL)
    fields = {"model": "any", "tools": [{"type": "function"} | TOOL["function"], {"type": "web_search"}]}
    response = server.client.responses.create(input="Rain?", stream=stream, **fields)
    if stream:
        events = [event.model_validate(event.to_dict()) for event in response]
        response = events[-1].response
        assert [
            event.item for event in events if event.type == "response.output_item.done"
        ] == response.output
    calls = response.output[stream:]
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [("get_rain", ARGUMENTS)] * 2
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Dry."} for call in calls]
    server.client.responses.create(
        input=[*QUESTION, *response.output, *results], max_output_tokens=1, **fields
    )
    question, turn, result = build_history(ARGUMENTS, "Dry.")
    chat = [question, turn | {"tool_calls": turn["tool_calls"] * 2}, result, result]
    expected = server.processor.apply_chat_template(chat, tools=[TOOL], add_generation_prompt=True)
    assert server.processor.decode(server.prompts[-1]) == expected
