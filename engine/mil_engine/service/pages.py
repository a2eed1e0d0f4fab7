"""The routes for people: the worklist, and a slide's page with its tiles."""

from contextlib import suppress
from dataclasses import asdict
from datetime import date, timedelta
from typing import Annotated

import fastapi
from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from pydantic import ValidationError

from mil_engine.core.errors import InputError
from mil_engine.inputs.features.bag import Layout
from mil_engine.inputs.source import as_text
from mil_engine.model.task import Task
from mil_engine.outputs.case_table import CASES
from mil_engine.outputs.folder import DICOM, OME_TIFF
from mil_engine.outputs.patch_map import stored_map
from mil_engine.outputs.report import REPORT, slide_page, stored_scene
from mil_engine.outputs.scene import Scene, scene_of_patches
from mil_engine.outputs.text import render
from mil_engine.scoring.regions import find_regions
from mil_engine.scoring.result import Result
from mil_engine.service.advice import advise
from mil_engine.service.pyramids import Pyramids
from mil_engine.service.query import PAGE_ROWS, Query, by_urgency, select
from mil_engine.service.site import Site, url_of

DOWNLOADS = {
    "patches.geojson": "For QuPath",
    "patches.csv": "Patch table",
    "heatmap.png": "Heatmap",
    OME_TIFF: "OME-TIFF",
    DICOM: "DICOM segmentation",
    REPORT: "Offline report",
}


def _scene(site: Site, result: Result) -> Scene | None:
    """Format 1 stored none, so its scene is made from its patch table."""
    with suppress(HTTPException, ValidationError):
        if scene := stored_scene(site.stored_file(result.slide_id, REPORT)):
            return scene
    with suppress(HTTPException):
        table = site.stored_file(result.slide_id, "patches.csv")
        scored = table.read_bytes().partition(b"\r\n")[0].count(b"score_")
        task = Task(classes=[*result.probabilities], has_negative=scored < len(result.probabilities))
        patches, drawn = stored_map(table.parent, task), result.likeliest(task.scored)
        if patches.coords is not None and patches.size:
            layout, scores = Layout(patches.coords, patches.size, result.mpp), patches.scores[drawn]
            regions = find_regions(layout, scores, patches.exact) if task.has_negative else []
            return scene_of_patches(layout, scores, patches.exact, regions, drawn)
    return None


def page_routes(site: Site, is_watched: bool) -> APIRouter:
    routes, worklist, pyramids = APIRouter(include_in_schema=False), site.worklist, Pyramids(site.scans)

    @routes.get("/")
    def worklist_page(query: Annotated[Query, fastapi.Query()]) -> HTMLResponse:
        is_ready, (entries, drift), today = worklist.is_ready, site.entries_and_drift(), date.today()
        values = {
            "page": select(entries, worklist.cases, query),
            "query": query,
            "page_rows": PAGE_ROWS,
            "periods": {"Any day": None, "Today": today, "7 days": today - timedelta(6)},
            "is_ready": is_ready,
            "is_empty": not entries,
            "drift": drift,
            "problems": site.problems(),
            "case_error": worklist.case_error,
            "has_cases": (site.out / CASES).exists(),
            "manifest": site.bundle.manifest,
            "model_hash": site.bundle.hash,
            "folder": as_text(site.scans.path.absolute()),
            "shortened": site.scans.shortened,
            "is_watched": is_watched,
            "scale_of": site.jobs.output.scale,
        }
        return HTMLResponse(
            render("mil_engine", "worklist.html", url_of=url_of, advise=advise, worklist=worklist, **values)
        )

    @routes.get("/next")
    def next_slide(after: str = "") -> RedirectResponse:
        """The next that is not yet reviewed: of the same case if it has one left, else down the worklist."""
        entries, cases = worklist.entries(), worklist.cases
        groups = by_urgency([entry for entry in entries if "unreviewed" in entry.filters], cases)
        ids = [entry.slide_id for group in groups for entry in group]
        ids = ids[ids.index(after) + 1 :] if after in ids else ids
        ids = [name for name in ids if after in cases and cases.get(name) is cases[after]] or ids
        return RedirectResponse(f"{url_of(ids[0])}/view" if ids else "/", 303)

    @routes.get("/slides/{slide_id}/view")
    def slide(slide_id: str) -> HTMLResponse:
        result, tiling, absence = site.answer(slide_id), None, ""
        try:
            tiling = asdict(pyramids.of(result).tiling)
        except InputError as error:
            absence = str(error)
        entry, bundle = worklist.note(slide_id), site.jobs.scorer.bundle
        values = {
            "card": bundle.card if result.model_hash == bundle.hash else (),
            "url": url_of(slide_id),
            "tiling": tiling,
            "absence": absence,
            "case": worklist.cases.get(slide_id),
            "downloads": {name: title for name, title in DOWNLOADS.items() if (site.out / slide_id / name).exists()},
            "is_of_another_model": result.model_hash != bundle.hash,
            "source": site.scans.shortened(result.source),
            "when": entry and entry.when,
            "worklist": worklist,
            "url_of": url_of,
        }
        shown = result.model_copy(update={"negative_class": entry and entry.negative_class})
        return HTMLResponse(slide_page("station.html", shown, _scene(site, result), **values))

    @routes.get("/slides/{slide_id}/tiles/{zoom}/{column}_{row}.jpg")
    def tile(slide_id: str, zoom: int, column: int, row: int, content_hash: str = "") -> Response:
        if content := pyramids.of(site.answer(slide_id, content_hash)).tile(zoom, column, row):
            return Response(content, media_type="image/jpeg")
        raise HTTPException(404, "no such tile")

    return routes
