"""Requests to one endpoint, and the translation of their errors."""

import re
import threading
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import openai

from vabs_fast.backends.base import TokenLogprob
from vabs_fast.backends.openai.connection import create_connection
from vabs_fast.backends.openai.dialect import Dialect, Fields
from vabs_fast.backends.openai.logprobs import TokenLogprobs
from vabs_fast.errors import InputError, ModelError

type Messages = list[dict[str, Any]]

# OpenAI returns 403 if `logprobs` is requested from a model that does not expose them.
_REJECTION_ERRORS = (openai.BadRequestError, openai.UnprocessableEntityError, openai.PermissionDeniedError)


class Chunk(NamedTuple):
    text: str
    usage: Any  # None until the server sends it
    finish_reason: str | None
    logprobs: list[TokenLogprob]  # of the tokens in `text`, if requested and returned


def _convert_logprob(entry: Any) -> TokenLogprob:
    data = entry.token.encode(errors="replace") if entry.bytes is None else bytes(entry.bytes)
    top_logprobs = map(_convert_logprob, getattr(entry, "top_logprobs", None) or ())
    return TokenLogprob(entry.token, float(entry.logprob), data, tuple(top_logprobs))


class Endpoint:
    def __init__(
        self, url: str, model: str | None, concurrency: int, timeout: float, extra_body: Mapping[str, Any]
    ) -> None:
        self._client, self.url, self._key = create_connection(url, timeout)
        self._semaphore = threading.BoundedSemaphore(concurrency)
        self.dialect = Dialect(extra_body)
        deployment = re.search(r"/deployments/([^/]+)$", self.url)  # Azure's URL contains the model
        self.model = model or (deployment[1] if deployment else self._fetch_model_name())

    def _fetch_model_name(self) -> str:
        with self._translate_errors():
            models = self._client.models.list().data
            names = [model.id for model in models]
        if len(names) == 2 and all(getattr(model, "owned_by", None) == "vabs_fast" for model in models):
            return names[1]  # `vabs serve` lists its searching model, and then the plain one.
        if len(names) != 1:
            raise InputError(f"{self.url} serves {len(names)} models: set model to one, such as {names[:3]}")
        return names[0]

    def fetch_top_logprobs(self, messages: Messages) -> tuple[TokenLogprobs, int]:
        """Return the first token's `top_logprobs`, and the prompt's token count."""
        with self._semaphore, self._translate_errors():
            # Some servers scale log-probabilities by the temperature.
            response = self._create_completion(messages, 1, {"temperature": 1, "logprobs": True}, {})
            logprobs = response.choices[0].logprobs
            positions = logprobs.content if logprobs and logprobs.content else []
            self.dialect.detect_ignored_limit(
                len(positions) or (response.usage and response.usage.completion_tokens) or 0
            )
            top_logprobs = [
                (entry.token, float(entry.logprob))
                for position in positions[:1]
                for entry in position.top_logprobs or ()
            ]
            return top_logprobs, (response.usage.prompt_tokens or 0) if response.usage else 0

    def stream_reply(
        self, messages: Messages, max_tokens: int, fields: Fields, required: Fields
    ) -> Generator[Chunk]:
        """Yield the reply's chunks. Decoding is greedy unless a temperature is set.

        An entry of `fields` that the server rejects is omitted. One of `required` raises `InputError`.
        """
        requested = {"temperature": 0, "stream_options": {"include_usage": True}, **fields}
        requested = {name: value for name, value in requested.items() if name not in required}
        with (
            self._semaphore,
            self._translate_errors(),
            self._create_completion(messages, max_tokens, requested, required, stream=True) as chunks,
        ):
            finish_reason = None
            for chunk in chunks:
                # Azure's content filter sends chunks with no choice, and choices with no delta.
                choice = chunk.choices[0] if chunk.choices else None
                finish_reason = (choice and choice.finish_reason) or finish_reason
                text = (choice and choice.delta and choice.delta.content) or ""
                positions = (choice and choice.logprobs and choice.logprobs.content) or ()
                yield Chunk(text, chunk.usage, finish_reason, list(map(_convert_logprob, positions)))
            if not finish_reason:
                raise ModelError(f"{self.url} closed the stream without a finish_reason")

    def _create_completion(
        self, messages: Any, max_tokens: int, requested: Fields, required: Fields, stream: bool = False
    ) -> Any:
        dialect = self.dialect.copy()
        while True:
            try:
                response = self._client.chat.completions.create(
                    model=self.model,
                    messages=messages,
                    stream=stream,
                    extra_body=dialect.build_fields(max_tokens, requested) | required,
                )
            except _REJECTION_ERRORS as error:
                if dialect.apply_fallback(error.message, max_tokens, requested):
                    continue
                if rejected := [name for name in required if name in error.message]:
                    raise InputError(f"{self.url} rejected {', '.join(rejected)}") from None
                raise
            else:
                self.dialect.merge_accepted(dialect)
                return response

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Raise `InputError` or `ModelError`, unchained: the client's errors contain the API key."""
        error_type: type[Exception] = ModelError
        try:
            yield
            return
        except (InputError, ModelError):
            raise
        except openai.APIStatusError as error:
            detail = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
            cause = f"returned {error.status_code}: {detail}"
            error_type = InputError if error.status_code in (401, 403, 404) else ModelError
            if error.status_code in (401, 403) and not self._key:
                cause = "requires an API key: set OPENAI_API_KEY, and set OPENAI_BASE_URL to this URL"
        except openai.APITimeoutError:
            cause = "timed out"
        except openai.APIConnectionError:
            cause = "cannot be reached"
        except Exception as error:  # The client does not validate a response with status 200.
            cause = f"returned an invalid response ({type(error).__name__}: {error})"
        cause = " ".join((cause.replace(self._key, "[key]") if self._key else cause).split())
        raise error_type(f"{self.url} {cause[:300]}") from None
