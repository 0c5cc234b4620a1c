"""Mutated requests to the server, and mutated arguments of the MCP tools."""

import asyncio
import json

import pytest
from hypothesis import given, settings
from mcp import Client

from tests.support import checkpoints
from tests.support.disc_reader import SCHEMA, DiscReader
from tests.support.fuzzing import (
    brief,
    fuzz,
    may_refuse,
    spoilt,
    versions,
)
from tests.support.scenes import photo
from tests.support.scripted import build_reasoner
from tests.support.serving import CHAT_PATH, build_user_messages, encode_data_url, run_server, send_request
from vabs_fast import Config, load
from vabs_fast.integrations.mcp import create_mcp_server
from vabs_fast.server.handler import ServerSettings, ServerState
from vabs_fast.server.metrics import Metrics
from vabs_fast.server.routing import create_chat_handler, create_responses_handler
from vabs_fast.server.uploads import ImageCache

REQUEST = {
    "messages": [{"role": "system", "content": "Be brief."}, *build_user_messages(photo(3, 2), "Which?")],
    "stream": False,
    "stream_options": {"include_usage": True},
    "max_tokens": 2,
    "stop": ["."],
    "response_format": {"type": "text"},
    "vabs": {"mode": "search", "options": ["a", "b"], "targets": ["van"], "beam_width": 1, "depth": 0},
}


URL = encode_data_url(photo(3, 2))
CONTENT = [{"type": "input_image", "image_url": URL}, {"type": "input_text", "text": "Which?"}]
RESPONSES_REQUEST = {
    "input": [{"type": "function_call_output", "output": "Done."}, {"role": "user", "content": CONTENT}],
    "instructions": "Be brief.",
    "max_output_tokens": 2,
    "tool_choice": {"mode": "auto"},
    "stream": False,
    "text": {"format": {"type": "text"}},
    "vabs": {"boxes": {"van": [0, 0, 2, 2]}, "crops": True},
}
WITH_SCHEMA = {"text": {"format": {"type": "json_schema", "schema": SCHEMA}}, "vabs": {}}
FIND_REQUEST = {"files": [{"file_data": URL, "filename": "a.png"}], "thing": "van", "crops": True}


PLAIN_FIELDS = {"top_logprobs": 2, "temperature": 0.5, "top_p": 0.5, "seed": 1, "n": 2}


@pytest.mark.parametrize(
    ("create_handler", "valid_body"),
    [(create_chat_handler, REQUEST), (create_responses_handler, RESPONSES_REQUEST | WITH_SCHEMA)],
    ids=["chat", "responses"],
)
def test_parser_accepts_or_raises_input_error(create_handler, valid_body):
    state = ServerState(build_reasoner(DiscReader()), ServerSettings(), Metrics(), ImageCache(10**6))

    @fuzz
    @given(versions("body.json", valid_body))
    def check_body(body):
        with may_refuse():
            assert create_handler(state, body)._question.strip()

    assert create_handler(state, json.dumps(valid_body))._question == "Which?"
    check_body()


def check_route(url, path, valid_body, example_count):
    @settings(max_examples=example_count)
    @given(versions("body.json", valid_body))
    def check_body(body):
        status, text, _ = send_request(url, body, path)
        assert status == 200 or (status == 400 and json.loads(text)["error"]["message"])

    assert send_request(url, valid_body, path)[0] == 200
    check_body()


def test_completion_routes_return_200_or_400(loaded):
    with run_server(loaded("smolvlm"), config=Config(depth=1, max_new_tokens=2)) as url:
        check_route(url, CHAT_PATH, REQUEST, fuzz.max_examples // 2)
        check_route(url, "/v1/responses", RESPONSES_REQUEST, brief.max_examples)


def test_plain_model_returns_200_or_400():
    model, processor = checkpoints.tiny("smolvlm")
    model.config.text_config.max_position_embeddings = 100  # It bounds a request without `max_tokens`.
    with run_server(load((model, processor), dtype="float32"), mode="passthrough") as url:
        check_route(url, CHAT_PATH, REQUEST | PLAIN_FIELDS, fuzz.max_examples // 2)


def test_find_route_returns_200_or_400():
    with run_server(build_reasoner(DiscReader())) as url:
        check_route(url, "/v1/find", FIND_REQUEST, brief.max_examples)


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("ask", {"question": "Is the disc red?", "options": ["Yes", "No"], "targets": ["disc"]}),
        ("find", {"thing": "disc"}),
        ("extract", {"schema": SCHEMA, "instruction": "Read this."}),
    ],
    ids=["ask", "find", "extract"],
)
def test_mcp_tool_succeeds_or_reports_the_cause(tool, arguments, tmp_path):
    photo(32, 32).save(tmp_path / "a.png")
    server = create_mcp_server(lambda: build_reasoner(DiscReader()), Config(), [tmp_path])
    valid_body = {"paths": ["a.png"], **arguments}

    async def call_tool(mutated):
        async with Client(server) as client:
            return await client.call_tool(tool, mutated)

    # The SDK's client cannot send a lone surrogate.
    @brief
    @given(
        spoilt(valid_body).filter(
            lambda mutated: isinstance(mutated, dict) and "\\ud800" not in ascii(mutated)
        )
    )
    def check_arguments(mutated):
        result = asyncio.run(call_tool(mutated))
        # For an unexpected exception, the SDK returns only this prefix, without the colon.
        assert not result.is_error or result.content[0].text.startswith(f"Error executing tool {tool}: ")

    assert not asyncio.run(call_tool(valid_body)).is_error
    check_arguments()
