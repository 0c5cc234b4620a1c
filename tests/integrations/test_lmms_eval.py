"""The plug-in under lmms-eval's own evaluator, on small local tasks. `make test-lmms` runs this."""

import json
import os
import subprocess
import sys
import threading
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from tests.support.scenes import photo
from tests.support.scripted import PROFILE, AttentionBackend, build_reasoner
from tests.support.scripted_agent import grey_clip
from vabs_fast import Config
from vabs_fast.backends.base import Generation
from vabs_fast.scoring.calibration.profile import save_profile

pytestmark = pytest.mark.skipif(not find_spec("lmms_eval"), reason="needs lmms-eval")

CHOICE_QUESTION = "Which?\nA. red\nB. white\nC. blue"
COMMON_FIELDS = """
task: {name}
dataset_path: json
dataset_kwargs: {{data_files: {{test: "{name}.jsonl"}}}}
test_split: test
doc_to_visual: !function hooks.load_visuals
"""
EXACT_MATCH = "metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]\n"
ACCURACY = "metric_list: [{metric: acc, aggregation: mean, higher_is_better: true}]\n"
TASK_FIELDS = {
    "plain": f"""
output_type: generate_until
doc_to_text: question
doc_to_target: answer
generation_kwargs: {{max_new_tokens: 3}}
{EXACT_MATCH}""",
    "reasoning": """
output_type: generate_until
doc_to_text: question
doc_to_messages: !function hooks.build_reasoning_messages
doc_to_target: answer
process_results: !function hooks.grade_reasoning
generation_kwargs: {max_new_tokens: 3}
metric_list: [{metric: acc_score, aggregation: mean}, {metric: format_score, aggregation: mean}]
""",
    "rounds": f"""
output_type: generate_until_multi_round
doc_to_text: !function hooks.build_round
doc_to_target: answer
process_results: !function hooks.grade_rounds
generation_kwargs: {{max_new_tokens: 3}}
{ACCURACY}""",
    "ranking": f"""
output_type: multiple_choice
doc_to_text: question
doc_to_choice: choices
doc_to_target: answer
{ACCURACY}""",
    "likelihood": """
output_type: loglikelihood
doc_to_text: question
doc_to_target: answer
process_results: !function hooks.read_logprob
metric_list: [{metric: logprob, aggregation: mean, higher_is_better: true}]
""",
}
HOOKS = """
from lmms_eval.tasks._task_utils import reasoning_utils
from PIL import Image

def load_visuals(item):
    return [path if path.endswith(".mp4") else Image.open(path) for path in item["paths"]]

def get_question(item, _=None):
    return item["question"]

build_reasoning_messages = reasoning_utils.make_reasoning_doc_to_messages(load_visuals, get_question)
grade_reasoning = reasoning_utils.make_reasoning_process_results("local", get_question)

def build_round(item, _=None, previous_output=None, round_idx=None, previous_round_info=None, **kwargs):
    if round_idx is None:
        return item["question"]
    is_finished = previous_round_info == "last"
    return load_visuals(item), f"Why {previous_output[0]}?", is_finished, previous_output, "last"

def grade_rounds(item, results):
    return {"acc": float(list(results[0]) == item["rounds"])}

def read_logprob(item, results):
    return {"logprob": results[0][0]}
"""


@pytest.fixture
def run_evaluator(checkpoint, loaded, tmp_path, monkeypatch):
    """Return a function that runs lmms-eval on each task's items, and returns the metrics by task."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    save_profile(PROFILE, loaded("smolvlm").backend)
    for seed in range(3):
        photo(300, 200, seed).save(f"{seed}.png")
    (tmp_path / "hooks.py").write_text(HOOKS)

    def run(items_by_task, settings, *flags):
        for name, items in items_by_task.items():
            (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, items)))
            (tmp_path / f"{name}.yaml").write_text(COMMON_FIELDS.format(name=name) + TASK_FIELDS[name])
        model_args = f"pretrained={checkpoint('smolvlm')},dtype=float32,{settings}"
        arguments = ["--model", "vabs", "--model_args", model_args, "--device", "cpu", *flags]
        arguments += ["--tasks", ",".join(items_by_task), "--include_path", tmp_path]
        arguments += ["--output_path", "out", "--verbosity", "DEBUG"]
        offline = {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled"}
        subprocess.run([sys.executable, "-m", "lmms_eval", *arguments], check=True, env=os.environ | offline)
        (report_path,) = (tmp_path / "out").rglob("*results.json")
        report = json.loads(report_path.read_bytes())
        for name, items in items_by_task.items():
            assert report["n-samples"][name]["effective"] == len(items)
        return report["results"]

    return run


def build_round_item(ask):
    first_reply = ask(["0.png"], CHOICE_QUESTION)
    rounds = [first_reply, ask(["0.png"], f"Why {first_reply}?")]
    return {"paths": ["0.png"], "question": CHOICE_QUESTION, "answer": "", "rounds": rounds}


def bind_ask(backend, **arguments):
    def ask(paths, question):
        config = Config(depth=2, frames=4, max_new_tokens=3)
        result = build_reasoner(backend).ask(paths, question, config=config, **arguments)
        return result.letter or result.answer

    return ask


def test_chat_tasks_get_the_library_answers_in_their_own_format(run_evaluator, loaded, tmp_path):
    ask = bind_ask(loaded("smolvlm").backend)
    grey_clip(tmp_path / "clip.mp4")
    questions = {"0.png": CHOICE_QUESTION, "1.png": CHOICE_QUESTION, "2.png": "What is it?"}
    questions |= {"0.png 1.png": "What?", "clip.mp4": "Who?"}
    items = [
        {"paths": paths, "question": "<image>" * len(paths) + question, "answer": ask(paths, question)}
        for paths, question in zip(map(str.split, questions), questions.values(), strict=True)
    ]
    unreadable_item = {"paths": ["missing.mp4"], "question": "What?", "answer": ""}
    # Whichever letter the random model concludes with, exactly one of these has it as its answer.
    reasoning_items = [items[0] | {"answer": letter} for letter in "ABC"]
    metrics = run_evaluator(
        {"plain": [unreadable_item, *items], "reasoning": reasoning_items, "rounds": [build_round_item(ask)]},
        "depth=2,frames=4",
    )
    assert metrics["plain"]["exact_match,none"] == 1
    assert metrics["reasoning"]["acc_score,none"] == 1 / 3
    assert metrics["rounds"]["acc,none"] == 1


def compute_stock_logprob(oracle, path, question, continuation):
    prompt_length = oracle.inputs(Image.open(path), question)["input_ids"].shape[1]
    inputs = oracle.inputs(Image.open(path), question, reply=continuation)
    with torch.inference_mode():
        logprobs = oracle.model(**inputs).logits[0, prompt_length - 1 : -1].log_softmax(1)
    return logprobs.gather(1, inputs["input_ids"][0, prompt_length:, None]).sum().item()


def test_simple_tasks_get_stock_loglikelihoods_and_several_rounds(run_evaluator, loaded, stock):
    oracle, choices, ranking_items = stock("smolvlm"), ["a red van", "no", "blue sky"], []
    for index, question in enumerate(["What?", "Which colour?", "Who is it?"]):
        path, rotated = f"{index}.png", choices[index:] + choices[:index]
        logprobs = [compute_stock_logprob(oracle, path, question, choice) for choice in rotated]
        best_index = logprobs.index(max(logprobs))
        ranking_items.append(
            {"paths": [path], "question": question, "choices": rotated, "answer": best_index}
        )
    items_by_task = {
        "ranking": ranking_items,
        "likelihood": [{"paths": ["0.png"], "question": "What?", "answer": "a red van"}],
        "rounds": [build_round_item(bind_ask(loaded("smolvlm").backend, mode="direct"))],
    }
    metrics = run_evaluator(items_by_task, "mode=direct", "--force_simple")
    assert (metrics["ranking"]["acc,none"], metrics["rounds"]["acc,none"]) == (1, 1)
    expected_logprob = compute_stock_logprob(oracle, "0.png", "What?", "a red van")
    assert metrics["likelihood"]["logprob,none"] == pytest.approx(expected_logprob, abs=0.02)


def test_requests_run_concurrently_and_keep_their_order(monkeypatch):
    from vabs_fast.integrations import lmms_eval

    barrier = threading.Barrier(3, timeout=30)

    class EchoBackend(AttentionBackend):
        def generate_reply(self, prompt, params):
            barrier.wait()
            return Generation(prompt.parts[-1])

    monkeypatch.setattr(lmms_eval, "load", lambda *_, **__: build_reasoner(EchoBackend({})))
    model, texts = lmms_eval.Vabs(concurrency=3), [f"Question {index}" for index in range(6)]
    model.task_dict = {"task": {"test": [[{"role": "user", "content": text}] for text in texts]}}
    requests = [SimpleNamespace(args=("", list, {}, index, "task", "test")) for index in range(6)]
    assert model.generate_until(requests) == texts
