"""Renders the trace page and the live page. Each is one self-contained HTML file."""

import base64
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader
from markupsafe import Markup

from vabs_fast.media import MediaSource, read_media
from vabs_fast.parsing.question import validate_texts
from vabs_fast.result import Result, Solution
from vabs_fast.web.contents import build_trace_contents

_ASSET_DIRECTORY = Path(__file__).parent
_SHARED_SCRIPTS = ("elements", "pictures", "viewport", "viewer", "steps", "answer")


def render_trace_page(result: Result | Solution, image: MediaSource, filenames: Sequence[str] | None) -> str:
    names = _list_filenames(image) if filenames is None else validate_texts("a filename", filenames)
    # The directory is omitted, because a trace is made to be shared.
    basenames = [os.path.basename(name) for name in names]
    return _render_trace(build_trace_contents(result, read_media(image), basenames))


def render_live_page(mode: str, needs_key: bool, max_body_bytes: int, max_files: int) -> str:
    """The page is given the server's limits, so that it can reject a file before uploading it."""
    return _render_page(
        "live",
        ["client", "history", "files", "cards", "live"],
        "'self'",
        mode=mode,
        needs_key=needs_key,
        limits={"body": max_body_bytes, "files": max_files},
        trace_template=_render_trace(None),
    )


def _list_filenames(image: MediaSource) -> list[str]:
    """Return the paths in `image`. Bytes and decoded images have no filename."""
    sources = image if isinstance(image, list | tuple) else [image]
    return [os.fsdecode(source) for source in sources if isinstance(source, str | os.PathLike)]


def _render_trace(contents: dict[str, Any] | None) -> str:
    return _render_page("trace", ["trace"], "'none'", contents=contents)


def _render_page(name: str, scripts: list[str], connect_source: str, **values: Any) -> str:
    sources = ((_ASSET_DIRECTORY / f"{stem}.js").read_text("utf-8") for stem in (*_SHARED_SCRIPTS, *scripts))
    script = '"use strict";\n' + "\n".join(sources)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # With this policy, even markup injected by a user's text could not run a script or fetch a URL.
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        f"img-src data:; connect-src {connect_source}; base-uri 'none'; form-action 'none'"
    )
    environment = Environment(loader=FileSystemLoader(_ASSET_DIRECTORY), autoescape=True)
    environment.policies[
        "json.dumps_kwargs"
    ] = {}  # The default sorts keys, which reorders a schema's fields.
    return environment.get_template(f"{name}.html").render(policy=policy, script=Markup(script), **values)
