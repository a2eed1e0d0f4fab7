"""`review.json`: what people have said of a scan, and the answer that follows from it."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal

from mil_engine.core.records import Record
from mil_engine.scoring.result import Result, Standing

REVIEW_FILE = "review.json"
Kind = Literal["label", "uncertain", "note", "withdrawn", "restored"]


class Review(Record):
    kind: Kind = "label"
    label: str | None = None
    """The reviewer's."""
    note: str = ""
    reviewer: str = ""
    reviewed_at: str
    model_label: str | None
    """What the model had said then."""
    model_hash: str
    content_hash: str
    settles: bool = False
    """Whether it ends a disagreement, so that earlier answers no longer count."""
    case_id: str = ""
    """The case that the slide was withdrawn from, or restored to."""
    had_left: bool = False
    """Whether it was no longer in that case, so that the withdrawal only confirms a move."""
    browser: str = ""
    """It tells apart reviewers who give no name."""

    @property
    def when(self) -> datetime:
        return datetime.fromisoformat(self.reviewed_at).astimezone()

    @property
    def agreed(self) -> bool:
        """With the answer that the reviewer saw, whatever a model has said since."""
        return self.label == self.model_label

    @property
    def who(self) -> str:
        return self.reviewer or "unnamed"

    def is_by_same(self, other: "Review") -> bool:
        if self.reviewer and other.reviewer:
            return self.reviewer.casefold() == other.reviewer.casefold()
        return self.browser == other.browser and bool(self.browser or self.reviewer == other.reviewer)

    def in_words(self) -> str:
        if self.kind == "label":
            return f"{'Agreed:' if self.agreed else 'Corrected to'} {self.label}"
        return self.kind.capitalize() + f" ({self.case_id})" * bool(self.case_id)

    def repeats(self, earlier: "Review") -> bool:
        """As when a button is pressed twice."""
        but = {"note", "reviewed_at"}
        return self.note in ("", earlier.note) and self.model_dump(exclude=but) == earlier.model_dump(exclude=but)


class Reviews(Record):
    format_version: int = 2
    reviews: list[Review] = []
    """Oldest first. None is ever changed or taken out."""
    dismissed: str = ""
    """From version 1. `scan.json` holds it now."""


def opinions(reviews: Sequence[Review]) -> list[Review]:
    """Each person's last answer since a disagreement was last settled, the latest last."""
    found: list[Review] = []
    for review in reviews:
        if review.kind in ("label", "uncertain"):
            others = [each for each in found if not each.is_by_same(review)]
            found = [review] if review.settles else [*others, review]
    return found


def withdrawals(reviews: Sequence[Review]) -> dict[str, Review]:
    """Those that hold, by case."""
    latest = {review.case_id: review for review in reviews if review.kind in ("withdrawn", "restored")}
    return {case: review for case, review in latest.items() if review.kind == "withdrawn"}


def is_reopened(result: Result | None, reviews: Sequence[Review]) -> bool:
    """Whether it has since got an answer that the last reviewer neither saw nor gave."""
    said = opinions(reviews)
    return bool(said and result and result.label not in (None, said[-1].label, said[-1].model_label))


def standing_of(result: Result | None, reviews: Sequence[Review], doubts: Sequence[str]) -> Standing:
    """A person's answer ends the model's doubts. `doubts` are of the record itself, and stay."""
    model_label, said = result.label if result else None, opinions(reviews)
    labelled, found = [review for review in said if review.label], dict[str, object]()
    reasons = list(result.quality.reasons) if result and not (said and model_label) else []
    if not said:
        found = {"label": model_label}
    elif not labelled:
        found, reasons = {"verdict": "uncertain"}, [f"{said[-1].who} is uncertain"]
    elif len({review.label for review in labelled}) > 1 or not said[-1].label:
        found = {"verdict": "disputed", "label": labelled[-1].label}
        reasons = ["reviewers disagree: " + ", ".join(f"{each.who} says {each.label or 'uncertain'}" for each in said)]
    else:
        found = {"verdict": "agreed" if said[-1].label == model_label else "corrected", "label": said[-1].label}
        said = labelled
    if is_reopened(result, reviews):
        reasons.append(f"the model now says {model_label}, and said {said[-1].model_label} at the review")
    reasons += doubts
    found |= {"reviewed_by": "; ".join(review.who for review in said), "model_label": model_label}
    return Standing.model_validate(found | {"needs_review": bool(reasons), "reasons": reasons})
