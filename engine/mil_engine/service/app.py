"""The service: its routes behind the guard, and its errors."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from http import HTTPStatus
from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from starlette.exceptions import HTTPException

from mil_engine.core.errors import DeviceLostError, InputError, MilError, first_line
from mil_engine.inputs.source import as_text
from mil_engine.outputs.text import render
from mil_engine.service import api
from mil_engine.service.guard import refusal
from mil_engine.service.jobs import Jobs, QueueFullError
from mil_engine.service.metrics import Metrics
from mil_engine.service.pages import page_routes
from mil_engine.service.review_api import review_routes
from mil_engine.service.scan_folder import SlideGoneError
from mil_engine.service.site import Site

HEADERS = {"X-Content-Type-Options": "nosniff", "X-Frame-Options": "DENY", "Cache-Control": "no-store"}
STATUSES = {QueueFullError: 429, DeviceLostError: 503, SlideGoneError: 404, InputError: 422, MilError: 500}


@dataclass(frozen=True)
class Access:
    token: str | None = None
    hosts: frozenset[str] = frozenset()
    """Names beside loopback's under which the service is reached."""


def _as_http(error: Exception) -> HTTPException:
    if isinstance(error, HTTPException):
        return error
    if isinstance(error, RequestValidationError):
        return HTTPException(422, "; ".join(f"{each['loc'][-1]}: {each['msg']}" for each in error.errors()))
    if isinstance(error, OSError):
        return HTTPException(500, f"{error.strerror or first_line(error)}; check the disk's space and rights")
    if status := next((status for kind, status in STATUSES.items() if isinstance(error, kind)), None):
        return HTTPException(status, as_text(str(error)), {"Retry-After": "5"} if status == 429 else None)
    return HTTPException(500, "an unexpected failure; the service's log has the details")


def _error_response(request: Request, error: Exception) -> Response:
    """A page for a browser, and JSON for a program."""
    refused = _as_http(error)
    status, headers = refused.status_code, {**HEADERS, **(refused.headers or {})}
    if "text/html" in request.headers.get("accept", ""):
        page = render("mil_engine", "error.html", title=HTTPStatus(status).phrase, detail=refused.detail)
        return HTMLResponse(page, status, headers)
    if isinstance(error, RequestValidationError):  # as the schema has it
        faults = [{name: each[name] for name in ("loc", "msg", "type")} for each in error.errors()]
        return JSONResponse({"detail": faults}, status, headers)
    return JSONResponse({"detail": refused.detail}, status, headers)


def create_app(jobs: Jobs, slides: Path, metrics: Metrics, access: Access, is_watched: bool = False) -> FastAPI:
    # The interactive documentation pages would load scripts from the internet.
    app = FastAPI(
        title="SlideMIL", version=version("slidemil"), description="Research use only.", docs_url=None, redoc_url=None
    )

    @app.middleware("http")
    async def guard(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        if refused := refusal(request, access.token, access.hosts):
            return _error_response(request, refused)
        response = await answer(request)
        response.headers.update(HEADERS)
        return response

    for kind in (HTTPException, RequestValidationError, MilError, OSError, Exception):
        app.add_exception_handler(kind, _error_response)
    site = Site(jobs, slides)
    app.include_router(page_routes(site, is_watched))
    app.include_router(api.queue_routes(site))
    app.include_router(review_routes(site))
    app.include_router(api.watching_routes(site, metrics))
    app.include_router(api.file_routes(site))  # last, since it takes any name below a slide
    return app
