"""A page of the worklist: the slides that were asked for, by case, the most urgent first."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from operator import attrgetter
from typing import Annotated, Literal
from urllib.parse import urlencode

from pydantic import BaseModel, BeforeValidator, Field

from mil_engine.cohort.columns import key
from mil_engine.scoring.cases import Case
from mil_engine.service.worklist import ORDER, Entry, Urgency

PAGE_ROWS = 100
Day = Annotated[date | None, BeforeValidator(lambda given: given or None)]


class Query(BaseModel):
    show: Literal["all", "positive", "flagged", "failed", "unreviewed", "dismissed"] = "all"
    q: str = ""
    case: str = ""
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


def by_urgency(entries: Sequence[Entry], cases: Mapping[str, Case]) -> Iterator[list[Entry]]:
    """The slides of each case. It stands where its most urgent one would, and if it needs review, as if that did."""
    groups: dict[int, list[Entry]] = defaultdict(list)
    for entry in sorted(entries, key=ORDER):
        groups[id(cases.get(entry.slide_id, entry))].append(entry)
    held = []
    for group in groups.values():
        urgency, case = group[0].order[0], cases.get(group[0].slide_id)
        if urgency < Urgency.OTHER or (urgency == Urgency.OTHER and case and case.reasons):
            yield group
        else:
            held.append(group)
    yield from held


def select(entries: Sequence[Entry], cases: Mapping[str, Case], query: Query) -> Page:
    if query.since or query.until:
        since, until = query.since or date.min, query.until or date.max
        entries = [entry for entry in entries if since <= entry.when.date() <= until]
    if query.case:
        entries = [entry for entry in entries if (case := cases.get(entry.slide_id)) and case.case_id == query.case]
    for word in key(query.q).split():
        entries = [
            entry
            for entry in entries
            if word in entry.words or ((case := cases.get(entry.slide_id)) and word in key(case.case_id))
        ]
    counts = Counter[str]()
    for filters, count in Counter(map(attrgetter("filters"), entries)).items():
        counts.update(dict.fromkeys(filters, count))
    groups, start = [], -query.offset
    for group in by_urgency([entry for entry in entries if query.show in entry.filters], cases):
        if start >= PAGE_ROWS:
            break
        if start + len(group) > 0:
            groups.append((cases.get(group[0].slide_id), group[max(-start, 0) : PAGE_ROWS - start]))
        start += len(group)
    return Page(groups, counts)
