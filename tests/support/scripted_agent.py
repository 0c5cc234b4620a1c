"""An agent whose turns are written beforehand, and a short clip, for testing the interfaces."""

import math

import numpy as np

from tests.support.clips import write_clip
from tests.support.scripted_search import Scripted, sees_the_van
from vabs_fast.agent.wire import Call, write_turn
from vabs_fast.backends.base import Generation


def crop(image, box=(0.5, 0, 1, 0.5)):
    return Call("crop_image", {"bbox_2d": box, "target_image": image})


class ScriptedAgentBackend(Scripted):
    def __init__(self, *actions, thought="Look closer."):
        super().__init__(sees_the_van)
        self.turns = [write_turn(thought, action) for action in actions]

    def generate(self, prompts, sampling_params):
        if not sampling_params[0].allow_thinking:
            return super().generate(prompts, sampling_params)
        turn_indices = [sum(each.role == "assistant" for each in prompt.messages) for prompt in prompts]
        return [Generation(self.turns[index], token_count=20) for index in turn_indices]

    def count_remaining_tokens(self, _):
        return math.inf

    def clear_cache(self):
        pass


def grey_clip(path):
    """Writes eight seconds at 160x120. Each second is a plain grey, whose level is 30 times its number."""
    times = range(0, 8000, 40)
    return write_clip(path, (np.full((120, 160, 3), time // 1000 * 30, np.uint8) for time in times), times)
