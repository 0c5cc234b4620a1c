import math
import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vabs_fast.train.rewards import Reward, format_reward, tool_reward

CALL = '<think>Look.</think><tool_call>{"name": "zoom_in", "arguments": {}}</tool_call>'
ANSWER = "<think>So.</think>\n<answer>B</answer>"


@pytest.mark.parametrize(
    ("benefit", "calls", "expected"),
    [(0.5, 4, 0.3), (0.5, 2, 0.18196), (0.5, 0, 0.04060), (-1, 1, -0.19479), (-0.25, 9, -0.15), (0, 3, 0)],
)
def test_worked_values(benefit, calls, expected):
    assert tool_reward(benefit, calls, 4) == pytest.approx(expected, abs=1e-5)


@given(st.floats(0.01, 1), st.integers(1, 64), st.data())
def test_each_call_pays_where_tools_help_and_costs_where_they_hurt(size, limit, data):
    calls = data.draw(st.integers(0, limit - 1))
    assert tool_reward(size, calls + 1, limit) > tool_reward(size, calls, limit)
    assert tool_reward(-size, calls + 1, limit) < tool_reward(-size, calls, limit)
    assert tool_reward(size, calls, limit, weight=0) == 0


def test_a_failed_call_is_only_ever_a_cost():
    turns = [CALL, CALL, ANSWER]
    assert Reward.of(turns, 1, 1, 2, failed_calls=1) == pytest.approx((1, 1, 0.6 * math.exp(-0.5)))
    assert Reward.of(turns, 0.5, -1, 2, failed_calls=1) == pytest.approx((0.5, 1, -0.6))


@pytest.mark.parametrize(
    ("turns", "expected"),
    [([ANSWER], 1), ([CALL, ANSWER], 1), ([CALL], 0), (["B"], 0), (["<answer>B"], 0), ([], 0)],
)
def test_format(turns, expected):
    assert format_reward(turns) == expected


@pytest.mark.parametrize("wrapped", ["<thinking>{}</thinking>", "<tool_call>\n{}\n</tool_call>", "{}"])
def test_a_thought_earns_the_same_in_any_tags(wrapped):
    turns = [re.sub("<think>(.*)</think>", lambda m: wrapped.format(m[1]), turn) for turn in (CALL, ANSWER)]
    assert Reward.of(turns, 1, -0.5, 2) == Reward.of([CALL, ANSWER], 1, -0.5, 2)


def test_rewards_and_metrics_import_no_trainer():
    code = "import sys, vabs_fast.train.rewards, vabs_fast.evaluate.metrics; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "vabs_fast.train.rewards" in loaded
    assert not {"trl", "torch", "transformers"} & set(loaded)
