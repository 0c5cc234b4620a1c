import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vabs_fast
from tests.support.scenes import photo
from vabs_fast.backends.base import Prompt, View
from vabs_fast.engine import batch
from vabs_fast.ops import cascade


def build_slots(prefix_ids, prefix_length, suffix_length=3):
    """Sequences with one prefix id share their first `prefix_length` slots."""
    return [
        np.r_[prefix_id * 10**4 + np.arange(prefix_length), 10**6 + index * 100 + np.arange(suffix_length)]
        for index, prefix_id in enumerate(prefix_ids)
    ]


def test_each_image_is_a_group_despite_a_common_system_prompt():
    slots = [np.r_[-np.arange(300), row] for row in build_slots([0] * 4 + [1] * 5, 3000)]
    query_starts, prefix_starts, prefix_ends, _ = cascade.plan_cascade(slots, [1] * 9, 16)
    assert query_starts.tolist() == [0, 4, 9, 9, 9]
    assert (prefix_ends - prefix_starts)[:2].tolist() == [3300, 3300]


@pytest.mark.parametrize(
    ("prefix_ids", "prefix_length", "query_count"),
    [(range(9), 3000, 1), ([0] * 9, 100, 1), ([0] * 9, 3000, 40)],
)
def test_no_cascade_if_it_saves_little(prefix_ids, prefix_length, query_count):
    assert not cascade.plan_cascade(build_slots(prefix_ids, prefix_length, 40), [query_count] * 9, 9)


@given(
    st.lists(st.tuples(st.lists(st.integers(0, 1), min_size=3, max_size=9), st.integers(1, 3)), min_size=1)
)
def test_prefix_and_suffix_are_each_segments_keys(sequences):
    slots, query_counts = [np.array(row) for row, _ in sequences], [count for _, count in sequences]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cascade, "MIN_SAVED_KEY_COUNT", 0)
        plan = cascade.Cascade(*cascade.plan_cascade(slots, query_counts, len(slots) + 2))
    key_rows, key_ends = np.concatenate(slots), np.cumsum([*map(len, slots)])
    for index, query_end in enumerate(np.cumsum(query_counts)):
        group = np.searchsorted(plan.query_starts, query_end) - 1
        prefix = key_rows[plan.prefix_starts[group] : plan.prefix_ends[group]]
        suffix = key_rows[plan.suffix_starts[index] : key_ends[index]]
        assert [*prefix, *suffix] == list(slots[index])
        assert len(suffix) >= query_counts[index]


@pytest.mark.parametrize("architecture", ["qwen3_vl"])
def test_engine_states_are_unchanged(checkpoint, monkeypatch, device, architecture):
    """A CPU ignores the plan, so there this checks only that the engine builds one."""
    engine = vabs_fast.load(checkpoint(architecture), device=device, dtype="float16").backend.engine
    prompts = [
        Prompt((View.of(photo(300, 200, seed)), text)) for seed in (0, 1) for text in ("A?", "B?", "C?")
    ]
    engine.prefill(prompts)
    expected, plans = engine.prefill(prompts), []
    monkeypatch.setattr(cascade, "MIN_SAVED_KEY_COUNT", 0)
    monkeypatch.setattr(batch, "uses_cascade", lambda _: True)
    monkeypatch.setattr(batch, "Cascade", lambda *fields: plans.append(fields) or cascade.Cascade(*fields))
    for _ in range(3):  # A GPU runs eagerly, captures a graph, and replays it.
        torch.testing.assert_close(engine.prefill(prompts), expected, atol=0.03, rtol=0.01)
    assert len(plans) == 3
