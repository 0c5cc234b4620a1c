"""The MCP tools, through the official SDK's client."""

import asyncio
import base64
import io
import json
import os
import sys
import threading

import pytest
from mcp import Client, StdioServerParameters
from PIL import Image

from tests.support.disc_reader import SCHEMA, DiscReader, disc_scene
from tests.support.scenes import photo
from tests.support.scripted import AttentionBackend, build_reasoner
from vabs_fast import Config
from vabs_fast.integrations.mcp import create_mcp_server
from vabs_fast.media import read_media
from vabs_fast.web import evidence


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    (root := tmp_path_factory.mktemp("mcp") / "files").mkdir()
    disc_scene().save(root / "discs.png", compress_level=1)
    return root


def create_server(model, root):
    return create_mcp_server(lambda: build_reasoner(model), Config(), [root])


def call_tool(server, tool, **arguments):
    async def run():
        async with Client(server) as client:
            return await client.call_tool(tool, arguments)

    return asyncio.run(run())


def assert_crops_match(result, boxes):
    assert json.loads(result.content[0].text) == result.structured_content
    images = [
        Image.open(io.BytesIO(base64.b64decode(part.data))) for part in result.content if part.type == "image"
    ]
    assert [image.size for image in images] == [(x1 - x0, y1 - y0) for x0, y0, x1, y1 in boxes] != []


def test_ask_returns_the_library_answer_and_its_crop(root):
    model, question = AttentionBackend({"van": (600, 300, 640, 340)}), "What is written on the van?"
    expected = build_reasoner(model).ask(root / "discs.png", question)
    result = call_tool(create_server(model, root), "ask", paths=["discs.png"], question=question)
    assert [result.structured_content[name] for name in ("answer", "confidence")] == [
        "4721",
        expected.confidence,
    ]
    assert_crops_match(result, expected.boxes.values())


@pytest.mark.parametrize(
    ("tool", "arguments"), [("ask", {"question": "What is on the disc?"}), ("extract", {"schema": SCHEMA})]
)
def test_effort_and_latency_budget_default_to_the_servers(root, tool, arguments):
    reasoner, efforts = build_reasoner(DiscReader()), []
    reasoner.ask = lambda *a, ask=reasoner.ask, **k: efforts.append(k["effort"]) or ask(*a, **k)
    server = create_mcp_server(lambda: reasoner, Config(), [root], "high", 0)
    results = [
        call_tool(server, tool, paths=["discs.png"], **arguments, **overrides).structured_content
        for overrides in ({}, {"effort": "low", "latency_budget": 600})
    ]
    assert efforts == ["high", "low"]
    assert [result["stop_reason"] == "latency_budget" for result in results] == [True, False]


def test_find_returns_every_match_and_its_crop(root):
    matches = build_reasoner(DiscReader()).find(root / "discs.png", "disc")
    result = call_tool(
        create_server(DiscReader(), root), "find", paths=[str(root / "discs.png")], thing="disc"
    )
    assert [tuple(match["box"]) for match in result.structured_content["matches"]] == [m.box for m in matches]
    assert_crops_match(result, [match.box for match in matches])


def test_extract_returns_the_data_and_a_crop_for_each_field(root):
    server = create_server(DiscReader(), root)
    result = call_tool(server, "extract", paths=["discs.png"], schema=SCHEMA)
    assert result.structured_content["data"] == {"disc": "red"}
    assert_crops_match(result, [result.structured_content["fields"]["disc"]["box"]])
    error_result = call_tool(server, "extract", paths=["discs.png"], schema={"type": "colour"})
    assert (error_result.is_error, "the schema cannot be used" in error_result.content[0].text) == (
        True,
        True,
    )


def test_only_files_under_the_roots_are_read(root):
    (sibling := root.with_name("files-private")).mkdir()
    photo(9, 9).save(secret := sibling / "a.png")
    (root / "link.png").symlink_to(secret)
    (root / "through").symlink_to(sibling)
    (root / "loop").symlink_to("loop")
    os.mkfifo(root / "pipe.png")
    server = create_mcp_server(lambda: pytest.fail("a bad path must not load the model"), Config(), [root])
    for path in (
        str(secret),
        "../files-private/a.png",
        "link.png",
        "through/a.png",
        "loop/../through/a.png",
        "pipe.png",
        "missing.png",
        "\0",
    ):
        result = call_tool(server, "ask", paths=["discs.png", path], question="What?")
        assert result.is_error
        assert result.content[0].text.endswith(f"{path!r} is not a file under {root}")


def test_progress_is_reported_and_a_cancelled_call_stops(root):
    model, stages, unblocked = DiscReader(), [], threading.Event()
    score_with_attention = model.score_with_attention
    model.score_with_attention = lambda *arguments: unblocked.wait(30) and score_with_attention(*arguments)

    async def run():
        async def on_progress(progress, total, message):
            stages.append(message)
            call_task.cancel()

        # Only this mode sends messages within one process, as stdio does. The other calls the tool directly.
        async with Client(create_server(model, root), mode="legacy") as client:
            arguments = {"paths": ["discs.png"], "thing": "disc"}
            call_task = asyncio.create_task(
                client.call_tool("find", arguments, progress_callback=on_progress)
            )
            await asyncio.wait([call_task])
            await client.list_tools()  # This follows the cancellation on the same connection.
            unblocked.set()
            await asyncio.sleep(0.3)

    asyncio.run(run())
    assert (len(stages), len(model.seen) <= 1) == (1, True)


def test_only_the_largest_crops_are_shrunk_to_fit():
    regions = [evidence.EvidenceRegion("", box, 0) for box in [(0, 0, 400, 200), (5, 5, 25, 15)]]
    assert [crop.size for crop in evidence.extract_crops(read_media(photo(400, 200)), regions, 5200)] == [
        (100, 50),
        (20, 10),
    ]


def test_command_serves_tools_over_stdio(root, checkpoint, loaded):
    arguments = ["mcp", str(root), f"--model={checkpoint('smolvlm')}", "--dtype=float32", "--depth=1"]
    command = StdioServerParameters(
        command=sys.executable, args=["-m", "vabs_fast", *arguments], env=dict(os.environ)
    )
    tool_arguments = {"question": "What colour is the van?", "options": ["red", "white"]}
    expected = loaded("smolvlm").ask(root / "discs.png", **tool_arguments, depth=1)

    async def run():
        async with Client(command) as client:
            return await client.list_tools(), await client.call_tool(
                "ask", {"paths": ["discs.png"], **tool_arguments}
            )

    tool_list, result = asyncio.run(run())
    assert {tool.name: tool.input_schema["required"] for tool in tool_list.tools} == {
        "ask": ["paths", "question"],
        "find": ["paths", "thing"],
        "extract": ["paths", "schema"],
    }
    assert result.structured_content["answer"] == expected.answer
    assert result.structured_content["confidence"] == pytest.approx(expected.confidence, abs=1e-3)
