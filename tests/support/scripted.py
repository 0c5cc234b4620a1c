"""A stand-in model that sees coloured squares only when they are large enough in its view."""

import numpy as np
import torch

from vabs_fast import Reasoner
from vabs_fast.backends.base import Generation, View
from vabs_fast.scoring.calibration.profile import Profile, Scale
from vabs_fast.utils.profiling import Usage

PROFILE = Profile(((0, 0),), Scale(0, 3), Scale(-4.5, -2.5))


def build_generation(tokens, logprob=0.0, params=None):
    """Return a reply of `tokens`, each with `logprob`. With `params`, it is truncated and streamed."""
    is_truncated = params is not None and len(tokens) >= params.max_tokens
    tokens = tuple(tokens[: params.max_tokens] if params else tokens)
    if params and params.on_text:
        params.on_text("".join(tokens))
    return Generation(
        "".join(tokens),
        "length" if is_truncated else "stop",
        token_count=len(tokens),
        tokens=tokens,
        logprobs=(logprob,) * len(tokens),
    )


def contains_centre(box, inner):
    return box[0] <= (inner[0] + inner[2]) / 2 < box[2] and box[1] <= (inner[1] + inner[3]) / 2 < box[3]


class ScriptedBackend:
    """Has no attention to show, like an endpoint. `things` are boxes by name."""

    device, box_scale, supports_reply_prefix = torch.device("cpu"), None, True

    def __init__(self, things, visible=0.02, legible=0.05, writes=""):
        self.things, self.visible, self.legible, self.writes = things, visible, legible, writes
        self.usage, self.seen, self.asked, self.batches = Usage(), [], [], []

    def describe(self):
        return "scripted"

    def get_resolution(self, view):
        return (2000, 1500) if view.budget == "native" else (500, 500)

    def count_remaining_tokens(self, prompt):
        return np.inf

    def clear_cache(self): ...

    def shown(self, view, text, share):
        for name, box in self.things.items():
            if name in text and contains_centre(view.box, box) and box[2] - box[0] >= share * max(view.size):
                return box
        return None

    def score(self, prompts, _):
        self.batches.append(len({prompt.parts[0] for prompt in prompts}))
        self.seen += dict.fromkeys(p.parts[0].box for p in prompts if p.parts[0].box not in self.seen)
        return torch.tensor([4.0 if self.shown(*p.parts, self.visible) else -3.0 for p in prompts])

    def can_read(self, prompt):
        self.asked.append(prompt)
        views = [part for part in prompt.parts if isinstance(part, View)]
        return any(self.shown(view, prompt.parts[-1], self.legible) for view in views)

    def score_choices(self, prompts, words):
        """The second option is the right one."""
        return [[0.01, 0.99] if self.can_read(prompt) else [0.6, 0.4] for prompt in prompts]

    def generate(self, prompts, sampling_params):
        generations = list(map(self.generate_reply, prompts, sampling_params))
        if hasattr(self, "heads"):
            return generations
        return [generation._replace(tokens=(), logprobs=()) for generation in generations]

    def generate_reply(self, prompt, params):
        if "bounding box" in prompt.parts[-1]:
            return Generation(self.writes)
        text, logprob = ("4721", -0.01) if self.can_read(prompt) else ("10", -5.0)
        return build_generation(list(text + self.writes), logprob, params)


class AttentionBackend(ScriptedBackend):
    """Its attention is on the thing if it can see it, and otherwise on the top left corner."""

    heads, fingerprint = ((0, 0),), "scripted"

    def score_with_attention(self, prompts, phrases, heads, rule):
        maps = torch.full((len(prompts), 1, 8, 8), 0.003)
        for attention, (view, text) in zip(maps, (prompt.parts for prompt in prompts), strict=True):
            attention[0, 0, 0] = 0.006
            if box := self.shown(view, text, self.visible):
                column, row = (
                    int(8 * ((box[axis] + box[axis + 2]) / 2 - view.box[axis]) / view.size[axis])
                    for axis in (0, 1)
                )
                attention[0, row, column] = 0.2
        return self.score(prompts, rule), list(maps)


def build_reasoner(model, profile=PROFILE):
    reasoner = Reasoner(model)
    reasoner._profile = profile
    return reasoner
