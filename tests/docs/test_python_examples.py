"""A page's Python blocks run in order, and then each benchmark that they define runs once."""

import inspect
import re
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch

import vabs_fast
from tests.support import checkpoints
from tests.support.example_commands import SERVER_URL, start_server
from tests.support.example_inputs import QUESTION, create_inputs
from tests.support.manual import EXAMPLE_PAGES, README, ROOT, list_blocks
from tests.support.scenes import photo


def execute_block(block, names):
    exec(compile("\n" * block.line + block.code, block.page, "exec"), names)


def check_signature(function, documented):
    parameters = inspect.signature(function).parameters
    for name, shown in inspect.signature(documented).parameters.items():
        assert (shown.kind, shown.default) == (parameters[name].kind, parameters[name].default)


def run_benchmarks(names, request):
    for test in (value for name, value in names.items() if name.startswith("test_")):
        benchmark = request.getfixturevalue("benchmark")
        benchmark.disabled, benchmark._mode = True, None  # A page's tests share this single-use fixture.
        test(*map(request.getfixturevalue, inspect.signature(test).parameters))


@pytest.mark.parametrize(
    "page",
    [page for page in EXAMPLE_PAGES if page != README and list_blocks("python", [page])],
    ids=lambda page: page.name,
)
def test_python_examples(page, workspace, request):
    blocks = list_blocks("python", [page])
    page_code = "".join(block.code for block in blocks)
    outputs = set(re.findall(r'\.(?:save|export_chrome_trace)\(f?"(.+?)"\)', page_code))
    create_inputs(set(re.findall(r'"([\w/]+\.\w+)"', page_code)) - outputs)
    # A fragment may use these names without defining them.
    names = {"vabs_fast": vabs_fast, "ops": vabs_fast.ops, "torch": torch, "reasoner": vabs_fast.load()}
    names |= {"image": photo(160, 120), "question": QUESTION}
    if "processor" in page_code:
        names["model"], names["processor"] = checkpoints.tiny("smolvlm")
    with start_server() if SERVER_URL.search(page_code) else nullcontext("") as url:
        for block in blocks:
            if signature := re.fullmatch(r"([\w.]+)\((.*, \*, .*)\)\n", block.code):
                check_signature(eval(signature[1], names), eval(f"lambda {signature[2]}: 0", names))
            else:
                # Later blocks need the local `reasoner`, which a block with an endpoint would replace.
                scope = names.copy() if "base_url=" in block.code else names
                execute_block(block._replace(code=SERVER_URL.sub(url, block.code)), scope)
    run_benchmarks(names, request)
    assert [path for path in outputs if not Path(path.format(index=0)).exists()] == []


@pytest.mark.xdist_group("default model")
def test_readme_examples_on_real_weights(request, monkeypatch):
    """The image is the scene of `make demo`, whose sailboat has the number 256."""
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("vabs_fast.reasoner.load", partial(vabs_fast.load, device="cpu"))
    names = {}
    for block in list_blocks("python", [README]):
        execute_block(block, names)
    run_benchmarks(names, request)
    assert "256" in names["result"].answer
    assert "sailboat" in names["result"].boxes
    assert names["quick"].answer
    assert "blue" in names["reply"].lower()
