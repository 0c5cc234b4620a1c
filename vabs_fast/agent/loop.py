"""The think, act, observe loop, for asking and for training alike."""

import random
from collections.abc import Sequence

from vabs_fast.agent.episode import Episode
from vabs_fast.agent.pattern import CLOSERS
from vabs_fast.agent.wire import STOPS
from vabs_fast.backends.base import Backend, SamplingParams
from vabs_fast.config import Config
from vabs_fast.utils.cancellation import ProgressCallback, ignore_progress

_FEWEST_TOKENS = 16  # An episode ends when its context has fewer than this left.


def run_episodes(
    episodes: Sequence[Episode], backend: Backend, config: Config, report: ProgressCallback = ignore_progress
) -> None:
    """Runs the episodes turn by turn. All those that are still going decode as one batch."""
    # With the seed alone, every question would get the same draws, and their luck would not average out.
    asked = [(episode.images[0].view.picture.digest, episode.question.text) for episode in episodes[:1]]
    seeds = random.Random(ascii((config.seed, asked)))
    for turn in range(config.max_calls + 1):
        tokens_left = {
            each: backend.count_remaining_tokens(each.prompt) for each in episodes if not each.finished
        }
        going = [episode for episode, left in tokens_left.items() if turn == 0 or left >= _FEWEST_TOKENS]
        if not going:
            break
        report("Thinking", turn, config.max_calls + 1)
        decodings = [
            SamplingParams(
                max_tokens=int(max(1, min(config.turn_tokens, tokens_left[episode]))),
                stop=STOPS,
                include_stop=True,
                temperature=config.sampling,
                seed=seeds.getrandbits(31),
                pattern=episode.pattern() if config.constrain else None,
                closers=CLOSERS,
                allow_thinking=True,
            )
            for episode in going
        ]
        replies = backend.generate([episode.prompt for episode in going], decodings)
        for episode, said in zip(going, replies, strict=True):
            episode.step(said, backend)
