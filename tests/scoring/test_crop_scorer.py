"""`score_crops`, and its pooling against a loop over cells."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.scenes import photo
from vabs_fast import Config, Prompt, View
from vabs_fast.scoring.calibration.profile import Profile, Scale
from vabs_fast.scoring.crop_scorer import AttentionQuery, CropQuery, CropScorer, measure_focus, pool_attention
from vabs_fast.scoring.prompts import get_scoring_rule

RULE = get_scoring_rule(Config())


def pool_reference(maps):
    """Return the pooled map and the focus of (queries, heads, rows, columns) maps."""
    product, focus = 1, 0
    for heads in np.asarray(maps, np.float64):
        product = product * np.mean([head / head.sum() for head in heads], 0)
        rows, columns = ([index * size // 8 for index in range(9)] for size in heads.shape[1:])
        mean = heads.mean(0)
        sums = [mean[rows[y] : rows[y + 1], columns[x] : columns[x + 1]].sum() for y, x in np.ndindex(8, 8)]
        focus += np.log(max(sums)) / len(maps)
    pooled = product ** (1 / len(maps))
    return pooled / pooled.sum(), focus


@given(seed=st.integers(0, 99), shape=st.tuples(*[st.integers(1, 3)] * 2, *[st.integers(1, 21)] * 2))
def test_pooling_matches_the_reference(seed, shape):
    maps = torch.rand(shape, generator=torch.Generator().manual_seed(seed)) + 1e-3
    expected_map, expected_focus = pool_reference(maps.numpy())
    np.testing.assert_allclose(pool_attention(maps).numpy(), expected_map, rtol=1e-4)
    assert float(measure_focus(maps)) == pytest.approx(expected_focus, abs=1e-5)


def test_batch_of_different_sizes_matches_single_prompts_with_one_host_copy(loaded, device, monkeypatch):
    backend, heads = loaded("qwen3_vl", device).backend, ((2, 3), (0, 1))
    profile = Profile(heads, Scale(-1, 3), Scale(-5, -1))
    views = [View.of(photo(90, 200)), View.of(photo(260, 120, 1))]
    question, copies, copy_to_host = "What is on the van?", [], torch.Tensor.cpu
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "cpu", lambda tensor: copies.append(tensor) or copy_to_host(tensor))
        scores = CropScorer(backend, profile, RULE).score_crops(views, CropQuery("van", question))
    assert sum(tensor.is_floating_point() for tensor in copies) == (device.type == "cuda")

    def run_query(view, query, heads):
        log_odds, (maps,) = backend.score_with_attention(
            [Prompt((view, query.text))], [query.phrase], heads, RULE
        )
        return float(log_odds), maps.cpu().numpy()

    for view, score in zip(views, scores, strict=True):
        log_odds, target_maps = run_query(view, AttentionQuery.from_target("van"), heads)
        _, question_maps = run_query(view, AttentionQuery.from_question(question), heads)
        attention, focus = pool_reference([target_maps, question_maps])
        expected = (log_odds + 1) / 4, (focus + 5) / 4
        assert (score.log_odds, *score.features[:2]) == pytest.approx((log_odds, *expected), abs=1e-3)
        np.testing.assert_allclose(score.attention, attention, rtol=1e-2)
