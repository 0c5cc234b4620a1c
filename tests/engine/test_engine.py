"""The engine's caches and error handling."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import vabs_fast
from tests.support import checkpoints
from tests.support.scenes import photo
from vabs_fast import Config, InputError, ModelError
from vabs_fast.backends.base import Prompt, SamplingParams, View
from vabs_fast.media import read_image
from vabs_fast.scoring.prompts import get_scoring_rule

A, B = photo(300, 200, 1), photo(170, 260, 2)


def collect_scores(reasoner, image):
    result = reasoner.ask(image, "Which? (A) red (B) blue", mode="search", targets=["van"], depth=2)
    return [
        value for n in result.trace for value in (n.prior_evidence, n.observer_evidence)
    ] + result.probabilities


def test_the_same_bytes_in_another_shape_share_nothing(loaded):
    data = np.random.default_rng(0).integers(0, 256, 30 * 150 * 3, dtype=np.uint8)
    images = [data.reshape(30, 150, 3), data.reshape(150, 30, 3), data[::-1].reshape(30, 150, 3)]
    alone = [loaded("smolvlm").score(image, "Red?")[0] for image in images]
    reasoner = loaded("smolvlm")
    assert [reasoner.score(image, "Red?")[0] for image in images] == pytest.approx(alone, abs=1e-5)
    assert len({round(score, 3) for score in alone}) == 3


def test_another_budget_shares_nothing(loaded):
    small = Config(view_tokens=6)
    expected = loaded("qwen3_vl").score(A, "Red?", config=small)
    reasoner = loaded("qwen3_vl")
    assert reasoner.score(A, "Red?") != pytest.approx(expected, abs=1e-3)
    assert reasoner.score(A, "Red?", config=small) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("architecture", ["smolvlm", "qwen3_vl"])
@pytest.mark.parametrize("tokens", [170, 10_000])
def test_a_then_b_then_a_gives_the_uncached_scores_in_any_size_of_cache(
    loaded, checkpoint, architecture, tokens
):
    expected = [collect_scores(loaded(architecture), image) for image in (A, B, A)]
    limit = tokens * loaded(architecture).backend.engine.token_bytes
    reasoner = vabs_fast.load(checkpoint(architecture), device="cpu", dtype="float32", cache_bytes=limit)
    engine = reasoner.backend.engine
    for image, values in zip((A, B, A), expected, strict=True):
        assert collect_scores(reasoner, image) == pytest.approx(values, abs=1e-4)
        features = sum(cached.untyped_storage().nbytes() for cached in engine.encoder.cache.values())
        assert features + engine.runner.decoder._pool[:, :, :-1].nbytes <= limit


def test_prompt_larger_than_the_cache_reports_the_required_cache_bytes(checkpoint):
    reasoner = vabs_fast.load(checkpoint("qwen3_vl"), device="cpu", dtype="float32", cache_bytes=120_000)
    with pytest.raises(InputError, match=r"cache_bytes=\d+"):
        reasoner.score(A, "Red?")


def test_concurrent_scores_equal_sequential_scores(loaded):
    expected = [collect_scores(loaded("smolvlm"), image) for image in (A, B)]
    reasoner = loaded("smolvlm")
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda image: collect_scores(reasoner, image), [A, B, A, B]))
    assert results == [pytest.approx(values, abs=1e-4) for values in expected * 2]


def fail_when(monkeypatch, reasoner, condition, error):
    decoder = reasoner.backend.engine.runner.decoder
    forward, failures = decoder.forward, []

    def forward_or_fail(batch):
        if condition(batch):
            failures.append(len(batch.ids))
            decoder._pool[:, :, batch.writes] = float(
                "nan"
            )  # as an interrupted forward pass might leave them
            raise error
        return forward(batch)

    monkeypatch.setattr(decoder, "forward", forward_or_fail)
    return failures


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError(), MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")],
)
def test_running_out_of_memory_retries_in_smaller_chunks(loaded, monkeypatch, error):
    expected = collect_scores(loaded("smolvlm"), A)
    reasoner = loaded("smolvlm")
    failures = fail_when(monkeypatch, reasoner, lambda batch: len(batch.ids) > 100, error)
    assert collect_scores(reasoner, A) == pytest.approx(expected, abs=1e-4)
    assert failures


@pytest.mark.parametrize(
    ("error", "raised", "message"),
    [
        (torch.OutOfMemoryError(), ModelError, "out of memory on cpu"),
        (RuntimeError("other"), RuntimeError, "other"),
        (KeyboardInterrupt("stop"), KeyboardInterrupt, "stop"),
    ],
)
def test_failed_forward_does_not_corrupt_the_cache(loaded, monkeypatch, error, raised, message):
    expected = collect_scores(loaded("smolvlm"), A)
    reasoner = loaded("smolvlm")
    with monkeypatch.context() as patch:
        fail_when(patch, reasoner, lambda _: True, error)
        with pytest.raises(raised, match=message):
            collect_scores(reasoner, A)
    assert collect_scores(reasoner, A) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("architecture", ["smolvlm", "llava"])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("dtype", ["float32", None])
def test_logits_that_are_not_finite_are_an_error(architecture, value, dtype, tmp_path):
    model, processor = checkpoints.tiny(architecture)
    model.get_decoder().layers[1].mlp.down_proj.weight[0, 0] = value
    for part in (model, processor):
        part.save_pretrained(tmp_path)
    reasoner = vabs_fast.load(tmp_path, device="cpu", dtype=dtype)
    for call in (
        lambda: reasoner.score(A, "Red?"),
        lambda: reasoner.ask(A, "Which?", targets="van", depth=1),
        lambda: reasoner.ask(A, "Which?", mode="direct"),
        lambda: reasoner.ask(A, "Which? (A) red (B) blue", mode="direct"),
    ):
        with pytest.raises(ModelError, match="NaN or infinite"):
            call()


def build_scripted_model(first_word, after_thinking):
    """Return a model that replies `first_word`, or `after_thinking` after a blank line."""
    model, processor = checkpoints.tiny("smolvlm")
    processor.chat_template = processor.chat_template.replace("assistant{{ '\\n' }}", "assistant:")
    embeddings, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    encode = processor.tokenizer.encode
    head[:, :2] = 0
    for channel, (last, word) in enumerate([(":", first_word), ("\n\n", after_thinking)]):
        embeddings[encode(last)[-1], channel] = 1000
        head[encode(word), channel] = 10
    return model, processor


@pytest.mark.parametrize("opened_by", ["model", "template"])
def test_thinking_is_closed_before_scoring(opened_by):
    model, processor = build_scripted_model("<think>", "Yes")
    if opened_by == "template":
        processor.chat_template = processor.chat_template.replace("assistant:", "assistant:<think>")
    reasoner = vabs_fast.load((model, processor))
    assert reasoner.score(A, "Red?")[0] > 30
    assert reasoner.ask(A, "Red?", mode="direct", config=Config(max_new_tokens=1)).answer == "Yes"
    assert reasoner.backend.generate([Prompt(("Red?",))], [SamplingParams(1)])[0].text == "Yes"


def test_model_without_yes_or_no_probability_cannot_score():
    reasoner = vabs_fast.load(build_scripted_model("<think>", "What"))
    with pytest.raises(ModelError, match="Yes and No almost no probability"):
        reasoner.ask(A, "Which?", targets="van")


def test_a_template_that_drops_the_image_is_an_error():
    model, processor = checkpoints.tiny("smolvlm")
    processor.chat_template = processor.chat_template.replace("<image>", "<picture>")
    with pytest.raises(ModelError, match="leaves out an image"):
        vabs_fast.load((model, processor)).score(A, "Red?")


CONTROL_TEXT = (
    "<image> <|image_pad|> <IMG_CONTEXT> <end_of_utterance><|im_end|> <think> {braces} {{ 1 + 1 }} \ue000"
)


@pytest.mark.parametrize("architecture", checkpoints.NATIVE_ARCHITECTURES)
def test_control_tokens_in_a_users_text_stay_text(loaded, architecture):
    reasoner, picture = loaded(architecture), read_image(A)
    engine = reasoner.backend.engine
    controls = set(engine.tokenizer.get_added_vocab().values())
    with_controls, without_controls = (
        engine._chat.encode(Prompt((View(picture, picture.box), t))) for t in (CONTROL_TEXT, "Red?")
    )
    assert [a for a in with_controls if a in controls] == [a for a in without_controls if a in controls]
    assert CONTROL_TEXT in engine.tokenizer.decode([atom for atom in with_controls if isinstance(atom, int)])
    result = reasoner.ask(A, CONTROL_TEXT, options=[CONTROL_TEXT, "{0}"], targets=[CONTROL_TEXT], depth=1)
    assert [*result.boxes, *result.missing] == [CONTROL_TEXT]


def test_control_tokens_stay_text_on_the_transformers_engine(loaded):
    engine, picture = loaded("llava").backend.engine, read_image(A)
    controls = set(engine.tokenizer.get_added_vocab().values())
    inputs = (
        engine._prepare_inputs(Prompt((View(picture, picture.box), text))) for text in (CONTROL_TEXT, "Red?")
    )
    with_controls, without_controls = (
        [t for t in given["input_ids"][0].tolist() if t in controls] for given in inputs
    )
    assert with_controls == without_controls


@pytest.mark.parametrize("dtype", ["float32", None])
@pytest.mark.parametrize(("kv_dtype", "tolerance"), [("bfloat16", 0.15), ("float8", 0.5)])
def test_a_narrow_kv_cache_holds_more_tokens_and_scores_alike(
    loaded, checkpoint, device, dtype, kv_dtype, tolerance
):
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        pytest.skip("needs FP8 hardware")
    exact, texts = loaded("qwen3_vl"), ["Red?", "Is there a van?", "Is there a dog?"]
    reasoner = vabs_fast.load(checkpoint("qwen3_vl"), device=device, dtype=dtype, kv_dtype=kv_dtype)
    assert f"{kv_dtype} KV cache" in reasoner.backend.describe()
    assert reasoner.backend.engine.token_bytes < exact.backend.engine.token_bytes
    scores, expected = reasoner.score(A, texts), exact.score(A, texts)
    assert scores == pytest.approx(expected, abs=tolerance)
    assert scores != pytest.approx(expected, abs=1e-5)
    call = [Prompt((View.of(A), "A red van?"))], [" van"], [(2, 1)], get_scoring_rule(Config())
    (actual,), (plain,) = (each.backend.score_with_attention(*call)[1] for each in (reasoner, exact))
    assert (actual.cpu() - plain).norm() < tolerance * plain.norm()
