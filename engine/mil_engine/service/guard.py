"""Who may talk to the service."""

import ipaddress
import secrets
from base64 import b64decode
from contextlib import suppress
from urllib.parse import urlsplit

from fastapi import Request
from fastapi.responses import JSONResponse

MAX_BODY_BYTES = 10_000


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


def refusal(request: Request, token: str | None, hosts: frozenset[str]) -> JSONResponse | None:
    """The answer for a request that may not pass."""
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    try:
        name, origin_host = urlsplit(f"//{host}").hostname or "", urlsplit(origin or f"//{host}").netloc
    except ValueError:
        return JSONResponse({"detail": "malformed Host or Origin"}, 400)
    # A web page can point its own name at this machine. It cannot make the browser send one of our names.
    if not is_loopback(name) and name not in hosts:
        return JSONResponse({"detail": "unknown Host; add it with --allow-host"}, 400)
    if origin_host.lower() != host.lower():
        return JSONResponse({"detail": "requests from other sites are refused"}, 403)
    if token and request.url.path != "/health" and not secrets.compare_digest(_offered_token(request), token.encode()):
        return JSONResponse(
            {"detail": "the token is missing or wrong"}, 401, {"WWW-Authenticate": 'Basic realm="SlideMIL"'}
        )
    length = request.headers.get("content-length", "0")
    if "transfer-encoding" in request.headers or not length.isdecimal() or int(length) > MAX_BODY_BYTES:
        return JSONResponse({"detail": "send a slide's path with a Content-Length, not the slide"}, 413)
    return None
