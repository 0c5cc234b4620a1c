"""The same call through each interface. The model is tiny, since a real one would hide their overhead."""

import asyncio
import base64
import json
import mimetypes
from collections.abc import Callable
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from mcp import Client

from bench import timing_inputs as inputs
from bench.timing_cases import DOCUMENT_QUESTION, SCHEMA, SHORT_ANSWER, VIDEO_QUESTION, run_command
from bench.timing_session import QUESTION
from tests.support.serving import CHAT_PATH, run_server, send_request
from vabs_fast.integrations.mcp import create_mcp_server


class Workload(NamedTuple):
    kind: str  # "direct", "auto", "schema" or "find"
    get_path: Callable[[], Path]
    text: str

    @property
    def mode(self):
        return "direct" if self.kind == "direct" else "auto"

    @property
    def schema(self):
        return SCHEMA if self.kind == "schema" else None


WORKLOADS = {
    **{
        f"`{mode}`, {size}": Workload(mode, partial(inputs.get_scene, size), QUESTION)
        for mode in ("direct", "auto")
        for size in ("0.1 MP", "100 MP")
    },
    "`auto`, 100 pages": Workload("auto", partial(inputs.get_document, "100 pages"), DOCUMENT_QUESTION),
    "`auto`, 1 min": Workload("auto", partial(inputs.get_footage, "1 min"), VIDEO_QUESTION),
    "`schema`, 100 pages": Workload("schema", partial(inputs.get_document, "100 pages"), "Read this."),
    "`find`, 0.1 MP": Workload("find", partial(inputs.get_scene, "0.1 MP"), "sailboat"),
}


@contextmanager
def open_library(session, workload):
    reasoner, path = session.tiny_reasoner, workload.get_path()
    if workload.kind == "find":
        yield partial(reasoner.find, path, workload.text, config=SHORT_ANSWER)
    else:
        settings = {"mode": workload.mode, "schema": workload.schema, "config": SHORT_ANSWER}
        yield partial(reasoner.ask, path, workload.text, **settings)


@contextmanager
def open_command(session, workload):
    arguments = ["find"] if workload.kind == "find" else ["ask", f"--mode={workload.mode}"]
    if workload.schema:
        (schema_path := inputs.DIRECTORY / "schema.json").write_text(json.dumps(workload.schema))
        arguments.append(f"--schema={schema_path}")
    arguments += [workload.get_path(), workload.text, f"--set=max_new_tokens={SHORT_ANSWER.max_new_tokens}"]
    yield partial(run_command, session, *arguments)


@contextmanager
def open_server(is_passthrough, session, workload):
    path = workload.get_path()
    data_url = f"data:{mimetypes.guess_type(path)[0]};base64,{base64.b64encode(path.read_bytes()).decode()}"
    file = {"filename": path.name, "file_data": data_url}
    if workload.kind == "find":
        route, body = "/v1/find", {"files": [file], "thing": workload.text}
    else:
        content = [{"type": "file", "file": file}, {"type": "text", "text": workload.text}]
        route, body = CHAT_PATH, {"messages": [{"role": "user", "content": content}]}
        if is_passthrough:
            body |= {"model": session.tiny_model_name, "max_tokens": SHORT_ANSWER.max_new_tokens}
        else:
            body |= {"model": "vabs", "vabs": {"mode": workload.mode}}
        if workload.schema:
            json_schema = {"name": "fields", "schema": workload.schema}
            body["response_format"] = {"type": "json_schema", "json_schema": json_schema}
    encoded_body = json.dumps(body).encode()

    def post_request():
        status, text, _ = send_request(url, encoded_body, route)
        if status != 200:
            raise RuntimeError(f"{route} returned {status}: {text}")

    with run_server(session.tiny_reasoner, config=SHORT_ANSWER) as url:
        send_request(url, path="/health")  # This waits for the server to start.
        yield post_request


@contextmanager
def open_mcp(session, workload):
    server = create_mcp_server(lambda: session.tiny_reasoner, SHORT_ANSWER, [inputs.DIRECTORY])
    tool, arguments = {
        "auto": ("ask", {"question": workload.text}),
        "schema": ("extract", {"instruction": workload.text, "schema": workload.schema}),
        "find": ("find", {"thing": workload.text}),
    }[workload.kind]

    async def call_tool():
        async with Client(server) as client:
            result = await client.call_tool(tool, {"paths": [str(workload.get_path())], **arguments})
        if result.is_error:
            raise RuntimeError(result.content)

    yield lambda: asyncio.run(call_tool())


@contextmanager
def open_lmms_eval(session, workload):
    from vabs_fast.integrations.lmms_eval import Vabs  # Without lmms-eval, only these cases fail.

    model = Vabs(session.tiny_model_name, workload.mode, device="cpu")
    model.task_dict = {"task": {"test": [str(workload.get_path())]}}
    generation_kwargs = {"max_new_tokens": SHORT_ANSWER.max_new_tokens}
    request = SimpleNamespace(args=(workload.text, generation_kwargs, lambda path: [path], 0, "task", "test"))

    def generate_reply():
        model._reasoner.clear_cache()
        model.generate_until([request])

    yield generate_reply


class Interface(NamedTuple):
    open_call: Callable
    kinds: tuple[str, ...] = ("direct", "auto", "schema", "find")


INTERFACES = {
    "Library": Interface(open_library),
    "Command": Interface(open_command),
    "Server": Interface(partial(open_server, False)),
    "Passthrough": Interface(partial(open_server, True), ("direct",)),
    "MCP": Interface(open_mcp, ("auto", "schema", "find")),
    "lmms-eval": Interface(open_lmms_eval, ("direct", "auto")),
}


def time_interface(interface, workload, session):
    with interface.open_call(session, workload) as call:
        if interface is INTERFACES["Library"]:
            call()  # This imports and loads what the workload needs, for all the interfaces.
        return session.measure_seconds(call, session.tiny_reasoner.clear_cache)
