"""Cold-start conversations from a teacher: an agent's own episodes, or the windows that a search verified."""

import math
import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from vabs_fast.agent.episode import AgentInput, Episode
from vabs_fast.agent.tools import Shown
from vabs_fast.agent.wire import Call, write_turn
from vabs_fast.backends.base import Generation, Prompt, View
from vabs_fast.config import Config
from vabs_fast.evaluate.item import Item
from vabs_fast.evaluate.marking import build_result_line
from vabs_fast.evaluate.results import Line
from vabs_fast.evaluate.worker import Method
from vabs_fast.media import Box, read_media
from vabs_fast.parsing.question import LETTERS, Question
from vabs_fast.parsing.targets import strip_article
from vabs_fast.pipelines.agent import collect_images
from vabs_fast.scoring.views import describe_position
from vabs_fast.train.benefit import Evaluate, Items, repeat_items
from vabs_fast.train.conversations import serialize_prompt
from vabs_fast.train.sets import SetWriter

CONVERSATIONS = "conversations.jsonl"
_TEACHER, _OVERVIEW = "teacher.jsonl", "overview.jsonl"
_RIGHT = 0.8  # Under a graded metric, an answer counts as right from this grade.
_SURE = 0.9  # A right answer from the overview that is less confident than this may be a lucky guess.
_CLOSE_ENOUGH = 1.5  # A side of a view is left alone if it is at most so many times the window's.
_SMALLEST_WINDOW = 16  # A window's side counts as at least so many pixels, so that the zoom ends.
_SMALLEST_FRAMING = 0.5  # A framing keeps at least this share of each side of the picture.


def distil(
    items: Items, teacher: Method, out: Path, runs: int, evaluate: Evaluate, framings: int = 0
) -> tuple[int, int, int]:
    """Returns the number of conversations kept, of items, and of items that failed. A rerun resumes.

    A search's episode that zooms on one image is followed by so many `framings` of its first call.
    """
    writer, is_agent = SetWriter(out, _TEACHER), teacher.mode == "agent"
    lines = evaluate(repeat_items(items, runs if is_agent else 1), teacher, out / _TEACHER)
    solved = {line["id"]: line for line in lines if not line["error"] and line["correct"]}
    searched = {id for id, line in solved.items() if not is_agent and (line["boxes"] or line["missing"])}
    from_overview = _is_answered_from_overview(items, searched, teacher, out, evaluate)

    def records() -> Iterator[dict[str, Any]]:
        for item in items():
            if (line := solved.get(item.id)) is None:
                continue
            if is_agent:
                episodes = _replay_turns(item, line, teacher.config)
            else:
                episodes = _retrace_search(
                    item, line, teacher.config, needs_zoom=item.id not in from_overview
                )
            about = {"id": item.id, "teacher": f"{line['settings']['model']}, {teacher.mode}"}
            for episode in filter(lambda each: each.well_formed, episodes):
                aims = () if is_agent else _augment_first_call(episode, line, teacher.config, framings)
                yield from (about | serialize_prompt(each.prompt, writer) for each in (episode, *aims))

    return (
        writer.write_records(CONVERSATIONS, records()),
        len(lines),
        sum(bool(line["error"]) for line in lines),
    )


def _is_answered_from_overview(
    items: Items, ids: set[str], teacher: Method, out: Path, evaluate: Evaluate
) -> set[str]:
    """Asks the teacher these items again with no zoom, and returns those that it is rightly sure of."""
    if not ids:
        return set()
    no_zoom = replace(teacher, mode="search", config=replace(teacher.config, depth=0))
    chosen = repeat_items(lambda: (item for item in items() if item.id in ids), 1)
    lines = evaluate(chosen, no_zoom, out / _OVERVIEW)
    return {line["id"] for line in lines if line["correct"] >= _RIGHT and (line["confidence"] or 0) >= _SURE}


def _build_episode(item: Item, config: Config) -> Episode:
    given = AgentInput.of(read_media(item.load_media()), config)
    return Episode(given, Question(item.question, item.orders[0]), config)


def _replay_turns(item: Item, line: Line, config: Config) -> Iterator[Episode]:
    config = replace(config, box_scale=line["episodes"][0].get("box_scale"))
    for turns in dict.fromkeys(tuple(run["turns"]) for run in line["episodes"] if run["correct"] >= _RIGHT):
        episode = _build_episode(item, config)
        for text in turns:
            episode.step(Generation(text))
        yield episode


def _retrace_search(item: Item, line: Line, config: Config, needs_zoom: bool) -> Iterator[Episode]:
    """The thoughts are from a template. The places and the answer are the teacher's, never the labels."""
    if line["correct"] < _RIGHT or (needs_zoom and line["missing"]):
        return
    episode = _build_episode(item, config)
    for done, (target, window) in enumerate(line["boxes"].items()):
        # Each target gets an equal share of the calls that are left.
        limit = episode.calls + (config.max_calls - episode.calls) // (len(line["boxes"]) - done)
        calls = _generate_calls(episode, target, line["found_in"][target], window if needs_zoom else None)
        for number, (thought, call) in enumerate(calls):
            if episode.calls == limit and number > 0:  # The target has been zoomed on, if not fully.
                break
            if episode.calls == limit or episode.failed_calls:
                return
            episode.step(Generation(write_turn(thought, call)))
    if needs_zoom and episode.calls and _has_missed(item, episode):
        return
    seen = "The close-up" if episode.calls else "The image is clear enough without a tool. It"
    answer = LETTERS[line["orders"][0]["choice"]] if item.orders[0] else line["answer"]
    episode.step(Generation(write_turn(f"{seen} shows the answer: {line['answer']}", answer)))
    yield episode


def _augment_first_call(episode: Episode, line: Line, config: Config, count: int) -> Iterator[Episode]:
    """The first call again, on random parts of the picture that each have the target somewhere else.

    Where to look is a word or two of a whole episode, so it takes far more examples than the format does.
    These end at the call, since a part of the picture may have another answer.
    """
    if episode.video or not episode.calls or len(episode.images) > episode.calls + 1:
        return
    (target, window), *_ = line["boxes"].items()
    whole, rng = episode.images[0].view, random.Random(line["fingerprint"])
    given, core = AgentInput.of((whole.picture,), config), _locate_target(window, whole.box)
    for _ in range(count):
        part = Shown(whole._replace(box=_sample_enclosing_box(core, whole.box, rng)), 0)
        aim = Episode(given._replace(images=[part]), episode.question, config)
        for thought, call in islice(_generate_calls(aim, target, 0, core), 1):
            aim.step(Generation(write_turn(thought, call)))
            # The crop that the call returns would be encoded for nothing.
            aim.prompt = Prompt(aim.prompt.messages[:-1])
            yield aim


def _locate_target(window: Box, bounds: Box) -> Box:
    """Where a window's target is: near its centre, or towards an edge that kept it from being centred."""
    edges = list(window)
    for axis in (0, 1):
        low, high = window[axis::2]
        margin = (high - low) // 3
        edges[axis] += margin if low > bounds[axis] else 0
        edges[axis + 2] -= margin if high < bounds[axis + 2] else 0
    x0, y0, x1, y1 = edges
    return x0, y0, x1, y1


def _sample_enclosing_box(core: Box, bounds: Box, rng: random.Random) -> Box:
    edges = list(bounds)
    for axis in (0, 1):
        (low, high), (first, last) = core[axis::2], bounds[axis::2]
        side = max(high - low, round((last - first) * rng.uniform(_SMALLEST_FRAMING, 1)))
        start = rng.randint(max(first, high - side), min(low, last - side))
        edges[axis::2] = start, start + side
    x0, y0, x1, y1 = edges
    return x0, y0, x1, y1


def _has_missed(item: Item, episode: Episode) -> bool:
    """Where the target is labelled, this finds the right answers that were lucky guesses."""
    images = collect_images(episode)
    boxes = {name: box for image in images for name, box in image.boxes.items()}
    found_in = {name: image.position for image in images for name in image.boxes}
    return build_result_line(item, {"boxes": boxes, "found_in": found_in})["hit"] is False


def _generate_calls(
    episode: Episode, target: str, position: float, window: Box | None
) -> Iterator[tuple[str, Call]]:
    """Yields the calls that close in on the window. Each must be run before the next is asked for."""
    subject = "answer" if target == episode.question.text else strip_article(target)
    number = int(position) + 1
    if episode.video:
        yield (
            f"The {subject} should be in view at {position:.1f} s.",
            Call("FrameAt", {"time": round(position, 3)}),
        )
        number = len(episode.images)
    while window and (zoom := _zoom_toward(window, episode.images[number - 1].view)):
        where, edges = zoom
        call = Call("crop_image", {"bbox_2d": edges, "target_image": number})
        yield f"The {subject} is in the {where} of image {number}.", call
        number = len(episode.images)


def _zoom_toward(window: Box, view: View) -> tuple[str, list[float]] | None:
    """Returns the name and the edges of the ninth of the view that holds the window's centre.

    A model then has one choice of nine to learn, which it says in words first, in place of four free numbers.
    The tool's padding makes the crop about half of each side. There is no zoom once the view is close enough.
    """
    (left, top, right, bottom), edges = view.box, [0.0, 0.0, 1.0, 1.0]
    x0, y0, x1, y1 = max(window[0], left), max(window[1], top), min(window[2], right), min(window[3], bottom)
    inside = x0 - left, y0 - top, x1 - left, y1 - top
    ratios = [side / max(window[n + 2] - window[n], _SMALLEST_WINDOW) for n, side in enumerate(view.size)]
    if math.prod(ratios) <= _CLOSE_ENOUGH**2:
        return None
    for axis, side in enumerate(view.size):
        if ratios[axis] > _CLOSE_ENOUGH:
            third = 3 * sum(inside[axis::2]) // (2 * side)
            edges[axis::2] = round(third / 3, 2), round((third + 1) / 3, 2)
    return describe_position(inside, view), edges
