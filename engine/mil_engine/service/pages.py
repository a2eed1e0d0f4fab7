"""The routes for people: the worklist, and a slide's page with its tiles."""

import secrets
from dataclasses import asdict
from datetime import date, timedelta
from typing import Annotated

import fastapi
from fastapi import APIRouter, Cookie, HTTPException, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from mil_engine.core.errors import InputError
from mil_engine.inputs.source import as_text
from mil_engine.outputs.folder import DICOM, OME_TIFF, REPORT
from mil_engine.outputs.report import slide_page
from mil_engine.outputs.text import render
from mil_engine.records.answers import stored_view
from mil_engine.records.rows import urgency_of
from mil_engine.service.advice import advise
from mil_engine.service.metrics import Drift
from mil_engine.service.pyramids import Pyramids
from mil_engine.service.site import Site, url_of
from mil_engine.service.worklist import PAGE_ROWS, Query, Turns, case_of, select

DOWNLOADS = {
    "patches.geojson": "For QuPath",
    "patches.csv": "Patch table",
    "heatmap.png": "Heatmap",
    OME_TIFF: "OME-TIFF",
    DICOM: "DICOM segmentation",
    REPORT: "Offline report",
}
Browser = Annotated[str, Cookie(alias="slidemil_browser", default_factory=secrets.token_hex, max_length=64)]


def _marked(response: Response, browser: str) -> Response:
    """The cookie only tells one reviewer's browser from another's."""
    response.set_cookie("slidemil_browser", browser, httponly=True)
    return response


def page_routes(site: Site, is_watched: bool) -> APIRouter:
    routes, pyramids, turns = APIRouter(include_in_schema=False), Pyramids(site.scans), Turns(site.index)

    @routes.get("/")
    def worklist_page(query: Annotated[Query, fastapi.Query()]) -> HTMLResponse:
        site.keeper.catch_up()
        today = date.today()
        values = {
            "is_ready": site.index.is_ready,
            "page": select(site.index, query),
            "query": query,
            "page_rows": PAGE_ROWS,
            "periods": {"Any day": None, "Today": today, "7 days": today - timedelta(6)},
            "is_empty": not site.index.select("SELECT 1 FROM rows LIMIT 1"),
            "unfinished": site.jobs.unfinished(),
            "unsaved": dict(site.jobs.unsaved),
            "drift": Drift.of(site.index, site.bundle),
            "problems": site.problems(),
            "table_error": site.keeper.problem,
            "case_error": site.index.rule_error,
            "has_cases": bool(site.index.rule),
            "manifest": site.bundle.manifest,
            "model_hash": site.bundle.hash,
            "folder": as_text(site.scans.path.absolute()),
            "shortened": site.scans.shortened,
            "is_watched": is_watched,
        }
        return HTMLResponse(
            render("mil_engine", "worklist.html", url_of=url_of, advise=advise, urgency_of=urgency_of, **values)
        )

    @routes.get("/next")
    def next_slide(browser: Browser, after: str = "") -> Response:
        site.keeper.catch_up()
        slide_id = turns.next(browser, after)
        return _marked(RedirectResponse(f"{url_of(slide_id)}/view" if slide_id else "/", 303), browser)

    @routes.get("/slides/{slide_id}/view")
    def slide(slide_id: str, browser: Browser) -> Response:
        site.keeper.catch_up()
        (entry, result), tiling, absence = site.answered(slide_id), None, ""
        try:
            tiling = asdict(pyramids.of(entry).tiling)
        except InputError as error:
            absence = str(error)
        turns.hold(browser, entry.slide_id)
        folder = site.out / entry.slide_id
        view = stored_view(folder, result)
        if result.model_hash == site.bundle.hash:
            view = view.model_copy(update={"card": site.bundle.card})
        values = {
            "entry": entry,
            "url": url_of(entry.slide_id),
            "tiling": tiling,
            "absence": absence,
            "case": case_of(site.index, entry.slide_id),
            "downloads": {name: title for name, title in DOWNLOADS.items() if (folder / name).exists()},
            "is_of_another_model": result.model_hash != site.bundle.hash,
            "shortened": site.scans.shortened,
        }
        return _marked(HTMLResponse(slide_page("station.html", result, view, **values)), browser)

    @routes.get("/slides/{slide_id}/tiles/{zoom}/{column}_{row}.jpg")
    def tile(slide_id: str, zoom: int, column: int, row: int, content_hash: str = "") -> Response:
        if content := pyramids.of(site.answered(slide_id, content_hash)[0]).tile(zoom, column, row):
            return Response(content, media_type="image/jpeg")
        raise HTTPException(404, "no such tile")

    return routes
