import io
import json
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from tests.support.scenes import photo
from tests.support.scripted_agent import ScriptedAgentBackend, crop
from tests.support.scripted_search import Scripted
from tests.support.serving import (
    CHAT_PATH,
    build_user_messages,
    create_client,
    run_server,
    send_request,
    start_request,
)
from vabs_fast import Config, ModelError, Reasoner
from vabs_fast.backends.base import Generation
from vabs_fast.cli.main import main
from vabs_fast.server.handler import Channel

IMAGE = photo(300, 200)
CHOICE_REQUEST = {
    "messages": build_user_messages(IMAGE, "Which? (A) red (B) white"),
    "vabs": {"targets": ["van"], "depth": 3},
}


def get_metric(url, name):
    match = re.search(rf"^{re.escape(name)} (\S+)", send_request(url, path="/metrics")[1], re.M)
    return float(match[1]) if match else 0


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(scope="module")
def server_process(checkpoint):
    """The URL and the process of `vabs serve`. Its stderr may hold only progress, the address and errors."""
    arguments = [
        f"--model={checkpoint('smolvlm')}",
        "--dtype=float32",
        "--device=cpu",
        "--cache-bytes=2000000",
    ]
    arguments += ["--port=0", "--queue=8", "--max-body-mb=1", "--max-megapixels=1"]
    with subprocess.Popen(
        [sys.executable, "-m", "vabs_fast", "serve", *arguments], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            lines = []
            while not (line := process.stderr.readline()).startswith("Serving"):
                assert line, lines
                lines.append(line)
            yield line.split()[-1], psutil.Process(process.pid)
        finally:
            process.terminate()
        # Random weights fail the calibration.
        progress_or_error = r"[A-Z][a-z ]+( \d+/\d+)?\n|.*calibration.* failed.*\n"
        assert [line for line in lines if not re.fullmatch(progress_or_error, line)] == []
        assert [line for line in process.stderr if not re.match(r"(GET|POST) '\S+' returned 4", line)] == []


@pytest.fixture(scope="module")
def client(server_process):
    return create_client(server_process[0])


def test_chat_completion_matches_library_streamed_and_not(client, loaded, checkpoint):
    expected = loaded("smolvlm").ask(
        IMAGE, "What is it?", targets="van", mode="search", config=Config(max_new_tokens=9, depth=1)
    )
    request = {"model": "any", "messages": build_user_messages(IMAGE, "What is it?"), "max_tokens": 9}
    request["extra_body"] = {"vabs": {"targets": ["van"], "depth": 1, "mode": "search"}}
    completion = client.chat.completions.create(**request)
    assert (completion.choices[0].message.content, completion.choices[0].finish_reason) == (
        expected.answer,
        "length",
    )
    assert completion.vabs["boxes"] == {"van": list(expected.boxes["van"])}
    assert (completion.usage.completion_tokens, completion.usage.total_tokens) == (
        9,
        completion.vabs["stats"]["tokens"],
    )

    *chunks, last = client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    texts = [chunk.choices[0].delta.content or "" for chunk in chunks]
    assert "".join(texts) == expected.answer
    assert sum(map(bool, texts)) > 1
    assert (chunks[-1].vabs["boxes"], last.choices, last.usage.completion_tokens) == (
        completion.vabs["boxes"],
        [],
        9,
    )
    assert [model.id for model in client.models.list()] == ["vabs", str(checkpoint("smolvlm"))]


def test_multiple_images_match_library(server_process, loaded):
    images, question = [IMAGE, photo(120, 160, 1)], "Which? (A) red (B) white"
    expected = loaded("smolvlm").ask(images, question, targets="van", depth=1)
    reply = json.loads(
        send_request(
            server_process[0],
            {"messages": build_user_messages(images, question), "vabs": {"targets": ["van"], "depth": 1}},
        )[1]
    )
    assert reply["choices"][0]["message"]["content"] == expected.letter
    assert reply["vabs"]["found_in"] == expected.found_in
    assert reply["vabs"]["probabilities"] == pytest.approx(expected.probabilities, abs=1e-4)


def test_agent_returns_only_its_final_answer():
    request = {"model": "any", "messages": build_user_messages([IMAGE, IMAGE], "What?"), "max_tokens": 5}
    with run_server(Reasoner(ScriptedAgentBackend(crop(2), "a van"))) as url:
        create = create_client(url).chat.completions.create
        completion = create(**request, extra_body={"vabs": {"mode": "agent"}})
        chunks = list(create(**request, stream=True, extra_body={"vabs": {"mode": "agent", "trace": True}}))
    assert (completion.choices[0].message.content, completion.choices[0].finish_reason) == ("a van", "stop")
    assert (completion.vabs["found_in"], len(completion.vabs["turns"])) == ({"image 3": 1}, 2)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "a van"
    assert [len(turn["images"]) for turn in chunks[-1].vabs["turns"]] == [1, 0]


def test_concurrent_answers_match_sequential_without_leaks(server_process):
    """A body and its picture are about 1 MB and 3 MB, so that a few requests show a leak of either."""
    url, process = server_process

    def build_body(number):
        text = ("Which? (A) red (B) white (C) blue", "What is it?")[number % 2]
        search = {"targets": ["van", "dog"][: 1 + number % 3 // 2]}
        # Past depth 1, auto takes a second to generate boxes, which random weights never terminate.
        search |= {"mode": "auto", "depth": 1} if number < 4 else {"mode": "search", "depth": 2}
        picture = photo(120, 80, number).resize((1200, 800), Image.Resampling.NEAREST)
        return {
            "messages": build_user_messages(picture, text),
            "max_tokens": 8,
            "vabs": search,
            "user": "x" * 900_000,
        }

    def extract_answer(text):
        reply = json.loads(text)
        return reply["choices"], reply["vabs"]["boxes"]

    bodies = [build_body(number) for number in range(6)]
    sequential_answers = [extract_answer(send_request(url, body)[1]) for body in bodies]
    invalid_requests = [
        ("{", 400),
        ({"messages": build_user_messages(b"junk", "What?")}, 400),
        ("x" * (2 << 20), 413),
    ]

    def send_mixed_request(number):
        kind, body = number % 11, bodies[number % 6]
        if kind == 0:
            connection = start_request(url, body | {"stream": number % 2 == 0})
            time.sleep(number % 5 / 100)
            connection.close()
            return "disconnected"
        body, expected = invalid_requests[kind - 1] if kind <= len(invalid_requests) else (body, 200)
        while (reply := send_request(url, body))[0] == 429:
            time.sleep(0.5)
        assert reply[0] == expected
        assert expected != 200 or extract_answer(reply[1]) == sequential_answers[number % 6]
        return expected

    with ThreadPoolExecutor(16) as pool:
        outcomes = list(pool.map(send_mixed_request, range(44)))
        before = process.memory_info().rss
        outcomes += pool.map(send_mixed_request, range(44, 99))
    assert set(outcomes) == {200, 400, 413, "disconnected"}
    wait_until(lambda: get_metric(url, "vabs_admitted") == 0)
    assert process.memory_info().rss - before < 30e6
    assert send_request(url, path="/health")[0] == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"messages": build_user_messages("http://127.0.0.1:9/a.png", "What?")}, "fetches no address"),
        ({"messages": build_user_messages("file:///a.png", "What?")}, "fetches no address"),
        ({"messages": build_user_messages("data:image/png;base64,A", "What?")}, "base64"),
        ({"messages": build_user_messages(b"%PDF-1.7", "What?")}, "PDF"),
        (
            {"messages": build_user_messages(IMAGE.resize((1100, 1000), 0).convert("1"), "What?")},
            "1 megapixels",
        ),
        ({"messages": build_user_messages([Image.new("1", (800, 800))] * 2, "What?")}, "1 megapixels in all"),
        ({"messages": [{"role": "user", "content": " "}]}, "question"),
        ({"messages": [{"role": "system", "content": "Be brief."}]}, "no message from the user"),
        ({"messages": []}, "messages"),
        ({"vabs": {"beam_width": 9}}, "vabs.beam_width"),
        ({"vabs": {"depth": 13}}, "vabs.depth"),
        ({"vabs": {"mode": "fast"}}, "unknown mode"),
        ({"vabs": {"deep": 1}}, "vabs.deep"),
        ({"n": 2}, "n: "),
        ({"tools": [{}], "tool_choice": "required"}, "calls no tools"),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "calls no tools"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"vabs": {"boxes": {"van": [0, 0, 301, 9]}}}, "inside the 300x200 image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_returns_400_in_openai_format(server_process, change, cause, stream):
    status, text, _ = send_request(server_process[0], CHOICE_REQUEST | change | {"stream": stream})
    error = json.loads(text)["error"]
    assert (status, error["type"]) == (400, "invalid_request_error")
    assert cause in error["message"]


def test_chunked_body_is_size_limited(server_process):
    assert send_request(server_process[0], (b" " * 65536 for _ in range(20)))[0] == 413


def test_cross_origin_requests_are_rejected_without_api_key(server_process):
    url, _ = server_process
    assert send_request(url, CHOICE_REQUEST, content_type="text/plain")[0] == 415
    assert send_request(url, CHOICE_REQUEST, host="rebound.example:8000")[0] == 403
    assert json.loads(send_request(url, path="/v1/none")[1])["error"]["message"] == "Not Found"


def test_non_loopback_host_requires_api_key(monkeypatch, capsys):
    monkeypatch.delenv("VABS_API_KEY", raising=False)
    monkeypatch.setattr("socket.create_server", None)
    assert main(["serve", "--host=0.0.0.0"]) == 2
    assert "VABS_API_KEY" in capsys.readouterr().err


def create_scripted_reasoner(rate=lambda box, text: 0.0):
    return Reasoner(Scripted(rate, lambda box: [0.2, 0.8]))


def test_api_key_protects_all_routes_except_health_and_page():
    with run_server(create_scripted_reasoner(), api_key="sesame") as url:
        for body, path in [
            (CHOICE_REQUEST, CHAT_PATH),
            (None, "/v1/models"),
            (None, "/v1/models/vabs"),
            (None, "/metrics"),
        ]:
            headers = ["", "Bearer sesam", "Bearer s\xe9same", "Bearer sesame"]
            assert [send_request(url, body, path, authorization=key)[0] for key in headers] == [
                401,
                401,
                401,
                200,
            ]
        for path in ("/v1/responses", "/v1/find", "/page/preview", "/page/ask", "/page/find"):
            assert send_request(url, {}, path)[0] == 401
        assert send_request(url, path="/page/example")[0] == 401
        assert [send_request(url, path=path)[0] for path in ("/", "/health")] == [200, 200]


@pytest.mark.parametrize(
    ("text", "search", "reply"),
    [
        ("Which?\nA. red\nB. white\nAnswer the option letter directly.", {}, "B"),
        (
            "Question: Which?\nOptions:\nA. red\nB. white\nPlease select the correct answer from above. \n",
            {},
            "B",
        ),
        ("Which?", {"options": ["red", "white"]}, "white"),
    ],
)
def test_lettered_question_returns_only_the_letter(text, search, reply):
    with run_server(create_scripted_reasoner()) as url:
        completion = json.loads(
            send_request(
                url, {"messages": build_user_messages(IMAGE, text), "max_tokens": 32768, "vabs": search}
            )[1]
        )
    assert (completion["choices"][0]["message"]["content"], completion["vabs"]["question"]) == (
        reply,
        "Which?",
    )


def test_earlier_turns_are_in_prompt_and_stop_string_is_not_streamed():
    reasoner, prompts = create_scripted_reasoner(), []

    def generate(batch, sampling_params):
        prompts.append(batch[0].parts[-1])
        for end in range(len(text := "It is red. END of it")):
            sampling_params[0].on_text(text[:end].strip())
        return [Generation(text)]

    reasoner.backend.generate = generate
    turns = [{"role": "system", "content": "Be brief."}, *build_user_messages(IMAGE, "Is it a van?")]
    turns += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "What colour?"}]
    with run_server(reasoner, mode="direct") as url:
        chunks = create_client(url).chat.completions.create(
            model="vabs", messages=turns, stop="END", stream=True
        )
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "It is red."
    assert prompts == ["Be brief.\nUser: Is it a van?\nAssistant: Yes.\nWhat colour?"]


@pytest.mark.parametrize("stream", [False, True])
def test_overload_returns_429_and_disconnect_cancels_search(stream):
    release = threading.Event()
    reasoner = create_scripted_reasoner(lambda box, text: float(release.wait()))
    with run_server(reasoner, parallel=1, queue_size=1) as url:
        try:
            running = start_request(url, CHOICE_REQUEST | {"stream": stream})
            wait_until(lambda: get_metric(url, "vabs_running") == 1)
            waiting = start_request(url, CHOICE_REQUEST)
            wait_until(lambda: get_metric(url, "vabs_admitted") == 2)
            status, text, headers = send_request(url, CHOICE_REQUEST)
            assert (status, json.loads(text)["error"]["type"]) == (429, "rate_limit_error")
            assert int(headers["retry-after"]) > 0
            running.close()
            waiting.close()
            wait_until(lambda: get_metric(url, "vabs_admitted") == 1)
            time.sleep(0.1)
        finally:
            release.set()
        wait_until(lambda: get_metric(url, 'vabs_requests_total{status="499"}') == 2)
        assert (len(reasoner.backend.observed), reasoner.backend.answered) == (1, [])  # the overview only
        assert send_request(url, CHOICE_REQUEST)[0] == 200


def test_disconnect_cancels_constrained_generation(loaded, monkeypatch):
    reasoner, steps, release = loaded("smolvlm"), [], threading.Event()
    runner = reasoner.backend.engine.runner
    monkeypatch.setattr(
        runner, "run", lambda step, run=runner.run: steps.append(release.wait(30)) or run(step)
    )
    monkeypatch.setattr(
        Channel, "is_closed", property(lambda _: release.is_set(), lambda _, v: v and release.set()), False
    )
    response_format = {"type": "json_schema", "json_schema": {"schema": {"type": "string", "minLength": 900}}}
    with run_server(reasoner, mode="direct") as url:
        client = start_request(
            url, {"messages": build_user_messages(IMAGE, "Read it."), "response_format": response_format}
        )
        wait_until(lambda: runner.encoder._in_use)
        client.close()
        wait_until(lambda: get_metric(url, 'vabs_requests_total{status="499"}') == 1)
    assert len(steps) <= 1


def test_stalled_upload_times_out():
    with run_server(create_scripted_reasoner(), upload_timeout=0.2) as url:
        assert send_request(url, "{", content_length="99")[0] == 408


def test_stalled_uploads_do_not_block_other_requests():
    with run_server(create_scripted_reasoner(), parallel=1, queue_size=0) as url:
        stalled = [start_request(url, "{" * 9000, content_length="9999") for _ in range(20)]
        assert send_request(url, CHOICE_REQUEST)[0] == 200
        for connection in stalled:
            connection.close()


def test_buffered_bytes_are_limited_and_released():
    with run_server(create_scripted_reasoner(), max_body_bytes=1000) as url:
        stalled = [start_request(url, "{" * 999, content_length="1000") for _ in range(40)]
        wait_until(lambda: get_metric(url, 'vabs_requests_total{status="429"}') > 0)
        for connection in stalled:
            connection.close()
        wait_until(lambda: send_request(url, "{" * 1000)[0] == 400)


def test_request_burst_is_queued():
    release = threading.Event()
    with run_server(create_scripted_reasoner(lambda box, text: float(release.wait()))) as url:
        try:
            burst = [start_request(url, CHOICE_REQUEST) for _ in range(40)]
            wait_until(lambda: get_metric(url, "vabs_admitted") == 40)
        finally:
            release.set()
        assert {connection.getresponse().status for connection in burst} == {200}


def test_image_decoding_does_not_block_other_requests(monkeypatch, loaded):
    decoding, release, load = threading.Event(), threading.Event(), JpegImageFile.load

    def load_slowly(image):
        decoding.set()
        release.wait()
        return load(image)

    monkeypatch.setattr(JpegImageFile, "load", load_slowly)
    IMAGE.save(jpeg := io.BytesIO(), "JPEG")
    with run_server(loaded("smolvlm"), mode="direct") as url:
        try:
            slow = start_request(
                url,
                CHOICE_REQUEST
                | {"messages": build_user_messages(jpeg.getvalue(), "Which? (A) red (B) white")},
            )
            assert decoding.wait(30)
            assert send_request(url, CHOICE_REQUEST)[0] == 200
        finally:
            release.set()
        assert slow.getresponse().status == 200


def test_search_exceeding_drain_timeout_returns_503():
    release = threading.Event()
    reasoner = Reasoner(Scripted(None, lambda box: [0.2, 0.8 * release.wait()]))
    try:
        with run_server(reasoner, mode="direct", drain_seconds=0, parallel=2) as url:
            running, stream = (
                start_request(url, CHOICE_REQUEST),
                start_request(url, CHOICE_REQUEST | {"stream": True}).getresponse(),
            )
            wait_until(lambda: get_metric(url, "vabs_running") == 2)
            waiting, uploading = (
                start_request(url, CHOICE_REQUEST),
                start_request(url, "{", content_length="99"),
            )
            wait_until(lambda: get_metric(url, "vabs_admitted") == 3)
    finally:
        release.set()
    responses = [stream, *(connection.getresponse() for connection in (running, waiting, uploading))]
    assert [response.status for response in responses] == [200, 503, 503, 503]
    assert all(b"the server is shutting down" in response.read() for response in responses)


@pytest.mark.parametrize(("error", "message"), [(ModelError("NaN"), "NaN"), (KeyError("private"), "log")])
def test_search_error_is_reported_streamed_and_not(error, message):
    def raise_error(*_):
        raise error

    with run_server(create_scripted_reasoner(raise_error)) as url:
        create = create_client(url).chat.completions.create
        for stream, error_type in [(False, openai.InternalServerError), (True, openai.APIError)]:
            with pytest.raises(error_type, match=message):
                list(
                    create(
                        model="vabs",
                        messages=CHOICE_REQUEST["messages"],
                        stream=stream,
                        extra_body={"vabs": CHOICE_REQUEST["vabs"]},
                    )
                )
