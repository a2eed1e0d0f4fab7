"""The routes for programs. The pages write through them too."""

from pathlib import Path
from typing import Annotated, Literal

from fastapi import APIRouter, HTTPException, Query, Response
from fastapi.responses import FileResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, BeforeValidator, Field

from mil_engine.core.limits import PLAUSIBLE_MPP
from mil_engine.inputs.discover import source_of
from mil_engine.inputs.source import SLIDE_SUFFIXES, Source
from mil_engine.outputs.case_table import CASES, CaseTable
from mil_engine.outputs.table import TABLE
from mil_engine.scoring.result import Result
from mil_engine.service.metrics import Metrics
from mil_engine.service.review_sheet import review_sheet
from mil_engine.service.reviews import Review, Reviews, add_review, set_dismissed
from mil_engine.service.scans import is_inside
from mil_engine.service.site import Site, url_of

JOBS_A_PAGE = 200
SHOWN_IN_BROWSER = (".html", ".json", ".png", ".jpg")


class Submission(BaseModel):
    slide: str = Field(min_length=1, max_length=1024, description="A path below the service's slide folder.")


def _with_decimal_point(typed: object) -> object:
    return typed.replace(",", ".") if isinstance(typed, str) else typed


class Retry(BaseModel):
    mpp: Annotated[float, BeforeValidator(_with_decimal_point)] | None = Field(
        default=None, ge=PLAUSIBLE_MPP[0], le=PLAUSIBLE_MPP[1], description="This slide's µm/px from now on."
    )


class Dismissal(BaseModel):
    dismissed: bool = True


class Verdict(BaseModel):
    label: str = Field(description="One of the result's classes: its own label to agree, another to correct it.")
    note: str = Field(default="", max_length=2000)
    reviewer: str = Field(default="", max_length=100)
    model_label: str | None = Field(default=None, description="The result's, as the reviewer saw it.")
    content_hash: str | None = Field(default=None, description="Likewise. If either has changed, the answer is 409.")


class Job(BaseModel):
    slide_id: str
    status: Literal["queued", "running", "ok", "no_tissue", "error"]
    url: str
    result: Result | None = None


def _job(slide_id: str, status: str, result: Result | None = None) -> Job:
    return Job.model_validate({"slide_id": slide_id, "status": status, "url": url_of(slide_id), "result": result})


def _sheet(name: str, content: str | bytes) -> Response:
    return Response(content, media_type="text/csv", headers={"Content-Disposition": f'attachment; filename="{name}"'})


def _submitted_source(slides: Path, name: str) -> Source:
    try:
        path = slides / name
        if not is_inside(path, slides):
            raise HTTPException(403, "the path leads outside the slide folder")
        source = source_of(path)
        if not path.is_file() or not (source.series or path.name.lower().endswith(SLIDE_SUFFIXES)):
            raise HTTPException(404, "no such slide in the slide folder")
    except (OSError, ValueError, RuntimeError) as error:
        raise HTTPException(400, "not a usable path") from error
    if not source.lies_within(slides):
        raise HTTPException(403, "a part of the slide lies outside the slide folder")
    return source


def queue_routes(site: Site) -> APIRouter:
    routes, jobs = APIRouter(), site.jobs

    @routes.post("/slides", status_code=202, responses={code: {} for code in (400, 403, 404, 429, 503)})
    def submit(submission: Submission) -> Job:
        """Queue a slide. One whose result is current finishes at once."""
        return _job(jobs.submit(_submitted_source(site.scans.path, submission.slide)), "queued")

    @routes.get("/slides")
    def listing(offset: Annotated[int, Query(ge=0)] = 0) -> list[Job]:
        """Up to 200 slides: the unfinished, then the newest results."""
        unfinished = jobs.unfinished()
        results = {result.slide_id: result for result in jobs.table.results()} | jobs.unsaved
        rows: list[tuple[str, str, Result | None]] = [(name, status, None) for name, status in unfinished.items()]
        rows += [(name, result.status, result) for name, result in results.items() if name not in unfinished]
        return [_job(*row) for row in rows[offset : offset + JOBS_A_PAGE]]

    @routes.get("/slides/{slide_id}", responses={404: {}})
    def poll(slide_id: str) -> Job:
        if status := jobs.unfinished().get(slide_id):
            return _job(slide_id, status)
        result = site.latest(slide_id)
        return _job(slide_id, result.status, result)

    @routes.post("/slides/{slide_id}/retry", status_code=202, responses={code: {} for code in (404, 409, 429, 503)})
    def retry(slide_id: str, given: Retry) -> Job:
        """Queue a slide again. A µm/px is stored for it, and holds for every later run into this folder."""
        if slide_id in jobs.unfinished():
            raise HTTPException(409, "it is being scored; wait for that")
        result = site.latest(slide_id)
        source = (None if given.mpp else site.scans.at_its_path(result)) or site.scans.slide_of(result)
        if given.mpp:
            jobs.output.set_scale(source.content(), given.mpp)
        return _job(jobs.submit(source), "queued")

    @routes.post("/slides/{slide_id}/dismiss", responses={404: {}, 409: {}})
    def dismiss(slide_id: str, given: Dismissal) -> Dismissal:
        """Take a failure off the worklist, or put it back. Its result and its row in results.csv stay."""
        if (failure := site.latest(slide_id)).label:
            raise HTTPException(409, "only a failure can be dismissed")
        set_dismissed(site.out, failure, given.dismissed)
        site.worklist.note(slide_id)
        return given

    return routes


def review_routes(site: Site) -> APIRouter:
    routes = APIRouter()

    @routes.get("/slides/{slide_id}/reviews", responses={404: {}})
    def reviews(slide_id: str) -> list[Review]:
        """Oldest first. The last one counts."""
        result = site.answer(slide_id)
        return Reviews.stored(site.out / slide_id).of(result)

    @routes.post("/slides/{slide_id}/reviews", status_code=201, responses={404: {}, 409: {}})
    def review(slide_id: str, verdict: Verdict) -> list[Review]:
        """It is on disk before the answer comes. The result is not changed."""
        result = site.answer(slide_id, verdict.content_hash)
        if verdict.model_label not in (None, result.label):
            raise HTTPException(409, f"the slide has been scored again, as {result.label}; reload the page")
        if verdict.label not in result.probabilities:
            raise HTTPException(422, f"the label must be one of: {', '.join(result.probabilities)}")
        stored = add_review(site.out, result, verdict.label, verdict.note, verdict.reviewer)
        site.worklist.note(slide_id)
        return stored.of(result)

    @routes.get("/reviews.csv")
    def sheet() -> Response:
        """A label sheet for mil-train and mil-validate."""
        return _sheet("reviews.csv", review_sheet(site.worklist.entries(wait=True), site.worklist.cases, site.scans))

    return routes


def file_routes(site: Site) -> APIRouter:
    routes = APIRouter()

    def table(name: str) -> Response:
        site.jobs.table.try_refresh()
        if not ((path := site.out / name).is_file() and is_inside(path, site.out)):
            raise HTTPException(404, f"{name} could not be written; the service's log says why")
        return _sheet(name, path.read_bytes())  # at once, since the next result replaces the file

    @routes.get(f"/{TABLE}")
    def results() -> Response:
        return table(TABLE)

    @routes.get(f"/{CASES}", responses={404: {}})
    def cases() -> Response:
        if not CaseTable.stored(site.out):
            raise HTTPException(404, "there are no cases; start with --case-sheet, --case-folder or --case-pattern")
        return table(CASES)

    @routes.get("/slides/{slide_id}/{name}", responses={404: {}})
    def fetch(slide_id: str, name: str) -> FileResponse:
        """One of a finished slide's files, such as result.json, heatmap.png or report.html."""
        kind = "inline" if name.endswith(SHOWN_IN_BROWSER) else "attachment"
        return FileResponse(
            site.stored_file(slide_id, name), filename=f"{slide_id}.{name}", content_disposition_type=kind
        )

    return routes


def watching_routes(site: Site, metrics: Metrics) -> APIRouter:
    routes = APIRouter()

    @routes.get("/health", responses={503: {}})
    def health() -> JSONResponse:
        if problems := site.problems():
            return JSONResponse({"status": "failing", "problems": problems}, 503)
        return JSONResponse({"status": "ok"})

    @routes.get("/metrics")
    def prometheus_metrics() -> Response:
        _, drift = site.entries_and_drift()
        text = metrics.text(len(site.jobs.unfinished()), site.scans.is_lost, drift)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    return routes
