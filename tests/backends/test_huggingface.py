"""The Transformers engine, against one stock forward pass for each prompt, in float32."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import vabs_fast
from tests.support import checkpoints
from tests.support.checkpoints import GENERIC
from tests.support.concurrency import run_concurrently
from tests.support.oracle import Stock
from tests.support.scenes import photo
from vabs_fast import Config, InputError
from vabs_fast.backends.base import Prompt, SamplingParams, View, build_prompt, generate_one
from vabs_fast.backends.huggingface.attention import find_cells
from vabs_fast.engine.engine import get_step_budget
from vabs_fast.scoring.prompts import get_scoring_rule

TEXT = "Is there a red van in this image? Answer Yes or No."
TEXTS = [TEXT, "\nIs there a dog in the top-left part of this image? " * 5, "Red?"]
A, B, C = photo(333, 217, 1), photo(90, 410, 2), photo(300, 200, 3)
RULE = get_scoring_rule(Config())


@pytest.fixture
def oracle(checkpoint, architecture):
    directory = checkpoint(architecture)
    return Stock(
        AutoModelForImageTextToText.from_pretrained(directory), AutoProcessor.from_pretrained(directory)
    )


def build_view_prompt(parts):
    return Prompt(tuple(part if isinstance(part, str) else View.of(part, "native") for part in parts))


@torch.inference_mode()
def assert_stock_logits(reasoner, oracle, prompts):
    actual = reasoner.backend.engine.prefill(list(map(build_view_prompt, prompts)))
    expected = torch.stack([oracle.logits(*parts) for parts in prompts])
    # On a GPU, torch runs the vision encoder's convolution in TF32.
    torch.testing.assert_close(actual.cpu(), expected, atol=1e-4 if actual.is_cpu else 2e-2, rtol=0)


@pytest.mark.parametrize("architecture", GENERIC)
def test_prompts_that_share_and_reuse_views_get_stocks_logits(loaded, oracle, architecture, device):
    reasoner = loaded(architecture, device)
    assert reasoner.backend.describe().endswith("generic path")
    before = reasoner.backend.usage.views
    for prompts in [
        [(A, text) for text in TEXTS],
        [(B, "Red?"), ("No image at all?",), (C, "Red?"), ("Nor here?",), (B, TEXT)],
        [(A, "Blue?"), (A, "A close up:", B, "and", C, "Red?"), (B, A, "Red?"), ("Look:", A, A, "Red?")],
        [(A, "A close up:", B, "and", C, TEXT), (A, "Red?"), (A, "Red?")],
    ]:
        assert_stock_logits(reasoner, oracle, prompts)
    assert reasoner.backend.usage.views - before == 3


@pytest.mark.parametrize("architecture", [*GENERIC, "mllama"])
def test_greedy_text_is_stocks(loaded, oracle, architecture, device):
    reasoner, expected = (
        loaded(architecture, device),
        oracle.generate(A, "What colour is the van?", tokens=12),
    )
    assert len(set(expected)) > 2
    for _ in range(2):  # The first reply must leave the cached prefix as it was.
        result = reasoner.ask(A, "What colour is the van?", mode="direct", config=Config(max_new_tokens=12))
        assert result.answer == expected


@pytest.mark.parametrize("architecture", GENERIC)
def test_twenty_scores_encode_and_prefill_their_view_once(checkpoint, oracle, architecture, device):
    model, processor = copy.deepcopy(oracle.model).to(device), oracle.processor
    passes, encoder_calls = [], []
    model.get_decoder().norm.register_forward_hook(lambda _, __, out: passes.append(tuple(out.shape[:2])))
    model.get_encoder("image").register_forward_hook(lambda *_: encoder_calls.append(1))
    reasoner = vabs_fast.load((model, processor))
    usage, texts = reasoner.backend.usage, [f"Is there a {letter}?" for letter in "ABCDEFGHIJKLMNOPQRST"]
    passes.clear()
    before = usage.tokens
    reasoner.score(A, texts)
    (one, prefix), (twenty, branch) = passes
    assert (one, twenty, len(encoder_calls), usage.views) == (1, 20, 1, 1)
    assert prefix + branch == oracle.inputs(A, texts[0])["input_ids"].shape[1]
    assert usage.tokens - before == prefix + 20 * branch

    passes.clear()
    reasoner.score(A, texts[:2])
    reasoner.backend.score([build_view_prompt((B, A, "Red?"))], RULE)
    assert (passes[0], len(encoder_calls), usage.views) == ((2, branch), 2, 2)


@pytest.mark.parametrize("architecture", GENERIC)
def test_attention_maps_are_rows_of_stocks_full_matrices(loaded, oracle, architecture, device):
    backend = loaded(architecture, device).backend
    oracle.model.set_attn_implementation("eager")
    cases = [((A, TEXT), " red van"), ((A, "Red?"), ""), ((C, "and", B, TEXT), " van")]
    heads = backend.heads[::-3]
    layers = sorted({layer for layer, _ in backend.heads})
    assert layers == {"qwen3_5": [1, 3], "gemma4": [0, 1, 2, 3]}.get(architecture, [0, 1, 2])

    evidence, maps = backend.score_with_attention(
        [build_view_prompt(p) for p, _ in cases], [p for _, p in cases], heads, RULE
    )
    for (parts, phrase), score, actual in zip(cases, evidence.tolist(), maps, strict=True):
        inputs = oracle.inputs(*parts)
        ids, tokens = inputs["input_ids"][0].tolist(), [-1]
        if phrase:
            phrase_ids = oracle.processor.tokenizer.encode(phrase, add_special_tokens=False)
            start = next(n for n in range(len(ids)) if ids[n : n + len(phrase_ids)] == phrase_ids)
            tokens = list(range(start, start + len(phrase_ids)))
        with torch.inference_mode():
            matrices = dict(
                zip(layers, oracle.model(**inputs, output_attentions=True).attentions, strict=True)
            )
        visual = np.flatnonzero(np.equal(ids, oracle.model.config.image_token_id))[-actual[0].numel() :]
        expected = torch.stack([matrices[layer][0, head, tokens].mean(0)[visual] for layer, head in heads])
        tolerance = 1e-5 if actual.is_cpu else 1e-3
        torch.testing.assert_close(actual.flatten(1).cpu(), expected, atol=tolerance, rtol=1e-3)
        assert score == pytest.approx(oracle.score(*parts), abs=10 * tolerance)


@pytest.mark.parametrize("architecture", GENERIC)
@pytest.mark.parametrize("corner", [(0, -1), (-1, 0)])
def test_a_cell_is_the_token_that_shows_that_part_of_the_view(oracle, architecture, corner):
    plain = np.full((192, 320, 3), 128, np.uint8)
    cells = find_cells(dict(oracle.inputs(plain, "?")), oracle.model.config.image_token_id)
    (rows, columns), marked = cells.shape, plain.copy()
    row, column, height, width = corner[0] % rows, corner[1] % columns, 192 // rows, 320 // columns
    marked[row * height : (row + 1) * height, column * width : (column + 1) * width] = 255
    with torch.inference_mode():
        before, after = (
            oracle.model(**oracle.inputs(image, "?"), output_hidden_states=True).hidden_states[0][0]
            for image in (plain, marked)
        )
    assert divmod(int((after - before).norm(dim=1)[cells].argmax()), columns) == (row, column)


def test_a_model_that_crops_its_images_has_no_heads(caplog):
    model, processor = checkpoints.tiny("llava")
    settings = {"size": {"shortest_edge": 32}, "crop_size": 32, "do_center_crop": True}
    processor.image_processor = type(processor.image_processor)(**settings)
    backend = vabs_fast.load((model, processor)).backend
    assert "generic path" in backend.describe()
    assert not [record for record in caplog.records if record.name.startswith("vabs_fast")]
    assert not backend.heads
    with pytest.raises(InputError, match="no attention map"):
        backend.score_with_attention([build_view_prompt((A, TEXT))], [""], [(0, 0)], RULE)


@pytest.mark.parametrize("architecture", ["llava_onevision"])
def test_views_that_are_processed_differently_together_are_prefilled_together(
    loaded, oracle, architecture, device
):
    reasoner = loaded(architecture, device)
    assert_stock_logits(
        reasoner, oracle, [(A, TEXT), (A, "Red?"), (A, "and", B, TEXT), (A, "and", B, "Red?")]
    )
    assert (reasoner.backend.usage.views, reasoner.backend.heads) == (3, ())


@pytest.mark.parametrize("architecture", ["mllama"])
def test_a_model_whose_state_cannot_branch_runs_each_prompt_whole(loaded, oracle, architecture, device):
    reasoner = loaded(architecture, device)
    assert reasoner.backend.describe().endswith("no sharing")
    assert_stock_logits(reasoner, oracle, [(A, TEXT), (A, "and", B, "Red?")])


@pytest.mark.parametrize("architecture", ["qwen3_5", "gemma3"])
def test_cache_respects_its_budget_and_any_size_gives_stock_logits(checkpoint, loaded, oracle, architecture):
    reasoner_with_default_cache = loaded(architecture)
    reasoner_with_default_cache.score(A, "Red?")
    one_view = reasoner_with_default_cache.backend.engine._cache.currsize
    for budget, reencoded_view_count in [(one_view, 1), (1, 1), (3 * one_view, 0)]:
        reasoner = vabs_fast.load(checkpoint(architecture), device="cpu", cache_bytes=budget)
        assert_stock_logits(reasoner, oracle, [(A, TEXT), (C, TEXT), (A, "Red?")])
        assert reasoner.backend.usage.views == 2
        assert_stock_logits(reasoner, oracle, [(A, "Blue?")])
        assert reasoner.backend.usage.views == 2 + reencoded_view_count


@pytest.mark.parametrize("architecture", ["qwen3_5", "mllama"])
def test_concurrent_results_equal_sequential_results(loaded, architecture, device):
    backend = loaded(architecture, device).backend

    def run_calls(image):
        prompt = build_view_prompt((image, TEXT))
        maps = (
            backend.score_with_attention([prompt], [" van"], backend.heads, RULE)[1] if backend.heads else []
        )
        return generate_one(backend, prompt, SamplingParams(6)).text, [backend.score([prompt], RULE), *maps]

    sequential = list(map(run_calls, (A, B, C, A)))
    backend.clear_cache()
    with ThreadPoolExecutor(4) as pool:
        concurrent = list(pool.map(run_calls, (A, B, C, A)))
    assert [text for text, _ in concurrent] == [text for text, _ in sequential]
    torch.testing.assert_close([rest for _, rest in concurrent], [rest for _, rest in sequential])


@pytest.mark.parametrize("architecture", GENERIC)
def test_replies_of_different_prompts_share_forward_passes(loaded, monkeypatch, architecture, device):
    backend = loaded(architecture, device).backend
    prompts = list(map(build_view_prompt, [(A, TEXT), (B, "and", C, "Red?"), ("Hi?",), (A, "Why?")]))
    params = [SamplingParams(count) for count in (8, 5, 8)] + [
        SamplingParams(9, pattern="[ab]{2}, or [ab]{2}")
    ]
    expected = [generate_one(backend, *pair) for pair in zip(prompts, params, strict=True)]
    row_counts = record_merged_row_counts(monkeypatch, backend)
    for actual, alone in zip(backend.generate(prompts, params), expected, strict=True):
        assert actual.token_ids == alone.token_ids
        assert actual.logprobs == pytest.approx(alone.logprobs, abs=1e-3)
    assert max(row_counts) == 4


@pytest.mark.parametrize("architecture", ["qwen3_5", "gemma3"])
def test_scores_of_different_callers_share_a_forward_pass(loaded, monkeypatch, architecture):
    reasoner = loaded(architecture)
    calls = [(A, ["A?", "Red?"]), (B, ["Dog?"])]
    expected = [reasoner.score(*call) for call in calls]
    monkeypatch.setattr(
        reasoner.backend.engine._loop._scheduler, "_budget", get_step_budget(torch.device("cuda"))
    )
    row_counts = record_merged_row_counts(monkeypatch, reasoner.backend)
    futures = run_concurrently(monkeypatch, reasoner, *(partial(reasoner.score, *call) for call in calls))
    assert [future.result() for future in futures] == [pytest.approx(scores, abs=1e-4) for scores in expected]
    assert row_counts == [3]


def test_a_batch_that_runs_out_of_memory_is_retried_in_parts(loaded, monkeypatch):
    backend = loaded("gemma3").backend
    arguments = [build_view_prompt((image, "Red?")) for image in (A, B, C)], [SamplingParams(4)] * 3
    expected = backend.generate(*arguments)
    monkeypatch.setattr(backend.engine._runner, "extend_each", Mock(side_effect=MemoryError))
    assert [each.token_ids for each in backend.generate(*arguments)] == [each.token_ids for each in expected]
    backend.engine._runner.extend_each.assert_called_once()


def record_merged_row_counts(monkeypatch, backend):
    runner, row_counts = backend.engine._runner, []
    extend_each = runner.extend_each
    monkeypatch.setattr(
        runner, "extend_each", lambda states, rows: row_counts.append(len(rows)) or extend_each(states, rows)
    )
    return row_counts


def test_a_callers_model_is_not_changed_and_its_weights_are_not_copied():
    model, processor = checkpoints.tiny("gemma3")
    before = model(**Stock(model, processor).inputs(A, TEXT)).logits
    reasoner = vabs_fast.load((model, processor))
    reasoner.score(B, TEXTS)
    assert torch.equal(model(**Stock(model, processor).inputs(A, TEXT)).logits, before)
    assert reasoner.backend.engine._model.lm_head.weight is model.lm_head.weight


@pytest.mark.parametrize("architecture", ["qwen3_5", "gemma3"])
def test_control_tokens_in_any_text_stay_text(loaded, oracle, architecture):
    reasoner, names = loaded(architecture), " ".join(oracle.processor.tokenizer.all_special_tokens)
    escaped = names.replace("<", "<\u200b")
    with torch.inference_mode():
        unescaped_logits, escaped_logits = (
            reasoner.backend.engine.prefill([build_prompt(text, build_view_prompt((A, text)).parts)])
            for text in (names, escaped)
        )
    assert torch.equal(unescaped_logits, escaped_logits)


@pytest.mark.parametrize("architecture", ["gemma3"])
def test_a_prompt_past_the_models_limit_is_refused(oracle, architecture):
    oracle.model.config.text_config.max_position_embeddings = 100
    reasoner = vabs_fast.load((oracle.model, oracle.processor))
    with pytest.raises(InputError, match="max_position_embeddings=100"):
        reasoner.score(A, TEXT * 5)


@pytest.mark.parametrize("budget", [16, None, "native"])
def test_gemma4_resolution_is_its_processors(loaded, stock, budget):
    view, images = View.of(photo(1200, 500), budget), stock("gemma4").processor.image_processor
    positions = images([view.to_pil(view.fit_to_budget())], return_tensors="pt")["image_position_ids"][0]
    expected = ((positions.amax(0) + 1) * images.patch_size).tolist()
    assert list(loaded("gemma4").backend.get_resolution(view)) == expected
