"""Fake backends that detect red pixels, and scenes for them."""

import json

import numpy as np
import torch
from PIL import Image, ImageDraw

from tests.support.scripted import AttentionBackend, ScriptedBackend
from vabs_fast.backends.base import Generation


def draw_disc_scene(*boxes, size=(1800, 1200), blue=()):
    """Draw red discs, and blue distractors, on low-contrast noise."""
    image = Image.fromarray(np.random.default_rng(0).integers(110, 130, (*size[::-1], 3), np.uint8))
    for colour, group in (("red", boxes), ("blue", blue)):
        for x0, y0, x1, y1 in group:
            ImageDraw.Draw(image).ellipse((x0, y0, x1 - 1, y1 - 1), colour)
    return image


def compute_red_mask(view, text):
    """Return a 128x128 mask of red pixels. It is empty unless `text` mentions a disc."""
    pixels = np.asarray(view.to_pil((128, 128)), int)
    return (pixels[..., 0] - pixels[..., 2] > 128) & ("disc" in text)


class RedScorer:
    def score(self, prompts, _):
        self.seen += [prompt.parts[0].box for prompt in prompts]
        return torch.tensor(
            [3.0 if compute_red_mask(*prompt.parts).sum() >= 6 else -2.0 for prompt in prompts]
        )


class RedAttentionBackend(RedScorer, AttentionBackend):
    """Attends to red pixels and, like a real model, to an attention sink on the background."""

    def __init__(self):
        super().__init__({})

    def score_with_attention(self, prompts, phrases, heads, rule):
        maps = [
            compute_red_mask(*prompt.parts).reshape(1, 8, 16, 8, 16).mean((2, 4)) + 1e-4 for prompt in prompts
        ]
        for attention in maps:
            attention[0, 0, 0] += attention.max()
        return self.score(prompts, rule), list(map(torch.from_numpy, maps))


class RedGroundingBackend(RedScorer, ScriptedBackend):
    """Exposes no attention. With `supports_grounding`, it generates a box for each red object."""

    def __init__(self, supports_grounding=True):
        super().__init__({})
        self.supports_grounding = supports_grounding

    def generate_reply(self, prompt, params):
        from scipy import ndimage

        if "bounding box of every" not in prompt.parts[-1]:
            return super().generate_reply(prompt, params)
        slices = ndimage.find_objects(ndimage.label(compute_red_mask(*prompt.parts))[0])
        boxes = [[1000 * edge // 128 for edge in (x.start, y.start, x.stop, y.stop)] for y, x in slices]
        return Generation(json.dumps(boxes) if self.supports_grounding else "It is near the middle.")
