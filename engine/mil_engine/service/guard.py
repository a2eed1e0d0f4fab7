"""Who may talk to the service."""

import ipaddress
import secrets
from base64 import b64decode
from contextlib import suppress
from urllib.parse import urlsplit

from fastapi import HTTPException, Request

MAX_BODY_BYTES = 10_000
PROXY_HEADERS = ("forwarded", "x-forwarded-", "x-real-ip", "via")


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _offered_token(request: Request) -> bytes:
    """From `Bearer`, or from the password of `Basic`, which is what a browser can be asked for."""
    scheme, _, value = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return b64decode(value).partition(b":")[2]
    return value.encode() if scheme.lower() == "bearer" else b""


def refusal(request: Request, token: str | None, hosts: frozenset[str]) -> HTTPException | None:
    """Why a request may not pass."""
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    try:
        name, origin_host = urlsplit(f"//{host}").hostname or "", urlsplit(origin or f"//{host}").netloc
    except ValueError:
        return HTTPException(400, "malformed Host or Origin")
    # A web page can point its own name at this machine. It cannot make the browser send one of our names.
    if not is_loopback(name) and name not in hosts:
        return HTTPException(400, "unknown Host; add it with --allow-host")
    if origin_host.lower() != host.lower():
        return HTTPException(403, "requests from other sites are refused")
    # A proxy may put the loopback address in Host. nginx adds no header unless told to, but speaks HTTP/1.0.
    is_forwarded = request.scope["http_version"] == "1.0" or any(
        each.startswith(PROXY_HEADERS) for each in request.headers
    )
    if is_forwarded and not token and request.url.path != "/health":
        return HTTPException(403, "a request through a proxy needs a token; set one in $MIL_TOKEN")
    if token and request.url.path != "/health" and not secrets.compare_digest(_offered_token(request), token.encode()):
        return HTTPException(401, "the token is missing or wrong", {"WWW-Authenticate": 'Basic realm="SlideMIL"'})
    length = request.headers.get("content-length", "0")
    if "transfer-encoding" in request.headers or not length.isdecimal() or int(length) > MAX_BODY_BYTES:
        return HTTPException(413, "send a slide's path with a Content-Length, not the slide")
    return None
