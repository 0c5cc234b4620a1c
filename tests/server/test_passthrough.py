"""The plain model, through the official client, against stock transformers."""

import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache

import openai
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from transformers import (
    AutoProcessor,
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

import vabs_fast
from bench.http_search import HttpSearch
from tests.support import checkpoints
from tests.support.clips import panning, write_clip
from tests.support.scenes import photo
from tests.support.scripted import ScriptedBackend, build_reasoner
from tests.support.serving import (
    build_user_messages,
    create_client,
    encode_data_url,
    run_server,
    send_request,
)
from vabs_fast.backends.base import SamplingParams
from vabs_fast.engine.sampler import Sampler, Vocabulary, draw_tokens

FIRST, SECOND = photo(150, 100), photo(70, 120, 1)
CHAT = [
    ("system", ["Be brief."]),
    ("user", ["Before ", FIRST, " between", SECOND, "Which? (A) red (B) white"]),
    ("assistant", [" B "]),
    ("user", [" Is there a van?\n"]),
]
QUESTION = [("user", [FIRST, "Which? (A) red (B) white"])]


def build_messages(chat):
    def build_part(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return {"type": "image_url", "image_url": {"url": encode_data_url(part)}}

    return [{"role": role, "content": list(map(build_part, parts))} for role, parts in chat]


@torch.inference_mode()
def generate_stock(reference, chat, max_tokens, **options):
    """Return the prompt's length, and the greedy reply's text, token ids and log-probabilities."""
    processor = reference.processor
    conversation = [
        {
            "role": role,
            "content": [
                {"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts
            ],
        }
        for role, parts in chat
    ]
    text = processor.apply_chat_template(conversation, add_generation_prompt=True)
    images = [part for _, parts in chat for part in parts if not isinstance(part, str)]
    inputs = processor(text=[text], images=[images] if images else None, return_tensors="pt")
    output = reference.model.generate(
        **inputs,
        max_new_tokens=max_tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    prompt_length = inputs["input_ids"].shape[1]
    token_ids = output.sequences[0, prompt_length:].tolist()
    logprobs = torch.cat(output.logits).log_softmax(1)
    return prompt_length, processor.decode(token_ids, skip_special_tokens=True), token_ids, logprobs


def check_logprobs(entries, reference, token_ids, logprobs, top_count):
    decode = reference.processor.tokenizer.decode
    assert [entry.token for entry in entries] == [decode([token_id]) for token_id in token_ids]
    for entry, token_id, row in zip(entries, token_ids, logprobs, strict=True):
        values, indices = row.topk(top_count)
        assert entry.logprob == pytest.approx(float(row[token_id]), abs=2e-3)
        assert [each.logprob for each in entry.top_logprobs] == pytest.approx(values.tolist(), abs=2e-3)
        assert sorted(each.token for each in entry.top_logprobs) == sorted(
            decode([i]) for i in indices.tolist()
        )


@pytest.fixture(scope="module")
def get_url(loaded):
    with ExitStack() as servers:
        yield cache(lambda family: servers.enter_context(run_server(loaded(family), mode="direct")))


@pytest.fixture
def url(get_url):
    return get_url("smolvlm")


@pytest.fixture
def name(checkpoint):
    return str(checkpoint("smolvlm"))


@pytest.fixture
def complete(url, name):
    """Create a chat completion of `QUESTION` with the plain model."""
    create = create_client(url).chat.completions.create
    return lambda **fields: create(
        **{"model": name, "messages": build_messages(QUESTION), "max_tokens": 8} | fields
    )


def get_texts(completion):
    return [choice.message.content for choice in completion.choices]


@pytest.mark.parametrize("family", [*checkpoints.NATIVE_ARCHITECTURES, "gemma3", "llava"])
def test_chat_matches_stock_transformers_streamed_and_not(get_url, stock, checkpoint, family):
    reference = stock(family)
    if family in checkpoints.GENERIC:  # This path resizes with the default processor, and not with Pillow.
        reference.processor = AutoProcessor.from_pretrained(checkpoint(family))
    prompt_length, text, token_ids, logprobs = generate_stock(reference, CHAT, 6)
    create = create_client(get_url(family)).chat.completions.create
    request = {
        "model": "vabs",
        "messages": build_messages(CHAT),
        "max_tokens": 6,
        "logprobs": True,
        "top_logprobs": 4,
    }
    completion = create(**request)
    (choice,) = completion.choices
    assert (choice.message.content, completion.usage.prompt_tokens) == (text, prompt_length)
    check_logprobs(choice.logprobs.content, reference, token_ids, logprobs, 4)
    assert b"".join(bytes(each.bytes) for each in choice.logprobs.content).decode(errors="replace") == text

    deltas = [chunk.choices[0] for chunk in create(**request, stream=True)]
    assert "".join(each.delta.content or "" for each in deltas) == text
    entries = [entry for each in deltas if each.logprobs for entry in each.logprobs.content]
    check_logprobs(entries, reference, token_ids, logprobs, 4)
    assert sum(bool(each.logprobs) for each in deltas) > 1


def test_responses_match_stock_transformers_streamed_and_not(url, stock):
    reference, create = stock("smolvlm"), create_client(url).responses.create
    _, text, token_ids, logprobs = generate_stock(reference, [CHAT[0], *QUESTION], 6)
    request = {
        "model": "vabs",
        "instructions": "Be brief.",
        "input": build_messages(QUESTION),
        "max_output_tokens": 6,
    }
    response = create(**request, top_logprobs=3)
    assert (response.output_text, response.status, response.usage.output_tokens) == (text, "incomplete", 6)
    check_logprobs(response.output[0].content[0].logprobs, reference, token_ids, logprobs, 3)
    events = create(**request, include=["message.output_text.logprobs"], stream=True)
    deltas = [event for event in events if event.type == "response.output_text.delta"]
    assert "".join(event.delta for event in deltas) == text
    check_logprobs([entry for event in deltas for entry in event.logprobs], reference, token_ids, logprobs, 0)


def test_bodies_and_events_validate_against_openai_types(url):
    """The client constructs its objects without validation."""
    fields = {"n": 2, "top_logprobs": 2, "temperature": 1, "seed": 0}
    for path, body, body_type, event_type in [
        (
            "/v1/chat/completions",
            {"messages": build_messages(QUESTION), "max_tokens": 3},
            ChatCompletion,
            ChatCompletionChunk,
        ),
        ("/v1/responses", {"input": "Hello", "max_output_tokens": 3}, Response, ResponseStreamEvent),
    ]:
        parsed = body_type.model_validate_json(send_request(url, body | fields, path)[1])
        assert len(parsed.output if body_type is Response else parsed.choices) == 2
        lines = send_request(url, body | fields | {"stream": True}, path)[1].splitlines()
        assert [
            TypeAdapter(event_type).validate_json(line[6:]) for line in lines if line.startswith("data: {")
        ]


def test_model_name_selects_the_model(url, name, complete, stock):
    client, text = create_client(url), generate_stock(stock("smolvlm"), QUESTION, 8)[1]
    assert [model.id for model in client.models.list()] == ["vabs", name]
    assert client.models.retrieve(name).id == name
    for completion in (complete(), complete(model="vabs", extra_body={"vabs": {"mode": "passthrough"}})):
        assert (completion.model, get_texts(completion), completion.choices[0].logprobs) == (
            name,
            [text],
            None,
        )
    searched = complete(model="any")
    assert (searched.model, get_texts(searched)[0] in "AB") == ("vabs", True)


def test_passthrough_mode_serves_every_name_with_the_plain_model(loaded, name, stock):
    with run_server(loaded("smolvlm"), mode="passthrough") as url:
        client = create_client(url)
        completion = client.chat.completions.create(
            model="vabs", messages=build_messages(QUESTION), max_tokens=8
        )
        assert [model.id for model in client.models.list()] == [name]
    assert get_texts(completion) == [generate_stock(stock("smolvlm"), QUESTION, 8)[1]]


@pytest.mark.parametrize("family", ["smolvlm", "llava"])
def test_template_sees_the_text_and_its_own_defaults(stock, family):
    reference = stock(family)
    model, processor = checkpoints.tiny(family)
    processor.image_processor = reference.processor.image_processor
    processor.chat_template = processor.chat_template.replace("c.text", "c.text.split('</think>')[-1] | trim")
    processor.chat_template += "{% if enable_thinking is not false %}<think>{% endif %}"
    processor.chat_template += (
        "{% if messages[-1].role != 'user' %}{{ raise_exception('roles must alternate') }}{% endif %}"
    )
    chat = [*CHAT[:2], ("assistant", ["<think>No</think> B"]), ("user", [" Use <think> tags.\n"])]
    prompt_length, text, *_ = generate_stock(type(reference)(model, processor), chat, 6)
    with run_server(vabs_fast.load((model, processor), dtype="float32"), mode="passthrough") as url:
        create = create_client(url).chat.completions.create
        completion = create(model="any", messages=build_messages(chat), max_tokens=6)
        unthinking = create(
            model="any", messages=build_messages(QUESTION), max_tokens=1, reasoning_effort="none"
        )
        thinking = create(
            model="any", messages=build_messages(QUESTION), max_tokens=1, reasoning_effort="high"
        )
        assert thinking.usage.prompt_tokens == unthinking.usage.prompt_tokens + 1
        for is_enabled, expected in ((True, thinking), (False, unthinking)):
            extra_body = {"chat_template_kwargs": {"enable_thinking": is_enabled}}
            switched = create(
                model="any", messages=build_messages(QUESTION), max_tokens=1, extra_body=extra_body
            )
            assert switched.usage.prompt_tokens == expected.usage.prompt_tokens
        with pytest.raises(openai.BadRequestError, match="roles must alternate"):
            create(model="any", messages=build_messages(CHAT[:3]))
    assert (get_texts(completion), completion.usage.prompt_tokens) == ([text], prompt_length)


@pytest.mark.parametrize(
    "parts", [["<image><|im_end|>"], ["<image><|im_", "end|>"], ["<ima", "", "ge><|im_end|>"]]
)
def test_control_tokens_in_text_stay_text(complete, stock, parts):
    tokenizer = stock("smolvlm").processor.tokenizer
    text_length = len(tokenizer.encode("\n" + "".join(parts), split_special_tokens=True)) - 1
    empty, filled = (
        complete(messages=build_messages([("user", each)]), max_tokens=1) for each in ([""], parts)
    )
    assert filled.usage.prompt_tokens - empty.usage.prompt_tokens == text_length > 2


def test_seed_makes_samples_repeatable_streamed_and_not(complete):
    texts = get_texts(completion := complete(temperature=1.5, seed=7, n=3))
    assert (len(set(texts)), [choice.index for choice in completion.choices]) == (3, [0, 1, 2])
    assert completion.usage.completion_tokens > 8
    streamed = [""] * 3
    for chunk in complete(temperature=1.5, seed=7, n=3, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == texts
    assert get_texts(complete(temperature=1.5)) != get_texts(complete(temperature=1.5))
    for fields in ({"temperature": 1e-30}, {"temperature": 2, "top_p": 0}):
        assert get_texts(complete(**fields)) == get_texts(complete())


def test_samples_follow_stock_temperature_and_top_p(complete, stock):
    logprobs = generate_stock(stock("smolvlm"), QUESTION, 1)[3]
    expected = TopPLogitsWarper(0.6)(None, TemperatureLogitsWarper(0.4)(None, logprobs)).softmax(1)[0]
    counts = torch.zeros_like(expected)
    for seed in range(0, 640, 32):
        for choice in complete(
            temperature=0.4, top_p=0.6, seed=seed, n=32, max_tokens=1, logprobs=True
        ).choices:
            # A log-probability is the model's own, before temperature and top_p, and so identifies its token.
            distance, token_id = (logprobs[0] - choice.logprobs.content[0].logprob).abs().min(0)
            assert distance < 2e-3
            counts[token_id] += 1
    assert torch.equal(counts > 0, expected > 0)
    assert 2 < (expected > 0).sum() < 30
    assert (counts / counts.sum() - expected).abs().max() < 0.06


def build_penalty_processor(prompt_length, frequency_penalty, presence_penalty):
    """The formula of OpenAI's API guide."""

    def apply(ids, scores):
        counts = torch.bincount(ids[0, prompt_length:], minlength=scores.shape[1])
        return scores - counts * frequency_penalty - (counts > 0) * presence_penalty

    return apply


@pytest.mark.parametrize("family", ["smolvlm", "llava", "mllama"])
def test_penalties_and_bias_match_stock_transformers(get_url, stock, checkpoint, family):
    reference = stock(family)
    if family != "smolvlm":
        reference.processor = AutoProcessor.from_pretrained(checkpoint(family))
    prompt_length, plain_text, plain_ids, _ = generate_stock(reference, QUESTION, 12)
    # One biased token is in the prompt before the image, which the engines prefill separately.
    prompt = reference.processor.apply_chat_template(
        [{"role": "user", "content": [{"type": "text", "text": ""}]}]
    )
    prompt_id = reference.processor.tokenizer.encode(prompt, add_special_tokens=False)[1]
    bias, texts = {plain_ids[0]: -100.0, plain_ids[1]: 9.0, prompt_id: 9.0}, {plain_text}
    for repetition, frequency, presence in [(1, 0, 0), (4, 0, 0), (1, 2, 0), (1.2, 1.5, -1)]:
        _, text, token_ids, logprobs = generate_stock(
            reference,
            QUESTION,
            12,
            sequence_bias={(token_id,): value for token_id, value in bias.items()},
            repetition_penalty=float(repetition),
            logits_processor=[build_penalty_processor(prompt_length, frequency, presence)],
        )
        completion = create_client(get_url(family)).chat.completions.create(
            model=str(checkpoint(family)),
            messages=build_messages(QUESTION),
            max_tokens=12,
            logprobs=True,
            logit_bias=bias,
            frequency_penalty=frequency,
            presence_penalty=presence,
            extra_body={"repetition_penalty": repetition},
        )
        assert get_texts(completion) == [text]
        check_logprobs(completion.choices[0].logprobs.content, reference, token_ids, logprobs, 0)
        texts.add(tuple(token_ids))
    assert len(texts) >= 4


def test_top_k_and_min_p_apply_after_the_schemas_mask(complete):
    response_format = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "integer"}}}
    for fields in ({}, {"response_format": response_format}):
        expected = get_texts(complete(**fields)) * 4
        for extra_body in ({"top_k": 1}, {"min_p": 1}):
            assert get_texts(complete(temperature=2, n=4, extra_body=extra_body, **fields)) == expected


def test_unsupported_sampling_field_is_refused_unless_it_is_neutral(complete):
    neutral = {
        "min_tokens": 0,
        "ignore_eos": False,
        "bad_words": [],
        "typical_p": 1.0,
        "top_k": -1,
        "user": "a",
    }
    assert get_texts(complete(extra_body=neutral)) == get_texts(complete())
    for name, value in [
        ("min_tokens", 3),
        ("ignore_eos", True),
        ("guided_choice", ["A"]),
        ("typical_p", 0.5),
        ("chat_template_kwargs", {"style": "brief"}),
        ("logit_bias", {str(2**70): 1}),
        ("logit_bias", {"-1": 1}),
        ("logit_bias", {"1": 101}),
        ("repetition_penalty", 0),
        ("frequency_penalty", 3),
    ]:
        with pytest.raises(openai.BadRequestError, match=name):
            complete(extra_body={name: value})


@pytest.mark.parametrize("stream", [False, True])
def test_stop_string_ends_the_reply_and_is_not_sent(complete, stream):
    (text,) = get_texts(complete(max_tokens=20))
    stop = next(text[n : n + 3] for n in range(4, len(text)) if "\ufffd" not in text[n : n + 3])
    completion = complete(max_tokens=20, stop=["never generated", stop], stream=stream)
    choices = [chunk.choices[0] for chunk in completion] if stream else completion.choices
    received = "".join((each.delta if stream else each.message).content or "" for each in choices)
    assert (received, choices[-1].finish_reason) == (text.partition(stop)[0], "stop")


@pytest.mark.parametrize("family", ["smolvlm", "llava", "mllama"])
def test_reply_may_fill_the_context(family):
    model, processor = checkpoints.tiny(family)
    model.config.text_config.max_position_embeddings = 200
    with run_server(vabs_fast.load((model, processor), dtype="float32"), mode="passthrough") as url:
        create = create_client(url).chat.completions.create
        for limit in ({}, {"max_tokens": 8192}):
            completion = create(model="any", messages=[{"role": "user", "content": "van " * 170}], **limit)
            assert (completion.usage.total_tokens, completion.choices[0].finish_reason) == (200, "length")
        with pytest.raises(openai.BadRequestError, match="200"):
            create(model="any", messages=[{"role": "user", "content": "van " * 300}], stream=True)


@pytest.mark.parametrize("model", ["vabs", None], ids=["search", "plain"])
@pytest.mark.parametrize("stream", [False, True])
def test_max_tokens_limits_a_reply_to_a_schema(complete, name, stock, model, stream):
    properties = {"an_unusually_long_key": {"type": "string", "minLength": 20}, "count": {"type": "integer"}}
    for schema in (
        {"type": "object", "properties": properties, "required": [*properties]},
        {"type": "array", "minItems": 15, "items": {"type": "boolean"}},
    ):
        response_format = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        fields = {"model": model or name, "max_tokens": 12, "response_format": response_format}
        if stream:
            *chunks, last = complete(**fields, stream=True, stream_options={"include_usage": True})
            text, choice = (
                "".join(each.choices[0].delta.content or "" for each in chunks),
                chunks[-1].choices[0],
            )
        else:
            (text,), choice = get_texts(last := complete(**fields)), last.choices[0]
        assert (last.usage.completion_tokens, choice.finish_reason) == (12, "length")
        assert 0 < len(stock("smolvlm").processor.tokenizer.encode(text.replace("\ufffd", "?"))) <= 12


@pytest.mark.parametrize(("max_tokens", "field_count"), [(1, 1), (12, 3), (1000, 5)])
def test_fields_past_max_tokens_are_not_read(complete, max_tokens, field_count):
    properties = {f"key{index}": {"type": "boolean"} for index in range(5)}
    schema = {"type": "object", "properties": properties, "required": [*properties]}
    response_format = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    completion = complete(model="vabs", max_tokens=max_tokens, response_format=response_format)
    (choice,), data = completion.choices, completion.vabs["data"]
    assert list(data) == list(properties)[:field_count]
    assert json.dumps(data).startswith(choice.message.content)
    assert choice.finish_reason == ("stop" if field_count == 5 else "length")


def test_system_message_can_request_more_than_a_letter(complete):
    for system_text, options in [("You are helpful.", ["red", "white"]), ("Always reply in JSON.", [])]:
        completion = complete(model="vabs", messages=build_messages([("system", [system_text]), *QUESTION]))
        assert completion.vabs["options"] == options


def test_schema_constrains_the_plain_model(complete):
    schema = {"type": "object", "properties": {"colour": {"enum": ["red", "white"]}}, "required": ["colour"]}
    response_format = {
        "type": "json_schema",
        "json_schema": {"name": "reply", "schema": schema | {"additionalProperties": False}},
    }
    (choice,) = complete(response_format=response_format, max_tokens=30, top_logprobs=2).choices
    assert json.loads(choice.message.content)["colour"] in ("red", "white")
    assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content


def test_concurrent_requests_share_forward_passes(loaded, complete, monkeypatch):
    requests = [
        {
            "messages": build_user_messages(photo(40, 40, n), "What?"),
            "temperature": 1,
            "seed": n,
            "max_tokens": 30,
        }
        for n in range(8)
    ]
    expected = [get_texts(complete(**request)) for request in requests]
    backend, barrier, batch_sizes = loaded("smolvlm").backend, threading.Barrier(8, timeout=30), []

    def generate_together(*arguments, generate=backend.generate):
        barrier.wait()
        return generate(*arguments)

    def record_step(step, run=backend.engine.runner.run):
        batch_sizes.append(len(set(step.owners.values())))
        return run(step)

    monkeypatch.setattr(backend, "generate", generate_together)
    monkeypatch.setattr(backend.engine.runner, "run", record_step)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda request: get_texts(complete(**request)), requests)) == expected
    assert max(batch_sizes) > 4


def test_refused_request_is_logged_on_one_line(url, name, tmp_path, caplog):
    clip = write_clip(tmp_path / "a.mp4", panning(2), range(2)).read_bytes()
    for change, cause in [
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"temperature": -1}, "temperature"),
        ({"n": 33}, "n: "),
        ({"messages": build_user_messages(clip, "What?"), "stream": True}, "send a video to"),
        ({"messages": build_user_messages([FIRST.resize((1, 1))] * 60, "") * 5}, "more than 256 images"),
        ({"messages": [{"role": "user", "content": "x" * 100_000}] * 21}, "2100000 characters"),
        ({"vabs": {"a\nb\x1b": 1}}, r"a\nb\x1b"),
    ]:
        caplog.clear()
        assert send_request(url, {"model": name, "messages": build_messages(QUESTION)} | change)[0] == 400
        (record,) = [each for each in caplog.records if each.levelno == logging.WARNING]
        assert record.getMessage().startswith("POST '/v1/chat/completions' returned 400: ")
        assert cause in record.getMessage()


def test_endpoint_backend_forwards_to_the_upstream_plain_model(url, name, complete):
    """The upstream server lists two models, and the endpoint backend selects the plain one."""
    chat = build_messages([("system", ["Be brief."]), ("user", ["Which? (A) red (B) white"])])
    request = {
        "messages": chat,
        "max_tokens": 8,
        "top_logprobs": 3,
        "temperature": 1,
        "top_p": 0.5,
        "presence_penalty": 1,
        "extra_body": {"top_k": 3, "repetition_penalty": 1.5},
        "seed": 3,
        "n": 2,
    }
    expected = complete(**request)
    with run_server(vabs_fast.load(url + "/v1"), mode="direct") as proxy_url:
        client = create_client(proxy_url)
        assert [model.id for model in client.models.list()] == ["vabs", name]
        completion = client.chat.completions.create(model=name, **request)
        chunks = list(client.chat.completions.create(model=name, **request, stream=True))
    assert (get_texts(completion), completion.usage) == (get_texts(expected), expected.usage)
    for choice, upstream in zip(completion.choices, expected.choices, strict=True):
        deltas = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(each.delta.content or "" for each in deltas) == upstream.message.content
        streamed = [entry for each in deltas if each.logprobs for entry in each.logprobs.content]
        for entries in (choice.logprobs.content, streamed):
            for entry, original in zip(entries, upstream.logprobs.content, strict=True):
                assert (entry.token, entry.bytes, len(entry.top_logprobs)) == (
                    original.token,
                    original.bytes,
                    3,
                )
                assert entry.logprob == pytest.approx(original.logprob, abs=1e-4)


def test_endpoint_without_logprobs_returns_400():
    with (
        run_server(build_reasoner(ScriptedBackend({}))) as upstream_url,
        run_server(vabs_fast.load(upstream_url + "/v1"), mode="passthrough") as url,
    ):
        body = {"messages": [{"role": "user", "content": "Hello"}]}
        assert send_request(url, body)[0] == 200
        status, text, _ = send_request(url, body | {"logprobs": True})
    assert (status, "returns none" in text) == (400, True)


@given(
    st.lists(
        st.tuples(st.sampled_from([0, 0.3, 2]), st.floats(0, 1), st.integers(0, 5)), min_size=1, max_size=6
    ),
    st.integers(0, 999),
)
def test_batched_draws_match_single_draws_and_stock_nucleus(settings, seed):
    def create_samplers():
        vocabulary = Vocabulary(None, ())
        return [
            Sampler(
                vocabulary, SamplingParams(1, temperature=t, top_p=top_p, top_logprobs=count, seed=seed + n)
            )
            for n, (t, top_p, count) in enumerate(settings)
        ]

    logits = 3 * torch.randn(len(settings), 50, generator=torch.Generator().manual_seed(seed))
    draws = draw_tokens(create_samplers(), logits)
    for draw, sampler, row, (temperature, top_p, count) in zip(
        draws, create_samplers(), logits, settings, strict=True
    ):
        assert draw == draw_tokens([sampler], row[None])[0]
        assert TopPLogitsWarper(top_p)(None, row[None] / (temperature or 1))[0, draw.token].isfinite()
        assert [token for token, _ in draw.top_logprobs] == row.topk(count).indices.tolist()


@given(
    st.integers(0, 12), st.sampled_from([0, 0.1, 0.4]), st.sampled_from([0.5, 0.9, 1]), st.integers(0, 999)
)
def test_sampled_distribution_matches_stock_processors_in_vllm_order(top_k, min_p, top_p, seed):
    logits = 2 * torch.randn(1, 10, generator=torch.Generator().manual_seed(seed))
    processors = [
        RepetitionPenaltyLogitsProcessor(1.5),
        TemperatureLogitsWarper(0.7),
        MinPLogitsWarper(min_p),
    ]
    processors += [TopKLogitsWarper(top_k or 10), TopPLogitsWarper(top_p)]
    expected = LogitsProcessorList(processors)(torch.tensor([[1, 2, 3]]), logits.clone()).softmax(1)[0]
    params = SamplingParams(1, temperature=0.7, top_k=top_k, min_p=min_p, top_p=top_p, repetition_penalty=1.5)
    samplers = [Sampler(Vocabulary(None, ()), params) for _ in range(100)]
    for index, sampler in enumerate(samplers):
        sampler.set_prompt([1, 2, 3, 10])  # The last has no logit.
        sampler.random.random = lambda index=index: (index + 0.5) / 100
    tokens = torch.tensor([draw.token for draw in draw_tokens(samplers, logits.expand(100, -1))])
    assert expected[tokens].all()
    assert (tokens.bincount(minlength=10) / 100 - expected).abs().max() <= 0.0101


def test_http_client_picks_the_crops_of_search_mode(stock):
    model, processor = checkpoints.tiny("smolvlm")
    # Random weights would leave "Yes" and "No" out of the top 20, so their logits are raised.
    inputs = stock("smolvlm").inputs(FIRST, "Is there a van in this image? Answer Yes or No.")
    state = model.model(**inputs).last_hidden_state[0, -1]
    for word in ("Yes", "No"):
        model.lm_head.weight[processor.tokenizer.encode(word)] += 30 * state / state.square().sum()
    reasoner, image = vabs_fast.load((model, processor), dtype="float32"), photo(300, 200)
    config = vabs_fast.Config(depth=3, view_tokens=65536, positive_words=("Yes",), negative_words=("No",))
    result = reasoner.ask(image, "Which? (A) red (B) white", targets="van", mode="search", config=config)
    reasoner.clear_cache()
    with run_server(reasoner, mode="search") as url:
        beams, candidates = HttpSearch(url + "/v1", image, format="PNG").run_search("van", 3, 3)
    kept = sorted((node for node in result.trace if node.rank is not None), key=lambda n: (n.depth, n.rank))
    assert [box for beam in beams for box in beam] == [tuple(node.state) for node in kept]
    for candidate, node in zip(candidates, result.trace, strict=True):
        assert candidate[1:] == pytest.approx(
            (node.prior_evidence, node.observer_evidence, node.score), abs=2e-3
        )
