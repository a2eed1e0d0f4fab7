"""The routes by which people answer for a slide."""

from typing import Annotated

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel, Field, StringConstraints

from mil_engine.records.answers import add_review
from mil_engine.records.entry import Entry
from mil_engine.records.reviews import Kind, Review, withdrawals
from mil_engine.service.site import Site

Text = Annotated[str, StringConstraints(strip_whitespace=True)]


class Verdict(BaseModel):
    kind: Kind = Field(default="label", description="A note alone, and a withdrawal, need a `note`.")
    label: str | None = Field(default=None, description="One of the result's classes, for the kind `label`.")
    note: Text = Field(default="", max_length=2000)
    reviewer: Text = Field(default="", max_length=100)
    settles: bool = Field(default=False, description="End a disagreement with this answer.")
    browser: str = Field(default="", max_length=64, description="Tells apart reviewers who give no name.")
    case_id: str | None = Field(default=None, description="To withdraw it from. Default: where it was last seen.")
    model_label: str | None = Field(default=None, description="The result's, as the reviewer saw it.")
    content_hash: str | None = Field(default=None, description="Likewise. If either has changed, the answer is 409.")
    reviews_seen: int | None = Field(default=None, description="Their number. If there are more, the answer is 409.")


def _require_seen(entry: Entry, verdict: Verdict) -> None:
    if verdict.model_label not in (None, entry.standing.model_label):
        raise HTTPException(409, f"the slide has been scored again, as {entry.standing.model_label}; reload the page")
    if verdict.reviews_seen is not None and (unseen := entry.reviews[verdict.reviews_seen :]):
        raise HTTPException(
            409, f"{unseen[-1].who} has reviewed it meanwhile ({unseen[-1].in_words()}); reload the page"
        )


def _case(entry: Entry, verdict: Verdict) -> str:
    """The one that it is withdrawn from, or restored to."""
    cases = {name: each.case for each in entry.filings for name in (each.name, each.case)}
    cases |= {case: case for case in entry.left}
    if verdict.kind == "restored":
        held = withdrawals(entry.reviews)
        if (case := cases.get(verdict.case_id or "", verdict.case_id) or next(reversed(held), None)) not in held:
            raise HTTPException(409, "it is not withdrawn; reload the page")
        return case or ""
    if verdict.case_id and verdict.case_id not in cases:
        raise HTTPException(409, f"it is not in case {verdict.case_id}; reload the page")
    return cases[verdict.case_id] if verdict.case_id else entry.filings[-1].case if entry.filings else ""


def _said(entry: Entry, verdict: Verdict) -> dict[str, object]:
    said = verdict.model_dump(include={"kind", "note", "reviewer", "browser"})
    if verdict.kind in ("note", "withdrawn") and not verdict.note:
        raise HTTPException(422, "write the note first" if verdict.kind == "note" else "give the reason in the note")
    if verdict.kind != "label" and verdict.label:
        raise HTTPException(422, f"a review of the kind {verdict.kind} has no label")
    if verdict.kind in ("withdrawn", "restored"):
        case = _case(entry, verdict)
        return said | {"case_id": case, "had_left": case in entry.left}
    if verdict.kind == "note":
        return said
    if not entry.answer:
        raise HTTPException(404, "this slide was not scored; the worklist says why")
    if verdict.kind == "label" and verdict.label not in entry.answer.probabilities:
        raise HTTPException(422, f"the label must be one of: {', '.join(entry.answer.probabilities)}")
    return said | {"label": verdict.label, "settles": verdict.settles}


def review_routes(site: Site) -> APIRouter:
    routes = APIRouter()

    @routes.get("/slides/{slide_id}/reviews", responses={404: {}})
    def reviews(slide_id: str) -> list[Review]:
        """Oldest first."""
        return site.entry(slide_id).readable_reviews()

    @routes.post("/slides/{slide_id}/reviews", status_code=201, responses={404: {}, 409: {}})
    def review(slide_id: str, verdict: Verdict) -> list[Review]:
        """It is on disk before the answer comes. `result.json` is not changed."""
        with site.ledger.writing():
            entry = site.entry(slide_id, verdict.content_hash)
            _require_seen(entry, verdict)
            entry = add_review(site.ledger, entry, **_said(entry, verdict))
        site.keeper.changed.set()
        return entry.reviews

    return routes
