"""A fake backend that detects coloured discs by their pixels, and clips that contain such discs."""

from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw

from tests.support.scripted import AttentionBackend
from vabs_fast.backends.base import Generation, View
from vabs_fast.evaluate.generators.needles import Placed
from vabs_fast.evaluate.generators.visits import Footage, Visit

SIZE = (192, 108)
CHANNELS = {"red": 0, "green": 1, "blue": 2}


class Disc(NamedTuple):
    colour: str
    aspect = 1

    @property
    def name(self):
        return f"{self.colour} disc"

    def image(self):
        image = Image.new("RGBA", (64, 64))
        ImageDraw.Draw(image).ellipse((0, 0, 63, 63), "lime" if self.colour == "green" else self.colour)
        return image


def build_visit(colour, start, end, x=100, y=40, side=20):
    return Visit(Placed(Disc(colour), (x, y, x + side, y + side)), start, end)


def build_footage(visits, seconds=40, pan=0, rate=4):
    """The background is a grey texture, so only the discs have colour."""
    cells = np.random.default_rng(0).integers(40, 200, (9, 16 + pan * rate * seconds // 12), np.uint8)
    background = Image.fromarray(cells).resize((12 * cells.shape[1], SIZE[1])).convert("RGB")
    return Footage(background, tuple(visits), seconds, SIZE, rate, pan)


def compute_colour_mask(view, text):
    """Return a 64x64 mask of the pixels with the colour that `text` names."""
    pixels = np.asarray(view.to_pil((64, 64)), int)
    for colour, channel in CHANNELS.items():
        if f"{colour} disc" in text:
            return pixels[..., channel] - np.delete(pixels, channel, 2).max(2) > 128
    return np.zeros((64, 64), bool)


class DiscBackend(AttentionBackend):
    """Records the scored `views`, and answers with the colours of the discs in the prompt."""

    def __init__(self):
        super().__init__({})
        self.views = set()

    def score(self, prompts, _):
        self.views |= {prompt.parts[0] for prompt in prompts}
        return torch.tensor(
            [3.0 if compute_colour_mask(*prompt.parts).sum() >= 4 else -2.0 for prompt in prompts]
        )

    def score_with_attention(self, prompts, phrases, heads, rule):
        maps = [
            compute_colour_mask(*prompt.parts).reshape(1, 8, 8, 8, 8).mean((2, 4)) + 1e-4
            for prompt in prompts
        ]
        return self.score(prompts, rule), list(map(torch.from_numpy, maps))

    def generate_reply(self, prompt, params):
        self.asked.append(prompt)
        views = [part for part in prompt.parts if isinstance(part, View)]
        colours = [
            name
            for name in CHANNELS
            if any(compute_colour_mask(view, f"{name} disc").any() for view in views)
        ]
        return Generation(" ".join(colours), tokens=("colours",), logprobs=(0.0,))

    def get_prompt_timestamps(self):
        """Return the timestamps of the frames in the last answer's prompt."""
        labels = [part for part in self.asked[-1].parts if isinstance(part, str) and part.startswith("Frame")]
        return [float(label.split()[2]) for label in labels]
