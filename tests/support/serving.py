"""A real server on a free loopback port."""

import base64
import http.client
import io
import json
import threading
from contextlib import contextmanager
from unittest import mock
from urllib.parse import urlsplit

import openai

from vabs_fast.server.access import create_listener
from vabs_fast.server.app import create_server
from vabs_fast.server.handler import ServerSettings


@contextmanager
def run_server(reasoner, **settings):
    name = getattr(reasoner.backend, "name", "scripted")
    # uvicorn's logging setup closes every handler, and absl's handler then closes pytest's capture file.
    with mock.patch("logging.shutdown"):
        server = create_server(reasoner, ServerSettings(checkpoint_name=name, **settings))
    with create_listener("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def create_client(url):
    return openai.OpenAI(base_url=url + "/v1", api_key="unused", max_retries=0)


def encode_data_url(image):
    if not isinstance(image, str | bytes):
        image.save(file := io.BytesIO(), "PNG")
        image = file.getvalue()
    return image if isinstance(image, str) else "data:image/png;base64," + base64.b64encode(image).decode()


def build_user_messages(image, text):
    urls = map(encode_data_url, image if isinstance(image, list) else [image])
    content = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*content, {"type": "text", "text": text}]}]


CHAT_PATH = "/v1/chat/completions"


def start_request(url, body=None, path=CHAT_PATH, **headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    data = json.dumps(body) if isinstance(body, dict) else body
    headers = {"content-type": "application/json"} | {k.replace("_", "-"): v for k, v in headers.items()}
    connection.request("GET" if body is None else "POST", path, data, headers)
    return connection


def send_request(*arguments, **keywords):
    response = start_request(*arguments, **keywords).getresponse()
    return response.status, response.read().decode(), response.headers
