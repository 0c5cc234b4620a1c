"""The beam loop against the plain oracle, and what `ask` makes of it."""

import json
import math

import pytest
import torch
from PIL import Image

import vabs_fast
from tests.support import oracle
from tests.support.checkpoints import NATIVE_ARCHITECTURES
from tests.support.comparing import assert_same_search, winners
from tests.support.scenes import photo
from vabs_fast import Config, InputError
from vabs_fast.backends.base import Generation, Prompt, SamplingParams, View
from vabs_fast.media import read_image
from vabs_fast.parsing.question import Question
from vabs_fast.parsing.targets import extract_targets
from vabs_fast.scoring.prompts import build_choice_prompt
from vabs_fast.scoring.views import LocatedImage, build_image_parts, describe_layout
from vabs_fast.search.beam import beam_search
from vabs_fast.search.node import get_best_node
from vabs_fast.search.policies import AllChildren
from vabs_fast.search.task import Moves
from vabs_fast.search.trace import read_trace

IMAGE = photo(451, 305)
OPTIONS = ["red", "white", "blue"]


def oracle_for(stock, family):
    if family == "smolvlm":
        return stock(family, lambda crop: crop.resize((64, 64), Image.LANCZOS), size={"longest_edge": 64})
    return stock(family, max_patches=6) if family == "internvl" else stock(family)


def search(reasoner, *arguments, **named):
    return reasoner.ask(*arguments, **{"mode": "search"} | named)


@pytest.mark.parametrize("family", NATIVE_ARCHITECTURES)
def test_the_default_search_matches_the_reference(loaded, stock, family, device):
    result = search(loaded(family, device), IMAGE, "What colour?", options=OPTIONS, targets=["van"], depth=3)
    assert_same_search(result, oracle.search(oracle_for(stock, family), IMAGE, "van", beam_width=3, depth=3))
    assert (result.stats.views, result.stats.scores) == (29, 56)


@pytest.mark.parametrize(
    "settings",
    [
        {"evidence": "positive"},
        {"evidence": "sum_logs"},
        {"observer_softmax": "siblings"},
        {"temperature": 0.1, "beta": 4.0, "mu": 1.5},
        {"prior_weight": 0.0},
        {"heuristic": True},
        {"delta": math.inf},
        {"beam_width": 9},
    ],
    ids=str,
)
def test_each_setting_matches_the_reference(loaded, stock, settings):
    settings = {"beam_width": 2, "depth": 2, **settings}
    result = search(
        loaded("smolvlm"), IMAGE, "Which?", options=OPTIONS, targets=["van"], config=Config(**settings)
    )
    assert_same_search(result, oracle.search(oracle_for(stock, "smolvlm"), IMAGE, "van", **settings), 5e-4)


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
def test_the_cache_reusing_baseline_computes_the_same_scores(stock, family):
    plain = oracle_for(stock, family)
    reusing = oracle.CacheReusing(plain.model, plain.processor, plain.prepare, **plain.settings)
    searches = [oracle.search(scorer, IMAGE, "van", beam_width=1, depth=2)[1] for scorer in (plain, reusing)]
    expected, scores = ([node[key] for node in nodes for key in ("thought", "seen")] for nodes in searches)
    assert scores == pytest.approx(expected, abs=1e-4)


def test_the_paper_preset(loaded, stock):
    result = search(loaded("smolvlm"), IMAGE, "Which?", options=OPTIONS, targets=["van"], config="paper")
    settings = {
        "evidence": "positive",
        "observer_softmax": "siblings",
        "delta": 1.84,
        "beam_width": 3,
        "depth": 3,
    }
    assert_same_search(result, oracle.search(oracle_for(stock, "smolvlm"), IMAGE, "van", **settings))


def test_a_level_with_some_parents_skipped_encodes_only_what_it_observes(loaded, stock, device):
    ask = {"options": OPTIONS, "targets": ["van"], "depth": 2}
    full = search(loaded("smolvlm", device), IMAGE, "Which?", config=Config(temperature=0.1), **ask)
    entropies = sorted({node.entropy for node in full.trace if node.depth == 2})
    settings = {"temperature": 0.1, "delta": (entropies[0] + entropies[-1]) / 2}
    result = search(loaded("smolvlm", device), IMAGE, "Which?", config=Config(**settings), **ask)
    assert {node.observer_evidence is None for node in result.trace if node.depth == 2} == {True, False}
    expected = oracle.search(oracle_for(stock, "smolvlm"), IMAGE, "van", beam_width=3, depth=2, **settings)
    assert_same_search(result, expected)
    assert result.stats.views < full.stats.views


def test_other_token_sets(loaded, stock):
    plain = oracle_for(stock, "smolvlm")
    plain.yes, plain.no = plain.ids("True"), plain.ids("False")
    config = Config(positive_words=["True"], negative_words=["False"])
    assert loaded("smolvlm").score(IMAGE, "Red?", config=config) == pytest.approx(
        [plain.score(IMAGE, "Red?")], abs=1e-4
    )
    with pytest.raises(InputError, match="single token"):
        loaded("smolvlm").score(IMAGE, "Red?", config=Config(positive_words=["Indubitably"]))


def test_several_targets_share_crops_and_forwards_but_not_beams(checkpoint, loaded, monkeypatch):
    alone = [
        search(loaded("smolvlm"), IMAGE, "Which?", options=OPTIONS, targets=t, depth=2)
        for t in ("van", "dog")
    ]
    monkeypatch.setattr("vabs_fast.engine.engine._CPU_ROWS_PER_THREAD", 10_000)  # A level is one chunk.
    reasoner = vabs_fast.load(checkpoint("smolvlm"), device="cpu", dtype="float32")
    engine, forwards = reasoner.backend.engine.runner, []
    monkeypatch.setattr(engine, "_forward", lambda *a, run=engine._forward: forwards.append(a) or run(*a))
    both = search(reasoner, IMAGE, "Which?", options=OPTIONS, targets=["van", "dog"], depth=2)
    assert winners(both) == winners(alone[0]) | winners(alone[1])
    assert both.stats.views == 1 + len({node.state for node in both.trace})
    assert len(forwards) == 3  # one a level, and the answer


def test_a_second_question_reuses_the_first(loaded):
    reasoner = loaded("smolvlm")
    first = search(reasoner, IMAGE, "What colour?", options=OPTIONS, targets=["van"], depth=3)
    second = search(reasoner, IMAGE.copy(), "Is it red?", options=OPTIONS, targets=["van"], depth=3)
    assert winners(second) == winners(first)
    assert second.stats.views == 0
    assert second.stats.tokens < first.stats.tokens / 5


def test_the_answer_is_read_from_the_image_and_the_winning_crop(loaded, stock):
    result = search(loaded("smolvlm"), IMAGE, "What colour?", options=OPTIONS, targets=["van"], depth=2)
    picture, plain = read_image(IMAGE), oracle_for(stock, "smolvlm")
    shown = build_image_parts([LocatedImage(View(picture, picture.box), winners(result))])
    prompt = build_choice_prompt(shown, Question("What colour?", tuple(OPTIONS)))
    assert [part.box for part in shown if isinstance(part, View)] == [picture.box, winners(result)["van"]]
    logits = plain.logits(
        *[p if isinstance(p, str) else IMAGE.crop(p.box) for p in prompt.parts], reply=prompt.reply_prefix
    )
    encode = plain.processor.tokenizer.encode
    expected = torch.stack([logits[encode(c) + encode(" " + c)].logsumexp(0) for c in "ABC"]).softmax(0)
    assert result.probabilities == pytest.approx(expected.tolist(), abs=1e-4)
    assert result.answer == OPTIONS[result.choice] == OPTIONS[expected.argmax()]
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["format_version"] == 1


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ((300, 0, 400, 100), "The van is on the left side of the dog. The van is below the dog."),
        ((0, 120, 100, 220), "The van is on the right side of the dog."),
        ((140, 200, 240, 300), "The van is above the dog."),
        ((140, 60, 240, 160), ""),
        ((0, 0, 451, 305), ""),
    ],
)
def test_the_layout_note_states_only_what_the_crops_show(other, expected):
    assert describe_layout({"the van": (100, 100, 200, 200), "dog": other}) == expected


@pytest.mark.parametrize(("side", "depth"), [(10, 1), (32, 1), (64, 2), (131, 3), (381, 5)])
def test_the_default_depth_ends_near_the_images_resolution_or_that_of_direct_inference(loaded, side, depth):
    result = search(
        loaded("smolvlm"), photo(side, side), "Which?", options=OPTIONS, targets="van", beam_width=1
    )
    assert result.trace[-1].depth == depth


@pytest.mark.parametrize("family", ["smolvlm", "llava"])
def test_generation_ends_at_its_stop_text(loaded, family):
    backend, prompt = loaded(family).backend, Prompt(("What colour?",))
    (whole,) = backend.generate([prompt], [SamplingParams(20)])
    stop = next(c for c in whole.text[3:] if c.isalpha() and c not in whole.text[:3])
    short, kept = backend.generate(
        [prompt] * 2, [SamplingParams(20, (stop,), include_stop=each) for each in (False, True)]
    )
    assert (short.text, short.finish_reason) == (whole.text.partition(stop)[0].strip(), "stop")
    assert kept.text == whole.text.partition(stop)[0] + stop
    assert short.token_count < whole.token_count


def test_given_boxes_are_answered_from_with_no_search(loaded):
    searched = search(loaded("smolvlm"), IMAGE, "Which?", options=OPTIONS, targets="van", depth=2)
    given = search(loaded("smolvlm"), IMAGE, "Which?", options=OPTIONS, boxes=winners(searched))
    assert given.probabilities == pytest.approx(searched.probabilities, abs=1e-4)
    assert (given.boxes, given.stats.scores, given.stats.views) == (winners(searched), 0, 2)


def test_direct_encodes_one_view(loaded):
    direct = loaded("smolvlm").ask(IMAGE, "Which?", options=OPTIONS, targets="van", depth=2, mode="direct")
    assert (direct.boxes, direct.trace, direct.stats.views, direct.stats.scores) == ({}, [], 1, 0)


@pytest.mark.parametrize(
    ("reply", "targets"),
    [
        ("the Red car, man on roof.", ["red car", "man on the roof"]),
        ("red car, red car, car, left", ["red car"]),
        ("police van, door, number", ["police van's door"]),
        ("right next to red car", ["red car"]),
        ("unicorn, ice", []),
        ("", []),
    ],
)
def test_only_targets_that_the_question_contains_are_kept(loaded, monkeypatch, reply, targets):
    reasoner, question = (
        loaded("smolvlm"),
        "Is the red car left of the man on the roof, or the number on the police van's door?",
    )
    monkeypatch.setattr(reasoner.backend, "generate", lambda *_: [Generation(reply)])
    assert extract_targets(question, reasoner.backend) == targets
    assert list(winners(search(reasoner, IMAGE, question, options=OPTIONS, depth=1))) == (
        targets or [question]
    )


def test_mcts_with_enough_rollouts_finds_the_path_of_highest_priors(loaded, stock):
    settings = {"beam_width": 4, "depth": 2, "delta": math.inf, "observer_softmax": "siblings"}
    _, nodes = oracle.search(oracle_for(stock, "smolvlm"), IMAGE, "van", **settings)
    first = {node["box"]: node["prior"] for node in nodes[:4]}
    parents = {oracle.corner(box, name): box for box in first for name in oracle.CORNERS}
    best = max(nodes[4:], key=lambda node: first[parents[node["box"]]] + node["prior"])
    config = Config(strategy="mcts", rollouts=60, depth=2)
    result = search(loaded("smolvlm"), IMAGE, "Which?", options=OPTIONS, targets="van", config=config)
    assert result.boxes == {"van": best["box"]}
    assert result.stats.scores == 20  # each of five states is rated once, and nothing is observed


class CountUp:
    """Not a visual task: add 1 up to n, where even numbers have an extra move, and stop on reaching 5."""

    depth = 10

    def start(self):
        return torch.tensor([[0]])

    def act(self, beam):
        steps = [(1, 2, 3) if n % 2 == 0 else (1, 2) for n in beam[:, 0].tolist()]
        children = [[n + step] for n, own in zip(beam[:, 0].tolist(), steps, strict=True) for step in own]
        return Moves(torch.tensor(children), [[f"+{step}" for step in own] for own in steps])

    def think(self, beam):
        return torch.zeros(len(self.act(beam).children))

    def observe(self, children):
        return -(children[:, 0] - 5.0).abs()

    def heuristic(self, children, depth):
        return None

    def done(self, beam):
        return beam[0, 0] == 5


def test_the_loop_serves_a_task_with_ragged_actions_and_its_own_stop():
    levels = []
    config = Config(beam_width=2)
    search = beam_search(CountUp(), config, levels, AllChildren(config))
    first = next(search)  # this task's questions are their own evidence
    second = search.send(first)
    with pytest.raises(StopIteration):
        search.send(second)
    nodes = read_trace("five", levels)
    assert [node.state for node in nodes] == [(1,), (2,), (3,), (4,), (5,), (3,), (4,), (5,)]
    # Both routes reach 5; three actions leave the thinker less sure, so the observer counts for more.
    assert get_best_node(nodes).path == ("+2", "+3")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"mode": "fast"}, "unknown mode"),
        ({"beam_width": 0}, "beam_width"),
        ({"depth": 1000}, "depth"),
        ({"depth": 2.5}, "depth=2.5.*integer"),
        ({"config": "papers"}, "unknown preset"),
        ({"config": {"depth": 2}}, "Config"),
        ({"options": ["red"]}, "2 to 26"),
        ({"options": ["red", " "]}, "not empty"),
        ({"targets": [str(n) for n in range(17)]}, "limit is 16"),
        ({"boxes": {"van": (0, 0, 452, 10)}}, "inside the 451x305 image"),
        ({"boxes": {"van": (0, 0, 0.5, 0.5)}}, "whole numbers"),
        ({"question": ""}, "not empty"),
        ({"question": "a" * 100_001}, "limit is 100000"),
        ({"question": "caf\udce9"}, "Unicode"),
        ({"question": "~" * 40_000, "mode": "direct"}, "32768"),
    ],
)
def test_bad_arguments_name_their_cause(loaded, arguments, cause):
    with pytest.raises(InputError, match=cause):
        search(loaded("smolvlm"), IMAGE, **{"question": "Which?", **arguments})
