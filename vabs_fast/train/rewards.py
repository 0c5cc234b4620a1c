"""AT-GRPO's reward. It imports no trainer and no torch, so any trainer can use it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from vabs_fast.agent.wire import read_turn

TOOL_WEIGHT = 0.6
# A question that is answered rightly with or without tools has a benefit of exactly 0, where the paper's
# reward is the same for any number of calls. So tools must win one run in eight before a call is free.
CALL_COST = 0.125


def tool_reward(benefit: float, calls: int, max_calls: int, weight: float = TOOL_WEIGHT) -> float:
    """The paper's term. It has the sign of `benefit`, and grows with each call up to `max_calls`."""
    unused = (max_calls - min(calls, max_calls)) / max_calls if max_calls else 1
    return weight * benefit * math.exp(-2 * unused**2)


def format_reward(turns: Sequence[str]) -> float:
    """Returns 1 if every turn of the model's is well formed and the last one answers, and otherwise 0."""
    readings = list(map(read_turn, turns))
    return float(bool(readings and readings[-1].answer) and all(each.well_formed for each in readings))


class Reward(NamedTuple):
    correctness: float
    format: float
    tool: float

    @classmethod
    def of(
        cls,
        turns: Sequence[str],
        correctness: float,
        benefit: float,
        max_calls: int,
        failed_calls: int = 0,
        weight: float = TOOL_WEIGHT,
    ) -> "Reward":
        """A failed call counts toward a penalty, never toward a reward."""
        calls = sum(read_turn(turn).call is not None for turn in turns) - failed_calls * (benefit > 0)
        return cls(correctness, format_reward(turns), tool_reward(benefit, calls, max_calls, weight))
