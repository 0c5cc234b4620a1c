"""`generate` and `score_continuations` on whole conversations, against stock transformers in float32."""

import pytest
import torch
from transformers import AutoProcessor

import vabs_fast
from tests.support import checkpoints
from tests.support.checkpoints import NATIVE_ARCHITECTURES
from tests.support.scenes import photo
from vabs_fast import InputError
from vabs_fast.backends.base import Message, Prompt, SamplingParams, View, generate_one

A, B, C = photo(160, 128, 1), photo(96, 224, 2), photo(128, 128, 3)
CONVERSATIONS = [
    [("user", [A, "What colour is the van?"])],
    [("system", ["Answer with a letter."]), ("user", ["Is ", A, " left of ", B, "?"])],
    [
        ("system", ["Answer in red."]),
        ("user", [A, "Red?"]),
        ("assistant", ["Yes, the van is red."]),
        ("user", ["And the dog?"]),
        ("assistant", ["No"]),
        ("user", ["Compare", C, B]),
    ],
    [
        ("assistant", ["What?"]),
        ("user", [C]),
        ("system", ["Answer."]),
        ("user", ["Blue?"]),
        ("user", ["Or red?"]),
    ],
]
ARCHITECTURES = [*NATIVE_ARCHITECTURES, "qwen3_5", "gemma3", "mllama"]


@pytest.fixture
def oracle(stock, checkpoint, architecture):
    """The native engine resizes as Pillow does, and the Transformers engine uses the default processor."""
    oracle = stock(architecture)
    if architecture not in NATIVE_ARCHITECTURES:
        oracle.processor = AutoProcessor.from_pretrained(checkpoint(architecture))
    return oracle


def build_prompt(conversation):
    return Prompt(
        [
            Message(role, tuple(part if isinstance(part, str) else View.of(part, "native") for part in parts))
            for role, parts in conversation
        ]
    )


def build_stock_inputs(processor, conversation, reply=""):
    def convert_part(part):
        return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}

    messages = [{"role": role, "content": list(map(convert_part, parts))} for role, parts in conversation]
    images = [part for _, parts in conversation for part in parts if not isinstance(part, str)]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    return processor(text=[text + reply], images=[images], return_tensors="pt")


@torch.inference_mode()
def compute_stock_score(model, processor, conversation, reply):
    prompt_length = build_stock_inputs(processor, conversation)["input_ids"].shape[1]
    inputs = build_stock_inputs(processor, conversation, reply)
    logprobs = model(**inputs).logits[0, prompt_length - 1 : -1].log_softmax(1)
    targets = inputs["input_ids"][0, prompt_length:]
    total = float(logprobs.gather(1, targets[:, None]).sum())
    return pytest.approx(total, abs=2e-3), torch.equal(logprobs.argmax(1), targets)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_generate_matches_stock_tokens_and_counts(loaded, oracle, architecture, device):
    backend = loaded(architecture, device).backend
    prompts = list(map(build_prompt, CONVERSATIONS))
    generations = backend.generate(prompts, [SamplingParams(5)] * len(prompts))
    for conversation, generation in zip(CONVERSATIONS, generations, strict=True):
        inputs = build_stock_inputs(oracle.processor, conversation)
        prompt_length = inputs["input_ids"].shape[1]
        expected = oracle.model.generate(**inputs, max_new_tokens=5, do_sample=False)[
            0, prompt_length:
        ].tolist()
        has_eos = expected[-1] == oracle.processor.tokenizer.eos_token_id
        assert (generation.prompt_token_count, list(generation.token_ids)) == (prompt_length, expected)
        assert generation.token_count == len(expected) - has_eos
        assert generation.finish_reason == ("stop" if has_eos else "length")


@pytest.mark.parametrize("architecture", ["qwen3_vl", "gemma3", "mllama"])
def test_stop_string_and_end_token_finish_with_stop(loaded, monkeypatch, architecture):
    backend, prompt = loaded(architecture).backend, build_prompt(CONVERSATIONS[2])
    full = generate_one(backend, prompt, SamplingParams(12))
    index = next(i for i, token in enumerate(full.tokens) if token.strip().isalnum() and token.isascii())
    stopped = generate_one(backend, prompt, SamplingParams(12, stop=(full.tokens[index].strip(),)))
    assert (stopped.finish_reason, stopped.token_count) == ("stop", index + 1)

    monkeypatch.setattr(backend._vocabulary, "end_token_ids", {full.token_ids[index]})
    ended = generate_one(backend, prompt, SamplingParams(index + 1))
    assert (ended.finish_reason, ended.token_count) == ("stop", index)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_continuation_scores_match_stock(loaded, oracle, architecture, device):
    backend = loaded(architecture, device).backend
    cases = [(CONVERSATIONS[n], reply) for n in (0, 2) for reply in ("Yes", "A red van in the top left", "")]
    expected = [compute_stock_score(oracle.model, oracle.processor, *case) for case in cases]
    prompts = [build_prompt(conversation) for conversation, _ in cases]
    for _ in range(2):  # The second call's tokens are all cached.
        assert backend.score_continuations(prompts, [reply for _, reply in cases]) == expected


@pytest.mark.parametrize("architecture", ["smolvlm", "llava"])
def test_continuation_is_greedy_only_if_every_token_is_and_follows_a_space(architecture):
    model, processor = checkpoints.tiny(architecture)
    processor.chat_template = processor.chat_template.replace("assistant{{ '\\n' }}", "assistant:")
    model.get_input_embeddings().weight[:, 0] = 100  # The most probable token is then always " red".
    model.get_decoder().norm.weight.fill_(1)
    model.lm_head.weight[processor.tokenizer.encode(" red"), 0] = 1
    backend = vabs_fast.load((model, processor)).backend
    scores = backend.score_continuations([Prompt(("Colour?",))] * 3, ["red red", " red red", "red van"])
    assert [is_greedy for _, is_greedy in scores] == [True, True, False]
    assert backend.score_continuations([], []) == []
    with pytest.raises(InputError, match="0 prompts and 1 continuations"):
        backend.score_continuations([], ["red"])
