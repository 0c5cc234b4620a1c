"""The published search over HTTP, against `vabs serve` and llama.cpp's server, and beside `mode="search"`.

Each comparison uses one copy of the checkpoint, whose processor's `longest_edge` fixes the tile count of a
crop. `mode="search"` is compared at its default of one tile, where HTTP costs the largest share.
llama.cpp always adds an overview tile, so it is compared at three: 2x1 and the overview.

`VABS_BENCH_IMAGE` is a photo. `LLAMA_CPP` is a llama.cpp checkout with `build/bin/llama-server`; its
converter needs sentencepiece. It runs with Q8_0 weights and its default attention, which were faster than F16
and than no flash attention. `transformers serve` returns no log-probabilities, so it cannot run this search.
"""

import io
import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from PIL import Image, ImageOps

import vabs_fast
from bench.http_search import HttpSearch
from tests.support.serving import send_request
from vabs_fast.models.loader import CPU_MODEL
from vabs_fast.server.access import create_listener

DEFAULT_IMAGE = Path(__file__).parents[2] / "shared/data/vstar/direct_attributes/sa_66657.jpg"
TARGET, QUESTION, OPTIONS = (
    "soda can",
    "What is the color of the soda can?",
    ["green", "silver", "red", "white"],
)
ANSWER_PROMPT = (
    f"Question: {QUESTION}\nChoices:\nA. green\nB. silver\nC. red\nD. white\nAnswer with the letter."
)
BEAM_WIDTH, TILE_SIDE, TILE_TOKENS = 3, 512, 64
JPEG = {"format": "JPEG", "quality": 95}
STARTUP_TIMEOUT = 180


@pytest.fixture(scope="module")
def image():
    if not (path := Path(os.environ.get("VABS_BENCH_IMAGE", DEFAULT_IMAGE))).is_file():
        pytest.skip("set VABS_BENCH_IMAGE to a photo")
    return Image.open(path).convert("RGB")


@pytest.fixture
def dtype(request):
    return request.config.getoption("dtype")


def link_checkpoint(directory, longest_edge):
    """Return a checkpoint whose processor resizes an image to `longest_edge` before tiling it."""
    (checkpoint := directory / "checkpoint").mkdir()
    for file in Path(snapshot_download(CPU_MODEL, allow_patterns=["*.json", "*.txt", "model*"])).glob("*.*"):
        if file.name == "preprocessor_config.json":
            settings = json.loads(file.read_text()) | {"size": {"longest_edge": longest_edge}}
            (checkpoint / file.name).write_text(json.dumps(settings))
        else:
            (checkpoint / file.name).symlink_to(file.resolve())
    return checkpoint


@contextmanager
def run_server_process(command, log_path):
    """Yield the base URL of a server that takes `--port`, once its `/health` returns 200."""
    with create_listener("127.0.0.1", 0) as listener:
        port = listener.getsockname()[1]
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + STARTUP_TIMEOUT

    def is_ready():
        try:
            return send_request(url, path="/health")[0] == 200
        except OSError:
            return False

    with (
        log_path.open("w") as log,
        subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log) as process,
    ):
        try:
            while not is_ready():
                assert process.poll() is None, log_path.read_text()
                assert time.monotonic() < deadline
                time.sleep(0.5)
            yield url + "/v1"
        finally:
            process.terminate()


def run_vabs_server(checkpoint, dtype):
    command = [sys.executable, "-m", "vabs_fast", "serve", "--mode=passthrough", f"--model={checkpoint}"]
    return run_server_process(command + [f"--dtype={dtype}"] * bool(dtype), checkpoint.parent / "vabs.log")


def run_llama_server(checkout, checkpoint):
    model, projector = checkpoint.parent / "model.gguf", checkpoint.parent / "mmproj.gguf"
    convert = [
        sys.executable,
        checkout / "convert_hf_to_gguf.py",
        checkpoint,
        "--outtype",
        "q8_0",
        "--outfile",
    ]
    for arguments in ([model], [projector, "--mmproj"]):
        subprocess.run([*convert, *arguments], check=True, capture_output=True)
    command = [checkout / "build/bin/llama-server", "--model", model, "--mmproj", projector]
    command += ["--threads", str(torch.get_num_threads()), "--parallel", "1", "--ctx-size", "16384"]
    return run_server_process(command, checkpoint.parent / "llama.log")


def warm_up(url, image):
    """Score another image once, so that nothing of the measured one is cached."""
    search = HttpSearch(url, ImageOps.flip(image), **JPEG)
    search.score_prompt(search.encode_crop(search.root), f"Is there a {TARGET} in this image?")


def measure_http_search(url, image, depth):
    """Return the seconds, the best box, and the number of tiles in a scoring prompt."""
    search, start_time = HttpSearch(url, image, **JPEG), time.perf_counter()
    beams, _ = search.run_search(TARGET, BEAM_WIDTH, depth)
    assert search.generate_answer(beams[-1][0], ANSWER_PROMPT)
    seconds = time.perf_counter() - start_time
    # The text and the tiles' markers are together shorter than one tile.
    (tile_count,) = {count // TILE_TOKENS for count in search.prompt_token_counts}
    return seconds, beams[-1][0], tile_count


def measure_library_search(reasoner, image, depth):
    image.save(file := io.BytesIO(), **JPEG)
    config = vabs_fast.Config(
        beam_width=BEAM_WIDTH, depth=depth, positive_words=("Yes",), negative_words=("No",)
    )
    result = reasoner.ask(
        file.getvalue(), QUESTION, options=OPTIONS, targets=TARGET, mode="search", config=config
    )
    return result.stats.seconds, next(tuple(node.state) for node in reversed(result.trace) if node.rank == 0)


def test_http_search_takes_at_most_125_percent_of_search_mode(image, dtype, tmp_path):
    checkpoint, depth = link_checkpoint(tmp_path, TILE_SIDE), 3
    reasoner = vabs_fast.load(checkpoint, dtype=dtype)
    reasoner.score(ImageOps.flip(image), f"Is there a {TARGET} in this image?")
    with run_vabs_server(checkpoint, dtype) as url:
        warm_up(url, image)
        library_seconds, library_box = measure_library_search(reasoner, image, depth)
        http_seconds, http_box, tile_count = measure_http_search(url, image, depth)
    assert tile_count == 1
    print(f"\nsearch mode: {library_seconds:.1f} s {library_box}\nHTTP: {http_seconds:.1f} s {http_box}")
    print(f"depth {depth}, 1 tile a crop: {http_seconds / library_seconds:.2f}x the time")
    assert http_seconds <= 1.25 * library_seconds


def test_http_search_is_faster_than_against_llama_cpp(image, dtype, tmp_path):
    if not (checkout := os.environ.get("LLAMA_CPP")):
        pytest.skip("set LLAMA_CPP to a built checkout of llama.cpp")
    checkpoint, depth, seconds = link_checkpoint(tmp_path, 2 * TILE_SIDE), 2, {}
    image = image.crop((0, image.height - round(image.width / 2.1), *image.size))  # for 2x1 tiles
    servers = {
        "vabs": run_vabs_server(checkpoint, dtype),
        "llama.cpp": run_llama_server(Path(checkout), checkpoint),
    }
    for name, server in servers.items():
        with server as url:
            warm_up(url, image)
            seconds[name], box, tile_count = measure_http_search(url, image, depth)
        assert tile_count == 3
        print(f"\n{name}: {seconds[name]:.1f} s {box}")
    print(f"depth {depth}, 3 tiles a crop: {seconds['llama.cpp'] / seconds['vabs']:.2f}x as fast")
    assert seconds["llama.cpp"] > seconds["vabs"]
