"""The routes."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from vabs_fast.reasoner import Reasoner
from vabs_fast.server.access import check_access
from vabs_fast.server.admission import AdmissionController, HandlerFactory, QueuedRoute, handle_http_error
from vabs_fast.server.find import FindHandler
from vabs_fast.server.handler import PASSTHROUGH_MODE, Json, ServerSettings, ServerState
from vabs_fast.server.metrics import Metrics
from vabs_fast.server.page import PageAskHandler, PageFindHandler, PreviewHandler, get_example
from vabs_fast.server.routing import (
    create_chat_handler,
    create_responses_handler,
    list_model_names,
    resolve_model_name,
)
from vabs_fast.server.uploads import MAX_FILES, ImageCache
from vabs_fast.web.pages import render_live_page

_QUEUED_ROUTES: dict[str, HandlerFactory] = {
    "/v1/chat/completions": create_chat_handler,
    "/v1/responses": create_responses_handler,
    "/v1/find": FindHandler,
    "/page/preview": PreviewHandler,
    "/page/ask": PageAskHandler,
    "/page/find": PageFindHandler,
}


def create_server(reasoner: Reasoner, settings: ServerSettings) -> uvicorn.Server:
    app = _create_app(ServerState(reasoner, settings, Metrics(), ImageCache(settings.max_pixels)))
    return uvicorn.Server(
        uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=settings.drain_seconds)
    )


def _create_app(state: ServerState) -> FastAPI:
    settings, controller = state.settings, AdmissionController(state)
    page_mode = "direct" if settings.mode == PASSTHROUGH_MODE else settings.mode
    html = render_live_page(page_mode, bool(settings.api_key), settings.max_body_bytes, MAX_FILES)
    model_fields = {"object": "model", "created": int(time.time()), "owned_by": "vabs_fast"}
    model_fields["description"] = state.reasoner.backend.describe()

    @asynccontextmanager
    async def manage_lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        controller.close()

    async def authorize_request(request: Request) -> None:
        check_access(request, settings.api_key)

    app = FastAPI(
        openapi_url=None, lifespan=manage_lifespan, exception_handlers={HTTPException: handle_http_error}
    )
    protected = APIRouter(dependencies=[Depends(authorize_request)])

    @app.get("/")
    async def get_page() -> Response:
        return HTMLResponse(html, headers={"X-Frame-Options": "DENY"})

    @app.get("/health")
    async def get_health() -> Json:
        return {"status": "ok"}

    @protected.get("/metrics")
    async def get_metrics() -> Response:
        return Response(generate_latest(state.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @protected.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [{"id": name, **model_fields} for name in list_model_names(state)]}

    @protected.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Json:
        """A request may name any model, so every name is found."""
        return {"id": resolve_model_name(state, name), **model_fields}

    protected.get("/page/example")(get_example)
    app.include_router(protected)
    for path, create_handler in _QUEUED_ROUTES.items():
        app.router.add_route(path, QueuedRoute(controller, create_handler), ["POST"])  # type: ignore[arg-type]
    return app
