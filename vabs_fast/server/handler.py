"""The base of every queued route: the server's state, a request's handler, and its channel to the client."""

import asyncio
import logging
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from vabs_fast.config import Config
from vabs_fast.errors import InputError, VabsError
from vabs_fast.reasoner import Reasoner
from vabs_fast.server.metrics import Metrics
from vabs_fast.server.uploads import ImageCache
from vabs_fast.utils.cancellation import register_interrupt_check

log = logging.getLogger(__name__)

type Json = dict[str, Any]
type PoolName = Literal["search", "passthrough", "preview"]

PASSTHROUGH_MODE = "passthrough"


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """docs/guides/server.md explains the limits."""

    checkpoint_name: str = "plain"  # the plain model's name in requests
    mode: str = "auto"
    config: Config = field(default_factory=Config)
    effort: str = "medium"
    latency_budget: float | None = None  # for each request that runs in `auto`
    api_key: str = field(default="", repr=False)
    parallel: int = 4
    queue_size: int = 256
    max_body_bytes: int = 64 << 20
    max_pixels: int = 100_000_000
    upload_timeout: float = 60
    drain_seconds: int = 25  # Kubernetes sends SIGKILL 30 s after SIGTERM.


class ServerState(NamedTuple):
    reasoner: Reasoner
    settings: ServerSettings
    metrics: Metrics
    image_cache: ImageCache


class Outcome(NamedTuple):
    """The end of a request. A successful stream has no `body`, and a failure has only `error_message`."""

    status: int
    body: Json | None = None
    error_message: str = ""


class ClientDisconnectedError(Exception):
    """Unwinds a handler whose client has disconnected."""


class Channel:
    """Passes a stream's events, and then the outcome, from a worker thread to the event loop."""

    def __init__(self) -> None:
        self.events: asyncio.Queue[Json | Outcome] = asyncio.Queue()
        self.is_closed = False
        self._loop = asyncio.get_running_loop()

    def check_open(self) -> None:
        if self.is_closed:
            raise ClientDisconnectedError

    def send(self, *events: Json | Outcome) -> None:
        self.check_open()
        for event in events:
            self._loop.call_soon_threadsafe(self.events.put_nowait, event)


class Handler(ABC):
    """Handles one request. Its body is validated on construction, so an invalid one is never queued."""

    pool_name: ClassVar[PoolName] = "search"

    @abstractmethod
    def run(self, channel: Channel) -> Json | None:
        """Return the response body, or send a stream's events to `channel` and return None."""

    def format_error_event(self, status: int, message: str) -> Json:
        """Return the last event of a stream that fails after its headers were sent."""
        return build_error_body(status, message)


def run_handler(handler: Handler, channel: Channel) -> None:
    """Run `handler` on this worker thread, and send its response or its error as the outcome."""
    try:
        with register_interrupt_check(channel.check_open):
            outcome = Outcome(200, handler.run(channel))
    except ClientDisconnectedError:
        return
    except VabsError as error:
        outcome = Outcome(400 if isinstance(error, InputError) else 500, error_message=str(error))
    except Exception:
        log.exception("Unexpected error in a request")
        outcome = Outcome(500, error_message="internal error; see the server's log")
    channel.send(outcome)


def parse_body[Body: BaseModel](body_type: type[Body], body: bytes | bytearray) -> Body:
    """Of several validation errors, report the deepest: the others are the failed branches of a union."""
    try:
        return body_type.model_validate_json(body)
    except ValidationError as error:
        deepest = max(error.errors(include_input=False), key=lambda details: len(details["loc"]))
        field_path = ".".join(str(part) for part in deepest["loc"] if "[" not in str(part))
        raise InputError(f"{field_path[:100] or 'the body'}: {deepest['msg']}") from None


def build_error_body(status: int, message: str) -> Json:
    error_types = {401: "authentication_error", 429: "rate_limit_error"}
    error_type = error_types.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return {"error": {"message": message, "type": error_type, "param": None, "code": None}}
