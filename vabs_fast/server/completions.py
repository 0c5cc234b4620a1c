"""The base of the handlers of the chat and responses routes, which streams each choice's text."""

import threading
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence

from vabs_fast.backends.base import Generation, Prompt, SamplingParams
from vabs_fast.ops.dispatch import release_cpu_threads
from vabs_fast.server.formatters import Completion, Formatter, Logprobs
from vabs_fast.server.handler import Channel, Handler, Json, ServerState
from vabs_fast.server.protocol import CompletionBody


class CompletionHandler(Handler):
    """It does not keep `body`, whose data URLs would double the memory of a queued request."""

    def __init__(self, state: ServerState, body: CompletionBody, formatter: Formatter) -> None:
        self._state, self._formatter = state, formatter
        self._is_streaming, self._stop = bool(body.stream), body.stop_strings
        self._token_limit, self._schema = body.token_limit, body.get_schema()
        self._messages = body.decode_messages()
        self._sent_lengths: dict[int, tuple[int, int]] = defaultdict(lambda: (0, 0))  # of text and logprobs
        self._start_events: list[Json] = []
        self._lock = threading.Lock()  # An endpoint reports each choice from its own thread.

    @abstractmethod
    def _create_completion(self) -> Completion: ...

    def run(self, channel: Channel) -> Json | None:
        self._channel = channel
        completion = self._create_completion()
        if not self._is_streaming:
            return self._formatter.format_response(completion)
        for index, choice in enumerate(completion.choices):
            self._stream_choice(index, choice.text, choice.logprobs)
        self._send_events(*self._formatter.format_end(completion))
        return None

    def format_error_event(self, status: int, message: str) -> Json:
        return self._formatter.format_error(status, message)

    def _generate_replies(
        self, prompt: Prompt, sampling_params: Sequence[SamplingParams]
    ) -> list[Generation]:
        try:
            return self._state.reasoner.backend.generate([prompt] * len(sampling_params), sampling_params)
        finally:
            release_cpu_threads()

    def _prepare_stream(self, vabs: Json | None = None) -> None:
        """The start is sent with the first other event, so that an earlier error has its own HTTP status."""
        self._start_events = self._formatter.format_start(vabs)

    def _withhold_suffix(self, text: str) -> str:
        """Remove the last characters of a partial reply, which may be the start of a stop string."""
        return text[: max(0, len(text) + 1 - max(map(len, self._stop), default=1))]

    def _stream_choice(self, index: int, text: str, logprobs: Logprobs = None) -> None:
        """Send the part of a choice's `text` and `logprobs` that has not been sent yet."""
        with self._lock:
            text_length, logprob_count = self._sent_lengths[index]
            new_text, new_logprobs = text[text_length:], logprobs and logprobs[logprob_count:]
            self._sent_lengths[index] = text_length + len(new_text), len(logprobs or ())
            if new_text or new_logprobs:
                self._send_events(self._formatter.format_delta(index, new_text, new_logprobs))

    def _send_events(self, *events: Json) -> None:
        if self._is_streaming:
            self._channel.send(*self._start_events, *events)
            self._start_events = []
