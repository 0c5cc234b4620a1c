"""Every command in the manual's shell blocks runs on tiny models, except `UNEXECUTED_COMMANDS`."""

import json
import re
import shlex
from importlib.util import find_spec
from pathlib import Path

import pytest
import typer

from tests.support.example_commands import check_arguments, expand_commands, find_subcommand, run_command
from tests.support.example_inputs import create_inputs
from tests.support.manual import PAGES, ROOT, list_blocks, list_inline_tokens
from vabs_fast import InputError

# Each pattern has the reason why this suite only checks the arguments of the commands that match it.
UNEXECUTED_COMMANDS = {
    r"pip install ": "It changes the environment. CI installs the wheel, the extras and lmms-eval itself.",
    r"make (demo|test)$": "CI runs it as a stage.",
    r"make gpu-check$": "It needs a GPU. CI runs `make gpu-check-dry`.",
    r"make (bench|timings)\b": "It times real models for many minutes.",
    r"python -m bench\.questions\.gather ": "It downloads Debian packages.",
    r"vabs eval .* --(workers|ray-address) ": "It needs several GPUs or a Ray cluster.",
    r"accelerate launch .* --use_deepspeed ": "It needs eight GPUs.",
}

pytestmark = pytest.mark.usefixtures("workspace")


def is_executed(words):
    return not any(re.match(pattern, " ".join(words)) for pattern in UNEXECUTED_COMMANDS)


def run_example(script):
    for words in expand_commands(script):
        (run_command if is_executed(words) else check_arguments)(words)


@pytest.mark.parametrize(
    "block", [each for each in list_blocks("sh") if "lmms-eval" not in each.code], ids=str
)
def test_shell_example(block):
    run_example(block.code)


@pytest.mark.skipif(not find_spec("lmms_eval"), reason="`make test-lmms` runs it")
@pytest.mark.parametrize("block", [each for each in list_blocks("sh") if "lmms-eval" in each.code], ids=str)
def test_lmms_eval_example(block, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("datasets").absolute())
    run_example(block.code)


@pytest.mark.parametrize("block", list_blocks("json"), ids=str)
def test_mcp_configuration_example(block):
    (server,) = json.loads(block.code)["mcpServers"].values()
    run_command([server["command"], *server["args"]])


@pytest.mark.parametrize("block", list_blocks("csv"), ids=str)
def test_question_table_example(block):
    Path("table.csv").write_text(block.code)
    create_inputs(re.split("[,\n]", block.code))
    run_example("vabs eval custom table.csv --out results.jsonl")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_in_prose_exist(page):
    """A `vabs` command in a sentence may omit required arguments, so only its options are checked."""
    for code in (token.content for token in list_inline_tokens(page) if token.type == "code_inline"):
        if code.startswith("vabs "):
            command, arguments = find_subcommand(shlex.split(code)[1:])
            options = {option for parameter in command.params for option in parameter.opts}
            assert {argument for argument in arguments if argument.startswith("--")} <= options, code
        elif module := re.fullmatch(r"python -m ([\w.]+)", code):
            assert find_spec(module[1]), code
        elif code.startswith(("make ", "pip install ", "pytest ", "python ")):
            check_arguments(shlex.split(code))


def test_each_unexecuted_pattern_matches_an_example():
    scripts = (block.code for block in list_blocks("sh"))
    commands = [" ".join(words) for script in scripts for words in expand_commands(script)]
    for pattern in UNEXECUTED_COMMANDS:
        assert any(re.match(pattern, command) for command in commands), pattern
    ci_script = (ROOT / ".ci/run").read_text()
    ci_targets = " ".join(re.findall(r"^[^#\n]*\bmake (.+)", ci_script, re.MULTILINE)).split()
    assert {"demo", "test", "test-install", "test-lmms", "gpu-check-dry"} <= set(ci_targets)


@pytest.mark.parametrize(
    ("script", "error", "message"),
    [
        ("curl --version", pytest.fail.Exception, "UNEXECUTED_COMMANDS"),
        ("make lint", pytest.fail.Exception, "UNEXECUTED_COMMANDS"),
        ("make bench ARGS=bench/test_missing.py", AssertionError, "test_missing"),
        ("pip install '.[missing]'", AssertionError, None),
        ("python -m bench.fit_fields DATA", AssertionError, None),
        ("vabs report missing.jsonl", AssertionError, None),
        ("vabs doctor --missing", typer.TyperException, "No such option"),
        ("for n in 99; do vabs ask a.jpg Why --depth $n; done", InputError, "depth"),
    ],
)
def test_invalid_example_fails(script, error, message):
    with pytest.raises(error, match=message):
        run_example(script)
