"""Admission control: reads a request's body, queues its handler for a thread, and relays the response."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from fastapi.sse import EventSourceResponse, format_sse_event
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from vabs_fast.errors import InputError
from vabs_fast.server.access import check_access
from vabs_fast.server.handler import (
    Channel,
    ClientDisconnectedError,
    Handler,
    Json,
    Outcome,
    PoolName,
    ServerState,
    build_error_body,
    run_handler,
)

log = logging.getLogger(__name__)

type HandlerFactory = Callable[[ServerState, bytearray], Handler]

_DISCONNECTED = Outcome(499)  # nginx's status for a client that closed the connection
_SHUTTING_DOWN = Outcome(503, error_message="the server is shutting down; retry after it restarts")
_MAX_BUFFERED_BODIES = 32  # The limit on all requests' bytes together, as a multiple of `max_body_bytes`.
# Without the second header, nginx buffers a stream until it ends.
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


async def handle_http_error(request: Request, error: HTTPException) -> Response:
    _log_error(request, error.status_code, error.detail)
    return JSONResponse(build_error_body(error.status_code, error.detail), error.status_code, error.headers)


def _log_error(request: Request, status: int, message: str) -> None:
    """The path and the message may contain a client's text, so `%r` escapes their control characters."""
    log.warning("%s %.100r returned %d: %.500r", request.method, request.scope["path"], status, message)


class AdmissionController:
    """An upload counts only the bytes that have arrived, so a stalled one blocks no other request."""

    def __init__(self, state: ServerState) -> None:
        self._state, self._settings = state, state.settings
        self._admitted_count = self._buffered_bytes = 0
        parallel = self._settings.parallel
        # A search fills a batch by itself, and a request to the plain model is one sequence.
        sizes: dict[PoolName, int] = {"search": parallel, "passthrough": 4 * parallel, "preview": parallel}
        self._pools = {name: ThreadPoolExecutor(size, f"vabs-{name}") for name, size in sizes.items()}
        state.metrics.admitted.set_function(lambda: self._admitted_count)

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)

    async def serve_request(self, create_handler: HandlerFactory, request: Request, send: Send) -> None:
        try:
            check_access(request, self._settings.api_key)
            async with self._receive_request(create_handler, request) as handler:
                status = await self._dispatch_handler(handler, request, send)
        except ClientDisconnect:
            status = _DISCONNECTED.status
        except HTTPException as error:
            status, response = error.status_code, await handle_http_error(request, error)
            await response(request.scope, request.receive, send)
        self._state.metrics.requests.labels(status).inc()

    def _check_capacity(self) -> None:
        settings = self._settings
        is_queue_full = self._admitted_count >= settings.parallel + settings.queue_size
        if is_queue_full or self._buffered_bytes > _MAX_BUFFERED_BODIES * settings.max_body_bytes:
            raise HTTPException(429, "the server is busy; try again shortly", {"Retry-After": "5"})

    def _check_body_size(self, byte_count: int) -> None:
        if byte_count > (limit := self._settings.max_body_bytes):
            advice = "send smaller files, or start the server with a larger --max-body-mb"
            raise HTTPException(413, f"the request body exceeds {limit / 2**20:g} MB: {advice}")

    @asynccontextmanager
    async def _receive_request(
        self, create_handler: HandlerFactory, request: Request
    ) -> AsyncIterator[Handler]:
        """Yield the request's handler. Its body counts as buffered until the block exits."""
        # A web page can send the other common content types without a CORS preflight.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise HTTPException(415, "send the body as application/json")
        self._check_body_size(int(request.headers.get("content-length", 0)))
        self._check_capacity()
        body, byte_count, timeout = bytearray(), 0, self._settings.upload_timeout
        try:
            try:
                async with asyncio.timeout(timeout):
                    async for chunk in request.stream():
                        body += chunk
                        byte_count += len(chunk)
                        self._buffered_bytes += len(chunk)
                        self._check_body_size(byte_count)
                        self._check_capacity()
                handler = await asyncio.to_thread(create_handler, self._state, body)
            except TimeoutError:
                raise HTTPException(408, f"the upload exceeded the timeout of {timeout:g} s") from None
            except InputError as error:
                raise HTTPException(400, str(error)) from None
            except asyncio.CancelledError:
                raise HTTPException(_SHUTTING_DOWN.status, _SHUTTING_DOWN.error_message) from None
            del body
            yield handler
        finally:
            self._buffered_bytes -= byte_count

    async def _dispatch_handler(self, handler: Handler, request: Request, send: Send) -> int:
        """Return the status. The request stays admitted until its thread stops, even after a disconnect."""
        self._check_capacity()
        channel = Channel()

        async def wait_for_disconnect() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            channel.is_closed = True
            channel.events.put_nowait(_DISCONNECTED)

        tracked = self._state.metrics.running.track_inprogress()(run_handler)
        task = run_handler if handler.pool_name == "preview" else tracked
        future = self._pools[handler.pool_name].submit(task, handler, channel)
        disconnect_task = asyncio.create_task(wait_for_disconnect())
        self._admitted_count += 1
        try:
            return await _relay_response(handler, channel, request, send)
        finally:
            channel.is_closed = True
            disconnect_task.cancel()
            if not future.cancel():
                with suppress(ClientDisconnectedError, asyncio.CancelledError):
                    await asyncio.wrap_future(future)
            self._admitted_count -= 1


class QueuedRoute:
    """A plain ASGI app, so that one scope spans a request from its first byte until its thread stops."""

    def __init__(self, controller: AdmissionController, create_handler: HandlerFactory) -> None:
        self._controller, self._create_handler = controller, create_handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._controller.serve_request(self._create_handler, Request(scope, receive), send)


async def _receive_event(channel: Channel) -> Json | Outcome:
    try:
        return await channel.events.get()
    except asyncio.CancelledError:  # Uvicorn cancels the requests that exceed `drain_seconds`.
        return _SHUTTING_DOWN


async def _relay_response(handler: Handler, channel: Channel, request: Request, send: Send) -> int:
    """Return the status. Headers are sent with the first event, so an earlier failure has its own status."""
    event = await _receive_event(channel)
    if isinstance(event, Outcome):
        if event.error_message:
            raise HTTPException(event.status, event.error_message)
        if event is not _DISCONNECTED:
            await JSONResponse(event.body)(request.scope, request.receive, send)
        return event.status

    async def stream_events() -> AsyncIterator[bytes]:
        nonlocal event
        while not isinstance(event, Outcome):
            yield _encode_event(event)
            event = await _receive_event(channel)
        if event.error_message:
            _log_error(request, event.status, event.error_message)
            yield _encode_event(handler.format_error_event(event.status, event.error_message))
        yield format_sse_event(data_str="[DONE]")

    # Calling the response as an ASGI app would add a second listener for the disconnect.
    await EventSourceResponse(stream_events(), headers=_STREAM_HEADERS).stream_response(send)
    assert isinstance(event, Outcome)
    return event.status


def _encode_event(event: Json) -> bytes:
    return format_sse_event(data_str=json.dumps(event), event=event.get("type"))
