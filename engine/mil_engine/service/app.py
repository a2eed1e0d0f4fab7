"""The queue over HTTP, and its worklist page."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import quote

import prometheus_client as prometheus
from fastapi import FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import FileResponse, HTMLResponse
from pydantic import BaseModel, Field

from mil_engine.inputs.discover import source_of
from mil_engine.inputs.source import SLIDE_SUFFIXES, Source
from mil_engine.outputs.folder import OUTPUTS
from mil_engine.outputs.text import render
from mil_engine.scoring.result import RESULT_FILE, Result
from mil_engine.service.guard import refusal
from mil_engine.service.jobs import Jobs, QueueFullError

PAGE_ROWS = 200


class Submission(BaseModel):
    slide: str = Field(min_length=1, max_length=1024, description="A path below the service's slide folder.")


class Job(BaseModel):
    slide_id: str
    status: Literal["queued", "running", "ok", "no_tissue", "error"]
    url: str
    result: Result | None = None


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = prometheus.CollectorRegistry()
        self.waiting = prometheus.Gauge("slidemil_queue_length", "Slides queued or running.", registry=registry)
        self._slides = prometheus.Counter("slidemil_slides", "Slides finished.", ["status"], registry=registry)
        self._review = prometheus.Counter("slidemil_needs_review", "Slides flagged for review.", registry=registry)
        buckets = (0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600)
        self._seconds = prometheus.Histogram(
            "slidemil_slide_seconds", "Time per slide.", buckets=buckets, registry=registry
        )

    def count(self, result: Result) -> None:
        self._slides.labels(result.status).inc()
        self._review.inc(result.quality.needs_review)
        if result.status == "ok":
            self._seconds.observe(result.seconds["total"])


@dataclass(frozen=True)
class Access:
    token: str | None = None
    hosts: frozenset[str] = frozenset()
    """Names beside loopback's under which the service is reached."""


def _is_inside(path: Path, folder: Path) -> bool:
    """After following links."""
    return path.resolve().is_relative_to(folder.resolve())


def _submitted_source(slides: Path, name: str) -> Source:
    try:
        path = slides / name
        if not _is_inside(path, slides):
            raise HTTPException(403, "the path leads outside the slide folder")
        source = source_of(path)
        if not path.is_file() or not (source.series or path.name.lower().endswith(SLIDE_SUFFIXES)):
            raise HTTPException(404, "no such slide in the slide folder")
    except (OSError, ValueError, RuntimeError) as error:
        raise HTTPException(400, "not a usable path") from error
    return source


def create_app(jobs: Jobs, slides: Path, metrics: Metrics, access: Access) -> FastAPI:
    # The interactive documentation pages would load scripts from the internet.
    app = FastAPI(
        title="SlideMIL", version=version("slidemil"), description="Research use only.", docs_url=None, redoc_url=None
    )
    out = jobs.output.folder
    metrics.waiting.set_function(lambda: len(jobs.unfinished()))

    @app.middleware("http")
    async def guard(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        response = refusal(request, access.token, access.hosts) or await answer(request)
        response.headers.update(
            {"X-Content-Type-Options": "nosniff", "X-Frame-Options": "DENY", "Cache-Control": "no-store"}
        )
        return response

    def job(slide_id: str, status: str, result: Result | None = None) -> Job:
        return Job.model_validate(
            {"slide_id": slide_id, "status": status, "url": f"/slides/{quote(slide_id, safe='')}", "result": result}
        )

    def stored_file(slide_id: str, name: str) -> Path:
        path = out / slide_id / name
        try:
            if (
                name in (RESULT_FILE, *OUTPUTS)
                and _is_inside(path, out)
                and path.is_file()
                and path.with_name(RESULT_FILE).exists()
            ):
                return path
        except (OSError, ValueError) as error:
            raise HTTPException(400, "not a usable slide id") from error
        raise HTTPException(404, "no such result")

    @app.post("/slides", status_code=202, responses={code: {} for code in (400, 403, 404, 429)})
    def submit(submission: Submission) -> Job:
        """Queue a slide. One whose result is current finishes at once."""
        source = _submitted_source(slides, submission.slide)
        if not source.lies_within(slides):
            raise HTTPException(403, "a part of the slide lies outside the slide folder")
        try:
            return job(jobs.submit(source), "queued")
        except QueueFullError as error:
            raise HTTPException(429, str(error), {"Retry-After": "5"}) from error

    @app.get("/slides")
    def worklist(offset: Annotated[int, Query(ge=0)] = 0) -> list[Job]:
        """Up to 200 slides: the unfinished, then the newest results."""
        unfinished = jobs.unfinished()
        results = {result.slide_id: result for result in jobs.table.results()} | jobs.unsaved
        rows: list[tuple[str, str, Result | None]] = [(name, status, None) for name, status in unfinished.items()]
        rows += [(name, result.status, result) for name, result in results.items() if name not in unfinished]
        return [job(*row) for row in rows[offset : offset + PAGE_ROWS]]

    @app.get("/slides/{slide_id}", responses={404: {}})
    def poll(slide_id: str) -> Job:
        if status := jobs.unfinished().get(slide_id):
            return job(slide_id, status)
        if result := jobs.unsaved.get(slide_id) or Result.stored(stored_file(slide_id, RESULT_FILE).parent):
            return job(slide_id, result.status, result)
        raise HTTPException(404, "no such result")

    @app.get("/slides/{slide_id}/{name}", responses={404: {}})
    def fetch(slide_id: str, name: str) -> FileResponse:
        """One of a finished slide's files, such as result.json, heatmap.png or report.html."""
        return FileResponse(stored_file(slide_id, name))

    @app.get("/results.csv")
    def table() -> FileResponse:
        jobs.table.try_refresh()
        return FileResponse(out / "results.csv")

    @app.get("/health")
    def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/metrics")
    def prometheus_metrics() -> Response:
        return Response(prometheus.generate_latest(metrics.registry), media_type=prometheus.CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    def page(offset: Annotated[int, Query(ge=0)] = 0) -> HTMLResponse:
        rows = worklist(offset)
        older = offset + PAGE_ROWS if len(rows) == PAGE_ROWS else None
        return HTMLResponse(
            render("mil_engine", "worklist.html", jobs=rows, older=older, note=jobs.scorer.bundle.manifest.note)
        )

    return app
