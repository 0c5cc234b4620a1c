"""Installs a wheel without extras into a new environment, and runs it outside the checkout.

`make test-install` runs this. It uses only the standard library.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TIMEOUT_SECONDS = 900
# This matches a stage name and its optional count, such as "Answering" or "Training (loss 0.125) 2/8".
PROGRESS_LINE = re.compile(r"[A-Z][a-z]+ing( [\w'./-]+)*( \([^()]+\))?( \d+/\d+)?")

_DRAW_IMAGE = """
from PIL import Image, ImageDraw, ImageFont

image = Image.new("RGB", (512, 512), "white")
ImageDraw.Draw(image).text((256, 256), "42", "black", ImageFont.load_default(200), anchor="mm")
image.save("number.png")
"""
_READ_TEXT = """
from vabs_fast.media import read_image
from vabs_fast.ocr import read_text

print(read_text(read_image("number.png")).text)
"""


def list_non_progress_lines(stderr: str) -> list[str]:
    return [line for line in stderr.splitlines() if not PROGRESS_LINE.fullmatch(line)]


def run_command(*command: str | Path, directory: Path) -> str:
    """Return the command's stdout. Exit if its status is nonzero, or if stderr has more than progress."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    cache_home = Path(environment.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    environment.setdefault("HF_HOME", str(cache_home / "huggingface"))
    environment.setdefault("UV_CACHE_DIR", str(cache_home / "uv"))
    environment["XDG_CACHE_HOME"] = str(directory / "cache")  # A new user has no packed weights.
    environment["XDG_DATA_HOME"] = str(directory / "data")
    result = subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    if result.returncode or list_non_progress_lines(result.stderr):
        sys.exit(
            f"{shlex.join(map(str, command))} exited with status {result.returncode}\n"
            f"stdout:\n{result.stdout}\nstderr:\n{result.stderr}"
        )
    return result.stdout


def check_install(uv: Path, python: str, wheel: Path, directory: Path) -> None:
    venv = directory / "venv"
    subprocess.run([uv, "venv", "-q", "--python", python, venv], check=True)
    subprocess.run([uv, "pip", "install", "-q", "--python", venv, wheel], check=True)
    run_command(venv / "bin/python", "-c", _DRAW_IMAGE, directory=directory)

    report = run_command(venv / "bin/vabs", "doctor", "--device=cpu", directory=directory)
    print(report)
    if not any(line.startswith("add_norm") and "C++" in line for line in report.splitlines()):
        sys.exit("vabs doctor does not report the C++ kernel for add_norm")

    # The default mode would first calibrate this model, which takes minutes.
    arguments = ["number.png", "What number is shown?", "--model", MODEL, "--mode=direct", "--json"]
    answer = json.loads(run_command(venv / "bin/vabs", "ask", *arguments, directory=directory))["answer"]
    if "42" not in answer:
        sys.exit(f"vabs ask answered {answer!r}, expected 42")
    print(f"vabs ask answered {answer!r} and wrote only progress to stderr")

    if (text := run_command(venv / "bin/python", "-c", _READ_TEXT, directory=directory).strip()) != "42":
        sys.exit(f"OCR read {text!r}, expected 42")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("uv", type=Path, help="the uv executable")
    parser.add_argument("python", help="the interpreter for the new environment")
    parser.add_argument("wheel", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="vabs-install-") as temporary_directory:
        check_install(options.uv, options.python, options.wheel, Path(temporary_directory))
