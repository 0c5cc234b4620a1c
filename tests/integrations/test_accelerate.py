"""`accelerate` on tiny checkpoints, against an unpatched copy of the same model and processor."""

import copy
import gc
import io
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import vabs_fast
from tests.support.checkpoints import NATIVE_ARCHITECTURES
from tests.support.labelled_device import LabelledDevice
from tests.support.scenes import photo
from vabs_fast import InputError, _native
from vabs_fast.engine.chat_template import get_spelling_token_ids
from vabs_fast.engine.cuda_graph import GraphCache
from vabs_fast.integrations.transformers import digests, native
from vabs_fast.models.decoder import Decoder
from vabs_fast.models.registry import ARCHITECTURES

A, B, C = photo(150, 100, 1), photo(70, 190, 2), photo(128, 128, 3)
SINGLE = [[A, "What colour is the van?"]]
BATCH = [[A, "Red?"], ["Is the dog in ", B, " left of the van in ", C, "?"], [A, "Is there a blue sign?"]]
ALL = [*NATIVE_ARCHITECTURES, "gemma3", "qwen3_5", "llava"]
GREEDY = {"max_new_tokens": 6, "do_sample": False}
needs_int16 = pytest.mark.skipif(not _native.HAS_INT16, reason="needs a CPU with AVX2")


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def load_pair(checkpoint, device):
    """Return a stock and an accelerated model. By default the latter computes in float32."""

    def load(architecture, model_dtype=torch.float32, dtype="float32", **options):
        directory = checkpoint(architecture)
        stock, model = (
            hf.AutoModelForImageTextToText.from_pretrained(directory, dtype=model_dtype).to(device)
            for _ in range(2)
        )
        stock_processor = hf.AutoProcessor.from_pretrained(directory)
        model, processor = vabs_fast.accelerate(model, copy.deepcopy(stock_processor), dtype=dtype, **options)
        return SimpleNamespace(stock=stock, stock_processor=stock_processor, model=model, processor=processor)

    return load


@pytest.fixture
def work(monkeypatch):
    """Count the tokens and tiles that the native engine computes."""
    counts = SimpleNamespace(tokens=0, tiles=0)
    forward = Decoder.forward

    def count_tokens(decoder, batch):
        counts.tokens += len(batch.ids)
        return forward(decoder, batch)

    monkeypatch.setattr(Decoder, "forward", count_tokens)
    for architecture in set(ARCHITECTURES.values()):

        def count_tiles(self, tiles, size, encode=architecture.encode_image):
            counts.tiles += len(tiles)
            return encode(self, tiles, size)

        monkeypatch.setattr(architecture, "encode_image", count_tiles)
    return counts


def build_messages(parts):
    content = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts
    ]
    return [{"role": "user", "content": content}]


def build_inputs(pair, rows=SINGLE, side="left", processor=None):
    processor = processor or pair.processor
    texts = [
        processor.apply_chat_template(build_messages(parts), add_generation_prompt=True) for parts in rows
    ]
    images = [[part for part in parts if not isinstance(part, str)] for parts in rows]
    inputs = processor(
        text=texts,
        images=images if any(images) else None,
        padding=True,
        padding_side=side,
        return_tensors="pt",
    )
    return inputs.to(pair.model.device, pair.model.dtype)


def assert_close(actual, expected, atol=2e-4):
    torch.testing.assert_close(actual, expected, atol=atol, rtol=0)


def assert_same_logits(pair, inputs, atol=2e-4, **options):
    assert_close(pair.model(**inputs, **options).logits, pair.stock(**inputs, **options).logits, atol)


def assert_same_generation(pair, inputs, **options):
    outputs = []
    for model in (pair.model, pair.stock):
        torch.manual_seed(0)
        outputs.append(model.generate(**inputs, **(GREEDY | options)).tolist())
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize("architecture", ALL)
def test_logits_and_loss_match_at_every_position(load_pair, work, architecture):
    pair = load_pair(architecture)
    for rows, side in [
        (SINGLE, "left"),
        (BATCH, "left"),
        (BATCH, "right"),
        ([["Red?"], ["No image"]], "left"),
    ]:
        inputs = build_inputs(pair, rows, side)
        assert_close(dict(inputs), dict(build_inputs(pair, rows, side, pair.stock_processor)), 0)
        actual, expected = (model(**inputs, labels=inputs["input_ids"]) for model in (pair.model, pair.stock))
        assert (type(actual), list(actual)) == (type(expected), list(expected))
        assert_close((actual.logits, actual.loss), (expected.logits, expected.loss))
    assert bool(work.tokens and work.tiles) == (architecture in NATIVE_ARCHITECTURES)


@pytest.mark.parametrize("architecture", ALL)
def test_generation_matches(load_pair, architecture):
    pair = load_pair(architecture)
    single, batch = build_inputs(pair), build_inputs(pair, BATCH)
    assert_same_generation(pair, single)
    assert_same_generation(pair, batch, repetition_penalty=1.5)
    assert_same_generation(pair, build_inputs(pair, BATCH, "right"))
    assert_same_generation(pair, single, num_beams=3, num_return_sequences=2)
    assert_same_generation(pair, single, do_sample=True, top_p=0.9, num_return_sequences=2)


# The random Qwen3.5 is omitted: its recurrent layers amplify any rounding, in the stock code too.
@pytest.mark.parametrize("architecture", [*NATIVE_ARCHITECTURES, "gemma3", "llava"])
@pytest.mark.parametrize(
    ("model_dtype", "tolerance"), [("float32", 0.01), ("bfloat16", 0.3), ("float16", 0.05)]
)
def test_default_arithmetic_is_within_the_documented_error(
    load_pair, checkpoint, architecture, model_dtype, tolerance
):
    pair = load_pair(architecture, getattr(torch, model_dtype), dtype=None)
    inputs = build_inputs(pair, BATCH)
    expected = pair.stock.float()(**copy.deepcopy(inputs).to(torch.float32)).logits
    is_token = inputs["attention_mask"].bool()
    for _ in range(2):
        logits = pair.model(**inputs).logits
        assert logits.dtype == pair.model.dtype
        assert_close(logits.float()[is_token], expected[is_token], tolerance)
    if model_dtype == "float32":
        assert_same_generation(pair, inputs)
    else:
        assert pair.model.generate(**inputs, **GREEDY).shape[1] > inputs["input_ids"].shape[1]


@needs_int16
@pytest.mark.parametrize("architecture", ["gemma3", "llava"])
def test_other_architecture_uses_our_kernels_and_feature_cache(load_pair, monkeypatch, device, architecture):
    pair, calls = load_pair(architecture, dtype=None), []
    for name in ("integer_linear", "integer_attend"):
        kernel = getattr(_native, name)
        monkeypatch.setattr(_native, name, lambda *a, name=name, run=kernel: calls.append(name) or run(*a))
    encoder_class = type(pair.model.get_encoder("image"))
    inputs, other_inputs = build_inputs(pair), build_inputs(pair, [[A, "Red?"]])
    monkeypatch.setattr(
        encoder_class,
        "__call__",
        lambda *a, run=encoder_class.__call__, **k: calls.append("encoder") or run(*a, **k),
    )
    pair.model(**inputs)
    assert device.type != "cpu" or {"integer_linear", "integer_attend"} <= set(calls)
    pair.model(**other_inputs)
    pair.model.generate(**inputs, **GREEDY)
    assert calls.count("encoder") == 1


@pytest.mark.parametrize("architecture", NATIVE_ARCHITECTURES)
def test_prompts_share_features_and_prefixes(load_pair, work, device, architecture):
    pair, image = load_pair(architecture), photo(400, 300)
    pair.model(**build_inputs(pair, [[image, "Red?"]]))
    work.tokens = work.tiles = 0
    assert_same_logits(pair, build_inputs(pair, [[image, "Red?"]]))
    assert (work.tokens, work.tiles) == (0, 0)
    assert_same_logits(pair, inputs := build_inputs(pair, [[image, "Is there a dog?"]]))
    assert work.tiles == 0
    assert 0 < work.tokens < 40 < inputs["input_ids"].shape[1]


@pytest.mark.parametrize("architecture", ["smolvlm", "qwen3_vl"])
def test_generate_options_match(load_pair, work, architecture):
    pair = load_pair(architecture)
    inputs, tokenizer = build_inputs(pair), pair.processor.tokenizer
    options = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True, **GREEDY}
    actual, expected = (model.generate(**inputs, **options) for model in (pair.model, pair.stock))
    assert_close((actual.scores, actual.logits), (expected.scores, expected.logits))

    stop_length = inputs["input_ids"].shape[1] + 3
    for options in [
        {"stopping_criteria": [lambda ids, *_, **__: ids.new_tensor([ids.shape[1] >= stop_length]).bool()]},
        {"logits_processor": [lambda ids, scores: scores.roll(1, 1)]},
        {"use_cache": False},
        {"cache_implementation": "static", "disable_compile": True},
    ]:
        assert_same_generation(pair, inputs, **options)
    assert_same_generation(pair, build_inputs(pair, [["red van red van red"]]), prompt_lookup_num_tokens=3)

    work.tokens, streamer = 0, hf.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
    inputs = build_inputs(pair, [[C, "What?"]])
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(pair.model.generate, **inputs, **GREEDY, streamer=streamer)
        assert "".join(streamer) == tokenizer.decode(future.result()[0, inputs["input_ids"].shape[1] :])
    assert work.tokens


@pytest.mark.parametrize("architecture", ["smolvlm", "qwen2_5_vl", "gemma3"])
def test_pipeline_and_chat_template_match(load_pair, work, device, architecture):
    pair = load_pair(architecture)
    texts = [
        hf.pipeline("image-text-to-text", model=model, processor=processor, device=device)(
            text=build_messages(SINGLE[0]), return_full_text=False, generate_kwargs=dict(GREEDY)
        )[0]["generated_text"]
        for model, processor in [(pair.model, pair.processor), (pair.stock, pair.stock_processor)]
    ]
    assert texts[0] == texts[1] != ""
    assert bool(work.tokens) == (architecture in NATIVE_ARCHITECTURES)
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    actual, expected = (
        dict(processor.apply_chat_template(build_messages(BATCH[1]), **options))
        for processor in (pair.processor, pair.stock_processor)
    )
    assert_close(actual, expected, 0)


@pytest.mark.parametrize("architecture", NATIVE_ARCHITECTURES)
def test_past_key_values_can_be_continued_copied_and_read(load_pair, work, architecture):
    pair = load_pair(architecture)
    inputs = build_inputs(pair)
    ids = inputs["input_ids"][:, -5:]

    def run(model):
        cache = model(**inputs, use_cache=True).past_key_values
        assert isinstance(cache, hf.DynamicCache)
        branch = copy.deepcopy(cache)
        results = [model(ids, past_key_values=cache).logits, model(ids[:, :1], past_key_values=branch).logits]
        cache.crop(-7)
        cache.batch_repeat_interleave(2)
        results.append(model(torch.cat([ids, ids.flip(1)]), past_key_values=cache).logits)
        cache.batch_select_indices(torch.tensor([1], device=model.device))
        results.append(model(ids, past_key_values=cache).logits)
        token_count = work.tokens
        results.append([(layer.keys.clone(), layer.values.clone()) for layer in cache.layers])
        cache.layers[0].values[:, :, :3] = 0
        results.append(model(ids, past_key_values=cache).logits)
        results.append(model(ids, past_key_values=pickle.loads(pickle.dumps(branch))).logits)
        assert work.tokens == token_count
        return [*results, cache.get_seq_length()]

    assert_close(run(pair.model), run(pair.stock))
    assert work.tokens >= inputs["input_ids"].shape[1] + 21


@pytest.mark.parametrize("architecture", ["smolvlm", "qwen3_vl"])
def test_evicted_cache_of_a_padded_batch_is_recomputed(load_pair, architecture):
    pair = load_pair(architecture, cache_bytes=1)
    inputs = build_inputs(pair, BATCH)
    actual, expected = (model(**inputs, use_cache=True).past_key_values for model in (pair.model, pair.stock))
    for seed in range(3):
        assert_same_logits(pair, build_inputs(pair, [[photo(500, 400, seed), photo(400, 500, seed), "?"]]))
    is_token = inputs["attention_mask"].bool()
    for pooled, plain in zip(actual.layers, expected.layers, strict=True):
        assert_close(pooled.keys.transpose(1, 2)[is_token], plain.keys.transpose(1, 2)[is_token])


@pytest.mark.parametrize("architecture", ["smolvlm", "qwen3_vl"])
def test_chat_continues_from_the_callers_cache(load_pair, architecture):
    pair = load_pair(architecture)
    inputs = build_inputs(pair)

    def run_two_turns(model):
        cache = hf.DynamicCache()
        first = model.generate(**inputs, past_key_values=cache, **GREEDY)
        second = model.generate(torch.cat([first, first[:, :4]], 1), past_key_values=cache, **GREEDY)
        return second.tolist(), cache.get_seq_length()

    assert run_two_turns(pair.model) == run_two_turns(pair.stock)


def test_random_masks_positions_and_splits_match(load_pair):
    pair = load_pair("smolvlm", cache_bytes=100_000)

    @settings(max_examples=25)
    @given(st.integers(0, 999), st.integers(2, 40), st.booleans())
    def check(seed, length, has_positions):
        rng = np.random.default_rng(seed)
        ids, positions, mask = (
            torch.tensor(values, device=pair.model.device)
            for values in (
                rng.integers(0, 3, (3, length)),
                rng.integers(0, 50, (3, length)),
                rng.random((3, length)),
            )
        )
        split, mask = int(rng.integers(1, length)), (mask > rng.random()).long()

        def run(model):
            cache, logits = hf.DynamicCache(), []
            for columns in (slice(0, split), slice(split, length)):
                options = {"position_ids": positions[:, columns]} if has_positions else {}
                options |= {"attention_mask": mask[:, : columns.stop], "past_key_values": cache}
                logits.append(model(ids[:, columns], **options).logits)
            return logits

        assert_close(run(pair.model), run(pair.stock))

    check()


@pytest.mark.parametrize("architecture", ["smolvlm", "qwen3_vl", "internvl", "gemma3"])
def test_inputs_edited_after_the_processor_are_respected(load_pair, architecture):
    pair = load_pair(architecture)
    inputs = build_inputs(pair)
    original = pair.model(**inputs).logits
    inputs["pixel_values"].data.mul_(0.5)  # This does not change the tensor's version.
    assert_same_logits(pair, inputs)
    inputs["pixel_values"].data[(0,) * inputs["pixel_values"].ndim] += 30
    inputs["input_ids"][0, -2] = 7
    inputs["attention_mask"][0, -4] = 0
    assert_same_logits(pair, inputs)
    if "pixel_attention_mask" in inputs:
        inputs["pixel_attention_mask"][0, 0, 32:] = 0
        assert_same_logits(pair, inputs)
    pair.model(**build_inputs(pair)).logits.zero_()
    assert_close(pair.model(**build_inputs(pair)).logits, original, 0)


def test_other_forward_arguments_match(load_pair):
    pair = load_pair("qwen3_vl")
    inputs = build_inputs(pair)
    ids = build_inputs(pair, [["Is there a red van?"]])["input_ids"]
    length, device = ids.shape[1], ids.device
    assert_same_logits(pair, inputs, logits_to_keep=2)
    assert_same_logits(pair, inputs, logits_to_keep=torch.tensor([0, 5], device=device))
    assert_close(pair.model(**inputs, return_dict=False)[0], pair.stock(**inputs).logits)
    assert_same_logits(pair, {"inputs_embeds": pair.stock.get_input_embeddings()(ids) * 2})
    full_mask = torch.ones(1, 1, length, length, dtype=torch.bool, device=device)
    assert_same_logits(pair, {"input_ids": ids, "attention_mask": full_mask})
    packed_positions = torch.arange(length, device=device)[None] % 5
    assert_same_logits(pair, {"input_ids": ids, "position_ids": packed_positions}, use_cache=False)
    assert pair.model(ids, use_cache=False).past_key_values is None
    frames = np.stack([np.asarray(photo(64, 64, seed)) for seed in range(4)])
    text = "<|vision_start|><|video_pad|><|vision_end|>What?"
    video = pair.processor(text=[text], videos=[frames], do_sample_frames=False, return_tensors="pt")
    assert_same_logits(pair, video.to(device))


@pytest.mark.parametrize("architecture", ["smolvlm", "gemma3"])
def test_gradients_and_hidden_states_are_stock_and_training_is_seen(load_pair, work, device, architecture):
    pair = load_pair(architecture, dtype=None)
    inputs, atol = build_inputs(pair), 0 if device.type == "cpu" else 1e-4
    actual, expected = (model(**inputs, output_hidden_states=True) for model in (pair.model, pair.stock))
    assert_close((actual.logits, actual.hidden_states), (expected.logits, expected.hidden_states), atol)
    options = {"output_hidden_states": True, "return_dict_in_generate": True, **GREEDY}
    actual, expected = (model.generate(**inputs, **options) for model in (pair.model, pair.stock))
    assert_close(actual.hidden_states, expected.hidden_states, atol)
    assert work.tokens == 0

    before = pair.model(**inputs).logits
    assert bool(work.tokens) == (architecture in NATIVE_ARCHITECTURES)
    for model in (pair.model, pair.stock):
        with torch.enable_grad():
            model(**inputs, labels=inputs["input_ids"]).loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.05).step()
    assert_close(*([p.grad for p in model.parameters()] for model in (pair.model, pair.stock)), atol)
    assert_same_logits(pair, inputs, 0.01)
    assert (pair.model(**inputs).logits - before).abs().max() > 0.1


def test_frozen_model_gives_the_gradient_of_its_input(load_pair):
    pair, gradients = load_pair("smolvlm", dtype=None), []
    for model in (pair.model, pair.stock):
        inputs = build_inputs(pair)
        with torch.enable_grad():
            inputs["pixel_values"].requires_grad_()
            model.requires_grad_(False)(**inputs).logits[0, -1, 0].backward()
        gradients.append(inputs["pixel_values"].grad)
    assert_close(*gradients, 1e-6)


@pytest.mark.parametrize("architecture", ["smolvlm", "llava"])
def test_changes_to_the_model_are_seen(load_pair, architecture):
    pair = load_pair(architecture, dtype=None)
    inputs, hooks = build_inputs(pair), []

    def add_hook(model):
        hooks.append(
            model.get_decoder().layers[0].mlp.register_forward_hook(lambda _, __, output: output * 3)
        )

    def resize_embeddings(model):
        torch.manual_seed(0)
        model.resize_token_embeddings(model.lm_head.out_features + 8, mean_resizing=False)

    for change in [
        lambda model: model.get_decoder().layers[1].mlp.up_proj.weight.data.mul_(2),
        lambda model: model.get_decoder().layers[1].mlp.up_proj.weight[0].add_(1),
        lambda model: model.load_state_dict({name: x * 0.9 for name, x in model.state_dict().items()}),
        add_hook,
        lambda model: hooks.pop().remove(),
        resize_embeddings,
        lambda model: model.double(),
        lambda model: model.half(),
        lambda model: model.to("cpu", torch.float32),
    ]:
        pair.model(**inputs)
        change(pair.model), change(pair.stock)
        inputs = build_inputs(pair)
        assert_same_logits(pair, inputs, 0.05)


@pytest.mark.parametrize(
    ("architecture", "dtype"), [("smolvlm", None), ("smolvlm", "float32"), ("llava", None)]
)
def test_partial_edits_through_data_are_seen(load_pair, architecture, dtype):
    pair = load_pair(architecture, dtype=dtype)
    inputs, aliases = build_inputs(pair), {}

    def get_weight(model):
        return model.get_decoder().layers[0].mlp.down_proj.weight

    def edit_new_alias(model):
        aliases[model] = get_weight(model).data[:2]
        aliases[model][0] += 1

    def edit_in_inference_mode(model):
        with torch.inference_mode():
            get_weight(model).data[3] += 1

    def assign_data(model):
        get_weight(model).data = aliases[model] = get_weight(model).data * 2

    def edit_vision_encoder(model):
        weights = (p for name, p in model.named_parameters() if "vision" in name and "fc2.weight" in name)
        next(weights).data[0] += 3

    def edit_kept_alias(model):
        aliases[model][1] -= 2

    edits = edit_new_alias, edit_kept_alias, edit_in_inference_mode, assign_data, edit_kept_alias
    for edit in (*edits, edit_vision_encoder):
        before = pair.model(**inputs).logits
        edit(pair.model), edit(pair.stock)
        assert_same_logits(pair, inputs, 0.02)
        assert (pair.stock(**inputs).logits - before).abs().max() > 0.06, edit.__name__


def test_data_of_a_tracked_parameter_behaves_as_before(load_pair, work):
    pair = load_pair("smolvlm", dtype=None)
    inputs, weight = build_inputs(pair), pair.model.lm_head.weight
    pair.model(**inputs)
    work.tiles = 0
    assert (type(weight), type(weight.data), weight.data.requires_grad) == (
        torch.nn.Parameter,
        torch.Tensor,
        False,
    )
    assert weight.data.is_set_to(weight)
    pair.model(**inputs)
    assert work.tiles == 0  # Reading discards no cache.
    with torch.enable_grad():
        loss = weight.square().sum()
        weight.data.zero_()  # Autograd rejects the same write to `weight` itself.
        loss.backward()
    assert not weight.grad.any()
    assert not torch.compile(lambda: weight.data * 2, backend="eager", fullgraph=True)().any()


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_partial_edits_that_change_no_version_are_seen(load_pair, work, device, dtype):
    if device.type != "cpu":
        pytest.skip("NumPy aliases only CPU tensors")
    pair = load_pair("smolvlm", dtype=dtype)
    inputs, views = build_inputs(pair), {}

    def get_weight(model):
        return model.get_decoder().layers[0].mlp.down_proj.weight

    def edit_temporary_array(model):
        get_weight(model).detach().numpy()[0] += 1

    def edit_kept_view(model):
        views[model][1] -= 1

    def step_fused_optimizer(model):
        get_weight(model).grad = torch.zeros_like(get_weight(model))
        get_weight(model).grad[5] = 1
        torch.optim.SGD([get_weight(model)], lr=1, fused=True).step()

    def assert_edit_is_seen(edit):
        before = pair.model(**inputs).logits
        edit(pair.model), edit(pair.stock)
        assert_same_logits(pair, inputs, 0.02)
        assert (pair.stock(**inputs).logits - before).abs().max() > 0.06

    assert_edit_is_seen(edit_temporary_array)
    assert_edit_is_seen(step_fused_optimizer)
    for export in (np.asarray, np.from_dlpack):
        views = {model: export(get_weight(model).data)[:3] for model in (pair.model, pair.stock)}
        tile_count = work.tiles
        pair.model(**inputs)
        assert work.tiles == tile_count  # An export without a write keeps the caches.
        assert_edit_is_seen(edit_kept_view)
        assert_edit_is_seen(edit_kept_view)
        views.clear()
    pair.model(**inputs)
    with mock.patch("vabs_fast.models.exports.blake3", side_effect=AssertionError("no alias is alive")):
        pair.model(**inputs)


def test_edit_of_a_model_created_in_inference_mode_is_seen(load_pair):
    with torch.inference_mode():
        pair = load_pair("smolvlm", dtype=None)
        inputs = build_inputs(pair)
        pair.model(**inputs)
        for model in (pair.model, pair.stock):
            model.get_decoder().layers[0].mlp.down_proj.weight[0] += 1
        assert_same_logits(pair, inputs, 0.02)


@pytest.mark.parametrize("architecture", ["smolvlm", "qwen3_vl", "llava"])
def test_edited_buffers_and_attributes_are_seen(load_pair, work, architecture):
    pair = load_pair(architecture)
    inputs = build_inputs(pair)

    def scale_frequencies(model, factor):
        model.get_decoder().rotary_emb.inv_freq.data[:2] *= factor

    def scale_vision_attention(model, factor):
        for module in model.get_encoder("image").modules():
            for name in vars(module).keys() & {"scale", "scaling"}:
                setattr(module, name, getattr(module, name) * factor)

    def replace_activation(model, factor):
        mlp = model.get_decoder().layers[0].mlp
        mlp.act_fn = torch.nn.Tanh() if factor > 1 else model.get_decoder().layers[1].mlp.act_fn

    def limit_layers(model, factor):
        model.get_decoder().config.num_hidden_layers -= 1 if factor > 1 else -1

    original = pair.model(**inputs).logits
    edits = [scale_frequencies, scale_vision_attention, replace_activation]
    for edit in edits + [limit_layers] * (architecture == "smolvlm"):
        edit(pair.model, 4), edit(pair.stock, 4)
        assert_same_logits(pair, inputs)
        assert (pair.model(**inputs).logits - original).abs().max() > 0.002, edit.__name__
        edit(pair.model, 0.25), edit(pair.stock, 0.25)
        work.tokens = 0
        assert_close(pair.model(**inputs).logits, original)
        assert bool(work.tokens) == (architecture != "llava")  # The native engine is in use again.


def test_replaced_module_code_is_run(load_pair, monkeypatch):
    pair = load_pair("smolvlm", dtype=None)
    pair.model(**build_inputs(pair))
    monkeypatch.setattr(type(pair.model.get_decoder().layers[0].mlp), "forward", lambda self, x: x.flip(-1))
    assert_same_logits(pair, build_inputs(pair), 0.01)


def test_peft_adapter_can_be_disabled_and_merged(load_pair):
    peft = pytest.importorskip("peft")
    pair = load_pair("smolvlm", dtype=None)
    inputs, config = build_inputs(pair), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    for name in ("model", "stock"):
        torch.manual_seed(0)
        setattr(pair, name, peft.get_peft_model(getattr(pair, name), copy.deepcopy(config)).eval())
    assert vabs_fast.accelerate(pair.model, pair.processor)[0] is pair.model
    assert_same_logits(pair, inputs, 0.01)
    with pair.model.disable_adapter(), pair.stock.disable_adapter():
        assert_same_logits(pair, inputs, 0.01)
    pair.model, pair.stock = pair.model.merge_and_unload(), pair.stock.merge_and_unload()
    assert_same_logits(pair, inputs, 0.01)


@pytest.mark.parametrize("architecture", ["qwen3_vl", "gemma3"])
def test_saved_files_and_copies_are_unaffected(load_pair, work, tmp_path, architecture):
    pair = load_pair(architecture, dtype=None)
    assert_close(pair.model.state_dict(), pair.stock.state_dict(), 0)
    for name, part in vars(pair).items():
        part.save_pretrained(tmp_path / ("stock" if "stock" in name else "accelerated"))
    stock_files, files = (
        {p.name: p.read_bytes() for p in (tmp_path / n).iterdir()} for n in ("stock", "accelerated")
    )
    assert files == stock_files

    expected = pair.model(**build_inputs(pair)).logits
    torch.save((pair.model, pair.processor), file := io.BytesIO())
    file.seek(0)
    for model, processor in [
        copy.deepcopy((pair.model, pair.processor)),
        torch.load(file, weights_only=False),
    ]:
        work.tokens = 0
        assert_close(model(**build_inputs(pair, processor=processor)).logits, expected, 1e-5)
        assert bool(work.tokens) == (architecture in NATIVE_ARCHITECTURES)
        model.lm_head.weight.zero_()
        assert not model(**build_inputs(pair)).logits.any()
    assert_close(pair.model(**build_inputs(pair)).logits, expected, 1e-5)


@pytest.mark.parametrize("architecture", ["smolvlm", "gemma3"])
def test_second_call_and_undo_leave_no_trace(load_pair, architecture):
    pair = load_pair(architecture, dtype=None)
    assert vabs_fast.accelerate(pair.model, pair.processor) == (pair.model, pair.processor)
    assert_same_logits(pair, build_inputs(pair), 0.01)
    scores = vabs_fast.load((pair.model, pair.processor)).score(A, "Red?")
    assert scores == pytest.approx(
        vabs_fast.load((pair.stock, pair.stock_processor)).score(A, "Red?"), abs=0.01
    )
    vabs_fast.accelerate(pair.model, pair.processor, enabled=False)
    assert_same_logits(pair, build_inputs(pair), 1e-6)
    assert type(pair.processor.image_processor) is type(pair.stock_processor.image_processor)
    for module, stock_module in zip(pair.model.modules(), pair.stock.modules(), strict=True):
        assert vars(module).keys() <= vars(stock_module).keys()


def test_deleted_model_is_freed(load_pair):
    pair = load_pair("smolvlm")
    output, reference = pair.model(**build_inputs(pair)), weakref.ref(pair.model)
    del pair
    gc.collect()
    assert reference() is None
    assert output.past_key_values.layers[0].keys.shape[2] == output.logits.shape[1]


@pytest.mark.parametrize("architecture", ["smolvlm", "gemma3"])
def test_threads_match_sequential_calls(load_pair, architecture):
    pair = load_pair(architecture, cache_bytes=300_000)

    def run(model, seed):
        inputs = build_inputs(pair, [[photo(100, 80, seed % 3), "Why?" * seed]])
        with torch.inference_mode(seed % 2 == 0):
            return model.generate(**inputs, **GREEDY).tolist()

    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(run, [pair.model] * 8, range(8)))
    assert actual == [run(pair.stock, seed) for seed in range(8)]


@pytest.mark.parametrize("architecture", ["smolvlm", "gemma3"])
def test_inference_mode_and_autocast(load_pair, device, architecture):
    with torch.inference_mode():
        pair = load_pair(architecture, dtype=None)
        assert_same_logits(pair, build_inputs(pair), 0.01)
    assert not pair.model(**build_inputs(pair, BATCH)).logits.is_inference()
    for model_dtype, atol in [(torch.float32, 0), (torch.bfloat16, 0.3)]:
        pair = load_pair(architecture, model_dtype, dtype=None)
        with torch.autocast(device.type, torch.bfloat16):
            assert_same_logits(pair, build_inputs(pair), atol)


def test_torch_compile_traces_the_stock_code(load_pair):
    pair = load_pair("smolvlm")
    ids = build_inputs(pair, [["Red?"]])["input_ids"]
    compiled = torch.compile(pair.model, backend="eager", fullgraph=True)
    assert_close(compiled(ids, use_cache=False).logits, pair.stock(ids).logits, 1e-5)


@pytest.mark.parametrize("architecture", ["smolvlm", "qwen3_vl"])
def test_padded_batches_of_replayed_graphs_match(load_pair, monkeypatch, architecture):
    graphs = GraphCache(lambda: lambda run: run)  # A replay calls the function again on the arena's tensors.
    monkeypatch.setattr(native, "GraphCache", lambda _: graphs)
    pair = load_pair(architecture)
    for rows in (SINGLE, BATCH):
        assert_same_generation(pair, build_inputs(pair, rows), num_beams=2)
        assert_same_logits(pair, build_inputs(pair, rows, "right"))
    assert graphs.recorded


@pytest.mark.parametrize("architecture", [*NATIVE_ARCHITECTURES, "llava"])
def test_fake_gpu_has_no_mixed_devices(checkpoint, monkeypatch, work, architecture):
    model = hf.AutoModelForImageTextToText.from_pretrained(checkpoint(architecture))
    pair = SimpleNamespace(model=model, processor=hf.AutoProcessor.from_pretrained(checkpoint(architecture)))
    inputs = build_inputs(pair, BATCH)
    expected = model(**inputs).logits
    with LabelledDevice(monkeypatch):
        vabs_fast.accelerate(model.to("cuda"), pair.processor)
        output = model(**inputs.to("cuda"))
        output.past_key_values.reorder_cache(torch.tensor([2, 1], device="cuda"))
        assert output.logits.is_cuda
        assert output.past_key_values.layers[0].keys.is_cuda
        assert_close(output.logits.cpu(), expected, 2e-3)  # On a CPU, cuBLAS's fused GELU is the erf form.
    assert bool(work.tokens) == (architecture in NATIVE_ARCHITECTURES)


def test_interrupted_forward_does_not_corrupt_the_cache(load_pair, monkeypatch):
    pair = load_pair("smolvlm")

    def interrupt(decoder, batch):
        decoder.keys[:, batch.writes] = torch.nan
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "forward", interrupt)
        with pytest.raises(KeyboardInterrupt):
            pair.model(**build_inputs(pair))
    assert_same_logits(pair, build_inputs(pair))


@pytest.mark.parametrize("architecture", NATIVE_ARCHITECTURES)
@pytest.mark.parametrize("backend", ["pil", "torchvision"])
def test_processor_outputs_are_identical_and_cached_by_content(
    checkpoint, monkeypatch, architecture, backend
):
    directory = checkpoint(architecture)
    stock = hf.AutoImageProcessor.from_pretrained(directory, backend=backend)
    processor = hf.AutoProcessor.from_pretrained(directory)
    processor.image_processor = accelerated = copy.deepcopy(stock)
    vabs_fast.accelerate(hf.AutoModelForImageTextToText.from_pretrained(directory), processor)
    calls, preprocess = [], type(stock).preprocess
    monkeypatch.setattr(
        type(accelerated), "preprocess", lambda *a, **k: calls.append(1) or preprocess(*a, **k)
    )

    def check(image, **options):
        options["return_tensors"] = "pt"
        actual, expected = (dict(each([image], **options)) for each in (accelerated, stock))
        torch.testing.assert_close(actual, expected, atol=0, rtol=0, check_stride=backend == "torchvision")

    image = photo(211, 133, 77)
    check(image), check(image.copy())
    assert len(calls) == 1
    image.putpixel((5, 5), (1, 2, 3))
    check(image), check(np.asarray(image).copy()), check(image.convert("P")), check(image, do_normalize=False)
    check(photo(224, 224), do_resize=False), check(photo(900, 700), disable_grouping=False)
    accelerated.image_mean = stock.image_mean = (0.1, 0.2, 0.3)
    check(image)


@needs_int16
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_original_weights_are_not_resident_during_inference(checkpoint):
    config = hf.AutoConfig.from_pretrained(checkpoint("smolvlm"))
    config.text_config.intermediate_size = 1 << 16
    model = hf.AutoModelForImageTextToText.from_config(config).eval()
    model, processor = vabs_fast.accelerate(model, hf.AutoProcessor.from_pretrained(checkpoint("smolvlm")))
    model.generate(**build_inputs(SimpleNamespace(model=model, processor=processor)), **GREEDY)
    address = f"{min(parameter.data_ptr() for parameter in model.parameters()):x}-"
    fields = Path("/proc/self/smaps").read_text().partition(f"\n{address}")[2].split()
    size, resident = (int(fields[fields.index(name) + 1]) << 10 for name in ("Size:", "Rss:"))
    assert size >= sum(parameter.nbytes for parameter in model.parameters()) > 4 * resident


def test_unwritable_cache_directory_is_a_warning(load_pair, monkeypatch, tmp_path, caplog, device):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    pair = load_pair("smolvlm", dtype=None)
    assert_same_logits(pair, build_inputs(pair), 0.01)
    assert ("stay in memory" in caplog.text) == (device.type == "cpu" and _native.HAS_INT16)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L"])
def test_image_key_depends_on_every_pixel(monkeypatch, mode):
    monkeypatch.setattr(digests, "_BAND_PIXELS", 6)
    monkeypatch.setattr(digests, "_STRIPE_PIXELS", 15)
    image = A.resize((3, 11)).convert(mode)
    keys = {digests.compute_key(image), digests.compute_key(image.copy())}
    for index in np.ndindex(np.array(image).shape):
        pixels = np.array(image)
        pixels[index] ^= 1
        keys.add(digests.compute_key(Image.fromarray(pixels)))
    assert len(keys) == 1 + pixels.size


@pytest.mark.parametrize("width", [6, 64])
def test_checksums_distinguish_every_single_bit_change(device, width):
    row = torch.randint(256, (width,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    flips = torch.cat([torch.eye(width, dtype=torch.uint8) << bit for bit in range(8)])
    checksums = digests.compute_checksums(torch.cat([row ^ flips, row.expand(2, -1)]).to(device))
    assert len(checksums.unique(dim=0)) == len(flips) + 1


@pytest.mark.parametrize("architecture", ["smolvlm", "qwen3_vl"])
@pytest.mark.parametrize(
    "setting",
    [
        {},
        {"resample": 2},
        {"do_normalize": False},
        {"rescale_factor": 0.01},
        {"min_pixels": 1024, "max_pixels": 4096},
    ],
)
def test_score_of_a_pair_follows_its_processor(load_pair, architecture, setting):
    pair, config = load_pair(architecture), vabs_fast.Config(positive_words=("A",), negative_words=("B",))
    vars(pair.processor.image_processor).update(setting)
    logits = pair.stock(**build_inputs(pair)).logits[0, -1]
    positive, negative = (logits[get_spelling_token_ids(pair.processor.tokenizer, [word])] for word in "AB")
    (score,) = vabs_fast.load((pair.stock, pair.processor)).score(*SINGLE[0], config=config)
    assert score == pytest.approx(float(positive.logsumexp(0) - negative.logsumexp(0)), abs=0.01)


def test_invalid_arguments_are_refused(load_pair):
    pair = load_pair("smolvlm")
    for arguments, options, message in [
        (("name", pair.stock_processor), {}, "PreTrainedModel"),
        ((pair.stock, pair.stock_processor.tokenizer), {}, "AutoProcessor"),
        ((pair.stock, pair.stock_processor), {"dtype": "int3"}, "int3"),
        ((pair.stock, pair.stock_processor), {"cache_bytes": 0}, "cache_bytes"),
    ]:
        with pytest.raises(InputError, match=message):
            vabs_fast.accelerate(*arguments, **options)
    assert "forward" not in vars(pair.stock)
