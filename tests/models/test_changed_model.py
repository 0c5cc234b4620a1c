"""A `(model, processor)` pair that changes after `load`, against stock transformers."""

import weakref

import pytest
import torch

import vabs_fast
from tests.support import checkpoints
from tests.support.oracle import Stock
from tests.support.scenes import photo
from vabs_fast import reasoner as reasoner_module
from vabs_fast.scoring.calibration.profile import Profile

IMAGE = photo(64, 64)


def assert_matches_stock(reasoner, model, processor):
    """Return the score."""
    (score,) = reasoner.score(IMAGE, "Red?")
    assert score == pytest.approx(Stock(model.eval(), processor).score(IMAGE, "Red?"), abs=2e-3)
    return score


def train_one_step(model, processor):
    inputs = Stock(model, processor).inputs(IMAGE, "Red?")
    optimizer = torch.optim.AdamW(model.requires_grad_().parameters(), lr=0.02, fused=True)
    model(**inputs).logits.square().mean().backward()
    optimizer.step()
    model.train()  # Scores must not use dropout.


def edit_first_rows(model, _):
    model.get_decoder().layers[0].self_attn.v_proj.weight.data[:8] *= -3


def edit_attention_scale(model, _):
    for layer in model.get_decoder().layers:
        layer.self_attn.scaling *= 8


@pytest.mark.parametrize("architecture", ["qwen3_vl", "llava"])
def test_scores_follow_each_change(architecture):
    model, processor = checkpoints.tiny(architecture)
    model.get_decoder().layers[0].self_attn.attention_dropout = 0.9
    reasoner = vabs_fast.load((model, processor))
    scores = [assert_matches_stock(reasoner, model, processor)]
    for change in (edit_first_rows, edit_attention_scale, train_one_step):
        change(model, processor)
        scores.append(assert_matches_stock(reasoner, model, processor))
        assert scores[-1] != pytest.approx(scores[-2], abs=0.01)


def test_scores_follow_adapter_switches():
    peft = pytest.importorskip("peft")
    model, processor = checkpoints.tiny("qwen3_vl")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    model.add_adapter("other", config)
    reasoner = vabs_fast.load((model, processor))
    scores = [assert_matches_stock(reasoner, model, processor)]
    with model.disable_adapter():
        scores.append(assert_matches_stock(reasoner, model, processor))
    model.set_adapter("other")
    scores.append(assert_matches_stock(reasoner, model, processor))
    assert torch.tensor(scores).sort().values.diff().min() > 0.01


def test_only_a_change_replaces_the_engine_and_the_profile(monkeypatch, tmp_path):
    monkeypatch.setattr(reasoner_module, "load_or_calibrate", lambda *_: Profile())
    model, processor = checkpoints.tiny("qwen3_vl")
    reasoner = vabs_fast.load((model, processor))
    profile, runner = reasoner.prepare(), weakref.ref(reasoner.backend.engine.runner)
    assert_matches_stock(reasoner, model, processor)
    model.save_pretrained(tmp_path)
    assert reasoner.prepare() is profile
    assert reasoner.backend.engine.runner is runner()
    edit_first_rows(model, processor)
    assert reasoner.prepare() is not profile
    assert runner() is None
