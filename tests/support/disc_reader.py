"""A stand-in model that finds red discs, and fills in any schema's field with the word "red"."""

from tests.support.red_discs import RedAttentionBackend, draw_disc_scene
from tests.support.scripted import build_generation

DISCS = [(100, 90, 160, 150), (670, 400, 730, 460)]
SCHEMA = {"type": "object", "properties": {"disc": {"type": "string"}}, "required": ["disc"]}


def disc_scene():
    return draw_disc_scene(*DISCS, size=(900, 600))


class DiscReader(RedAttentionBackend):
    def generate_reply(self, prompt, params):
        if prompt.parts[-1].endswith(("Answer briefly.", "Answer in JSON.")):
            return build_generation(["red"], -0.1)
        return super().generate_reply(prompt, params)
