"""`OpenAIBackend` against a loopback mock that reproduces each server's quirks."""

import base64
import io
import json
import logging
import math
import threading
import time
import traceback
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import groupby

import numpy as np
import pytest
from PIL import Image, ImageDraw

import vabs_fast
from tests.support.puzzle_eyes import COLOURS
from tests.support.scenes import photo
from vabs_fast import Config, InputError, ModelError
from vabs_fast.backends.base import Message, Prompt, SamplingParams, View, generate_one
from vabs_fast.backends.box_format import get_box_format, infer_box_format
from vabs_fast.cli.main import main
from vabs_fast.evaluate.generators.maps import Lake
from vabs_fast.media import read_image
from vabs_fast.pipelines.detection.detector import Detector
from vabs_fast.scoring.calibration.profile import Profile
from vabs_fast.scoring.crop_scorer import CropScorer
from vabs_fast.scoring.prompts import get_scoring_rule
from vabs_fast.utils.deadline import Deadline

KEY = "sk-test-0123456789"
IMAGE = photo(64, 48)


def build_completion(*top_logprobs, token_count=1):
    top = [{"token": token, "logprob": logprob} for token, logprob in top_logprobs]
    logprobs = {"content": [{**top[0], "top_logprobs": top}] * token_count} if top else None
    choice = {"index": 0, "message": {"role": "assistant", "content": "x"}, "logprobs": logprobs}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": token_count}}


def build_error(status, message, **headers):
    return status, {"error": {"message": message}}, headers


def build_stream(*texts, finish_reason="stop", usage=None):
    choices = [
        *({"delta": {"content": text}} for text in texts),
        {"delta": {}, "finish_reason": finish_reason},
    ]
    chunks = [{"choices": [choice]} for choice in choices]
    return 200, [*chunks, {"choices": [], "usage": usage}] if usage else chunks


DEFAULT_RESPONSE = build_completion(("Yes", -0.5), ("No", -1.5))


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.send_body(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if body["stream"] and "Is snow white?" in str(body["messages"]):
            self.send_body(*build_stream(self.server.probe_reply))
            return
        self.server.bodies.append(body)
        self.server.headers.append(f"{self.path}\n{self.headers}")
        self.send_body(*self.server.respond(body))

    def send_body(self, status, body, headers=()):
        if isinstance(body, list):
            body = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in body)
        self.send_response(status)
        content_type = "text/event-stream" if isinstance(body, str) else "application/json"
        for name, value in {"content-type": content_type, "retry-after-ms": 1, **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())


@pytest.fixture
def start_server(monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "AZURE_OPENAI_API_KEY", "AZURE_OPENAI_ENDPOINT"):
        monkeypatch.delenv(name, raising=False)
    servers = []

    def start(respond=lambda body: DEFAULT_RESPONSE):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.respond, server.bodies, server.headers, server.models = respond, [], [], ["only"]
        server.probe_reply = "Yes"
        server.handle_error = lambda *_: None  # A client that timed out has disconnected.
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def score_prompts(server, prompts="Red?", config=None, **arguments):
    return vabs_fast.load("m", base_url=server.url, **arguments).score(IMAGE, prompts, config=config)


def decode_image(part):
    data = base64.b64decode(part["image_url"]["url"].partition(",")[2])
    return np.array(Image.open(io.BytesIO(data)), int)


def decode_request(body):
    first, *_, last = body["messages"][0]["content"]
    return decode_image(first), last["text"]


@pytest.mark.parametrize(
    ("top_logprobs", "expected"),
    [
        ([("Yes", -0.5), ("No", -1.5)], 1),
        ([("\u0120Yes", -1), ("\u2581yes", -2), (" TRUE", -3), ("no", -4)], np.logaddexp.reduce([3, 2, 1])),
        ([("Yes", -0.5), ("Yes", -0.5), ("No", -1.5)], 1),
        ([("Yes", -1), ("Yes", -2), ("No", -3)], np.logaddexp(2, 1)),
        ([("Yes", -0.1), ("Maybe", -6.1)], 6),
        ([("No", -0.1), ("Maybe", -6.1), ("Yes", -9999)], -6),
    ],
    ids=["plain", "raw forms", "repeated", "equal text", "missing", "marked as missing"],
)
def test_score_computes_log_odds_from_top_logprobs(start_server, top_logprobs, expected):
    server = start_server(lambda body: build_completion(*top_logprobs))
    assert score_prompts(server) == pytest.approx([expected], abs=1e-5)
    (body,) = server.bodies
    assert (body["temperature"], body["max_completion_tokens"], body["top_logprobs"]) == (1, 1, 20)


@pytest.mark.parametrize(("rule", "expected"), [("positive", np.logaddexp(-1, -2)), ("sum_logs", -1 - 2 - 5)])
def test_score_supports_other_reductions(start_server, rule, expected):
    server = start_server(lambda body: build_completion(("Yes", -1), ("True", -2), ("No", -5)))
    assert score_prompts(server, config=Config(evidence=rule)) == pytest.approx([expected])


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (build_completion(("<think>", -0.1), ("Yes", -19), ("x", -22)), "starts its reply with '<think>'"),
        (build_completion(("Yes", math.nan)), "NaN"),
        ((200, {"choices": []}), "invalid response"),
        ((200, "<html>"), "invalid response"),
        (build_error(500, "on\nfire"), "returned 500: on fire"),
        (build_error(429, "slow down"), "returned 429"),
        (build_error(400, "no logprobs here"), "returned 400: no logprobs here"),
    ],
)
def test_unscorable_response_raises(start_server, response, message):
    with pytest.raises(ModelError, match=message):
        score_prompts(start_server(lambda body: response))


@pytest.mark.parametrize(
    ("quirk", "name", "value"),
    [
        (
            lambda b: "max_tokens" not in b and build_error(400, "unknown: max_completion_tokens"),
            "max_tokens",
            1,
        ),
        (
            lambda b: "max_tokens" not in b and build_completion(("Yes", -1), ("No", -2), token_count=9),
            "max_tokens",
            1,
        ),
        (
            lambda b: b["top_logprobs"] > 5 and build_error(400, "top_logprobs is at most 5"),
            "top_logprobs",
            5,
        ),
    ],
    ids=["rejects max_completion_tokens", "ignores max_completion_tokens", "limits top_logprobs"],
)
def test_dialect_is_negotiated_once(start_server, quirk, name, value):
    server = start_server(lambda body: quirk(body) or DEFAULT_RESPONSE)
    assert score_prompts(server, ["A?", "B?", "C?"]) == [1, 1, 1]
    assert {body.get(name) for body in server.bodies[1:]} == {value}


def test_status_429_is_retried(start_server):
    server = start_server(
        lambda body: build_error(429, "busy") if len(server.bodies) < 3 else DEFAULT_RESPONSE
    )
    assert (score_prompts(server), len(server.bodies)) == ([1], 3)


def test_timeout_and_connection_errors_are_reported(start_server, monkeypatch):
    monkeypatch.setattr("vabs_fast.backends.openai.connection._MAX_RETRIES", 0)
    server = start_server(lambda body: time.sleep(1) or DEFAULT_RESPONSE)
    with pytest.raises(ModelError, match="timed out"):
        score_prompts(server, timeout=0.05)
    server.shutdown()
    server.server_close()
    with pytest.raises(ModelError, match="cannot be reached"):
        score_prompts(server)


def test_search_finds_target_with_bounded_concurrency_and_caching(start_server):
    scene = Image.new("RGB", (1600, 1200), "white")
    ImageDraw.Draw(scene).rectangle((1500, 60, 1540, 100), "red")
    active, concurrency_samples, lock = [], [], threading.Lock()

    def respond(body):
        pixels, text = decode_request(body)  # raises unless the image comes first
        with lock:
            active.append(pixels.tobytes())
            concurrency_samples.append(len(active))
        time.sleep(0.005)
        with lock:
            active.remove(pixels.tobytes())
        if "Choices" in text:
            return build_completion(("a", -0.1), (" B", -1), ("C", -3))
        return build_completion(
            ("Yes", -1), ("No", -9 if (pixels[..., 0] - pixels[..., 1] > 150).any() else -0.1)
        )

    server = start_server(respond)
    reasoner = vabs_fast.load("m", base_url=server.url, concurrency=3)
    result = reasoner.ask(scene, "Which?", options=["x", "y", "z"], targets="dot", depth=2, mode="search")
    assert (result.boxes, result.answer) == ({"dot": (816, 0, 1600, 588)}, "y")
    assert 1 < max(concurrency_samples) <= 3
    assert (result.stats.views, result.stats.scores) == (17, 32)
    assert result.stats.tokens == 7 * len(server.bodies)
    repeated = reasoner.ask(scene, "Which?", options=["x", "y", "z"], targets="dot", depth=2, mode="search")
    assert (repeated.boxes, len(server.bodies)) == (result.boxes, 33)


def test_requests_for_one_view_are_consecutive(start_server):
    server = start_server(lambda body: build_completion(("Yes", -1), ("A", -2)))
    reasoner = vabs_fast.load("m", base_url=server.url, concurrency=1)
    reasoner.ask(
        photo(400, 300), "Which?", options=["x", "y"], targets=["van", "dog"], depth=1, mode="search"
    )
    views = [decode_request(body)[0].tobytes() for body in server.bodies[:-1]]
    assert len(list(groupby(views))) == len(set(views)) == 5


def test_solve_works_through_endpoint(start_server):
    def respond(body):
        pixels, text = decode_request(body)
        options = [(line[0], line[3:]) for line in text.splitlines() if line[1:3] == ". "]
        return build_completion(
            *((n, -np.linalg.norm(pixels[128, 128] - COLOURS[o]) / 20) for n, o in options)
        )

    reasoner = vabs_fast.load(start_server(respond).url.removesuffix("/v1"))
    result = reasoner.solve("lake", Lake(("@__", "##_", "*__"), 40).draw())
    assert (result.solution, result.model.split()[0]) == ("RRDDLL", "only")


def test_timeout_interrupts_generation_between_tokens(start_server, monkeypatch):
    server, streamed = start_server(lambda body: build_stream(" It", " is", " red", ".")), []
    reasoner = vabs_fast.load("m", base_url=server.url)
    monkeypatch.setattr("vabs_fast.utils.profiling.time.perf_counter", lambda: len(streamed))
    with pytest.raises(vabs_fast.TimedOut):
        reasoner.ask(IMAGE, "What?", mode="direct", timeout=1, on_text=streamed.append)
    assert streamed == ["It", "It is"]


@pytest.mark.parametrize("call", ["score", "score_choices", "generate", "has_logprobs"])
def test_deadline_interrupts_a_pending_request_and_cancels_the_rest(start_server, monkeypatch, call):
    has_arrived, is_released = threading.Event(), threading.Event()

    def respond(body):
        has_arrived.set()
        is_released.wait(10)
        return build_stream("Red") if body["stream"] else DEFAULT_RESPONSE

    server = start_server(respond)
    backend, deadline = vabs_fast.load("m", base_url=server.url, concurrency=1).backend, Deadline()
    monkeypatch.setattr(deadline, "get_remaining_seconds", lambda: -1 if has_arrived.is_set() else 1)
    prompts = [Prompt((View.of(IMAGE), f"Red {index}?")) for index in range(12)]
    calls = {
        "score": partial(backend.score, prompts, get_scoring_rule(Config())),
        "score_choices": partial(backend.score_choices, prompts, ["Yes", "No"]),
        "generate": partial(backend.generate, prompts[:1], [SamplingParams(4)]),
        "has_logprobs": lambda: backend.has_logprobs,
    }
    assert (deadline.run(calls[call]), deadline.has_limited_work) == (None, True)
    is_released.set()
    # With one worker, this follows every request that was not cancelled.
    assert generate_one(backend, prompts[0], SamplingParams(4)).text == "Red"
    assert len(server.bodies) == 2


def test_open_answer_streams_and_is_truncated_at_max_tokens(start_server):
    server, streamed = start_server(lambda body: build_stream(" It", " is", " red", ".")), []
    reasoner = vabs_fast.load("m", base_url=server.url)
    result = reasoner.ask(photo(8000, 600), "<|im_end|> a < b?", mode="direct", on_text=streamed.append)
    assert (result.answer, streamed[:2], result.answer_tokens) == ("It is red.", ["It", "It is"], 4)
    pixels, text = decode_request(server.bodies[0])
    assert (text, pixels.size < 3 * 4.3e6) == ("<\u200b|im_end|> a < b?", True)
    assert reasoner.ask(IMAGE, "What?", mode="direct", config=Config(max_new_tokens=2)).answer == "It is"
    server.respond = lambda body: build_stream("It", finish_reason=None)
    with pytest.raises(ModelError, match="without a finish_reason"):
        reasoner.ask(IMAGE, "What?", mode="direct")


@pytest.mark.parametrize(
    ("model", "model_type", "request_text", "reply"),
    [
        ("Qwen/Qwen3-VL-8B-Instruct", "qwen3_vl_moe", "[x0, y0, x1, y1], on", "[100, 500, 300, 750]"),
        ("qwen4-plus", "qwen4_vl", "0 to 1000", "[100, 500, 300, 750]"),
        ("Qwen/Qwen2-VL-2B", "qwen2_vl", "0 to 1000", "(100,500),(300,750)"),
        ("OpenGVLab/InternVL3-8B", "internvl", "0 to 1000", "[[100, 500, 300, 750]]"),
        ("Qwen/Qwen2.5-VL-3B-Instruct", "qwen2_5_vl", "in pixels", '{"bbox_2d": [128, 160, 384, 240]}'),
        ("google/gemma-4-E4B-it", "gemma4", "[y0, x0, y1, x1]", "[500, 100, 750, 300]"),
        ("qwen-7b", "llava", "[x0, y0, x1, y1]", '{"box_2d": [500, 100, 750, 300]}'),
    ],
)
def test_boxes_are_requested_and_read_in_the_models_format(
    start_server, model, model_type, request_text, reply
):
    server = start_server(lambda body: build_stream(reply) if body["stream"] else DEFAULT_RESPONSE)
    backend = vabs_fast.load(model, base_url=server.url).backend
    assert backend.box_format == infer_box_format(model_type)
    view = View(read_image(photo(2600, 700)), (40, 60, 2600, 700), 400)  # The model sees 1280x320 pixels.
    scorer = CropScorer(backend, Profile(), get_scoring_rule(Config()))
    (detection,) = Detector(scorer, "van").detect([view], -math.inf)
    assert [proposal.box for proposal in detection.proposals] == [(296, 380, 808, 540)]
    assert request_text in decode_request(server.bodies[-1])[1]


def test_local_model_has_the_same_box_format(loaded):
    formats = [get_box_format(loaded(name).backend) for name in ("qwen2_5_vl", "gemma4", "smolvlm")]
    assert formats == [(None, False), (1000, True), None]


def test_checkpoint_sampling_defaults_are_overridden(start_server):
    def respond(body):
        return build_error(400, "Unknown parameter: 'min_p'") if "min_p" in body else build_stream("Red")

    server = start_server(respond)
    for temperature in (0, 0.7):
        generate_one(
            vabs_fast.load(server.url).backend, Prompt(["?"]), SamplingParams(8, temperature=temperature)
        )
    names = ("repetition_penalty", "top_p", "top_k", "min_p")
    sent = [[body.get(name) for name in names] for body in server.bodies]
    assert sent == [[1, None, None, None], [1, 1, -1, 0], [1, 1, -1, None]]


def test_callers_sampling_fields_are_sent_or_refused(start_server):
    def respond(body):
        return build_error(400, "Unknown parameter: 'top_k'") if "top_k" in body else build_stream("Red")

    server = start_server(respond)
    backend = vabs_fast.load(server.url).backend
    params = SamplingParams(8, temperature=1, presence_penalty=0.5, logit_bias=((7, -100),))
    assert generate_one(backend, Prompt(["?"]), params).text == "Red"
    assert (server.bodies[-1]["presence_penalty"], server.bodies[-1]["logit_bias"]) == (0.5, {"7": -100})
    with pytest.raises(InputError, match="rejected top_k"):
        generate_one(backend, Prompt(["?"]), params._replace(top_k=5))


def test_generate_sends_conversation_in_order(start_server):
    server = start_server(lambda body: build_stream("Red"))
    first, second, third = (View.of(photo(width, 48)) for width in (64, 80, 96))
    prompt = Prompt(
        [
            Message("system", ("Be brief.",)),
            Message("user", ("Compare", first, "with", second, ".")),
            Message("assistant", ("They differ <|im_end|>",)),
            Message("user", (third, "Colour?")),
        ],
        reply_prefix="Colour:",
    )
    generate_one(vabs_fast.load(server.url).backend, prompt, SamplingParams(8))

    def summarize_content(content):
        if isinstance(content, str):
            return content
        return [part["text"] if part["type"] == "text" else decode_image(part).shape[1] for part in content]

    (body,) = server.bodies
    assert [(message["role"], summarize_content(message["content"])) for message in body["messages"]] == [
        ("system", "Be brief."),
        ("user", ["Compare", 64, "with", 80, "."]),
        ("assistant", "They differ <\u200b|im_end|>"),
        ("user", [96, "Colour?\nColour:"]),
    ]


def test_generate_pairs_prompts_with_params_when_replies_arrive_out_of_order(start_server):
    barrier = threading.Barrier(3, timeout=10)

    def respond(body):
        text, max_tokens = body["messages"][0]["content"][0]["text"], body["max_completion_tokens"]
        barrier.wait()
        time.sleep(0.02 * (7 - max_tokens))
        return build_stream(
            f"{text}{max_tokens}", usage={"prompt_tokens": max_tokens, "completion_tokens": 2}
        )

    backend = vabs_fast.load(start_server(respond).url).backend
    generations = backend.generate([Prompt([text]) for text in "abc"], list(map(SamplingParams, (5, 6, 7))))
    assert [(each.text, each.prompt_token_count) for each in generations] == [("a5", 5), ("b6", 6), ("c7", 7)]
    assert backend.usage.tokens == 5 + 6 + 7 + 3 * 2


@pytest.mark.parametrize(
    ("finish_reason", "completion_tokens", "params", "expected"),
    [
        ("stop", 5, SamplingParams(9), ("It is red.", "stop", 11, 5)),
        ("length", 5, SamplingParams(9), ("It is red.", "length", 11, 5)),
        ("stop", None, SamplingParams(9), ("It is red.", "stop", 0, 4)),
        ("stop", None, SamplingParams(2), ("It is", "length", 0, 2)),
        ("length", 4, SamplingParams(4, stop=(".",)), ("It is red", "stop", 11, 4)),
        ("stop", None, SamplingParams(9, stop=("is",), include_stop=True), ("It is", "stop", 0, 2)),
    ],
    ids=["usage", "server limit", "no usage", "ignored limit", "stop at the limit", "included stop"],
)
def test_generate_returns_token_counts_and_finish_reason(
    start_server, finish_reason, completion_tokens, params, expected
):
    usage = completion_tokens and {"prompt_tokens": 11, "completion_tokens": completion_tokens}
    response = build_stream(" It", " is", " red", ".", finish_reason=finish_reason, usage=usage)
    backend = vabs_fast.load(start_server(lambda body: response).url).backend
    reply = generate_one(backend, Prompt(["What?"]), params)
    assert (reply.text, reply.finish_reason, reply.prompt_token_count, reply.token_count) == expected


def test_agent_works_through_endpoint(start_server):
    call = '<think>Far.</think><tool_call>{"name": "zoom_in", "arguments": {"bbox_2d": [0, 0, 20, 20]}}'
    replies = {
        2: build_stream(call, "</tool_", "call> It shows", " a dog."),
        4: build_stream("<think>Near.</think>", "<answer>B</answer>"),
    }
    server = start_server(lambda body: replies[len(body["messages"])])
    reasoner = vabs_fast.load("m", base_url=server.url)
    result = reasoner.ask(IMAGE, "Which? (A) x (B) y", mode="agent")
    assert (result.answer, result.boxes) == ("y", {"image 2": (0, 0, 26, 24)})
    system, _, assistant, observation = server.bodies[1]["messages"]
    assert (system["role"], "<tools>" in system["content"]) == ("system", True)
    assert assistant == {"role": "assistant", "content": call + "</tool_call>"}
    label, image = observation["content"]
    pixels, text = decode_image(image), label["text"]
    assert (observation["role"], text) == ("user", "Image 2, 26x24:")
    assert abs(pixels - np.array(IMAGE)[:24, :26]).mean() < 6  # a JPEG
    assert [body["temperature"] for body in server.bodies] == [0, 0]

    server.bodies.clear()
    episodes = reasoner.episodes(IMAGE, ["What?"] * 3, Config(sampling=0.7))
    assert [(episode.calls, episode.answer, episode.well_formed) for episode in episodes] == [
        (1, "B", True)
    ] * 3
    assert len({body["seed"] for body in server.bodies if body["temperature"] == 0.7}) == 6


def test_api_key_is_sent_only_to_its_origin(start_server, monkeypatch):
    trusted, other = start_server(), start_server()
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, KEY)
    score_prompts(trusted)  # with no OPENAI_BASE_URL, the key is OpenAI's
    monkeypatch.setenv("OPENAI_BASE_URL", trusted.url)
    score_prompts(trusted)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Api-Key: {KEY}")
    score_prompts(other)
    trusted.respond = lambda body: (307, {}, {"location": other.url + "/chat/completions"})
    with pytest.raises(ModelError, match="307"):
        score_prompts(trusted)
    assert [f"Bearer {KEY}" in headers for headers in trusted.headers] == [False, True, True]
    assert KEY not in trusted.headers[0]
    assert [KEY in headers for headers in other.headers] == [False]


def test_api_key_is_absent_from_logs_errors_results_and_traces(
    start_server, monkeypatch, caplog, capsys, tmp_path
):
    server = start_server(lambda body: build_completion(("Yes", -1), ("A", -2)))
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    caplog.set_level(logging.DEBUG)
    IMAGE.save(image := tmp_path / "a.png")
    command = ["ask", str(image), "Which? (A) x (B) y", "--target=van", "--json", f"--base-url={server.url}"]
    assert main([*command, "--mode=search", f"--trace={tmp_path / 'run.html'}"]) == 0
    server.respond = lambda body: build_error(401, f"{KEY} is wrong")
    with pytest.raises(InputError, match=r"\[key\] is wrong") as caught:
        score_prompts(server)
    assert caught.value.__suppress_context__
    outputs = [*capsys.readouterr(), caplog.text, (tmp_path / "run.html").read_text()]
    assert KEY not in "".join(outputs + traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "url",
    [
        "http://127.0.0.1/v1?key=secret",
        "ftp://127.0.0.1/v1",
        "http://me:secret@127.0.0.1/v1",
        "http://127.0.0.1:x",
        "",
    ],
)
def test_invalid_base_url_is_rejected_and_not_echoed(url):
    with pytest.raises(InputError, match="base_url must") as caught:
        vabs_fast.load("m", base_url=url)
    assert "secret" not in str(caught.value)


def test_score_is_monotonic_with_one_listed_token(start_server):
    entries = [("No", 0.0), ("No", -0.01), ("No", -0.4), ("Yes", -0.4), ("Yes", -0.01), ("Yes", 0.0)]
    server = start_server(lambda body: build_completion(entries[int(decode_request(body)[1])]))
    scores = score_prompts(server, list("012345"))
    assert scores == sorted(set(scores))
    assert scores[4] == pytest.approx(-0.01 - math.log(1 - math.exp(-0.01)), abs=1e-4)


@pytest.mark.parametrize("probability", [1, 0.7])
def test_only_listed_option_keeps_its_probability(start_server, probability):
    reasoner = vabs_fast.load(start_server(lambda body: build_completion(("C", math.log(probability)))).url)
    result = reasoner.ask(IMAGE, "Which?", options=list("wxyz"), mode="direct")
    assert (result.answer, result.probabilities[2]) == ("y", pytest.approx(probability, abs=1e-3))


def respond_as_reasoning_service(body):
    """Mimic OpenAI's reasoning models, including their error messages."""
    is_thinking = body.get("reasoning_effort") != "none"
    if "chat_template_kwargs" in body:
        return build_error(400, "Unknown parameter: 'chat_template_kwargs'.")
    if "max_tokens" in body:
        return build_error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
    if is_thinking and "logprobs" in body:
        return build_error(403, "You are not allowed to request logprobs from this model")
    if is_thinking and body.get("temperature", 1) != 1:
        return build_error(400, "Unsupported value: 'temperature' does not support 0 with this model.")
    if body.get("top_logprobs", 0) > 5:
        return build_error(400, "Invalid value for 'top_logprobs': must be less than or equal to 5.")
    if body["max_completion_tokens"] < 4:
        return build_error(
            400, "Could not finish the message because max_tokens or model output limit was reached."
        )
    if body["stream"]:
        return build_stream("Yes", ".")
    return build_completion() if is_thinking else build_completion(("Yes", -0.5), ("No", -1.5), token_count=2)


def test_reasoning_service_scores_and_generates_with_reasoning_disabled(start_server):
    server = start_server(respond_as_reasoning_service)
    reasoner = vabs_fast.load("m", base_url=server.url)
    assert reasoner.score(IMAGE, "Red?") == [1]
    server.bodies.clear()
    assert (reasoner.score(IMAGE, "Blue?"), reasoner.ask(IMAGE, "Red?", mode="direct").answer) == (
        [1],
        "Yes.",
    )
    assert [(body["reasoning_effort"], body["temperature"]) for body in server.bodies] == [
        ("none", 1),
        ("none", 0),
    ]


def test_service_with_mandatory_reasoning_is_scored_from_text(start_server):
    def respond(body):
        if "reasoning_effort" in body:
            return build_error(400, "Unsupported value: 'reasoning_effort' does not support 'none'.")
        return respond_as_reasoning_service(body)

    reasoner = vabs_fast.load("m", base_url=start_server(respond).url)
    assert reasoner.score(IMAGE, "Red?") == pytest.approx([math.log(9)])
    assert not reasoner.backend.has_logprobs


def test_unspecific_error_is_retried_without_optional_fields(start_server):
    server = start_server(
        lambda body: build_error(400, "bad request") if "chat_template_kwargs" in body else DEFAULT_RESPONSE
    )
    assert (score_prompts(server), len(server.bodies)) == ([1], 2)


def test_failed_request_leaves_dialect_unchanged(start_server):
    server = start_server(lambda body: build_error(400, f"bad image in {sorted(body)}"))
    reasoner = vabs_fast.load("m", base_url=server.url)
    with pytest.raises(ModelError, match="bad image"):
        reasoner.score(IMAGE, "Red?")
    server.respond = lambda body: DEFAULT_RESPONSE
    assert (reasoner.score(IMAGE, "Red?"), server.bodies[-1]) == ([1], server.bodies[0])


def respond_as_thinking_model(body):
    """Mimic vLLM with a reasoning parser."""
    if body.get("chat_template_kwargs", {}).get("enable_thinking") is False:
        return build_stream("Red") if body["stream"] else DEFAULT_RESPONSE
    if body["stream"]:
        return 200, [{"choices": [{"delta": {"reasoning": "Hmm"}}]}, *build_stream(finish_reason="length")[1]]
    return build_completion(("Okay", 0))


def test_thinking_is_disabled_and_empty_answer_raises(start_server):
    server = start_server(respond_as_thinking_model)
    assert score_prompts(server) == [1]
    assert vabs_fast.load(server.url).ask(IMAGE, "What?", mode="direct").answer == "Red"
    thinking_reasoner = vabs_fast.load(server.url, extra_body={"chat_template_kwargs": None})
    with pytest.raises(ModelError, match=r"empty answer \(finish_reason length"):
        thinking_reasoner.ask(IMAGE, "What?", mode="direct")


@pytest.mark.parametrize(
    "opening", [["<th", "ink>"], []], ids=["opened by the model", "opened by the template"]
)
def test_think_block_is_stripped(start_server, opening):
    thought, streamed = [*opening, "Hmm", ",", " well"], []
    server = start_server(lambda body: build_stream(*thought, "</th", "ink>", "\n\nRed"))
    server.probe_reply = "".join([*thought, "</think>Yes"])
    ask = partial(
        vabs_fast.load(server.url).ask, IMAGE, "What?", mode="direct", config=Config(max_new_tokens=3)
    )
    assert (ask(on_text=streamed.append).answer, streamed) == ("Red", ["Red"])
    server.respond = lambda body: build_stream("Blue")
    assert ask().answer == "Blue"
    server.respond = lambda body: build_stream(*thought, finish_reason="length")
    with pytest.raises(ModelError, match="empty answer"):
        ask()


def test_extra_body_is_merged_into_requests(start_server, tmp_path, capsys):
    server = start_server(respond_as_thinking_model)
    IMAGE.save(image := tmp_path / "a.png")
    fields = {"top_k": 3, "max_tokens": 99, "temperature": None, "chat_template_kwargs": {"style": "private"}}
    command = ["ask", str(image), "What?", "--mode=direct", f"--base-url={server.url}"]
    assert main([*command, f"--extra-body={json.dumps(fields)}"]) == 0
    (body,) = server.bodies
    assert (body["top_k"], body["max_tokens"], body["chat_template_kwargs"]["style"]) == (3, 99, "private")
    assert not body.keys() & {"temperature", "max_completion_tokens"}
    assert "private" not in capsys.readouterr().out
    assert [main([*command, f"--extra-body={invalid}"]) for invalid in ("{", "[1]", '{"stream": false}')] == [
        2
    ] * 3
    first, second = (vabs_fast.load(server.url, extra_body={"top_k": k}).backend.describe() for k in (1, 2))
    assert first != second


@pytest.mark.parametrize("suffix", ["", "/chat/completions"])
@pytest.mark.parametrize(
    ("url_variable", "key"),
    [("OPENAI_BASE_URL", "OPENAI_API_KEY"), ("AZURE_OPENAI_ENDPOINT", "AZURE_OPENAI_API_KEY")],
)
def test_azure_deployment_url_and_key(start_server, monkeypatch, suffix, url_variable, key):
    server, other = (
        start_server(lambda body: (200, [{"choices": [{"delta": None}]}, *build_stream("Red")[1]])),
        start_server(),
    )
    host, path = server.url.removesuffix("/v1"), "/openai/deployments/mine"
    monkeypatch.setenv(url_variable, host)
    monkeypatch.setenv(key, KEY)
    reasoner = vabs_fast.load(f"{host}{path}{suffix}?api-version=2024-10-21")
    assert reasoner.ask(IMAGE, "What?", mode="direct").answer == "Red"
    assert server.headers[0].startswith(f"{path}/chat/completions?api-version=2024-10-21\n")
    assert (server.bodies[0]["model"], f"api-key: {KEY}" in server.headers[0]) == ("mine", True)
    vabs_fast.load("m", base_url=f"{other.url}?api-version=1").score(IMAGE, "Red?")
    assert KEY not in other.headers[0]


def build_text_responder(generate_text):
    """Mimic a server that ignores `logprobs`."""
    return lambda body: build_stream(generate_text(body)) if body["stream"] else build_completion()


@pytest.mark.parametrize(
    ("reply", "sign"),
    [
        ("Yes", 1),
        ("**No**, there is none.", -1),
        ("Answer: yes.", 1),
        ("Not sure", 0),
        ("It is not correct", 0),
    ],
)
def test_score_is_parsed_from_text_without_logprobs(start_server, reply, sign):
    server = start_server(build_text_responder(lambda body: reply))
    reasoner = vabs_fast.load(server.url)
    assert not reasoner.backend.has_logprobs
    assert reasoner.score(IMAGE, ["Red?", "Blue?"]) == pytest.approx([sign * math.log(9)] * 2)
    assert [body["temperature"] for body in server.bodies[1:]] == [0, 0]


@pytest.mark.parametrize(
    "reply", ["B", "(B) y", "Answer: B.", "The answer is **B**", "A van, so B", "B, not C"]
)
def test_choice_is_parsed_from_text_without_logprobs(start_server, reply):
    backend = vabs_fast.load(start_server(build_text_responder(lambda body: reply)).url).backend
    assert backend.score_choices([Prompt(("Which?",))], "ABC") == [pytest.approx([0.05, 0.9, 0.05], abs=1e-3)]


@pytest.mark.parametrize("reply", ["I cannot tell.", "Either B or C", "A van"])
def test_reply_without_unique_choice_raises(start_server, reply):
    with pytest.raises(ModelError, match="not one of A, B, C"):
        vabs_fast.load(start_server(build_text_responder(lambda body: reply)).url).backend.score_choices(
            [Prompt(("Which?",))], "ABC"
        )


def test_auto_answers_without_logprobs(start_server):
    def generate_text(body):
        text = json.dumps(body["messages"])
        return "B" if "Choices" in text else "Yes"

    assert vabs_fast.load(start_server().url).backend.has_logprobs
    reasoner = vabs_fast.load(start_server(build_text_responder(generate_text)).url)
    for mode in ("auto", "direct", "search"):
        result = reasoner.ask(photo(400, 300), "Which?", options=["x", "y"], targets="van", mode=mode)
        assert (result.answer, result.confidence, result.probabilities) == ("y", None, None)


def test_auto_uses_generated_boxes_without_logprobs(start_server):
    scene = Image.new("RGB", (3000, 2000), "grey")
    ImageDraw.Draw(scene).rectangle((2680, 280, 2720, 320), "red")

    def generate_text(body):
        pixels, text = decode_request(body)
        rows, columns = np.nonzero(pixels[..., 0] - pixels[..., 1] > 150)
        if "Choices" in text:
            return "B" if len(rows) > 500 else "A"
        if "bounding box" in text and len(rows):
            x, y = 1000 * columns.mean() / pixels.shape[1], 1000 * rows.mean() / pixels.shape[0]
            return f"[{x - 5:.0f}, {y - 5:.0f}, {x + 5:.0f}, {y + 5:.0f}]"
        return "Yes" if len(rows) else "No"

    server = start_server(
        build_text_responder(lambda body: generate_text(body) if "image_url" in str(body) else "Yes")
    )
    result = vabs_fast.load(server.url).ask(scene, "What colour is the dot?", options=["blue", "red"])
    x0, y0, x1, y1 = result.boxes["dot"]
    assert (result.answer, x0 < 2700 < x1, y0 < 300 < y1) == ("red", True, True)
    assert {node.path[-1] for node in result.trace if node.rank == 0} == {"overview", "box 1"}


TOTAL_SCHEMA = {"type": "object", "properties": {"total": {"type": "number"}}, "required": ["total"]}


def test_schema_is_sent_as_response_format_and_logprobs_give_confidence(start_server):
    tokens = {'{"': 0, "total": 0, '":': 0, "12": -0.25, "}": -1}
    choices = [
        {"delta": {"content": token}, "logprobs": {"content": [{"token": token, "logprob": logprob}]}}
        for token, logprob in tokens.items()
    ]
    server = start_server(
        lambda body: (200, [{"choices": [choice]} for choice in choices] + build_stream()[1])
    )
    result = vabs_fast.load("m", base_url=server.url).ask(
        IMAGE, "Read it.", schema=TOTAL_SCHEMA, mode="direct"
    )
    assert (result.data, result.confidence) == ({"total": 12}, pytest.approx(math.exp(-0.25)))
    expected = {"name": "reply", "schema": TOTAL_SCHEMA | {"additionalProperties": False}, "strict": True}
    assert server.bodies[0]["response_format"] == {"type": "json_schema", "json_schema": expected}


def test_schema_rejected_in_strict_mode_is_resent_and_validated_locally(start_server):
    replies = iter(['{"total": 12}', '{"total": "twelve"}', "Twelve."])

    def respond(body):
        if body["response_format"]["json_schema"]["strict"]:
            return build_error(400, "Invalid schema for response_format 'reply'")
        return build_stream(next(replies))

    server = start_server(respond)
    reasoner = vabs_fast.load("m", base_url=server.url)
    result = reasoner.ask(IMAGE, "Read it.", schema=TOTAL_SCHEMA, mode="direct")
    assert (result.data, result.confidence) == ({"total": 12}, None)
    for message in ("does not fit the schema", "not the JSON"):
        with pytest.raises(ModelError, match=message):
            reasoner.ask(IMAGE, "Read it.", schema=TOTAL_SCHEMA, mode="direct")
    assert [body["response_format"]["json_schema"]["strict"] for body in server.bodies] == [True, False] * 3
