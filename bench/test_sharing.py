"""Twenty scores of one photo against one, on small random checkpoints. Warm model, cold caches."""

import pytest

import vabs_fast
from tests.support import checkpoints, quantizing, scenes

PROMPTS = [f"Is there a {letter} in this image? Answer Yes or No." for letter in "ABCDEFGHIJKLMNOPQRST"]
ROUNDS = 7


@pytest.mark.parametrize("form", ["ours", "one score"])
@pytest.mark.parametrize("model", ["qwen3_5", "qwen3_vl_moe", "gemma3", "qwen3_vl in nf4"])
def test_twenty_scores_cost_at_most_three_times_one(
    vabs_benchmark, benchmark, check_speedup, model, form, device, tmp_path
):
    architecture, is_quantized, _ = model.partition(" in ")
    directory = tmp_path / "plain"
    for part in checkpoints.tiny(architecture):
        part.save_pretrained(directory)
    if is_quantized:
        directory = quantizing.save_quantized(quantizing.nf4, directory, tmp_path / "quantized")
    reasoner, image = vabs_fast.load(directory, device=device, dtype="float32"), scenes.photo(1024, 768)

    benchmark.group = f"twenty scores, {model}"
    prompts = PROMPTS if form == "ours" else PROMPTS[:1]
    vabs_benchmark.pedantic(reasoner.score, (image, prompts), rounds=ROUNDS)
    check_speedup(benchmark, form == "ours", 1 / 3)
