"""A scripted model that perceives drawn puzzles by their colours."""

import random

import numpy as np
import torch
from hypothesis import strategies as st

from vabs_fast import Reasoner
from vabs_fast.backends.base import Generation
from vabs_fast.utils.profiling import Usage

SEEDS = st.integers(0, 10**6)
# This is the colour at the middle of each option's picture.
COLOURS = {
    "a cartoon character": (46, 139, 70),
    "a gift box": (255, 210, 63),
    "a round blue pond": (42, 159, 224),
    "a white square of snow": (244, 249, 253),
    "a red ball": (224, 27, 27),
    "a green ball": (19, 165, 56),
    "a black square": (0, 0, 0),
    "a plain white square": (255, 255, 255),
}


class Eyes:
    """Its Yes/No evidence is `rate(view, text)`: by default, noise."""

    device, supports_reply_prefix, box_scale = torch.device("cpu"), True, None

    def __init__(self, rate=lambda view, text: random.Random(text).gauss(0, 3), reply=""):
        self.rate, self.reply, self.usage, self.shown, self.asked = rate, reply, Usage(), set(), 0

    def describe(self):
        return "eyes"

    def score(self, prompts, _):
        self.asked += len(prompts)
        return torch.tensor([float(self.rate(*prompt.parts)) for prompt in prompts])

    def score_choices(self, prompts, words):
        answers = []
        for view, text in (prompt.parts for prompt in prompts):
            self.shown.add(view.picture.digest)
            middle = view.picture.pixels[128, 128].numpy()
            options = [line[3:] for line in text.splitlines() if line[1:3] == ". "]
            distances = torch.tensor([np.linalg.norm(middle - np.array(COLOURS[o])) for o in options])
            answers.append((-distances / 20).softmax(0).tolist())
        return answers

    def generate(self, prompts, _):
        return [Generation(self.reply)] * len(prompts)


def solve(task, image, model=None, **arguments):
    return Reasoner(model or Eyes()).solve(task, image, **arguments)
