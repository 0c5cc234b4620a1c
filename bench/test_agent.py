"""Eight rollouts of a three-call episode, beside stock `generate` run again each turn. Cold caches.

Both are made to write the same scripted turns, one token a step, and are shown the same views. Rollouts
differ from their first word and crop different boxes, so only the prompt can be shared. Stock gets its
crops ready made, and does not sample. The run fails unless each stock form is slower than ours.
"""

import random
from dataclasses import replace
from itertools import count, product

import pytest
import torch

import vabs_fast
from bench.test_search import QUESTION, choose_attention, get_stock_settings
from tests.support import oracle, scenes
from tests.support.transcripts import stock_turn
from vabs_fast.agent import wire
from vabs_fast.agent.episode import AgentInput, Episode
from vabs_fast.backends import local as backend
from vabs_fast.backends.base import Generation
from vabs_fast.media import read_media
from vabs_fast.parsing.question import Question

OPENINGS = ("First", "Now", "Here", "So", "Well", "Then", "Yet", "But")
CALLS = 3
THOUGHT = ", the van is too small to make out in this image. It may be by the road, so I should look there."


@pytest.fixture(scope="module")
def config(workload):
    # For SmolVLM2, one 512-pixel view an image.
    return vabs_fast.Config(view_tokens=workload.view_tokens or 64, constrain=False, sampling=1.0)


@pytest.fixture(scope="module")
def image(workload):
    return scenes.photo(*workload.image_size)


@pytest.fixture(scope="module")
def script(image, config):
    """The finished episodes that both sides must reproduce."""
    rng, given = random.Random(0), AgentInput.of(read_media(image), config)
    episodes = [Episode(given, Question(QUESTION), config) for _ in OPENINGS]
    for (episode, opening), turn in product(zip(episodes, OPENINGS, strict=True), range(CALLS + 1)):
        x, y = (rng.randrange(side * 2 // 3) for side in image.size)
        box = [x, y, x + image.width // 3, y + image.height // 3]
        call = wire.Call("crop_image", {"bbox_2d": box, "target_image": 1})
        episode.step(Generation(wire.write_turn(opening + THOUGHT, call if turn < CALLS else "White")))
    return episodes


def tokenize_script(script, tokenizer):
    """Return each rollout's token ids, by turn."""
    texts = ([episode.turns[turn].text for episode in script] for turn in range(CALLS + 1))
    return [tokenizer(each, add_special_tokens=False).input_ids for each in texts]


def get_boxes(episode):
    return [shown.view.box for shown in episode.images]


def build_our_rollout(parts, precision, image, config, script, monkeypatch):
    reasoner, replies = vabs_fast.load(parts, dtype=precision.name), []
    reasoner.backend.box_scale = None  # The script's boxes are in pixels, for any architecture.
    reasoner.episodes(image, [QUESTION], replace(config, turn_tokens=2))

    class ScriptedSampler(backend.Sampler):
        def accept(self, draw, logits):
            if not self.tokens:
                self.script = replies.pop(0)
            return super().accept(draw._replace(token=self.script[len(self.tokens)]), logits)

    def roll_out():
        reasoner.clear_cache()
        replies[:] = [reply for turn in tokenize_script(script, parts[1].tokenizer) for reply in turn]
        encoded = reasoner.backend.usage.views
        episodes = reasoner.episodes(image, [QUESTION] * len(script), config)
        assert list(map(get_boxes, episodes)) == list(map(get_boxes, script))
        # The image is encoded once for all, and no two rollouts share a crop.
        assert reasoner.backend.usage.views - encoded == 1 + CALLS * len(script)
        turns = ([list(m.token_ids) for m in each.prompt.messages if m.token_ids] for each in episodes)
        return list(map(list, zip(*turns, strict=True)))

    monkeypatch.setattr(backend, "Sampler", ScriptedSampler)
    return roll_out


def build_stock_rollout(parts, workload, precision, image, script, batch):
    settings = get_stock_settings(parts, workload, precision)
    choose_attention(model := oracle.Stock(*parts, **settings), image)

    def generate_turn(turn, replies, first):
        expected, steps = replies[first : first + batch], count()

        def force_tokens(ids, logits):
            step = next(steps)
            chosen = ids.new_tensor([[reply[min(step, len(reply) - 1)]] for reply in expected])
            return logits.scatter(1, chosen, torch.inf)

        prompts = [episode.prompt for episode in script[first : first + batch]]
        rows = stock_turn(model, prompts, turn, max(map(len, expected)), logits_processor=[force_tokens])
        return [row[: len(reply)] for row, reply in zip(rows, expected, strict=True)]

    return lambda: [
        [row for first in range(0, len(script), batch) for row in generate_turn(turn, replies, first)]
        for turn, replies in enumerate(tokenize_script(script, parts[1].tokenizer))
    ]


@pytest.fixture(scope="module")
def seconds():
    """The median of each form that has been timed so far."""
    return {}


@pytest.mark.parametrize("form", ["ours", "stock, batched", "stock, one at a time"])
def test_rollouts(
    benchmark, request, monkeypatch, parts, workload, precision, image, config, script, seconds, form
):
    benchmark.group = f"agent, {request.config.getoption('workload')}, {precision.name}"
    if parts[0].dtype != precision.dtype:
        benchmark.group += f" against {str(parts[0].dtype).removeprefix('torch.')}"
    if form == "ours":
        run = build_our_rollout(parts, precision, image, config, script, monkeypatch)
    else:
        run = build_stock_rollout(
            parts, workload, precision, image, script, len(script) if "batched" in form else 1
        )
    written = benchmark.pedantic(run, warmup_rounds=int(precision.device.type == "cuda"))
    assert written == tokenize_script(script, parts[1].tokenizer)
    seconds[form] = benchmark.stats["median"]
    if form != "ours" and "ours" in seconds:
        assert seconds["ours"] < seconds[form]
