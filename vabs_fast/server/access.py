"""The listening socket, and access control."""

import ipaddress
import os
import secrets
import socket

from fastapi import HTTPException, Request

from vabs_fast.errors import InputError

API_KEY_VARIABLE = "VABS_API_KEY"


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def read_api_key(host: str) -> str:
    """Return the key from the environment. It may be empty only if `host` is a loopback address."""
    api_key = os.environ.get(API_KEY_VARIABLE, "").strip()
    if not api_key and not is_loopback(host):
        raise InputError(f"listening on {host!r} needs an API key: set {API_KEY_VARIABLE}")
    return api_key


def create_listener(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise InputError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Nagle's algorithm delays a body 40 ms.
    return listener


def check_access(request: Request, api_key: str) -> None:
    if api_key:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        is_valid = secrets.compare_digest(token.encode("latin-1"), api_key.encode())
        if scheme.lower() != "bearer" or not is_valid:
            raise HTTPException(401, "the API key is missing or wrong", {"WWW-Authenticate": "Bearer"})
    # By DNS rebinding, a web page could otherwise reach this server as its own origin.
    elif not is_loopback(request.headers.get("host", "").rsplit(":", 1)[0].strip("[]")):
        raise HTTPException(403, f"call this server as localhost, or start it with {API_KEY_VARIABLE} set")
