"""AT-GRPO against plain GRPO, on a tiny model and a task that it can learn in minutes.

The corner of a mosaic is lost among the other cells until it is cropped. A plain colour is seen at once. The
cold start names the kind of question in its thought, and calls the tool on half of each kind. The benefits
are measured on that model. The tests check what docs/benchmarks.md says of the table that this prints.
"""

import gc
import json
import random
from dataclasses import replace
from functools import cache
from statistics import fmean, median
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image
from transformers import set_seed

import vabs_fast
from tests.support import checkpoints
from vabs_fast import Config
from vabs_fast.agent.episode import AgentInput, Episode
from vabs_fast.agent.wire import Call, write_turn
from vabs_fast.backends.base import Generation
from vabs_fast.evaluate.readers.custom import read_custom
from vabs_fast.evaluate.runner import evaluate
from vabs_fast.evaluate.worker import Method
from vabs_fast.media import read_media
from vabs_fast.parsing.question import Question
from vabs_fast.train.benefit import SCORED, score_benefit
from vabs_fast.train.conversations import serialize_prompt
from vabs_fast.train.grpo import train_grpo
from vabs_fast.train.rewards import CALL_COST, TOOL_WEIGHT
from vabs_fast.train.run import Recipe
from vabs_fast.train.sets import SetWriter
from vabs_fast.train.sft import train_sft

QUESTIONS = {
    "mosaic": Question("Which is top left?", ("red", "blue")),
    "colour": Question("What colour?", ("red", "blue")),
}
THOUGHTS = {"mosaic": "close", "colour": "colour"}
AGENT = Config(max_calls=1, turn_tokens=16, constrain=False, sampling=1)
NO_TOOLS = replace(AGENT, max_calls=0)
CROP = Call("zoom_in", {"bbox_2d": [0, 0, 2, 2], "target_image": 1})
# Each method is a tool weight and a call's cost.
METHODS = {"GRPO": (0, 0), "AT-GRPO as published": (TOOL_WEIGHT, 0), "AT-GRPO": (TOOL_WEIGHT, CALL_COST)}
# Each length of run is a number of steps and a learning rate.
LENGTHS = {"short": (40, 2e-4), "long": (60, 6e-4)}
SEEDS = range(3)


class Behaviour(NamedTuple):
    """Each field is a share of the held-out episodes."""

    mosaic_calls: float
    mosaic_right: float
    colour_calls: float
    colour_right: float
    kind_named: float


def draw_scene(kind, answer, rng):
    red = (rng.randrange(180, 220), 40, 40)
    cells = [answer] + [rng.randrange(2) if kind == "mosaic" else answer for _ in range(99)]
    image = Image.fromarray(np.array([red, red[::-1]], np.uint8)[cells].reshape(10, 10, 3))
    return image.resize((200, 200), Image.Resampling.NEAREST)


def generate_scenes(count, seed):
    rng = random.Random(seed)
    for number in range(count):
        kind, answer = list(QUESTIONS)[number % 2], number // 2 % 2
        yield kind, answer, draw_scene(kind, answer, rng)


def build_demonstration(kind, answer, image, config, calls):
    episode = Episode(AgentInput.of(read_media(image), config), QUESTIONS[kind], config)
    for action in [CROP] * calls + ["AB"[answer]]:
        episode.step(Generation(write_turn(THOUGHTS[kind], action)))
    return episode


def save_random_model(directory):
    """The tiny vocabulary spells text letter by letter, so the fixed phrases get a token each, for speed."""
    model, processor = checkpoints.tiny("smolvlm")
    example = next(generate_scenes(1, "any"))
    systems = [
        build_demonstration(*example, config, 0).prompt.messages[0].text for config in (AGENT, NO_TOOLS)
    ]
    tags = ["<tool_call>", "</tool_call>", "<answer>", "</answer>"]
    processor.tokenizer.add_tokens([*systems, *tags, json.dumps(CROP._asdict())])
    model.resize_token_embeddings(len(processor.tokenizer), mean_resizing=False)
    model.save_pretrained(directory)
    processor.save_pretrained(directory)


def build_recipe(model, batch, **rest):
    return Recipe(model=str(model), lora_rank=0, batch=batch, micro_batch=batch, dtype="float32", **rest)


@pytest.fixture(scope="module")
def cold_start(tmp_path_factory):
    """It also learns the prompt that offers no tools, so that a benefit does not measure a new prompt."""
    directory = tmp_path_factory.mktemp("cold")
    set_seed(0)
    save_random_model(directory / "random")
    writer, records = SetWriter(directory / "set"), []
    for number, example in enumerate(generate_scenes(512, "cold")):
        config, calls = [(AGENT, 0), (AGENT, 1), (NO_TOOLS, 0)][number % 3]
        records.append(serialize_prompt(build_demonstration(*example, config, calls).prompt, writer))
    writer.write_records("chats.jsonl", records)
    recipe = build_recipe(directory / "random", 8, learning_rate=5e-3, steps=200, save_every=200)
    train_sft([directory / "set/chats.jsonl"], directory / "model", recipe)
    return directory / "model"


@pytest.fixture(scope="module")
def scored(cold_start, tmp_path_factory):
    """The file of training questions, each with the benefit that one call brings the cold start."""
    directory, records = tmp_path_factory.mktemp("items"), []
    for number, (kind, answer, image) in enumerate(generate_scenes(32, "rl")):
        image.save(directory / f"{number}.png")
        asked = {"question": QUESTIONS[kind].text, "options": QUESTIONS[kind].options}
        records.append({"image": f"{number}.png", **asked, "answer": "AB"[answer], "category": kind})
    (directory / "items.json").write_text(json.dumps(records))
    method = Method(str(cold_start), dtype="float32", config=replace(AGENT, constrain=True, min_calls=1))
    score_benefit(lambda: read_custom(directory / "items.json"), method, directory / "benefit", 8, evaluate)
    return directory / "benefit" / SCORED


def measure_behaviour(model):
    reasoner, runs, named = vabs_fast.load(model, dtype="float32"), {kind: [] for kind in QUESTIONS}, []
    for seed, (kind, answer, image) in enumerate(generate_scenes(32, "held out")):
        episodes = reasoner.episodes(image, [QUESTIONS[kind]] * 8, replace(AGENT, seed=seed))
        runs[kind] += [(episode.calls > 0, episode.answer == "AB"[answer]) for episode in episodes]
        named += [episode.turns[0].reading.thought == THOUGHTS[kind] for episode in episodes]
    shares = [fmean(column) for kind in QUESTIONS for column in zip(*runs[kind], strict=True)]
    return Behaviour(*shares, fmean(named))


def print_rows(name, rows):
    columns = zip(Behaviour._fields, zip(*rows, strict=True), strict=True)
    print(f"\n{name}:", "; ".join(f"{field} {' '.join(f'{x:.2f}' for x in xs)}" for field, xs in columns))


def train_seeds(cold_start, scored, directory, method, scaling, length):
    """Returns the behaviour after each seed's run."""
    (weight, cost), (steps, rate), rows = METHODS[method], LENGTHS[length], []
    for seed in SEEDS:
        recipe = build_recipe(
            cold_start, 32, learning_rate=rate, schedule="constant_with_warmup", steps=steps, seed=seed
        )
        train_grpo(scored, directory / str(seed), recipe, AGENT, 8, weight, scaling, call_cost=cost)
        rows.append(measure_behaviour(directory / str(seed)))
    print_rows(f"{method}, scaling {scaling}, {length}", rows)
    return rows


@pytest.fixture(scope="module")
def trained(cold_start, scored, tmp_path_factory):
    gc.freeze()  # Each step collects garbage, which would take longer than a tiny model's step itself.
    yield cache(lambda *setting: train_seeds(cold_start, scored, tmp_path_factory.mktemp("runs"), *setting))
    gc.unfreeze()


def test_the_cold_start_tells_the_kinds_apart_and_calls_on_both(cold_start):
    start = measure_behaviour(cold_start)
    print_rows("The cold start", [start])
    assert start.kind_named > 0.95
    assert start.colour_right > 0.95
    assert 0.3 < start.colour_calls < 0.7
    assert 0.3 < start.mosaic_calls < 0.7


def test_a_call_helps_on_mosaics_and_changes_nothing_on_colours(scored):
    benefits = {kind: [i.benefit for i in read_custom(scored) if i.category == kind] for kind in QUESTIONS}
    print("\nBenefits:", benefits)
    assert fmean(benefits["mosaic"]) > 0.25
    assert median(benefits["colour"]) == 0


@pytest.mark.parametrize(
    "setting",
    [
        ("GRPO", "none", "long"),
        ("GRPO", "group", "long"),
        ("AT-GRPO as published", "none", "short"),
        ("AT-GRPO as published", "group", "long"),
    ],
    ids=", ".join,
)
def test_without_a_call_cost_all_calls_rise(trained, setting):
    for run in trained(*setting):
        assert min(run.mosaic_calls, run.colour_calls) > 0.7


def test_scaling_makes_the_cost_effective(trained):
    """Unscaled, needless calls rise with most seeds and fall with some, so the means are compared."""
    unscaled, scaled = (trained("AT-GRPO", scaling, "long") for scaling in ("none", "group"))
    assert fmean(run.colour_calls for run in unscaled) > fmean(run.colour_calls for run in scaled) + 0.3


def test_with_the_defaults_all_calls_fall_at_first(trained):
    for run in trained("AT-GRPO", "group", "short"):
        assert run.colour_calls < run.mosaic_calls < 0.55


def test_with_the_defaults_the_calls_end_where_they_help(trained):
    for run in trained("AT-GRPO", "group", "long"):
        assert run.colour_calls < 0.1
        assert run.mosaic_calls > 0.7
        assert run.colour_right > 0.95
        assert run.mosaic_right > 0.8
