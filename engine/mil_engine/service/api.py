"""The routes for programs. The pages write through them too."""

import json
from pathlib import Path
from typing import Annotated, Literal

from fastapi import APIRouter, HTTPException, Query, Response
from fastapi.responses import FileResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, BeforeValidator, Field

from mil_engine.core.limits import PLAUSIBLE_MPP
from mil_engine.inputs.discover import source_of
from mil_engine.inputs.source import SLIDE_SUFFIXES, Source
from mil_engine.records.label_sheet import label_sheet
from mil_engine.records.ledger import CASES, RESULTS
from mil_engine.records.tables import cases_text, results_text
from mil_engine.scoring.result import Result, Standing
from mil_engine.service.metrics import Drift, Metrics
from mil_engine.service.scan_folder import is_inside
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


class Job(BaseModel):
    slide_id: str
    status: Literal["queued", "running", "waiting", "ok", "no_tissue", "error"]
    url: str
    result: Result | None = Field(default=None, description="The model's record, as in result.json.")
    label: str | None = Field(default=None, description="The answer that stands: a person's, or else the model's.")
    model_label: str | None = None
    verdict: str = ""
    reviewed_by: str = ""
    needs_review: bool = False
    reasons: list[str] = []


def _job(slide_id: str, status: str, result: Result | None = None) -> Job:
    known = {"slide_id": slide_id, "status": status, "url": url_of(slide_id), "result": result}
    return Job.model_validate(known | (result.standing if result else Standing()).model_dump())


def _sheet(name: str, content: str) -> Response:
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
    def listing(offset: Annotated[int, Query(ge=0, lt=2**62)] = 0) -> list[Job]:
        """Up to 200 slides: the unfinished, then the newest results."""
        site.keeper.catch_up()
        found = {name: _job(name, status) for name, status in jobs.unfinished().items()}
        found |= {name: _job(name, each.status, each) for name, each in dict(jobs.unsaved).items() if name not in found}
        first = [*found.values()][offset : offset + JOBS_A_PAGE]
        query = """SELECT id FROM rows WHERE written NOT NULL AND id NOT IN (SELECT value FROM json_each(?))
            ORDER BY written DESC LIMIT ? OFFSET ?"""
        ids = site.index.select(query, json.dumps([*found]), JOBS_A_PAGE - len(first), max(0, offset - len(found)))
        stored = filter(None, (entry.shown for entry in site.index.entries(each for (each,) in ids)))
        return first + [_job(each.slide_id, each.status, each) for each in stored]

    @routes.get("/slides/{slide_id}", responses={404: {}})
    def poll(slide_id: str) -> Job:
        """A slide is `waiting` if it was seen, has no result and is not queued."""
        if status := jobs.unfinished().get(slide_id):
            return _job(slide_id, status)
        result = jobs.unsaved.get(slide_id) or site.entry(slide_id).shown
        return _job(slide_id, result.status if result else "waiting", result)

    @routes.post("/slides/{slide_id}/retry", status_code=202, responses={code: {} for code in (404, 409, 429, 503)})
    def retry(slide_id: str, given: Retry) -> Job:
        """Queue a slide again. A µm/px is stored for it, and holds for every later run into this folder."""
        if slide_id in jobs.unfinished():
            raise HTTPException(409, "it is being scored; wait for that")
        site.keeper.catch_up()
        entry = site.entry(slide_id)
        there = (source for _, source in site.scans.at_places(entry) if not given.mpp)
        source = next(there, None) or site.scans.slide_of(entry)
        if given.mpp:
            site.ledger.amend(entry.slide_id, mpp=given.mpp)
        return _job(jobs.submit(source), "queued")

    @routes.post("/slides/{slide_id}/dismiss", responses={404: {}, 409: {}})
    def dismiss(slide_id: str, given: Dismissal) -> Dismissal:
        """Take a failure off the worklist, or put it back. It still counts in its case, unless it is withdrawn."""
        if given.dismissed and slide_id in jobs.unsaved:
            jobs.unsaved.pop(slide_id, None)
            return given
        if not (failure := site.entry(slide_id).failure):
            raise HTTPException(409, "only a failure can be dismissed")
        site.ledger.amend(failure.slide_id, dismissed=failure.failure_hash if given.dismissed else "")
        return given

    return routes


def file_routes(site: Site) -> APIRouter:
    routes = APIRouter()

    @routes.get(f"/{RESULTS}")
    def results() -> Response:
        site.keeper.survey()
        return _sheet(RESULTS, results_text(site.index))

    @routes.get(f"/{CASES}", responses={404: {}})
    def cases() -> Response:
        site.keeper.survey()
        if not (site.index.rule or site.index.rule_error):
            raise HTTPException(404, "there are no cases; start with --case-sheet, --case-folder or --case-pattern")
        return _sheet(CASES, cases_text(site.index))

    @routes.get("/reviews.csv")
    def labels() -> Response:
        """A label sheet for mil-train and mil-validate."""
        site.keeper.survey()
        return _sheet("reviews.csv", label_sheet(site.ledger))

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
        site.keeper.catch_up()
        drift = Drift.of(site.index, site.bundle)
        text = metrics.text(len(site.jobs.unfinished()), site.scans.is_lost, drift)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    return routes
