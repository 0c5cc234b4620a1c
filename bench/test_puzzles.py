"""Each puzzle's full search, beside the same search on stock transformers at one call a score."""

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import vabs_fast
from bench.test_search import choose_attention
from tests.support import oracle, scenes
from vabs_fast.backends.base import Generation, truncate_at_stop
from vabs_fast.evaluate.readers import open_benchmark
from vabs_fast.models.loader import CPU_MODEL
from vabs_fast.utils.profiling import Usage

# Each task has its generator, and the number of an item of middling size.
ITEMS = {"lake": ("lakes", 2), "maze": ("mazes", 2), "jigsaw": ("jigsaws", 1), "sudoku": ("sudokus", 2)}
# Each form says whether it runs on stock transformers, and in which mode.
FORMS = {"ours": (False, "search"), "ours, auto": (False, "auto"), "one call a score": (True, "search")}


class StockBackend:
    supports_reply_prefix, usage = True, Usage()

    def __init__(self, stock):
        self.stock, self.device = stock, stock.model.device

    def describe(self):
        return "stock"

    def clear_cache(self):
        """Do nothing, since nothing is cached."""

    def compute_logits(self, prompt):
        view, text = prompt.parts
        return self.stock.logits(
            view.to_pil(), text, reply=f" {prompt.reply_prefix}" if prompt.reply_prefix else ""
        )

    def score(self, prompts, _):
        return torch.tensor([self.stock.evidence(self.compute_logits(prompt)) for prompt in prompts])

    def score_choices(self, prompts, words):
        encode = self.stock.processor.tokenizer.encode
        variants = [[encode(form, add_special_tokens=False) for form in (w, " " + w)] for w in words]
        ids = [[tokens[0] for tokens in forms if len(tokens) == 1] for forms in variants]
        rows = (self.compute_logits(prompt).float() for prompt in prompts)
        return [torch.stack([row[own].logsumexp(0) for own in ids]).softmax(0).tolist() for row in rows]

    def generate(self, prompts, sampling_params):
        pairs = zip(prompts, sampling_params, strict=True)
        return [Generation(self.generate_text(prompt, p.max_tokens, p.stop)) for prompt, p in pairs]

    @torch.inference_mode()
    def generate_text(self, prompt, max_tokens, stop):
        (view, text), tokenizer = prompt.parts, self.stock.processor.tokenizer
        inputs = self.stock.inputs(view.to_pil(), text, reply=" " + prompt.reply_prefix)
        output = self.stock.model.generate(
            **inputs, max_new_tokens=max_tokens, do_sample=False, stop_strings=stop, tokenizer=tokenizer
        )
        return truncate_at_stop(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :]), stop)


@pytest.fixture(scope="module")
def reasoners(precision, stock_dtype):
    model = AutoModelForImageTextToText.from_pretrained(CPU_MODEL, dtype=stock_dtype).to(precision.device)
    processor = AutoProcessor.from_pretrained(CPU_MODEL)
    stock = oracle.Stock(
        model, processor, lambda view: view.resize((512, 512), Image.LANCZOS), size={"longest_edge": 512}
    )
    choose_attention(stock, scenes.photo(64, 64))
    ours = vabs_fast.load(CPU_MODEL, device=precision.device, dtype=precision.name)
    ours.score(scenes.photo(64, 64), "Warm?")
    return ours, vabs_fast.Reasoner(StockBackend(stock))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("task", ITEMS)
def test_solve(vabs_benchmark, benchmark, check_speedup, reasoners, tmp_path, task, form):
    scenes.photo(640, 480).save(tmp_path / "photo.jpg", quality=92)
    name, number = ITEMS[task]
    *_, item = open_benchmark(name, str(tmp_path) if task == "jigsaw" else None, count=number + 1)()
    ours, stock = reasoners
    is_stock, mode = FORMS[form]
    solve = stock.solve if is_stock else ours.solve
    benchmark.group = f"solve, {task}"
    result = vabs_benchmark.pedantic(
        solve, (task, item.image.draw()), {"mode": mode}, rounds=1, warmup_rounds=0
    )
    assert item.judge(result.solution) == 1
    if mode == "search":
        check_speedup(benchmark, not is_stock)
