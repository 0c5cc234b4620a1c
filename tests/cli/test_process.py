"""What a command's process writes to stderr, and how it exits."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.check_install import list_non_progress_lines
from tests.support.scripted import PROFILE
from vabs_fast.scoring.calibration.profile import save_profile

# All commands share one process, because importing the libraries takes most of a command's time.
RUN_COMMANDS = """
import sys
from vabs_fast.cli.main import main
from vabs_fast.cli.process import run_and_exit

run_and_exit(lambda: max(main(command.split()) for command in sys.argv[1:]))
"""
EXIT_WITH_PENDING_WORK = """
import atexit, logging, threading, time, warnings
from vabs_fast.cli.process import run_and_exit

def run_command():
    atexit.register(print, "later handler")
    threading.Thread(target=lambda: time.sleep(0.1) or print("thread")).start()
    warnings.warn("library warning")
    logging.getLogger("library").warning("library record")
    logging.getLogger("library").error("library error")
    logging.getLogger("vabs_fast.scoring").warning("own warning")
    return 3

atexit.register(print, "earlier handler", end="")
run_and_exit(run_command)
"""


def run_python(*arguments, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=inherited | environment)


@pytest.mark.skipif(not find_spec("trl"), reason="needs the train extra")
def test_successful_commands_write_only_progress_to_stderr(checkpoint, loaded, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "released/files", tmp_path / "files"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    save_profile(PROFILE, loaded("smolvlm").backend)
    model = f"--model {checkpoint('smolvlm')} --dtype float32"
    limits = "--set max_new_tokens=2 --set turn_tokens=4 --set max_calls=1"
    options, training = f"{model} {limits} --depth 1", f"{model} --steps 1 --batch 2"
    commands = [
        f"ask photos/a.jpg What? {options} --out a.png --trace a.html",
        f"find photos/a.jpg van {options}",
        f"batch photos What? --out new.xlsx {options}",
        f"solve jigsaw photos/a.jpg --grid 2 {options}",
        f"eval custom questions.csv --limit 1 --out new.jsonl {options}",
        "report direct.jsonl search.jsonl --plot plot.png",
        "doctor",
        "data verify photos --out set --count 2 --held-out 1 --mix perception=1",
        f"data benefit custom questions.csv --limit 1 --runs 1 --out new-benefit {options}",
        f"data trajectories custom questions.csv --limit 1 --out new-cold {options}",
        f"train verify set --out verify-model {training}",
        f"train sft cold/conversations.jsonl --out sft-model {training}",
        f"train grpo benefit/scored.jsonl --out grpo-model --rollouts 2 {limits} {training}",
    ]
    process = run_python("-c", RUN_COMMANDS, *commands)
    assert (list_non_progress_lines(process.stderr), process.returncode) == ([], 0)
    assert process.stdout.endswith("The model is in grpo-model\n")


def test_exit_joins_threads_runs_handlers_and_flushes_stdout():
    process = run_python("-c", EXIT_WITH_PENDING_WORK)
    assert (process.returncode, process.stdout) == (3, "thread\nlater handler\nearlier handler")
    assert process.stderr.splitlines() == ["library error", "own warning"]


def test_pythonwarnings_shows_library_warnings():
    stderr = run_python("-c", EXIT_WITH_PENDING_WORK, PYTHONWARNINGS="default").stderr
    assert ("library warning" in stderr, "library record" in stderr) == (True, True)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_failed_write_to_stdout_exits_1():
    with open("/dev/full", "w") as full_device:
        command = [sys.executable, "-m", "vabs_fast", "--help"]
        process = subprocess.run(command, stdout=full_device, stderr=subprocess.PIPE, text=True)
    assert (process.returncode, process.stderr) == (1, "vabs: [Errno 28] No space left on device\n")
