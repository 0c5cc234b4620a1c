"""Calls OpenVINO, which `make bench` installs in an environment of its own and exports the model into."""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

ENVIRONMENT = Path(".venv/openvino")
MODEL = ENVIRONMENT / "model"


@contextmanager
def start_openvino():
    """Yield a function from an image's path, a question and a token limit to the answer and its length."""
    command = [ENVIRONMENT / "bin/python", Path(__file__).with_name("openvino_worker.py"), MODEL]
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=variables, **pipes) as process:

        def generate(path, question, max_tokens):
            print(json.dumps([str(path), question, max_tokens]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield generate
