"""The published V-ABS search as a client of any OpenAI-compatible server. It shares no code with the package.

It calls the server as the authors' code does: `GET /v1/models` before each request, images as data URLs among
the text, 20 `top_logprobs` of one token for each score, `max_tokens=8192` for the answer, and eight threads.
"""

import base64
import io
import math
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import openai

CORNERS = {"top-left": (0, 0), "top-right": (1, 0), "bottom-left": (0, 1), "bottom-right": (1, 1)}
THREAD_COUNT = 8
PRIOR_TEMPERATURE, BETA, MU = 0.5, 2.0, 0.5
_MIN_PROBABILITY = 1e-12  # of a word that is not in `top_logprobs`


class Candidate(NamedTuple):
    box: tuple[int, int, int, int]
    prior_evidence: float
    observer_evidence: float
    score: float


class HttpSearch:
    """Searches one image. Each crop is encoded once, with `save_options` for Pillow."""

    def __init__(self, base_url, image, **save_options):
        self._client = openai.OpenAI(base_url=base_url, api_key="unused", max_retries=0)
        self._image, self._save_options, self._image_parts = image.convert("RGB"), save_options, {}
        self.root = (0, 0, *image.size)
        self.prompt_token_counts = []  # of each scoring request

    def run_search(self, target, beam_width, depth):
        """Return the beam after each level, best first, and all candidates in the order of creation."""
        beams, candidates = [[self.root]], []
        with ThreadPoolExecutor(THREAD_COUNT) as pool:
            for _ in range(depth):
                level = self._score_level(pool, beams[-1], target)
                candidates += level
                beams.append([each.box for each in sorted(level, key=lambda each: -each.score)[:beam_width]])
        return beams[1:], candidates

    def generate_answer(self, box, question):
        content = [self.encode_crop(self.root), _build_text_part("A close-up of that image:")]
        content += [self.encode_crop(box), _build_text_part(question)]
        return self._create_completion(content, max_tokens=8192).choices[0].message.content

    def _score_level(self, pool, beam, target):
        moves = [(parent, corner) for parent in beam for corner in CORNERS]
        children = [compute_corner_box(*move) for move in moves]
        prompts = [
            (parent, f"Is the {target} in the {corner} part of this image?") for parent, corner in moves
        ]
        prompts += [(child, f"Is there a {target} in this image?") for child in children]
        futures = [pool.submit(self.score_prompt, self.encode_crop(box), text) for box, text in prompts]
        evidence = [future.result() for future in futures]
        thinker, observer = evidence[: len(moves)], evidence[len(moves) :]
        observations, level = compute_softmax(observer), []
        for start in range(0, len(moves), len(CORNERS)):
            priors = compute_softmax(thinker[start : start + len(CORNERS)], PRIOR_TEMPERATURE)
            entropy = -sum(prior * math.log2(prior) for prior in priors if prior)
            weight = 1 / (1 + math.exp(BETA * (entropy - MU)))
            for index, prior in enumerate(priors, start):
                score = weight * prior / len(beam) + (1 - weight) * observations[index]
                level.append(Candidate(children[index], thinker[index], observer[index], score))
        return level

    def score_prompt(self, image_part, question):
        """Return the log-odds of "yes" against "no", in any case, as the reply's first token."""
        content = [image_part, _build_text_part(f"{question} Answer Yes or No.")]
        completion = self._create_completion(content, max_tokens=1, logprobs=True, top_logprobs=20)
        self.prompt_token_counts.append(completion.usage.prompt_tokens)
        top_logprobs = completion.choices[0].logprobs.content[0].top_logprobs
        yes, no = (
            sum(math.exp(entry.logprob) for entry in top_logprobs if entry.token.strip().lower() == word)
            for word in ("yes", "no")
        )
        return math.log(max(yes, _MIN_PROBABILITY) / max(no, _MIN_PROBABILITY))

    def _create_completion(self, content, **fields):
        model, messages = self._client.models.list().data[0].id, [{"role": "user", "content": content}]
        return self._client.chat.completions.create(model=model, messages=messages, temperature=0, **fields)

    def encode_crop(self, box):
        if box not in self._image_parts:
            self._image.crop(box).save(file := io.BytesIO(), **self._save_options)
            media_type = f"image/{self._save_options['format'].lower()}"
            url = f"data:{media_type};base64,{base64.b64encode(file.getvalue()).decode()}"
            self._image_parts[box] = {"type": "image_url", "image_url": {"url": url}}
        return self._image_parts[box]


def compute_corner_box(box, corner):
    """Return the corner that has 0.7 of each side of `box`."""
    (x0, y0, x1, y1), (is_right, is_bottom) = box, CORNERS[corner]
    width, height = (7 * (x1 - x0) + 5) // 10, (7 * (y1 - y0) + 5) // 10
    left, top = x1 - width if is_right else x0, y1 - height if is_bottom else y0
    return left, top, left + width, top + height


def compute_softmax(values, temperature=1.0):
    weights = [math.exp((value - max(values)) / temperature) for value in values]
    return [weight / sum(weights) for weight in weights]


def _build_text_part(text):
    return {"type": "text", "text": text}
