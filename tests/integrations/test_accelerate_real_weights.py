"""`accelerate` on SmolVLM-256M and a photograph, against the same model before it is patched."""

import pytest
import torch
from matplotlib import cbook
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import vabs_fast

pytestmark = pytest.mark.xdist_group("small model")

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@torch.no_grad()
def run_script(model, processor):
    photo = Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    pairs = [(photo, "What is the person wearing?"), (photo.crop((0, 0, 200, 300)), "What is this?")]
    chats = [
        [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
        for _, text in pairs
    ]
    inputs = processor(
        text=processor.apply_chat_template(chats, add_generation_prompt=True),
        images=[[image] for image, _ in pairs],
        padding=True,
        padding_side="left",
        return_tensors="pt",
    ).to(model.device)
    output = model.generate(
        **inputs, max_new_tokens=12, do_sample=False, return_dict_in_generate=True, output_logits=True
    )
    return processor.batch_decode(output.sequences[:, -12:]), torch.stack(output.logits)


def test_greedy_text_is_equal_and_logits_are_within_the_documented_error(device):
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32).to(device)
    processor = AutoProcessor.from_pretrained(MODEL, do_image_splitting=False)
    expected_texts, expected_logits = run_script(model, processor)
    for dtype, tolerance in [(None, 0.2), ("float32", 2e-3)]:
        texts, logits = run_script(*vabs_fast.accelerate(model, processor, dtype=dtype))
        assert texts == expected_texts
        torch.testing.assert_close(logits, expected_logits, atol=tolerance, rtol=0)
