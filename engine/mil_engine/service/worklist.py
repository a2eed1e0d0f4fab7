"""The worklist, from the index: the slides that were asked for, by case, the most urgent first."""

import threading
import time
from collections import Counter
from dataclasses import dataclass
from datetime import date
from itertools import groupby
from typing import Annotated, Literal
from urllib.parse import urlencode

from pydantic import BaseModel, BeforeValidator, Field

from mil_engine.cohort.columns import key
from mil_engine.records.cases import Case
from mil_engine.records.entry import Entry
from mil_engine.records.index import Index
from mil_engine.records.rows import FILTERS

PAGE_ROWS = 100
HELD_S = 15 * 60
Day = Annotated[date | None, BeforeValidator(lambda given: given or None)]


class Query(BaseModel):
    show: Literal["all", "positive", "flagged", "failed", "unreviewed", "disputed", "dismissed", "withdrawn"] = "all"
    q: str = Field(default="", max_length=500)
    case: str = ""
    since: Day = None
    until: Day = None
    offset: int = Field(default=0, ge=0, lt=2**62)

    def link(self, **changes: object) -> str:
        chosen = self.model_copy(update={"offset": 0, **changes})
        return f"/?{urlencode(chosen.model_dump(exclude_defaults=True))}"


@dataclass(frozen=True)
class Page:
    groups: list[tuple[Case | None, list[Entry]]]
    counts: Counter[str]
    """For each filter, within the search and the dates."""


def _passing(name: str) -> str:
    return f"filters & {1 << FILTERS.index(name)}"


def case_of(index: Index, slide_id: str) -> Case | None:
    found = index.select("SELECT json FROM rows JOIN cases ON key = case_key WHERE id = ?", slide_id)
    return Case.model_validate_json(found[0][0]) if found else None


def select(index: Index, query: Query) -> Page:
    asked: list[tuple[str, object]] = [("instr(words, ?)", word) for word in key(query.q).split()]
    asked += [("day >= ?", (query.since or date.min).toordinal()), ("day <= ?", (query.until or date.max).toordinal())]
    asked += [("case_key IN (SELECT key FROM cases WHERE case_id = ?)", query.case)] * bool(query.case)
    where, values = " AND ".join(test for test, _ in asked), [value for _, value in asked]
    counts = Counter[str]()
    for filters, count in index.select(f"SELECT filters, count(*) FROM rows WHERE {where} GROUP BY +filters", *values):
        counts.update({name: count for bit, name in enumerate(FILTERS) if filters >> bit & 1})
    chosen = f"SELECT id, case_key FROM rows WHERE {where} AND {_passing(query.show)} ORDER BY rank LIMIT ? OFFSET ?"
    case_keys = dict(index.select(chosen, *values, PAGE_ROWS, query.offset))
    groups = [[*those] for _, those in groupby(index.entries(case_keys), lambda entry: case_keys[entry.slide_id])]
    return Page([(case_of(index, those[0].slide_id), those) for those in groups], counts)


class Turns:
    """Which slide each browser has open, so that Next sends two reviewers to different ones."""

    def __init__(self, index: Index) -> None:
        self._index, self._lock = index, threading.RLock()
        self._held: dict[str, tuple[str, float]] = {}

    def hold(self, browser: str, slide_id: str) -> None:
        with self._lock:
            self._held = {each: held for each, held in self._held.items() if held[1] > time.monotonic()}
            self._held[browser] = slide_id, time.monotonic() + HELD_S

    def next(self, browser: str, after: str) -> str | None:
        """The next that is not yet reviewed: of the same case if it has one left, else down the worklist."""
        is_open = _passing("unreviewed")
        here = self._index.select(f"SELECT case_key, iif({is_open}, rank, '') FROM rows WHERE id = ?", after)
        case_key, rank = here[0] if here else (None, "")
        with self._lock:
            now = time.monotonic()
            taken = {held for each, (held, until) in self._held.items() if each != browser and until > now}
            for where, values in (("AND case_key = ?", [case_key]), ("", [])):
                query = f"SELECT id FROM rows WHERE {is_open} AND rank > ? {where} ORDER BY rank LIMIT ?"
                for (slide_id,) in self._index.select(query, rank, *values, len(taken) + 1):
                    if slide_id not in taken:
                        self.hold(browser, slide_id)
                        return str(slide_id)
        return None
