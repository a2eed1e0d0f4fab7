"""Every slide of the results folder with its review and its case, kept in memory so that a page need not wait."""

import gc
import os
import threading
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from enum import IntEnum
from functools import cached_property
from operator import attrgetter

from mil_engine.cohort.columns import key
from mil_engine.core.errors import MilError
from mil_engine.outputs.case_table import CaseTable
from mil_engine.scoring.cases import Case
from mil_engine.scoring.result import RESULT_FILE, Result
from mil_engine.service.jobs import Jobs
from mil_engine.service.reviews import REVIEW_FILE, Review, ReviewError, Reviews

PATIENCE_S = 0.1
REST_FACTOR, LONGEST_REST_S = 9, 15
MANY, MOST_TWINS = 5000, 5
NO_REVIEWS = Reviews()
ORDER = attrgetter("order")


class Urgency(IntEnum):
    POSITIVE = 0
    FAILED = 1
    FLAGGED = 2
    OTHER = 3
    WAITING = 4
    DONE = 5


@dataclass(frozen=True)
class Entry:
    slide_id: str
    when: datetime
    result: Result | None = None
    """Its answer, if it has one."""
    failure: Result | None = None
    """Its latest attempt, if that failed. An earlier answer may stand beside it."""
    reviews: Reviews = NO_REVIEWS
    review_error: str = ""
    negative_class: str | None = None
    waiting: str = ""
    """`queued` or `running`."""

    @cached_property
    def review(self) -> Review | None:
        return next(reversed(self.reviews.of(self.result)), None) if self.result else None

    @cached_property
    def is_reopened(self) -> bool:
        """Since its review it has got an answer that the reviewer neither saw nor gave."""
        review = self.review
        return bool(self.result and review and self.result.label not in (review.label, review.model_label))

    @cached_property
    def is_positive(self) -> bool:
        """By the model."""
        return bool(self.result and self.negative_class not in (None, self.result.label))

    @cached_property
    def filters(self) -> frozenset[str]:
        """Those that it passes. A slide is positive if the model or the reviewer says so."""
        is_dismissed = self.failure and self.reviews.dismisses(self.failure)
        passed = {
            "all": self.result or not is_dismissed,
            "positive": self.is_positive or (self.review and self.negative_class not in (None, self.review.label)),
            "flagged": self.result and self.result.quality.needs_review,
            "failed": self.failure and not is_dismissed,
            "unreviewed": self.result and (self.is_reopened or not self.review),
            "dismissed": is_dismissed,
        }
        return frozenset(name for name, passes in passed.items() if passes)

    @cached_property
    def order(self) -> tuple[Urgency, int, float, float]:
        """The most urgent first; then the latest day, the likeliest to be positive, and the newest."""
        is_open = "unreviewed" in self.filters
        is_positive, is_flagged = (is_open and name in self.filters for name in ("positive", "flagged"))
        holds = is_positive, "failed" in self.filters, is_flagged, is_open
        urgency = Urgency([*holds, bool(self.waiting), True].index(True))
        negative = self.result.probabilities.get(self.negative_class or "", 1) if self.result and is_open else 1
        return urgency, -self.when.toordinal(), negative, -self.when.timestamp()

    @cached_property
    def words(self) -> str:
        """What a search looks through."""
        shown, review = self.result or self.failure, self.review
        said = (review.label, review.note, review.reviewer) if review else ()
        return key("\n".join([self.slide_id, *((shown.source, shown.label or "") if shown else ()), *said]))


def _case_of_slide(cases: list[Case]) -> dict[str, Case]:
    """A slide without an answer is known only by a name, which two cases may share."""
    counts = Counter(name for case in cases for name in case.unscored)
    unscored = {name: case for case in cases for name in case.unscored if counts[name] == 1}
    return unscored | {result.slide_id: case for case in cases for result in case.scored}


class Worklist:
    """The service's own results and reviews show at once. Those of other processes show after the next scan."""

    def __init__(self, jobs: Jobs) -> None:
        self._jobs, self._out, self._task = jobs, jobs.output.folder, jobs.scorer.bundle.manifest.task
        self._entries: dict[str, Entry] = {}
        self._noted: dict[str, Entry] = {}
        self._scanned: dict[str, tuple[tuple[int, int] | None, Entry]] = {}
        self._by_content: dict[str, tuple[str, ...]] = {}
        self.cases: dict[str, Case] = {}
        self.case_error = ""
        self.is_ready = False
        self.version = 0
        """It rises whenever a stored result may have changed."""
        self._lock, self._rest_until, self._scan_s = threading.Lock(), 0.0, 0.0
        self._scanning = self._start_scan()
        jobs.listeners.append(lambda result: self.note(result.slide_id))

    def _entry(self, result: Result, written: float, has_reviews: bool = True) -> Entry:
        when, reviews, review_error = datetime.fromtimestamp(written), NO_REVIEWS, ""
        try:
            reviews = Reviews.stored(self._out / result.slide_id) if has_reviews else reviews
        except ReviewError as error:
            review_error = str(error)
        with suppress(ValueError):  # format 1 has no time
            when = datetime.fromisoformat(result.scored_at).astimezone().replace(tzinfo=None)
        negative = result.negative_class
        if not negative and self._task.has_negative and self._task.classes[0] in result.probabilities:
            negative = self._task.classes[0]
        if result.label and result.content_hash:
            self._by_content[result.content_hash] = *self._twin_ids(result), result.slide_id
        answer, failure = (result, None) if result.label else (None, result)
        return Entry(result.slide_id, when, answer, failure, reviews, review_error, negative)

    def note(self, slide_id: str) -> Entry | None:
        """Read this slide again, now."""
        with self._lock, suppress(OSError):
            if result := self._jobs.output.stored(slide_id):
                entry = self._entry(result, (self._out / slide_id / RESULT_FILE).stat().st_mtime)
                self._noted[slide_id] = self._entries[slide_id] = entry
                self.version += 1
                return entry
        return None

    def _known(self, slide_ids: Iterable[str]) -> list[Entry]:
        return [entry for slide_id in slide_ids if (entry := self._entries.get(slide_id))]

    def _twin_ids(self, result: Result) -> list[str]:
        """Only a few, or a folder full of copies of one scan would slow every page."""
        return [each for each in self._by_content.get(result.content_hash, ()) if each != result.slide_id][-MOST_TWINS:]

    def twins(self, result: Result) -> list[Result]:
        """The answers for the same scan under other names."""
        others = self._known(self._twin_ids(result))
        return [each.result for each in others if each.result and each.result.content_hash == result.content_hash]

    def corrections(self, case: Case) -> list[Entry]:
        """Its slides to which the reviewer gives another label than the one that its answer rests on."""
        slides = self._known(result.slide_id for result in case.scored)
        return [each for each in slides if each.result and each.review and each.review.label != each.result.label]

    def _scan_slide(self, written: float, result: Result) -> tuple[tuple[int, int] | None, Entry]:
        try:
            stat = os.lstat(f"{self._out}/{result.slide_id}/{REVIEW_FILE}")
            stamp = stat.st_mtime_ns, stat.st_ino
        except (OSError, ValueError):
            stamp = None
        known = self._scanned.get(result.slide_id)
        if known and known[0] == stamp and (known[1].result or known[1].failure) is result:
            return known
        entry = self._entry(result, written, bool(stamp))
        _ = entry.order, entry.words  # here, and not while a page waits
        return stamp, entry

    def _scan(self) -> None:
        start = time.monotonic()
        with self._lock:
            self._noted = {}
        written = self._jobs.table.written()
        self._scanned = {result.slide_id: self._scan_slide(at, result) for at, result in written}
        try:
            table = CaseTable.stored(self._out)
            cases, error = table.cases([result for _, result in written]) if table else [], ""
        except (MilError, OSError) as raised:
            cases, error = [], str(raised)
        in_order = sorted((entry for _, entry in self._scanned.values()), key=ORDER)  # so a page sorts them at once
        entries, by_slide = {entry.slide_id: entry for entry in in_order}, _case_of_slide(cases)
        if len(entries) > MANY and not self.is_ready:
            gc.freeze()  # or each full collection would walk them all, and halt every request for that long
        with self._lock:
            self.version += 1
            self._entries, self.cases, self.case_error, self.is_ready = entries | self._noted, by_slide, error, True
        self._scan_s = time.monotonic() - start
        self._rest_until = time.monotonic() + min(REST_FACTOR * self._scan_s, LONGEST_REST_S)

    def _start_scan(self) -> threading.Thread:
        thread = threading.Thread(target=self._scan, name="mil-worklist", daemon=True)
        thread.start()
        return thread

    def entries(self, wait: bool = False) -> list[Entry]:
        """Starts a scan if one is due, and waits for it where scans are quick. `wait` waits for a whole new one."""
        if wait:
            self._scanning.join()
        with self._lock:
            if not self._scanning.is_alive() and (wait or time.monotonic() >= self._rest_until):
                self._scanning = self._start_scan()
        if wait or self._scan_s < PATIENCE_S:
            self._scanning.join(None if wait else PATIENCE_S)
        unfinished, unsaved, now = self._jobs.unfinished(), dict(self._jobs.unsaved), datetime.now()
        with self._lock:
            entries = dict(self._entries)
        for slide_id, failure in unsaved.items():
            failed, stored = self._entry(failure, time.time()), entries.get(slide_id)
            entries[slide_id] = replace(stored, failure=failure) if stored and stored.result else failed
        for slide_id, state in unfinished.items():
            entry = entries.get(slide_id) or Entry(slide_id, now)
            entries[slide_id] = replace(entry, waiting=state, failure=None)
        return list(entries.values())
