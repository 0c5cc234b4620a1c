"""Each feature on a small and a large input, with its baseline."""

import json
import math
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageDraw

import vabs_fast
from bench import timing_inputs as inputs
from bench.timing_session import LETTERED_QUESTION, OPTIONS, QUESTION, Session
from tests.support.oracle import Stock
from vabs_fast import Config, View
from vabs_fast.agent.tools import Shown, Tools
from vabs_fast.agent.wire import Call
from vabs_fast.cli.main import main
from vabs_fast.integrations.transformers import clear_cache
from vabs_fast.media import open_video, read_image
from vabs_fast.media.drawing import shrink_picture

DOCUMENT_QUESTION, VIDEO_QUESTION = "What is the berth fee?", "What colour is the mug?"
_FIELDS = {"vessel": {"type": "string"}, "berth": {"type": "integer"}, "berth_fee": {"type": "number"}}
SCHEMA = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS)}
SHORT_ANSWER = Config(max_new_tokens=8)


class Feature(NamedTuple):
    name: str
    baseline: str
    # It returns our seconds and the baseline's, which are NaN if there is nothing to compare with.
    measure: Callable[[Session, str], tuple[float, float]]
    input_names: tuple[str, str] = ("0.1 MP", "100 MP")
    cause: str = ""  # This is printed if a case is slower than its baseline.


def read_with_pillow(path):
    return Image.open(path).convert("RGB")


def time_read_image(session, size):
    path = inputs.get_photo(size)
    seconds = session.measure_seconds(lambda: read_image(path))
    return seconds, session.measure_seconds(lambda: np.array(read_with_pillow(path)))


def time_image_tool(name, session, size):
    """The time includes downscaling the result to the 512 pixels of a view."""
    image = read_with_pillow(inputs.get_photo(size))
    tools, (width, height) = Tools([Shown(View.of(image), 0)], None, None), image.size
    call = Call(name, {"bbox_2d": [0.3, 0.3, 0.7, 0.7], "start_point_2d": [0, 0], "end_point_2d": [900, 900]})

    def run_tool():
        ((view, _),) = tools.run(call)
        return shrink_picture(view.picture, 512, view.box), view.box

    def run_pillow():
        crop = image.crop(box)
        if name == "PathTracer":
            ImageDraw.Draw(crop).line([(0, 0), (0.9 * width, 0.9 * height)], "black", 4)
        return crop.resize(output.size)

    output, box = run_tool()
    return session.measure_seconds(run_tool), session.measure_seconds(run_pillow)


def time_video_tool(name, session, length):
    """The time includes opening the file."""
    path, start = inputs.get_clip(length), inputs.VIDEO_SECONDS[length] * 0.613
    call = Call(name, {"time": start} if name == "FrameAt" else {"start_time": start, "end_time": start + 16})

    def run_opencv():
        capture = cv2.VideoCapture(path)
        for timestamp in [start] if name == "FrameAt" else start + 1 + 2 * np.arange(8):
            capture.set(cv2.CAP_PROP_POS_MSEC, 1000 * timestamp)
            cv2.cvtColor(capture.read()[1], cv2.COLOR_BGR2RGB)

    seconds = session.measure_seconds(lambda: Tools([], open_video(path), None).run(call))
    return seconds, session.measure_seconds(run_opencv)


def time_many_questions(command, session, count_text):
    """Both sides run the tiny model. The images differ, so that no answer comes from a cache."""
    shutil.rmtree(directory := inputs.DIRECTORY / "questions", ignore_errors=True)
    directory.mkdir()
    photo, count = read_with_pillow(inputs.get_photo("0.1 MP")), int(count_text.split()[0])
    for index in range(count):
        photo.rotate(index).save(directory / f"{index}.jpg")
    records = [{"image": f"{index}.jpg", "question": LETTERED_QUESTION} for index in range(count)]
    (table := directory / "questions.jsonl").write_text("\n".join(map(json.dumps, records)))
    reasoner, output_directory = session.tiny_reasoner, directory / "output"

    def clear_output():
        shutil.rmtree(output_directory, ignore_errors=True)
        output_directory.mkdir()

    def ask_each():
        for record in records:
            reasoner.ask(directory / record["image"], LETTERED_QUESTION, mode="direct")

    output_path = output_directory / ("results.jsonl" if "eval" in command else "answers.xlsx")
    arguments = [*command, table, f"--out={output_path}", "--mode=direct"]
    seconds = session.measure_seconds(partial(run_command, session, *arguments), clear_output)
    return seconds, session.measure_seconds(ask_each, reasoner.clear_cache)


def run_command(session, *arguments):
    """Run `vabs` on the tiny model, in this process."""
    if status := main([*map(str, arguments), f"--model={session.tiny_model_name}", "--device=cpu"]):
        raise RuntimeError(f"vabs {arguments[0]} exited with status {status}")


def compare_with_openvino(session, function):
    seconds = session.measure_seconds(function, session.reasoner.clear_cache)
    return seconds, session.openvino_seconds["warm"]


def compare_with_stock(session, function):
    """Stock needs a forward pass for each score and for each tile, so this underestimates its time."""
    usage, call_counts = session.reasoner.backend.usage, []

    def count_calls():
        score_count, tile_count = usage.scores, usage.tiles
        function()
        call_counts.append(max(usage.scores - score_count, usage.tiles - tile_count))

    seconds = session.measure_seconds(count_calls, session.reasoner.clear_cache)
    return seconds, (call_counts[0] or math.nan) * session.stock_call_seconds


def time_ask(mode, question, session, size):
    ask = partial(session.reasoner.ask, inputs.get_scene(size), question, options=OPTIONS, mode=mode)
    return compare_with_openvino(session, ask)


def time_document(question, schema, session, length):
    path = inputs.get_scan() if length == "1 scan" else inputs.get_document(length)
    config = None if schema else SHORT_ANSWER
    ask = partial(session.reasoner.ask, path, question, schema=schema, config=config)
    return compare_with_openvino(session, ask)


def time_find(session, size):
    session.reasoner.find(Image.new("RGB", (64, 64)), "sailboat")  # This loads any detector.
    return compare_with_openvino(session, partial(session.reasoner.find, inputs.get_scene(size), "sailboat"))


def list_prompts(count):
    return [f"Are there {number} kites? Answer Yes or No." for number in range(count)]


def time_scores(session, size):
    return compare_with_stock(
        session, partial(session.reasoner.score, inputs.get_photo(size), list_prompts(20))
    )


def time_search(session, size):
    settings = {"options": OPTIONS, "mode": "search", "beam_width": 1, "depth": 2}
    return compare_with_stock(
        session, partial(session.reasoner.ask, inputs.get_scene(size), QUESTION, **settings)
    )


def time_agent(session, size):
    config = Config(min_calls=1, max_calls=1, turn_tokens=24)
    return compare_with_stock(
        session, partial(session.reasoner.episodes, inputs.get_scene(size), [QUESTION], config)
    )


def time_puzzle(task, session, size):
    image = inputs.draw_puzzle(task, int(size.split()[0].partition("x")[0]))

    def solve():
        # Random weights cannot read a board.
        with suppress(vabs_fast.VabsError if session.is_dry_run else ()):
            session.reasoner.solve(task, image)

    return compare_with_stock(session, solve)


def time_video_question(session, length):
    ask = partial(session.reasoner.ask, inputs.get_footage(length), VIDEO_QUESTION, options=OPTIONS)
    return compare_with_stock(session, ask)


def time_video_find(session, length):
    return compare_with_stock(session, partial(session.reasoner.find, inputs.get_footage(length), "mug"))


def time_accelerated(script, session, size):
    """`script` is "generate", with the processor's default tiling, or "forward", on one tile."""
    model, processor = session.accelerated_pair
    path, prompts = inputs.get_scene(size), list_prompts(20)
    scorer = Stock(model, processor, do_image_splitting=False, size={"longest_edge": 512})
    scorer.score(Image.new("RGB", (64, 64)), QUESTION)

    def run_script():
        image = read_with_pillow(path)
        if script == "generate":
            return Stock(model, processor).generate(image, LETTERED_QUESTION, tokens=1)
        return [scorer.score(image, prompt) for prompt in prompts]

    seconds = session.measure_seconds(run_script, partial(clear_cache, model))
    if script == "generate":
        return seconds, session.openvino_seconds["warm"]
    return seconds, len(prompts) * session.stock_call_seconds


def time_process(session, *arguments):
    run = partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)
    return session.measure_seconds(run)


def time_cold_command(session, size):
    arguments = [
        "ask",
        inputs.get_scene(size),
        LETTERED_QUESTION,
        f"--model={session.model_name}",
        "--device=cpu",
    ]
    session.reasoner.prepare()  # The first load also packs the weights, and stores them.
    return time_process(session, "-m", "vabs_fast", *arguments), session.openvino_seconds["cold"]


def time_help(session, command):
    arguments = command.strip("`").split()[1:]
    seconds = time_process(session, "-m", "vabs_fast", *arguments, "--help")
    return seconds, time_process(session, "-c", "import typer")


_VIDEOS, _DOCUMENTS = ("1 min", "1 h"), ("1 scan", "100 pages")
_COUNTS, _MEDIUM_AND_LARGE = ("4 images", "100 images"), ("3 MP", "100 MP")
_PUZZLE_SIZES = {
    "lake": ("5x5", "50x50"),
    "maze": ("6x6", "60x60"),
    "jigsaw": ("3x3", "8x8"),
    "sudoku": ("450 px", "4500 px"),
}
_TOOL_CAUSE = "validates the call and builds a view that the model's caches can key"
_TABLE_CAUSE = "also loads the model, and writes each result to a file"
_VIDEO_CAUSE = "also decodes the video, which the baseline omits"

# The slowest cases are last, so that a time limit loses the fewest.
FEATURES = [
    Feature(
        "`read_image`", "Pillow", time_read_image, cause="also checks colour tags, and hashes the pixels"
    ),
    *(
        Feature(name, "Pillow", partial(time_image_tool, name), cause=_TOOL_CAUSE)
        for name in ("CropImg", "PathTracer")
    ),
    *(
        Feature(
            name,
            "OpenCV",
            partial(time_video_tool, name),
            _VIDEOS,
            "also finds the video's duration, and hashes each frame",
        )
        for name in ("FrameAt", "VideoClip")
    ),
    Feature("`--help`", "`import typer`", time_help, ("`vabs`", "`vabs ask`"), "also declares every command"),
    Feature("`vabs batch`", "Library", partial(time_many_questions, ["batch"]), _COUNTS, _TABLE_CAUSE),
    Feature(
        "`vabs eval`", "Library", partial(time_many_questions, ["eval", "custom"]), _COUNTS, _TABLE_CAUSE
    ),
    Feature("`direct`", "OpenVINO", partial(time_ask, "direct", QUESTION), _MEDIUM_AND_LARGE),
    Feature("`auto`", "OpenVINO", partial(time_ask, "auto", QUESTION)),
    Feature(
        "`auto`, absent target",
        "OpenVINO",
        partial(time_ask, "auto", "What colour is the piano?"),
        cause="scores many crops before it gives the target up",
    ),
    Feature("`auto`, document", "OpenVINO", partial(time_document, DOCUMENT_QUESTION, None), _DOCUMENTS),
    Feature("`schema`, 3 fields", "OpenVINO", partial(time_document, "Read this.", SCHEMA), _DOCUMENTS),
    Feature("`vabs ask`, new process", "OpenVINO, new process", time_cold_command, _MEDIUM_AND_LARGE),
    Feature("`score`, 20 prompts", "Stock", time_scores),
    Feature("`accelerate`, 20 prompts", "Stock", partial(time_accelerated, "forward"), _MEDIUM_AND_LARGE),
    Feature("`accelerate`, `generate`", "OpenVINO", partial(time_accelerated, "generate"), _MEDIUM_AND_LARGE),
    Feature("`search`, K=1, D=2", "Stock", time_search, _MEDIUM_AND_LARGE),
    Feature(
        "`agent`, one call", "Stock", time_agent, cause="also generates two turns, which the baseline omits"
    ),
    *(
        Feature(
            f"`solve` {task}",
            "Stock",
            partial(time_puzzle, task),
            sizes,
            "also locates the cells and runs the search, which the baseline omits",
        )
        for task, sizes in _PUZZLE_SIZES.items()
    ),
    Feature("`auto`, video", "Stock", time_video_question, ("1 min", "10 min"), _VIDEO_CAUSE),
    Feature(
        "`find`, video",
        "Stock",
        time_video_find,
        _VIDEOS,
        "also decodes the video and runs the detector, which the baseline omits",
    ),
    Feature(
        "`find`",
        "OpenVINO",
        time_find,
        _MEDIUM_AND_LARGE,
        "covers the image at several scales, while the baseline sees it once and returns no box",
    ),
]
