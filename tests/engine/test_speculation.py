"""N-gram speculative decoding, against decoding one token a pass."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vabs_fast
from tests.support.scenes import photo
from vabs_fast.backends.base import Prompt, SamplingParams, View
from vabs_fast.engine.speculation import NgramProposer

TOKENS = st.lists(st.integers(0, 3), min_size=1, max_size=25)
PROMPT = Prompt((View.of(photo(120, 90)), "What is written here?"))
SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}


@given(ids=TOKENS, predictions=st.lists(TOKENS, max_size=3), max_length=st.integers(1, 20))
def test_a_draft_continues_the_longest_and_latest_match(ids, predictions, max_length):
    candidates = [
        (length, text_index, end, text[end : end + min(max_length, 2 * length + 1)])
        for text_index, text in enumerate([ids, *predictions])
        for end in range(1, len(text))
        for length in range(1, min(8, end, len(ids)) + 1)
        if text[end - length : end] == ids[-length:]
    ]
    expected = max(candidates)[-1] if candidates else []
    assert NgramProposer(predictions).propose_draft(np.array(ids), max_length) == expected


def generate_with_drafts(backend, draft_tokens, params):
    """Return the generations, the number of steps, and the number of tokens that the call is charged."""
    engine, steps = backend.engine, []
    scheduler, run_step = engine._loop._scheduler, engine.runner.run
    backend.clear_cache()
    start_count = backend.usage.tokens
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler, "_budget", scheduler._budget._replace(draft_tokens=draft_tokens))
        patch.setattr(engine.runner, "run", lambda step: steps.append(step) or run_step(step))
        generations = backend.generate([PROMPT] * len(params), params)
    assert engine.cache.pinned_count == 0
    return generations, len(steps), backend.usage.tokens - start_count


@pytest.mark.parametrize("architecture", ["smolvlm", "qwen3_vl"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"top_logprobs": 2},
        {"pattern": "[a-z]{8}, then [a-z]{8}"},
        {"schema": json.dumps(SCHEMA)},
        {"temperature": 1},
    ],
)
def test_drafts_do_not_change_a_reply(loaded, architecture, options, device):
    backend, params = loaded(architecture, device).backend, SamplingParams(24, **options)
    (expected,), _, expected_token_count = generate_with_drafts(backend, 0, [params])
    text = expected.text
    for predictions in [(text,), (text[:9] + "#" + text[10:], text[::-1], "")]:
        (actual,), _, token_count = generate_with_drafts(
            backend, 12, [params._replace(predictions=predictions)]
        )
        assert (actual.token_ids, actual.finish_reason) == (expected.token_ids, expected.finish_reason)
        assert actual.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
        assert token_count == expected_token_count


def test_a_predicted_reply_takes_fewer_steps_and_ends_at_its_stop_string(loaded):
    backend, params = loaded("smolvlm").backend, SamplingParams(40, pattern="[a-z]{40}")
    (expected,), step_count, _ = generate_with_drafts(backend, 0, [params])
    assert (
        generate_with_drafts(backend, 12, [params._replace(predictions=(expected.text,))])[1] < step_count / 2
    )

    (unstopped,), _, _ = generate_with_drafts(backend, 0, [SamplingParams(40)])
    stopped = [SamplingParams(40, stop=(unstopped.text[-12:-9],), predictions=(unstopped.text,))]
    (expected,), (actual,) = (generate_with_drafts(backend, count, stopped)[0] for count in (0, 12))
    assert actual.token_ids == expected.token_ids != unstopped.token_ids


def test_drafts_do_not_change_a_batch_that_fills_the_cache(loaded, checkpoint):
    backend = loaded("smolvlm").backend
    params = [SamplingParams(20, pattern=f"[a-{last}]{{20}}") for last in "cfz"]
    expected, _, _ = generate_with_drafts(backend, 0, params)
    cache_bytes = (expected[0].prompt_token_count + 23) * backend.engine.token_bytes
    small = vabs_fast.load(checkpoint("smolvlm"), device="cpu", dtype="float32", cache_bytes=cache_bytes)
    params = [each._replace(predictions=tuple(generation.text for generation in expected)) for each in params]
    actual, _, _ = generate_with_drafts(small.backend, 16, params)
    assert [each.token_ids for each in actual] == [each.token_ids for each in expected]
