"""Unchanged transformers scripts on real photographs, with and without `accelerate`. Caches start cold.

Both sides run the same script, from opening the file to reading the result. The stock model has its fastest
dtype and attention on this machine.
"""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import vabs_fast
from bench.test_search import choose_attention
from tests.support import oracle, scenes

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PHOTO_DIRECTORY = Path(__file__).parents[2] / "shared/data/coco"
OBJECTS = ("person", "car", "dog", "chair", "bottle", "tree")
ZOOM_QUESTIONS = (
    "Is there a person in the zoomed-in view?",
    "Could you find a person by zooming in further?",
    "Can you tell from these views what the person is doing?",
)


def build_inputs(model, processor, parts, **options):
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    images = [part for part in parts if not isinstance(part, str)]
    return processor(text=text, images=images, return_tensors="pt", **options).to(model.device, model.dtype)


def describe_image(model, processor, image):
    """Generate 16 tokens, with the processor's default tiling."""
    inputs = build_inputs(model, processor, [image, "Describe this image."])
    return model.generate(**inputs, min_new_tokens=16, max_new_tokens=16, do_sample=False)[0, -16:].float()


def score_six_prompts(model, processor, image):
    """Return six Yes/No log-odds. The image has at most 2x2 tiles and a thumbnail, to bound the run time."""
    yes, no = processor.tokenizer.encode(" Yes No", add_special_tokens=False)
    scores = []
    for name in OBJECTS:
        parts = [image, f"Is there a {name} in this image? Answer Yes or No."]
        inputs = build_inputs(model, processor, parts, size={"longest_edge": 1024})
        logits = model(**inputs, logits_to_keep=1).logits[0, -1].float()
        scores.append(logits[yes] - logits[no])
    return torch.stack(scores)


def run_zoom_loop(model, processor, image):
    """As in ZoomEye, a prompt has the image and a crop, and its loss uses every position's logits."""
    losses = []
    for corner in oracle.CORNERS:
        crop = image.crop(oracle.corner((0, 0, *image.size), corner))
        for question in ZOOM_QUESTIONS:
            parts = [image, "This is the main image. This is a zoomed-in view:", crop, question]
            inputs = build_inputs(model, processor, parts, do_image_splitting=False)
            logits = model(**inputs).logits[0].float()
            losses.append(F.cross_entropy(logits[-9:-1], inputs["input_ids"][0, -8:]))
    return torch.stack(losses)


SCRIPTS = {
    "a new image": describe_image,
    "six prompts an image": score_six_prompts,
    "three prompts a crop": run_zoom_loop,
}


@pytest.fixture(scope="module")
def photos():
    if not PHOTO_DIRECTORY.is_dir():
        pytest.skip(f"needs {PHOTO_DIRECTORY}")
    return sorted(PHOTO_DIRECTORY.rglob("*.jpg"))


@pytest.fixture(scope="module")
def pairs(photos, request, device, stock_dtype):
    def load_pair():
        model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=stock_dtype).to(device)
        return model, AutoProcessor.from_pretrained(MODEL)

    stock, image = load_pair(), scenes.photo(64, 64)
    choose_attention(oracle.Stock(*stock, do_image_splitting=False), image)
    ours = vabs_fast.accelerate(*load_pair(), dtype=request.config.getoption("dtype"))
    oracle.Stock(*ours, do_image_splitting=False).score(image, "Warm?")
    return {"ours": ours, "stock": stock}


@pytest.fixture(scope="module")
def our_results():
    return {}


@pytest.mark.parametrize("form", ["ours", "stock"])
@pytest.mark.parametrize("name", SCRIPTS)
def test_script(benchmark, check_speedup, pairs, photos, our_results, device, stock_dtype, name, form):
    script, index = SCRIPTS[name], list(SCRIPTS).index(name)
    benchmark.group = f"accelerate, {name}, {str(stock_dtype).removeprefix('torch.')}"
    paths = iter(photos[index :: len(SCRIPTS)])  # No round sees an image that an earlier one has cached.

    @torch.inference_mode()
    def run():
        return script(*pairs[form], Image.open(next(paths)).convert("RGB")).cpu()

    # A GPU's first rounds compile kernels and capture graphs.
    rounds = {"rounds": 3, "warmup_rounds": 3} if device.type == "cuda" else {"rounds": 1}
    result = benchmark.pedantic(run, **rounds)
    if form == "ours":
        our_results[name] = result
    elif name in our_results and stock_dtype == torch.float32:
        torch.testing.assert_close(our_results[name], result, atol=0.2, rtol=0)
    check_speedup(benchmark, form == "ours")
