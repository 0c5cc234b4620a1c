"""A scripted model for the published search, which sees a van in one place."""

import numpy as np
import torch

from vabs_fast.backends.base import Generation, View
from vabs_fast.utils.profiling import Usage

IMAGE = np.zeros((1000, 1000, 3), np.uint8)


class Scripted:
    """`rate(box, text)` is its evidence, and `reply(box)` its probabilities from a prompt's last view."""

    device, box_scale = torch.device("cpu"), None

    def __init__(self, rate, reply=lambda box: [0.5, 0.5]):
        self.rate, self.reply, self.usage, self.observed, self.answered = rate, reply, Usage(), [], []

    def describe(self):
        return "scripted"

    def get_resolution(self, view):
        return 100, 100

    def score(self, prompts, _):
        asked = [(prompt.parts[0].box, prompt.parts[1]) for prompt in prompts]
        self.observed += [box for box, text in asked if "there a" in text and box not in self.observed]
        return torch.tensor([self.rate(box, text) for box, text in asked])

    def score_choices(self, prompts, _):
        self.answered.append([part.box for part in prompts[0].parts if isinstance(part, View)][-1])
        return [self.reply(self.answered[-1])]

    def generate(self, prompts, _):
        return [Generation("red")] * len(prompts)


def holds(box, x=900, y=100):
    return box[0] <= x < box[2] and box[1] <= y < box[3]


def sees_the_van(box, text):
    return (5.0 if holds(box) else -2.0) if "there a" in text else float("top-right" in text)
