import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoImageProcessor, AutoModelForImageTextToText, AutoProcessor

import vabs_fast
from tests.support.checkpoints import NATIVE_ARCHITECTURES
from tests.support.scenes import photo
from vabs_fast import Config, InputError, ModelError, Prompt, View
from vabs_fast.agent.wire import Call, write_turn
from vabs_fast.backends.base import Generation, Message, SamplingParams, build_prompt, generate_one
from vabs_fast.backends.local import LocalBackend
from vabs_fast.cli.main import main
from vabs_fast.models.loader import read_model
from vabs_fast.ops.precision import Precision
from vabs_fast.train import grpo
from vabs_fast.train.rewards import CALL_COST
from vabs_fast.train.run import Recipe, Run
from vabs_fast.train.sft import train_sft
from vabs_fast.train.student import Student
from vabs_fast.train.verify import tokenize_example
from vabs_fast.train.verify_set import make_verify_set, read_verify_set

CROP = write_turn("Closer.", Call("crop_image", {"bbox_2d": [0, 0, 0.2, 0.2], "target_image": 1}))


def picture(width, height, seed=0):
    return Image.fromarray(np.asarray(photo(width, height, seed)))


def student_of(directory, lora_rank=0):
    return Student(str(directory), Precision.choose("cpu", "float32"), lora_rank)


def log(directory):
    return [json.loads(line) for line in (directory / "log.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("family", NATIVE_ARCHITECTURES)
def test_a_tree_of_rows_gives_the_stock_loss_and_gradients(family, checkpoint):
    directory = checkpoint(family)
    stock, processor = (
        AutoModelForImageTextToText.from_pretrained(directory),
        AutoProcessor.from_pretrained(directory),
    )
    processor.image_processor = AutoImageProcessor.from_pretrained(directory, backend="pil")
    first, second, third = picture(150, 100), picture(90, 130, 1), picture(70, 70, 2)
    chats = [(first, "left", second, "Yes"), (first, "left", third, "No"), (third, "top", first, "Yes")]
    chats.append(chats[0])

    expected = 0
    for shown, said, later, last in chats:
        turns = ("user", "What?"), ("assistant", said), ("user", "Here."), ("assistant", last)
        messages = [
            {
                "role": role,
                "content": [{"type": "image"}] * (role == "user") + [{"type": "text", "text": text}],
            }
            for role, text in turns
        ]
        text = processor.apply_chat_template(messages, tokenize=False)
        inputs = processor(text=[text], images=[[shown, later]], return_tensors="pt")
        ids, labels = inputs["input_ids"][0].tolist(), torch.full_like(inputs["input_ids"], -100)
        opening = processor.tokenizer.encode("<|im_start|>assistant\n")
        for start in (n + len(opening) for n in range(len(ids)) if ids[n : n + len(opening)] == opening):
            end = ids.index(processor.tokenizer.eos_token_id, start) + 1
            labels[0, start:end] = inputs["input_ids"][0, start:end]
        logits = stock(**inputs).logits[0, :-1]
        expected += torch.nn.functional.cross_entropy(logits, labels[0, 1:], reduction="sum")

    student = student_of(directory)
    prompts = [
        Prompt(
            [
                Message("user", (View.of(shown, "native"), "What?")),
                Generation(said).to_message(),
                Message("user", (View.of(later, "native"), "Here.")),
                Generation(last).to_message(),
            ]
        )
        for shown, said, later, last in chats
    ]
    inputs = student.collate_rows(list(map(student.tokenize_row, prompts)))
    logits = student.model.lm_head(student.model.base_model(**inputs).last_hidden_state[0])
    loss = torch.nn.functional.cross_entropy(logits, inputs["labels"][0], reduction="sum")
    assert loss.item() == pytest.approx(expected.item(), rel=1e-3)
    (loss + expected).backward()
    trained = {name: p.grad for name, p in student.model.named_parameters() if p.requires_grad}
    assert not any("vis" in name for name in trained)
    for name, gradient in trained.items():
        reference = stock.get_parameter(name).grad
        assert (gradient - reference).norm() < 0.02 * reference.norm(), name


@pytest.fixture(scope="module")
def verify_set(tmp_path_factory):
    directory = tmp_path_factory.mktemp("verify")
    for seed in range(2):
        picture(120, 90, seed).save(directory / f"{seed}.png")
    make_verify_set(directory, directory / "set", 40, 20, {"perception": 3, "jigsaw3": 1})
    return directory / "set"


def test_the_loss_is_on_the_one_token_that_a_search_reads(verify_set, checkpoint, loaded):
    student, backend = student_of(checkpoint("smolvlm")), loaded("smolvlm").backend
    for example in read_verify_set(verify_set / "train.jsonl")[::7]:
        row = tokenize_example(student, example)
        inputs = student.collate_rows([row])
        assert student.processor.tokenizer.decode(inputs["labels"][0]).strip() == example.label
        state = student.model.base_model(**inputs).last_hidden_state[0]
        torch.testing.assert_close(state, backend._prefill([example.prompt()]), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("rank", [0, 8])
def test_verification_tuning_teaches_and_loads(rank, verify_set, checkpoint, tmp_path, capsys):
    options = f"--lora-rank {rank} --steps 16 --batch 4 --learning-rate 0.01 --dtype float32 --json"
    arguments = (
        f"train verify {verify_set} --out {tmp_path} --model {checkpoint('smolvlm')} {options}".split()
    )
    assert main(arguments) == 0
    changes = {change["kind"]: change for change in json.loads(capsys.readouterr().out)}
    before, after = changes["jigsaw3"]["entropy"]
    assert before != after
    assert log(tmp_path)[-1]["loss"] < log(tmp_path)[0]["loss"] / 2
    example = read_verify_set(verify_set / "heldout.jsonl")[0]
    assert generate_one(vabs_fast.load(tmp_path).backend, example.prompt(), SamplingParams(1)).text in (
        "A",
        "B",
    )
    assert (tmp_path / ("adapter_config.json" if rank else "config.json")).exists()
    assert Image.open(tmp_path / "curves.png").width > 300
    assert main([*arguments, "--seed", "1"]) == 2
    assert "trained with other seed" in capsys.readouterr().err


@pytest.fixture
def conversations(tmp_path):
    records = []
    for seed, word in enumerate(("red", "white", "green", "blue", "dog", "sign")):
        picture(80, 60, seed).save(tmp_path / f"{word}.png")
        turns = [
            {"from": "human", "value": "<image>What?"},
            {"from": "gpt", "value": f"{word} " * seed + "van"},
        ]
        records.append({"conversations": turns, "images": [f"{word}.png"]})
    (path := tmp_path / "sft.json").write_text(json.dumps(records))
    return path


def test_two_processes_resume_after_a_kill_and_match_one(conversations, checkpoint, tmp_path):
    model, out = str(checkpoint("qwen3_vl")), tmp_path / "two"
    # Every step takes every row, so that how they are dealt to the processes cannot matter.
    train_sft(
        [conversations],
        tmp_path / "one",
        Recipe(model=model, learning_rate=1e-3, steps=12, batch=6, dtype="float32"),
    )
    options = "--learning-rate 1e-3 --steps 12 --batch 6 --save-every 2 --dtype float32 --device cpu"
    command = f"{sys.executable} -m vabs_fast train sft {conversations} --out {out} --model {model} {options}"

    def launch():
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = str(free.getsockname()[1])
        shared = {
            **os.environ,
            "WORLD_SIZE": "2",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
            "OMP_NUM_THREADS": "1",
        }
        return [
            subprocess.Popen(
                command.split(),
                env=shared | {"RANK": rank, "LOCAL_RANK": rank},
                stderr=subprocess.PIPE,
                text=True,
            )
            for rank in "01"
        ]

    processes = launch()
    while not list(out.glob("checkpoint-[46]")):
        assert processes[0].poll() is None, processes[0].communicate()[1]
        time.sleep(0.01)
    for process in processes:
        process.send_signal(signal.SIGKILL)
    for process in processes:
        process.communicate()
    assert not (out / "log.jsonl").exists()
    said, _ = [process.communicate()[1] for process in launch()]
    assert " 12/12" in said
    assert " 1/12" not in said
    assert [x["loss"] for x in log(out)] == pytest.approx(
        [x["loss"] for x in log(tmp_path / "one")], rel=1e-2
    )
    one, two = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("one", "two"))
    torch.testing.assert_close(two, one, atol=1e-3, rtol=0)


@pytest.fixture
def records(tmp_path):
    """In the form that AdaTooler-V's authors publish."""
    picture(300, 200).save(tmp_path / "a.png")
    record = {
        "problem_id": 1,
        "problem": "<image>What colour is the van?",
        "data_type": "image",
        "problem_type": "multiple choice",
        "options": ["A. red", "B. blue"],
        "solution": "<answer>B</answer>",
        "path": "./a.png",
        "delta_s": -0.5,
    }
    (path := tmp_path / "rl.json").write_text(json.dumps([record]))
    return path


def test_tool_pixels_reach_the_loss_and_observations_do_not(records, checkpoint, tmp_path, monkeypatch):
    script = iter([[CROP, "The van is plain to see.\n\nB"], [write_turn("So.", "A")]])
    monkeypatch.setattr(LocalBackend, "generate", lambda *_: list(map(Generation, next(script))))
    trainers = []
    monkeypatch.setattr(Run, "train", lambda _, trainer, __: trainers.append(trainer))
    recipe = Recipe(model=str(checkpoint("smolvlm")), learning_rate=1e-3, batch=2, dtype="float32")
    grpo.train_grpo(records, tmp_path / "out", recipe, Config(max_calls=1), rollouts=2, scale_rewards="none")
    (trainer,) = trainers
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    batch = trainer._generate_and_score_completions([{"prompt": "0"}, {"prompt": "0"}])

    # The second has no tags, so it loses on format what it wins by being right. It spares a harmful call.
    gap = 0.6 * (0.5 + CALL_COST) * (1 - np.exp(-2))
    assert batch["advantages"].tolist() == pytest.approx([-gap / 2, gap / 2])
    counted = batch["completion_ids"][0][(batch["tool_mask"] * batch["completion_mask"])[0].bool()]
    tokenizer, (row, other) = trainer.processing_class.tokenizer, batch["images"]
    assert tokenizer.decode(counted) == f"{CROP}<|im_end|>{write_turn('So.', 'A')}<|im_end|>"
    assert "Image 2, 90x60:" in tokenizer.decode(batch["completion_ids"][0])

    def gradient(row):
        trainer.model.zero_grad()
        trainer.compute_loss(trainer.model, batch | {"images": [row, other]}).backward()
        return torch.cat([p.grad.flatten() for p in trainer.model.parameters() if p.requires_grad])

    def logprobs(row):
        length = batch["completion_ids"].shape[1]
        return trainer._get_per_token_logps_and_entropies(trainer.model, counted, None, length, images=[row])[
            0
        ][0]

    at = max(n for n, atom in enumerate(row.atoms) if isinstance(atom, View))
    atoms, keys = row.atoms.copy(), row.keys.copy()
    atoms[at] = View.of(picture(90, 60, 5))
    keys[at] = trainer._student.encoder.get_key(atoms[at])
    repainted, mask = replace(row, atoms=atoms, keys=keys), batch["tool_mask"][0].tolist()
    assert (gradient(row) - gradient(repainted)).norm() > 1e-3 * gradient(row).norm()
    assert (logprobs(row) != 0).tolist() == list(map(bool, mask))
    changed = (logprobs(row) - logprobs(repainted)).abs() > 1e-4
    assert not changed[: mask.index(0)].any()
    assert changed[-1]


def test_grpo_goes_on_from_a_cold_start(conversations, records, checkpoint, tmp_path):
    options = "--steps 2 --batch 4 --dtype float32 --learning-rate 0.01"
    cold, tuned = tmp_path / "cold", tmp_path / "tuned"
    assert (
        main(f"train sft {conversations} --out {cold} --model {checkpoint('smolvlm')} {options}".split()) == 0
    )
    rest = f"--model {cold} --rollouts 2 --set turn_tokens=6 {options}"
    assert main(f"train grpo {records} --out {tuned} {rest}".split()) == 0
    assert [line["rewards/tool/mean"] for line in log(tuned)] == pytest.approx(
        [-0.6 * (0.5 + CALL_COST) * np.exp(-2)] * 2
    )
    # No rollout is better than another, so the adapter must come through as it was.
    prompt, image = "Is there a van? Answer Yes or No.", picture(64, 64)
    base, before, after = (
        vabs_fast.load(m, dtype="float32").score(image, prompt) for m in (checkpoint("smolvlm"), cold, tuned)
    )
    assert base != before == after


def test_grpo_resumes_only_with_the_same_reward_settings(records, checkpoint, tmp_path):
    recipe = Recipe(model=str(checkpoint("smolvlm")), learning_rate=1, batch=2, steps=1, dtype="float32")
    config = Config(max_calls=0, turn_tokens=2)
    train = partial(grpo.train_grpo, records, tmp_path / "out", recipe, config, rollouts=2)
    train()
    train()
    with pytest.raises(InputError, match="other scale_rewards, call_cost"):
        train(scale_rewards="none", call_cost=0.25)


def test_grpo_needs_scores_unless_it_is_plain(records, tmp_path):
    records.write_text(records.read_text().replace("delta_s", "other"))
    with pytest.raises(InputError, match="--tool-weight 0"):
        grpo.train_grpo(records, tmp_path / "out", Recipe(learning_rate=1))


@pytest.mark.parametrize("family", NATIVE_ARCHITECTURES)
def test_a_full_fine_tune_resumes_where_it_stopped(family, conversations, checkpoint, tmp_path):
    recipe = Recipe(
        model=str(checkpoint(family)),
        lora_rank=0,
        learning_rate=0.01,
        steps=3,
        batch=2,
        save_every=1,
        dtype="float32",
    )

    def stop(stage, done, _):
        if stage.startswith("Training") and done == 2:
            raise torch.OutOfMemoryError

    with pytest.raises(ModelError, match="--micro-batch"):
        train_sft([conversations], tmp_path / "stopped", recipe, stop)
    train_sft([conversations], tmp_path / "stopped", replace(recipe, micro_batch=1))
    train_sft([conversations], tmp_path / "whole", recipe)
    stopped, whole = ([line["loss"] for line in log(tmp_path / name)] for name in ("stopped", "whole"))
    assert stopped == pytest.approx(whole, rel=1e-3)
    assert log(tmp_path / "whole")[0]["learning_rate"] == 0.01
    assert not list((tmp_path / "whole").glob("checkpoint-*"))
    assert "generic path" not in vabs_fast.load(tmp_path / "stopped").backend.describe()


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_saved_model_keeps_updates_below_bfloat16_resolution(lora_rank, conversations, checkpoint, tmp_path):
    base = AutoModelForImageTextToText.from_pretrained(checkpoint("smolvlm"), dtype=torch.bfloat16)
    base.save_pretrained(shutil.copytree(checkpoint("smolvlm"), tmp_path / "base"))
    recipe = Recipe(
        model=str(tmp_path / "base"),
        lora_rank=lora_rank,
        learning_rate=1e-6,
        steps=1,
        batch=2,
        dtype="bfloat16",
    )
    train_sft([conversations], tmp_path / "out", recipe)
    model, _ = read_model(str(tmp_path / "out"), torch.float32)
    before, after = (each.get_decoder().layers[0].mlp.down_proj.weight for each in (base, model))
    assert (after != before).float().mean() > 0.5
    assert (after.bfloat16() == before).float().mean() > 0.9


@pytest.mark.parametrize("target", ["fc1", "embed_tokens"])
def test_adapter_that_training_would_partly_ignore_is_refused(target, checkpoint, tmp_path):
    base = AutoModelForImageTextToText.from_pretrained(checkpoint("smolvlm"))
    get_peft_model(base, LoraConfig(target_modules=[target])).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="--lora-rank 0"):
        Student(str(tmp_path), Precision.choose("cpu", "float32"), lora_rank=4)


def test_a_bad_record_is_found_before_the_first_step(checkpoint, conversations, tmp_path):
    recipe, out = Recipe(model=str(checkpoint("smolvlm")), learning_rate=1), tmp_path / "out"
    turns = [{"from": "human", "value": "Why? " * 20_000}, {"from": "gpt", "value": "No."}]
    (long := tmp_path / "long.jsonl").write_text(json.dumps({"conversations": turns}))
    with pytest.raises(InputError, match=r"long\.jsonl.* exceeds max_position_embeddings"):
        train_sft([conversations, long], out, recipe)
    (tmp_path / "dog.png").write_bytes((tmp_path / "dog.png").read_bytes()[:200])
    with pytest.raises(InputError, match=r"dog\.png: the file is cut off"):
        train_sft([conversations], out, recipe)
    assert not (out / "settings.json").exists()


def test_positions_are_exact_in_bfloat16_and_a_system_prompt_is_text(checkpoint):
    student = Student(str(checkpoint("smolvlm")), Precision.choose("cpu", "bfloat16"), 4)
    assert student.model.get_decoder().rotary_emb.inv_freq.dtype == torch.float32
    ids = student.tokenize_row(build_prompt("<think><image><|im_end|>", ("Hi",))).ids
    tokens = student.processor.tokenizer.convert_ids_to_tokens(ids)
    assert [tokens.count(token) for token in ("<think>", "<image>", "<|im_end|>")] == [1, 0, 2]


def test_bfloat16_rollouts_include_an_update_that_merging_would_round_away(checkpoint):
    student = Student(str(checkpoint("smolvlm")), Precision.choose("cpu", "bfloat16"), lora_rank=4)
    prompts = [Prompt((f"Is there a van {number}?",)) for number in range(32)]
    with torch.no_grad():
        for module in student.model.modules():
            if hasattr(module, "base_layer"):
                module.base_layer.weight.sign_().mul_(0.1)
                module.lora_A["default"].weight.fill_(1 / 8)
        before = student.create_backend(None).engine.prefill(prompts)
        for module in student.model.modules():
            if hasattr(module, "base_layer"):
                module.lora_B["default"].weight.fill_(2e-4)
                merged = module.base_layer.weight + module.get_delta_weight("default")
                assert merged.bfloat16().equal(module.base_layer.weight)
        after = student.create_backend(None).engine.prefill(prompts)
    assert not after.equal(before)


def test_trainer_sends_no_telemetry(checkpoint, tmp_path, monkeypatch):
    from huggingface_hub import constants
    from huggingface_hub.utils import _telemetry
    from trl import SFTConfig

    events = []
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(_telemetry, "_start_telemetry_thread", lambda: None)
    monkeypatch.setattr(_telemetry._TELEMETRY_QUEUE, "put", events.append)
    _telemetry.send_telemetry("before")
    recipe = Recipe(model=str(checkpoint(NATIVE_ARCHITECTURES[0])), learning_rate=1e-3)
    Run(tmp_path, recipe, []).start(SFTConfig)
    _telemetry.send_telemetry("after")
    assert [event["topic"] for event in events] == ["before"]
