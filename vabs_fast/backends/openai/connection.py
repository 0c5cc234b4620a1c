"""An endpoint's client, which sends an API key only to the origin that the key is configured for."""

import os
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

import openai

from vabs_fast.errors import InputError

_OPENAI_BASE_URL = "https://api.openai.com/v1"
# The client turns environment variables into credential headers. Any other origin receives only these.
_ALLOWED_HEADERS = (
    "host",
    "accept",
    "accept-encoding",
    "connection",
    "content-length",
    "content-type",
    "user-agent",
)
_MAX_RETRIES = 4


class Connection(NamedTuple):
    client: openai.OpenAI
    url: str
    key: str


def create_connection(base_url: str, timeout: float) -> Connection:
    url, query = _parse_base_url(base_url)
    azure_key = _get_api_key(url, "AZURE_OPENAI_API_KEY", os.environ.get("AZURE_OPENAI_ENDPOINT", ""))
    key_url = os.environ.get("OPENAI_BASE_URL") or _OPENAI_BASE_URL
    key = azure_key or _get_api_key(url, "OPENAI_API_KEY", key_url)
    # Azure expects the key in `api-key`, and parses a bearer token as an Entra ID token.
    azure_headers = {"api-key": key} if key and (azure_key or query) else {}
    is_trusted = _parse_origin(url) == _parse_origin(key_url) and not azure_headers
    http_client = openai.DefaultHttpxClient(
        follow_redirects=False,
        trust_env=urlsplit(url).hostname not in ("localhost", "127.0.0.1", "::1"),  # bypass any proxy
        event_hooks={"request": [] if is_trusted else [partial(_replace_credentials, azure_headers)]},
    )
    client = openai.OpenAI(
        base_url=url,
        api_key=key or "none",
        default_query=query,
        timeout=timeout,
        max_retries=_MAX_RETRIES,
        http_client=http_client,
    )
    return Connection(client, url, key)


def _parse_base_url(base_url: str) -> tuple[str, dict[str, str]]:
    """Return the URL and its query. Reject any parameter but api-version, as it may contain a secret."""
    url, _, query = base_url.partition("?")
    fields, origin = dict(parse_qsl(query, keep_blank_values=True)), _parse_origin(url)
    if origin is None or "@" in base_url or "#" in base_url or fields.keys() - {"api-version"}:
        raise InputError(
            "base_url must have the form http://host:8000/v1, with no password and no query but api-version"
        )
    # Azure's portal shows the full request URL.
    url = url.rstrip("/").removesuffix("/chat/completions")
    return (url if urlsplit(url).path else f"{url}/v1"), fields


def _parse_origin(url: str) -> tuple[str, str, int] | None:
    """Return the scheme, host and port, or None if `url` is not an HTTP URL."""
    try:
        parts = urlsplit(url)
        port = parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        return None
    return (
        (parts.scheme, parts.hostname, port) if parts.hostname and parts.scheme in ("http", "https") else None
    )


def _get_api_key(url: str, variable: str, key_url: str) -> str:
    key = os.environ.get(variable, "").strip() if _parse_origin(url) == _parse_origin(key_url) else ""
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{variable} contains a character that is not printable ASCII")
    return key


def _replace_credentials(headers: dict[str, str], request: Any) -> None:
    for name in [name for name in request.headers if name.lower() not in _ALLOWED_HEADERS]:
        del request.headers[name]
    request.headers.update(headers)
