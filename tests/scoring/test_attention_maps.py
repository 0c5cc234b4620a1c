"""The engine's attention maps, against the full matrices of stock transformers."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.checkpoints import NATIVE_ARCHITECTURES
from tests.support.scenes import photo
from vabs_fast import Config
from vabs_fast.backends.base import Prompt, View
from vabs_fast.ops.attention_weights import attention_weights, attention_weights_plain
from vabs_fast.scoring.prompts import get_scoring_rule

RULE = get_scoring_rule(Config())
TEXT = "Is there a red van in this image? Answer Yes or No."
HEADS = [(2, 3), (0, 1), (2, 0)]


@given(
    seed=st.integers(0, 99),
    group=st.integers(1, 3),
    lengths=st.lists(st.integers(1, 20), min_size=1, max_size=4),
)
def test_the_cpu_path_matches_the_reference(seed, group, lengths):
    torch.manual_seed(seed)
    q, k, ends = (
        torch.randn(len(lengths), 2 * group, 8),
        torch.randn(30, 2, 8),
        torch.tensor(lengths).cumsum(0),
    )
    spans = torch.stack([ends - torch.tensor(lengths), ends], 1)
    args = q, k, torch.randperm(2 * group)[:3], torch.randint(30, (sum(lengths),)), spans, 24
    torch.testing.assert_close(attention_weights(*args), attention_weights_plain(*args))


def compute_stock_attention(oracle, image, phrase):
    """(heads, visual tokens), from the phrase's tokens or the last one."""
    model, inputs = copy.deepcopy(oracle.model), oracle.inputs(image, TEXT)
    model.set_attn_implementation("eager")
    ids, rows = inputs["input_ids"][0].tolist(), [-1]
    if phrase:
        spelled = oracle.processor.tokenizer.encode(phrase, add_special_tokens=False)
        start = next(n for n in range(len(ids)) if ids[n : n + len(spelled)] == spelled)
        rows = list(range(start, start + len(spelled)))
    with torch.inference_mode():
        matrices = model(**inputs, output_attentions=True).attentions
    visual = inputs["input_ids"][0] == model.config.image_token_id
    return torch.stack([matrices[layer][0, head, rows].mean(0)[visual] for layer, head in HEADS])


@pytest.mark.parametrize("family", NATIVE_ARCHITECTURES)
def test_maps_and_scores_match_stock_whether_or_not_the_prompt_is_cached(loaded, stock, family, device):
    image, backend, phrases = photo(333, 217), loaded(family, device).backend, [" red van", ""]
    prompt = Prompt((view := View.of(image, "native"), TEXT))
    layout = backend.engine.encoder.get_key(view).layout
    order = np.searchsorted(layout.visual_indices, layout.cells)
    expected = [compute_stock_attention(stock(family), image, phrase)[:, order] for phrase in phrases]
    for _ in range(2):
        evidence, maps = backend.score_with_attention([prompt] * 2, phrases, HEADS, RULE)
        torch.testing.assert_close([each.cpu() for each in maps], expected, atol=1e-5, rtol=1e-3)
        assert evidence.tolist() == pytest.approx([stock(family).score(image, TEXT)] * 2, abs=1e-4)


@pytest.mark.parametrize("family", NATIVE_ARCHITECTURES)
@pytest.mark.parametrize("budget", ["native", None])
@pytest.mark.parametrize("corner", [(0, -1), (-1, 0)])
def test_a_cell_is_the_token_that_shows_that_part_of_the_view(loaded, family, budget, corner):
    encoder = loaded(family).backend.engine.encoder
    plain = np.full((220, 330, 3), 128, np.uint8)
    layout = encoder.get_key(View.of(plain, budget)).layout
    (rows, columns), marked = layout.cells.shape, plain.copy()
    row, column = corner[0] % rows, corner[1] % columns
    marked[
        row * 220 // rows : (row + 1) * 220 // rows, column * 330 // columns : (column + 1) * 330 // columns
    ] = 255
    with torch.inference_mode():
        before, after = (
            encoder.encode_views([View.of(each, budget)])[0].features for each in (plain, marked)
        )
    change = (after - before).flatten(1).norm(dim=1)[np.searchsorted(layout.visual_indices, layout.cells)]
    assert divmod(int(change.argmax()), columns) == (row, column)


def test_threads_that_share_a_forward_get_their_own_maps(loaded):
    backend = loaded("qwen3_vl").backend
    calls = [
        ([Prompt((View.of(photo(90 + 40 * n, 120, n)), TEXT))], [" van"], HEADS[n:], RULE) for n in range(3)
    ]
    alone = [backend.score_with_attention(*call) for call in calls]
    backend.clear_cache()
    with ThreadPoolExecutor(3) as pool:
        torch.testing.assert_close(
            list(pool.map(lambda call: backend.score_with_attention(*call), calls)), alone
        )
