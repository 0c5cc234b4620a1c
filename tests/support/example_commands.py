"""Parses and runs the commands of the manual's shell examples, in this process."""

import argparse
import asyncio
import io
import json
import re
import runpy
import subprocess
import sys
import tomllib
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, redirect_stdout
from importlib.metadata import entry_points
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest
import typer
from mcp import Client
from mcp.server import MCPServer

from tests.support.example_inputs import QUESTION, create_inputs
from tests.support.manual import ROOT
from tests.support.serving import build_user_messages, create_client
from vabs_fast.cli.main import app, main
from vabs_fast.cli.options import SearchOptions
from vabs_fast.evaluate.readers import BENCHMARKS
from vabs_fast.evaluate.results import read_results
from vabs_fast.ocr import reader
from vabs_fast.server import app as server_app

SERVER_URL = re.compile(r"http://127\.0\.0\.1:\d+|https://api\.openai\.com")
_OUTPUT_OPTIONS = ("--out", "--trace", "--plot", "--reliability", "--crops")
# These are appended to a command, and override its own.
_EXTRA_OPTIONS = {
    "eval": "--limit 1",
    **dict.fromkeys(["eval vsp", "eval mazes"], "--mode heuristic"),  # Random weights cannot classify cells.
    **dict.fromkeys(["eval pages", "eval panoramas"], "--mode direct"),  # OCR of these takes seconds.
    "bench": "--limit 1",
    "data verify": "--count 2 --held-out 1",
    "data benefit": "--limit 2 --runs 1 --set max_calls=1",
    "train": "--steps 1 --batch 2",
    "train grpo": "--rollouts 2 --set max_calls=1",
}

# With an empty PATH, bash passes each expanded command to this function, which waits for a reply on stdin.
_SHELL_PRELUDE = r"""exec 3>&1 >/dev/null; PATH=/dev/null
tr() { command -p tr "$@"; }
command_not_found_handle() { printf '%s\0' "$@" >&3; echo >&3; read; }
"""


def expand_commands(script):
    """Yield each command's words. bash pauses at each, so that a later glob matches its output."""
    command = ["bash", "-euc", _SHELL_PRELUDE + script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as shell:
        for line in shell.stdout:
            yield line.split("\0")[:-1]
            print(file=shell.stdin, flush=True)
    assert shell.returncode == 0


def find_subcommand(arguments):
    """Return the `vabs` subcommand that `arguments` start with, and the remaining arguments."""
    command = typer.main.get_command(app)
    while hasattr(command, "commands"):
        name, *arguments = arguments
        command = command.commands[name]
    return command, list(arguments)


def check_vabs_arguments(arguments):
    command, arguments = find_subcommand(arguments)
    values = command.make_context("vabs", arguments).params
    names = values.keys() & {"preset", "setting", "beam_width", "depth"}
    SearchOptions(**{name: values[name] for name in names}).config()
    assert values.get("benchmark") in (None, *BENCHMARKS)


def check_make_arguments(arguments):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert {argument for argument in arguments if "=" not in argument} <= set(targets)
    check_benchmark_paths(arguments)


def check_benchmark_paths(arguments):
    for path in re.findall(r"bench/[\w/.]+", " ".join(arguments)):
        assert (ROOT / path).exists(), path


def check_pip_arguments(arguments):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for names in re.findall(r"\.\[(.*?)\]", " ".join(arguments)):
        assert set(names.split(",")) <= extras.keys()


def check_script_arguments(arguments):
    """Run a script until it has parsed `arguments`."""

    class ArgumentsParsed(Exception): ...

    def parse_with_argparse(parser, parse=argparse.ArgumentParser.parse_args):
        parse(parser)
        raise ArgumentsParsed

    def parse_with_typer(function):
        (script := typer.Typer()).command()(function)
        typer.main.get_command(script).make_context("script", sys.argv[1:])
        raise ArgumentsParsed

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", parse_with_argparse),
        mock.patch.object(typer, "run", parse_with_typer),
        pytest.raises(ArgumentsParsed),
    ):
        execute_script(arguments)


def check_arguments(words):
    """Check as much of a command as is possible without running it."""
    match words:
        case ["vabs", *arguments]:
            check_vabs_arguments(arguments)
        case ["accelerate", "launch", *arguments]:
            check_vabs_arguments(arguments[arguments.index("vabs_fast") + 1 :])
        case ["make", *arguments]:
            check_make_arguments(arguments)
        case ["pip", "install", *arguments]:
            check_pip_arguments(arguments)
        case ["pytest", *arguments]:
            check_benchmark_paths(arguments)
        case ["python", *arguments]:
            check_script_arguments(arguments)
        case _:
            pytest.fail(f"no check for the command {words}")


def execute_script(arguments):
    is_module = arguments[0] == "-m"
    name, *arguments = arguments[is_module:]
    path = ROOT / (f"{name.replace('.', '/')}.py" if is_module else name)
    with mock.patch("sys.argv", [name, *arguments]):
        runpy.run_path(str(path), run_name="__main__")


def capture_stdout(function, *arguments):
    """Return what `function` prints, and assert that it returns or exits with a zero status."""
    with redirect_stdout(io.StringIO()) as stdout:
        try:
            status = function(*arguments)
        except SystemExit as exit_request:
            status = exit_request.code
    assert not status, stdout.getvalue()
    return stdout.getvalue()


@contextmanager
def start_server(*arguments):
    """Run `vabs serve` on a free port in another thread, and yield its URL."""
    started = Future()

    def create_observed_server(*settings, create_server=server_app.create_server):
        with mock.patch("logging.shutdown"):  # as in tests/support/serving.py
            server = create_server(*settings)
        run = server.run
        server.run = lambda sockets: started.set_result((server, sockets[0].getsockname()[1])) or run(sockets)
        return server

    with mock.patch.object(server_app, "create_server", create_observed_server), ThreadPoolExecutor() as pool:
        status = pool.submit(main, ["serve", *arguments, "--port=0"])
        wait([started, status], return_when="FIRST_COMPLETED")
        assert started.done(), f"vabs serve exited with status {status.result()}"
        server, port = started.result()
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            server.should_exit = True
    assert status.result() == 0


def run_serve(arguments):
    create_inputs(["street.jpg"])
    with start_server(*arguments) as url:
        messages = build_user_messages(Path("street.jpg").read_bytes(), QUESTION)
        assert "boxes" in create_client(url).chat.completions.create(model="vabs", messages=messages).vabs


def run_mcp(arguments):
    """Call each tool through an in-memory connection, which replaces stdio."""
    create_inputs([image_path := Path(arguments[0], "street.jpg")])
    schema = {"properties": {"colour": {"enum": ["red", "white"]}}}
    calls, results = (
        {"ask": {"question": QUESTION}, "find": {"thing": "van"}, "extract": {"schema": schema}},
        {},
    )

    async def call_tools(server):
        async with Client(server) as client:
            for tool, values in calls.items():
                results[tool] = await client.call_tool(tool, {"paths": [image_path.name], **values})

    with mock.patch.object(MCPServer, "run", lambda server, _: asyncio.run(call_tools(server))):
        assert main(["mcp", *arguments]) == 0
    assert [tool for tool, result in results.items() if not result.is_error] == list(calls), results


def check_outputs(arguments, outputs, stdout):
    assert json.loads(stdout) is not None if "--json" in arguments else stdout.strip()
    paths = list(map(Path, outputs.values()))
    output_path = Path(outputs.get("--out", "vabs-bench.json"))
    match arguments[0]:
        case "eval":
            assert [line["error"] for line in read_results(output_path)] == [None]
        case "batch":
            assert {line["error"] for line in read_results(Path(f".{output_path}.journal"))} == {None}
        case "bench":
            paths += [output_path, output_path.with_suffix(".png")]
        case "calibrate":
            paths += map(Path, re.findall(r"Saved as (.+)", stdout))
            assert len(paths) == 1 + ("questions.csv" in arguments)  # the profile, and the policy
        case "train":
            paths += [output_path / name for name in ("adapter_config.json", "log.jsonl", "curves.png")]
    for path in paths:
        assert any(path.iterdir()) if path.is_dir() else path.stat().st_size, path


def run_vabs(arguments):
    check_vabs_arguments(arguments)
    outputs = {option: value for option, value in pairwise(arguments) if option in _OUTPUT_OPTIONS}
    for name in (arguments[0], " ".join(arguments[:2])):
        arguments = [*arguments, *_EXTRA_OPTIONS.get(name, "").split()]
    with ExitStack() as stack:
        if "--base-url" in arguments:
            url = stack.enter_context(start_server())
            arguments = [SERVER_URL.sub(url, argument) for argument in arguments]
        check_outputs(arguments, outputs, capture_stdout(main, arguments))


def run_pytest(arguments):
    plugins = ["pytest_benchmark.plugin", "vabs_fast.integrations.pytest_plugin", "no:unraisableexception"]
    options = [*(f"-p{plugin}" for plugin in plugins), "--import-mode=importlib", "--assert=plain"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        patch.delenv("PYTEST_XDIST_WORKER", raising=False)  # pytest-benchmark disables itself in a worker.
        patch.setattr("pytest_benchmark.plugin.get_cpu_info", dict)  # It takes a second.
        assert "1 passed" in capture_stdout(pytest.main, [*arguments, *options])
    del sys.modules[Path(arguments[0]).stem]
    assert any(Path(".benchmarks").rglob("*.json"))


def run_script(arguments):
    with mock.patch.object(reader, "_recognize", reader._recognize):  # bench/field_sets.py replaces it.
        assert capture_stdout(execute_script, arguments)


def run_lmms_eval(arguments):
    create_inputs(["lmms-lab-encoder/vstar-bench"])  # the data set of the task vstar_bench
    (script,) = entry_points(group="console_scripts", name="lmms-eval")
    with mock.patch("sys.argv", ["lmms-eval", *arguments]):
        assert "vstar_overall_acc" in capture_stdout(script.load())


def run_command(words):
    """Create a command's inputs, run it, and check its exit status and outputs."""
    program, *arguments = (word.removeprefix("/") for word in words)  # Absolute paths become relative.
    create_inputs(word for option, word in pairwise([program, *arguments]) if option not in _OUTPUT_OPTIONS)
    match program:
        case "vabs" if arguments[0] == "serve":
            run_serve(arguments[1:])
        case "vabs" if arguments[0] == "mcp":
            run_mcp(arguments[1:])
        case "vabs":
            run_vabs(arguments)
        case "pytest":
            run_pytest(arguments)
        case "lmms-eval":
            run_lmms_eval(arguments)
        case "python":
            run_script(arguments)
        case _:
            pytest.fail(f"cannot run {words}: add a runner, or list it in UNEXECUTED_COMMANDS")
