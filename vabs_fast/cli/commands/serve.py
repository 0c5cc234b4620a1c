"""`vabs serve`."""

import sys
import threading
from dataclasses import replace
from typing import Annotated, cast

from typer import Option

from vabs_fast.cli.options import Effort, LatencyBudget, ModelOptions, SearchOptions
from vabs_fast.errors import require_extra


def serve(
    *,
    port: Annotated[int, Option(min=0, max=65535, help="0 selects a free port.")] = 8000,
    host: Annotated[str, Option(help="A non-loopback address needs VABS_API_KEY.")] = "127.0.0.1",
    parallel: Annotated[
        int,
        Option(min=1, max=256, help="Concurrent searches. The plain model runs 4 times as many requests."),
    ] = 4,
    queue: Annotated[int, Option(min=0, help="Requests that may wait; more get 429.")] = 256,
    max_body_mb: Annotated[int, Option(min=1, help="The maximum size of a request.")] = 64,
    max_megapixels: Annotated[
        int, Option(min=1, max=400, help="The limit on a request's images, in total.")
    ] = 100,
    drain_seconds: Annotated[
        int, Option(min=0, help="How long requests may continue after SIGTERM; the rest get 503.")
    ] = 25,
    mode: Annotated[
        str, Option(help="auto, search, direct, agent, or passthrough to serve only the plain model.")
    ] = "auto",
    effort: Effort = "medium",
    latency_budget: LatencyBudget = None,
    model: ModelOptions,
    search: SearchOptions,
) -> None:
    """Answer OpenAI-style requests, and serve a page that shows each answer's evidence."""
    for module in ("fastapi", "uvicorn", "prometheus_client"):
        require_extra(module, "serve", "the server")

    from tqdm import tqdm

    from vabs_fast.backends.base import NamedBackend
    from vabs_fast.cli import terminal
    from vabs_fast.request import MODES, Request, check_mode
    from vabs_fast.server.access import create_listener, read_api_key
    from vabs_fast.server.app import create_server
    from vabs_fast.server.handler import PASSTHROUGH_MODE, ServerSettings

    check_mode(mode, (*MODES, PASSTHROUGH_MODE))
    config, search_mode = search.config(), "direct" if mode == PASSTHROUGH_MODE else mode
    Request.parse("?", mode=search_mode, config=config, effort=effort, latency_budget=latency_budget)
    settings = ServerSettings(
        mode=mode,
        config=config,
        effort=effort,
        latency_budget=latency_budget,
        api_key=read_api_key(host),
        parallel=parallel,
        queue_size=queue,
        max_body_bytes=max_body_mb << 20,
        max_pixels=max_megapixels * 10**6,
        drain_seconds=drain_seconds,
    )
    # tqdm's default lock is a semaphore, which Python reports as leaked when SIGTERM ends the process.
    tqdm.set_lock(threading.RLock())
    with create_listener(host, port) as listener:
        with terminal.show_progress() as report:
            reasoner = model.load()
            if mode != PASSTHROUGH_MODE:
                reasoner.prepare(mode, settings.config, report)
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        print(f"Serving {reasoner.backend.describe()} at {address}", file=sys.stderr, flush=True)
        settings = replace(settings, checkpoint_name=cast(NamedBackend, reasoner.backend).name)
        create_server(reasoner, settings).run([listener])
