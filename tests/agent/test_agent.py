"""The loop on each family's tiny checkpoint. Random weights are the hardest test of a constraint."""

import math
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vabs_fast
from tests.support import checkpoints
from tests.support.checkpoints import NATIVE_ARCHITECTURES, tiny
from tests.support.clips import panning, write_clip
from tests.support.oracle import dense_attention
from tests.support.scenes import photo
from tests.support.scripted_agent import ScriptedAgentBackend
from tests.support.transcripts import stock_turn
from vabs_fast import Config, InputError
from vabs_fast.agent import wire
from vabs_fast.agent.episode import AgentInput, Episode
from vabs_fast.agent.loop import run_episodes
from vabs_fast.agent.pattern import CLOSERS, build_turn_pattern
from vabs_fast.backends.base import Generation, SamplingParams
from vabs_fast.backends.huggingface.prompts import PromptProcessor
from vabs_fast.engine.chat_template import ChatTemplate
from vabs_fast.engine.sampler import Sampler
from vabs_fast.engine.sequence import count_tokens
from vabs_fast.media import read_media
from vabs_fast.models.layers import build_branch_attention, find_branches
from vabs_fast.ops.attention import Segments
from vabs_fast.parsing.question import Question

IMAGE = photo(200, 150)
ROLLOUTS = Config(min_calls=2, max_calls=2, turn_tokens=12, sampling=1.0, frames=3)
CALLS = [
    wire.Call("zoom_in", {"bbox_2d": [20, 30, 120, 90], "target_image": 1}),
    wire.Call("zoom_in", {"bbox_2d": [5, 5, 5, 5], "target_image": 2}),
    wire.Call("PathTracer", {"target_image": 2, "start_point_2d": [0, 0], "end_point_2d": [500, 900]}),
]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clips") / "a.mp4", panning(20), range(0, 4000, 200))


def written(episodes):
    return [[message.token_ids for message in episode.prompt.messages[2::2]] for episode in episodes]


def count_forwards(monkeypatch, reasoner):
    decoder, sizes = reasoner.backend.engine.runner.decoder, []
    forward = decoder.forward
    monkeypatch.setattr(decoder, "forward", lambda batch: sizes.append(len(batch.ids)) or forward(batch))
    return sizes


def small_cache(checkpoint, loaded, tokens):
    limit = tokens * loaded("smolvlm").backend.engine.token_bytes
    return vabs_fast.load(checkpoint("smolvlm"), device="cpu", dtype="float32", cache_bytes=limit)


@pytest.mark.parametrize("family", [*NATIVE_ARCHITECTURES, "llava"])
def test_each_greedy_turn_is_what_stock_generate_writes(loaded, stock, family):
    """Random weights make no calls of their own, so each turn is followed by a scripted one."""
    backend, config = loaded(family).backend, Config(view_tokens=10_000)
    episode = Episode(
        AgentInput.of(read_media([IMAGE, photo(90, 120, 1)]), config), Question("What?"), config
    )
    for turn, action in enumerate([*CALLS, "Red"]):
        (said,) = backend.generate([episode.prompt], [SamplingParams(10)])
        assert [list(said.token_ids)] == stock_turn(stock(family), [episode.prompt], turn, 10)
        episode.step(Generation(wire.write_turn("Look closer.", action)))
    assert (episode.calls, episode.failed_calls, len(episode.images), episode.answer) == (3, 1, 4, "Red")


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
def test_a_batch_of_greedy_episodes_is_what_stock_generate_writes(loaded, stock, family):
    config = Config(view_tokens=10_000, constrain=False, turn_tokens=10)
    episodes = loaded(family).episodes(IMAGE, ["What?", "Is there a dog in this image?", "Red?"], config)
    for episode, turns in zip(episodes, written(episodes), strict=True):
        assert [list(tokens) for tokens in turns] == stock_turn(stock(family), [episode.prompt], 0, 10)


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 2)), min_size=3, max_size=6), st.integers(1, 3))
def test_attention_that_reads_the_prompt_once_is_dense_attention(replies, group):
    """A reply has so many slots of its own, and so many new tokens."""
    slots = iter(np.random.default_rng(0).permutation(100))
    trunk, counts = [next(slots) for _ in range(12)], [count for _, count in replies]
    reads = [np.array(trunk + [next(slots) for _ in range(own)]) for own, _ in replies]
    q, k, v = torch.randn(sum(counts), 2 * group, 8), *torch.full((2, 101, 2, 8), math.nan)
    rows = torch.from_numpy(np.concatenate(reads))
    k[rows], v[rows] = torch.randn(2, 101, 2, 8)[:, rows]
    starts = [torch.tensor([0, *sizes]).cumsum(0) for sizes in (counts, map(len, reads))]
    expected = dense_attention(q, k, v, Segments(*starts, 2, rows, causal=True))
    torch.testing.assert_close(
        build_branch_attention(find_branches(reads, counts), 2, group)(q, k, v), expected
    )


@pytest.mark.parametrize("family", [*NATIVE_ARCHITECTURES, "llava"])
def test_constrained_turns_keep_to_the_format_and_the_schemas(loaded, clip, family):
    questions = ["What?", "Which? (A) red (B) blue"] * (2 if family == "smolvlm" else 1)
    episodes = loaded(family).episodes(clip, questions, ROLLOUTS)
    for episode in episodes:
        assert [turn.reading.well_formed for turn in episode.turns] == [True] * 3
        assert episode.calls == 2
        # Only a box or a time can be wrong: no pattern can hold one number below another.
        assert all(
            re.search("box is empty|outside the video|after start", t.error) for t in episode.turns if t.error
        )
    assert {episode.answer for episode in episodes[1::2]} <= {"A", "B"}


@pytest.mark.parametrize("favourite", ["<", " <", "</think>", "<|im_end|>", "9", "\n"])
def test_a_model_that_repeats_one_token_still_finishes_its_turn(loaded, favourite):
    backend = loaded("smolvlm").backend
    vocabulary, logits = backend._vocabulary, torch.zeros(len(backend.engine.tokenizer) + 7)
    logits[vocabulary.encode(favourite)[-1]], logits[-1] = 9, 5  # the last is only padding
    for may_call in (True, False):
        pattern = build_turn_pattern(3, True, 0, may_call, not may_call)
        writer = Sampler(vocabulary, SamplingParams(20, pattern=pattern, closers=CLOSERS))
        while not writer.finished:
            writer.take(logits)
            assert len(writer.tokens) < 180
        assert wire.read_turn(writer.text).well_formed


def test_constrained_sampling_follows_the_models_own_odds(loaded):
    vocabulary = loaded("smolvlm").backend._vocabulary
    logits = torch.full((vocabulary.size,), -math.inf)
    logits[[vocabulary.encode(letter)[0] for letter in "ABC"]] = torch.tensor([0.1, 0.3, 0.6]).log()
    writers = [
        Sampler(vocabulary, SamplingParams(1, temperature=1, seed=n, pattern="[AB]")) for n in range(1000)
    ]
    drawn = [vocabulary.decode(writer.take(logits)) for writer in writers]
    assert (drawn.count("A"), drawn.count("B")) == pytest.approx((250, 750), abs=40)


@pytest.mark.parametrize("call", CALLS)
def test_the_pattern_admits_what_training_teaches(loaded, call):
    vocabulary = loaded("smolvlm").backend._vocabulary
    matcher = vocabulary.create_matcher(build_turn_pattern(2, False, 0, True, True))
    assert matcher.consume_tokens(vocabulary.encode(wire.write_turn("x < 3, é", call)))
    assert matcher.is_accepting()


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
def test_a_turn_prefills_only_its_new_tokens(loaded, monkeypatch, family):
    reasoner = loaded(family)
    sizes, engine = count_forwards(monkeypatch, reasoner), reasoner.backend.engine
    (episode,) = reasoner.episodes(IMAGE, ["What?"], ROLLOUTS)
    # All but the last token or few, which nothing follows.
    assert 0 < count_tokens(engine._encode_prompt(episode.prompt, {})) - sum(sizes) < 10


def test_rollouts_share_their_prompt_and_each_step(checkpoint, loaded, monkeypatch):
    monkeypatch.setattr("vabs_fast.engine.engine._CPU_ROWS_PER_THREAD", 10_000)  # The prompt is one chunk.
    config = Config(constrain=False, sampling=1.0, turn_tokens=8)
    reasoner = small_cache(checkpoint, loaded, 1500)
    sizes = count_forwards(monkeypatch, reasoner)
    episodes = reasoner.episodes(IMAGE, ["What?"] * 8, config)
    assert sizes[0] - 7 == pytest.approx(
        count_tokens(reasoner.backend.engine._encode_prompt(episodes[0].prompt, {})) - 8, abs=2
    )
    assert sizes[0] > 1500 / 8
    assert sizes[1:] == [sum(len(turns[0]) > step for turns in written(episodes)) for step in range(1, 8)]


def test_rollouts_differ_and_repeat_with_their_seed_in_any_size_of_cache(checkpoint, loaded):
    roomy, tight = loaded("smolvlm"), small_cache(checkpoint, loaded, 1500)
    spent = [reasoner.backend.usage.tokens for reasoner in (roomy, tight)]
    first, second = (written(each.episodes(IMAGE, ["What?"] * 4, ROLLOUTS)) for each in (roomy, tight))
    assert first == second
    assert len({turns[0] for turns in first}) == 4
    assert 1500 < roomy.backend.usage.tokens - spent[0] < tight.backend.usage.tokens - spent[1] < 8000
    assert written(roomy.episodes(IMAGE, ["What?"], replace(ROLLOUTS, seed=1))) != first[:1]


def test_each_question_has_its_own_luck():
    """Benefits would otherwise all err the same way, toward the same option's letter."""
    seeds = []

    class Recorder(ScriptedAgentBackend):
        def generate(self, prompts, decodings):
            seeds.append(decodings[0].seed)
            return super().generate(prompts, decodings)

    reasoner = vabs_fast.Reasoner(Recorder("Red"))
    for image, question in [(IMAGE, "What?"), (IMAGE, "Why?"), (IMAGE.rotate(5), "What?"), (IMAGE, "What?")]:
        reasoner.episodes(image, [question], Config(sampling=1))
    assert (len(set(seeds)), seeds[0]) == (3, seeds[3])


def test_an_episode_that_fills_the_context_is_told_and_ends(checkpoint, loaded):
    config = Config(min_calls=6, turn_tokens=12)
    (episode,) = small_cache(checkpoint, loaded, 1100).episodes(IMAGE, ["What?"], config)
    assert 0 < episode.calls < 6
    episode = Episode(AgentInput.of(read_media(IMAGE), Config()), Question("What?"), Config())
    episode.step(Generation(wire.write_turn("", CALLS[0])), small_cache(checkpoint, loaded, 1100).backend)
    assert (len(episode.images), "no room" in episode.turns[0].error) == (1, True)


def test_a_template_that_opens_the_thought():
    model, processor = tiny("qwen3_vl")
    opening = "assistant{{ '\\n' }}{% endif"
    processor.chat_template = processor.chat_template.replace(opening, opening.replace("{%", "<think>{%"))
    backend = vabs_fast.load((model, processor)).backend
    episode = Episode(AgentInput.of(read_media(IMAGE), ROLLOUTS), Question("What?"), ROLLOUTS)
    run_episodes([episode], backend, ROLLOUTS)
    assert [turn.reading.well_formed for turn in episode.turns] == [True] * 3
    assert "<think>" not in backend.engine.tokenizer.decode(written([episode])[0][0])


@pytest.mark.parametrize("constrain", [True, False])
def test_ask_takes_an_image_a_list_or_a_video(loaded, clip, constrain):
    config = Config(constrain=constrain, min_calls=int(constrain), max_calls=1, turn_tokens=12, frames=2)
    for media, size in ((IMAGE, IMAGE.size), ([IMAGE, IMAGE.rotate(5)], IMAGE.size), (clip, (96, 64))):
        result = loaded("smolvlm").ask(media, "Which? (A) red (B) blue", mode="agent", config=config)
        assert [step.call is not None for step in result.turns] == [True] * constrain + [False]
        assert (result.answer, result.image_size) == (["red", "blue"][result.choice], size)
    with pytest.raises(InputError, match="not with the agent"):
        loaded("smolvlm").ask(IMAGE, "What?", mode="agent", boxes={"van": (0, 0, 9, 9)})


@pytest.mark.parametrize("architecture", ["qwen3_5", "qwen3_vl"])
@pytest.mark.parametrize("template_name", ["qwen3_5_think", "qwen3_8"])
def test_each_turn_has_one_think_block_on_a_thinking_template(architecture, template_name, monkeypatch):
    template = (
        Path(pytest.importorskip("trl").__file__).with_name("chat_templates") / f"{template_name}.jinja"
    )
    model, processor = checkpoints.tiny(architecture)
    processor.chat_template = template.read_text()
    reasoner = vabs_fast.load((model, processor), dtype="float32")
    engine, prompts = reasoner.backend.engine, []
    monkeypatch.setattr(engine, "decode", lambda p, s, run=engine.decode: prompts.extend(p) or run(p, s))

    def render_prompt(prompt):
        if architecture == "qwen3_5":
            return processor.decode(PromptProcessor(processor).process_prompt(prompt)["input_ids"][0])
        atoms = ChatTemplate(processor, model.config.image_token_id).encode(prompt)
        return processor.decode([atom for atom in atoms if isinstance(atom, int)])

    config = Config(min_calls=1, max_calls=1, turn_tokens=24, max_new_tokens=1)
    (episode,) = reasoner.episodes(photo(64, 64), ["What?"], config)
    reasoner.ask(photo(64, 64), "What?", mode="direct", config=config)
    _, second, direct = (render_prompt(each).split("<|im_start|>assistant\n")[1:] for each in prompts)
    assert second[0].startswith(f"<think>\n{episode.turns[0].text.removeprefix('<think>')}<|im_end|>")
    assert (second[0].count("<think>"), second[1]) == (1, "<think>\n")
    assert direct == ["<think>\n\n</think>\n\n"]
