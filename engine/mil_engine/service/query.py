"""A page of the worklist: the slides that were asked for, by case, the most urgent first."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import groupby
from typing import Annotated, Literal
from urllib.parse import urlencode

from pydantic import BaseModel, BeforeValidator, Field

from mil_engine.cohort.columns import key
from mil_engine.scoring.cases import Case
from mil_engine.service.worklist import Entry, Urgency

PAGE_ROWS = 100
Day = Annotated[date | None, BeforeValidator(lambda given: given or None)]


class Query(BaseModel):
    show: Literal["all", "positive", "flagged", "failed", "unreviewed", "dismissed"] = "all"
    q: str = ""
    since: Day = None
    until: Day = None
    offset: int = Field(default=0, ge=0)

    def link(self, **changes: object) -> str:
        chosen = self.model_copy(update={"offset": 0, **changes})
        return f"/?{urlencode(chosen.model_dump(exclude_defaults=True))}"


@dataclass(frozen=True)
class Page:
    groups: list[tuple[Case | None, list[Entry]]]
    """A slide that has no case is a group of its own."""
    counts: Counter[str]
    """For each filter, within the search and the dates."""


def by_urgency(entries: Sequence[Entry], cases: Mapping[str, Case]) -> list[Entry]:
    """A case stands where its most urgent slide would, and one that needs review as if its slides did."""
    groups: dict[int, list[Entry]] = {}
    for entry in sorted(entries, key=lambda entry: entry.order):
        groups.setdefault(id(cases.get(entry.slide_id, entry)), []).append(entry)

    def urgency(group: list[Entry]) -> Urgency:
        own, case = group[0].order[0], cases.get(group[0].slide_id)
        return Urgency.FLAGGED if own == Urgency.OTHER and case and case.reasons else own

    return [entry for group in sorted(groups.values(), key=urgency) for entry in group]


def select(entries: Sequence[Entry], cases: Mapping[str, Case], query: Query) -> Page:
    if query.since or query.until:
        since, until = query.since or date.min, query.until or date.max
        entries = [entry for entry in entries if since <= entry.when.date() <= until]
    for word in key(query.q).split():
        entries = [
            entry
            for entry in entries
            if word in entry.words or ((case := cases.get(entry.slide_id)) and word in key(case.case_id))
        ]
    counts = Counter(name for entry in entries for name in entry.filters)
    rows = by_urgency([entry for entry in entries if query.show in entry.filters], cases)[query.offset :][:PAGE_ROWS]
    groups = [list(group) for _, group in groupby(rows, lambda entry: id(cases.get(entry.slide_id, entry)))]
    return Page([(cases.get(group[0].slide_id), group) for group in groups], counts)
