"""Each architecture, saved to disk and read by `load`, against stock transformers in float32."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import vabs_fast
from tests.support.checkpoints import GENERIC, NATIVE_ARCHITECTURES
from tests.support.scenes import photo
from vabs_fast import Config
from vabs_fast.backends.base import Prompt, View
from vabs_fast.media import read_image
from vabs_fast.ops.precision import has_integers

PROMPTS = ["Is there a dog? Answer Yes or No.", "Is there a dog in the top-left part of this image?", "Red?"]
ALL = [*NATIVE_ARCHITECTURES, "internvl_large"]


def build_native_view(image, device="cpu"):
    picture = read_image(image).to(torch.device(device))
    return View(picture, picture.box, "native")


def compute_logits(reasoner, *prompts):
    engine = reasoner.backend.engine
    with torch.inference_mode():
        return (engine.prefill([Prompt(tuple(parts)) for parts in prompts]) @ engine.head.T).cpu()


def convert_stock_patches(architecture, inputs):
    """Return the stock pixel values as (patches, channel * row * column)."""
    pixels = inputs["pixel_values"]
    if architecture.startswith("qwen"):
        return pixels.unflatten(1, (3, 2, -1))[:, :, 0].flatten(1)
    patch = 8 if architecture == "smolvlm" else 14
    return (
        torch.nn.functional.unfold(pixels.flatten(0, -4), patch, stride=patch).transpose(1, 2).flatten(0, 1)
    )


@pytest.mark.parametrize("architecture", NATIVE_ARCHITECTURES)
@given(width=st.integers(4, 700), height=st.integers(4, 700))
def test_preprocessing_is_within_one_grey_level_of_the_stock_processor(
    loaded, stock, architecture, width, height
):
    image, oracle, engine = photo(width, height), stock(architecture), loaded(architecture).backend.engine
    view = build_native_view(image)
    layout = engine.encoder.get_key(view).layout
    actual = engine.architecture.extract_patches(
        view.picture.pixels, torch.tensor([view.box]), layout
    ).flatten(0, 1)
    inputs = oracle.inputs(image, "Red?")
    grey_level = 1 / 255 / min(oracle.processor.image_processor.image_std)
    torch.testing.assert_close(
        actual, convert_stock_patches(architecture, inputs), atol=1.01 * grey_level, rtol=0
    )
    assert len(layout.visual_indices) == (inputs["input_ids"] == oracle.model.config.image_token_id).sum()


@pytest.mark.parametrize("architecture", ALL)
def test_one_image_with_prompts_of_unequal_length(loaded, stock, architecture, device):
    image = photo(333, 217)
    actual = compute_logits(
        loaded(architecture, device), *[(build_native_view(image, device), text) for text in PROMPTS]
    )
    expected = torch.stack([stock(architecture).logits(image, text) for text in PROMPTS])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", ALL)
def test_several_images_of_unequal_size_and_prefixes_reused_after_another(
    loaded, stock, architecture, device
):
    a, b, c = photo(300, 200, 1), photo(90, 410, 2), photo(300, 200, 3)
    reasoner = loaded(architecture, device)
    rounds = [
        [(a, "Red?")],
        [(b, "Red?"), (c, "Red?"), ("No image at all?",)],
        [(a, "Blue?"), (a, "A close up:", b, "and", c, "Red?"), (b, a, "Red?"), (a, a, "Red?")],
        [(a, "Red?"), (a, "Red?")],
    ]
    before = reasoner.backend.usage.views
    for prompts in rounds:
        actual = [
            [p if isinstance(p, str) else build_native_view(p, device) for p in parts] for parts in prompts
        ]
        expected = torch.stack([stock(architecture).logits(*parts) for parts in prompts])
        torch.testing.assert_close(compute_logits(reasoner, *actual), expected, atol=1e-4, rtol=0)
    assert reasoner.backend.usage.views - before == 3


@pytest.mark.parametrize("architecture", ALL)
def test_greedy_generation(loaded, stock, architecture, device):
    image, reasoner = photo(260, 340), loaded(architecture, device)
    expected = stock(architecture).generate(image, "What colour is the van?", tokens=12)
    assert expected
    for _ in range(2):  # The second call is fully cached.
        result = reasoner.ask(
            image, "What colour is the van?", mode="direct", config=Config(max_new_tokens=12)
        )
        assert result.answer == expected
    assert result.stats.views == 0


def test_a_smolvlm_view_is_one_resize_to_one_tile(loaded, stock):
    oracle = stock("smolvlm", lambda image: image.resize((64, 64), Image.LANCZOS), size={"longest_edge": 64})
    image = photo(333, 217)
    expected = [oracle.score(image, text) for text in PROMPTS]
    assert loaded("smolvlm").score(image, PROMPTS) == pytest.approx(expected, abs=1e-4)


def test_a_tiling_reuses_the_overview_and_scores_the_same(loaded):
    backend, overview = loaded("smolvlm").backend, View.of(photo(333, 217))
    tiling, scores, tile_counts = overview._replace(budget="native", reuses_overview=True), [], []
    for views in ([tiling], [overview, tiling]):
        backend.clear_cache()
        for view in views:
            start_count = backend.usage.tiles
            (probabilities,) = backend.score_choices([Prompt((view, PROMPTS[0]))], "AB")
        scores.append(probabilities)
        tile_counts.append(backend.usage.tiles - start_count)
    assert tile_counts == [7, 6]
    assert scores[1] == pytest.approx(scores[0], abs=1e-6)


@pytest.mark.parametrize("architecture", NATIVE_ARCHITECTURES)
@given(width=st.integers(1, 9000), height=st.integers(1, 9000), budget=st.integers(4, 300))
def test_a_view_never_exceeds_its_budget_or_has_an_empty_side(loaded, architecture, width, height, budget):
    layout = loaded(architecture).backend.engine.architecture.compute_layout((width, height), budget)
    assert 1 <= len(layout.visual_indices) <= budget
    assert min(layout.size) > 0


@pytest.mark.parametrize("architecture", [*NATIVE_ARCHITECTURES, *GENERIC])
@pytest.mark.parametrize("size", [(31, 639), (257, 27), (1093, 5), (1, 1)])
@pytest.mark.parametrize("mode", ["search", "direct"])
def test_thin_and_tiny_images_get_an_answer(loaded, architecture, size, mode):
    config = Config(view_tokens=8, beam_width=1, depth=2)
    result = loaded(architecture).ask(
        photo(*size), "Which? (A) red (B) blue", targets="van", mode=mode, config=config
    )
    assert result.answer in ("red", "blue")
    assert all(
        0 <= x0 < x1 <= size[0] and 0 <= y0 < y1 <= size[1] for x0, y0, x1, y1 in result.boxes.values()
    )


@pytest.mark.parametrize("architecture", NATIVE_ARCHITECTURES)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("bfloat16", 0.15), ("float16", 0.02), ("int16", 0.005), ("mixed", 0.15)]
)
def test_rounded_scores_are_near_float32(checkpoint, loaded, architecture, device, dtype, tolerance):
    if dtype in ("int16", "mixed") and not (device.type == "cpu" and has_integers(dtype)):
        pytest.skip("needs a CPU with these integer instructions")
    reasoner = vabs_fast.load(checkpoint(architecture), device=device, dtype=dtype)
    for seed in range(4):  # on CUDA: run directly twice, recorded, replayed
        images = [photo(333, 217, seed), photo(100, 150, seed)]
        assert reasoner.score(images, PROMPTS) == pytest.approx(
            loaded(architecture).score(images, PROMPTS), abs=tolerance
        )
    if device.type == "cuda":
        assert reasoner.backend.engine.runner.graphs.recorded
