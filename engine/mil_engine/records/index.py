"""A results folder in SQLite, so that nothing has to read it all. The files are the record, and it can be deleted."""

import json
import logging
import os
import sqlite3
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from mil_engine.cohort.grouping import Filer, Grouping
from mil_engine.core.errors import MilError
from mil_engine.core.storage import digest
from mil_engine.core.threads import MayStop, never_stop
from mil_engine.inputs.source import NUMBER, Source, as_text
from mil_engine.records import rows
from mil_engine.records.cases import cases_named
from mil_engine.records.changes import Changes
from mil_engine.records.database import in_memory, open_database
from mil_engine.records.entry import Entry, files_stamp
from mil_engine.records.rule import RULE_FILE, CaseRule
from mil_engine.records.scan import ABSENT

log = logging.getLogger(__name__)

AT_ONCE = 200  # folders or groups in one transaction, between which other threads and processes have their turn
Done = TypeVar("Done")


def base_and_number(slide_id: str) -> tuple[str, int]:
    found = NUMBER.search(slide_id)
    return NUMBER.sub("", slide_id).casefold(), int(found[1]) if found and len(found[1]) < 10 else 1


class Index:
    def __init__(self, folder: Path, is_lasting: bool = False) -> None:
        self.folder, self.changes = folder, Changes(folder)
        self._database, self._was_broken = open_database(folder, is_lasting, self), False
        self._lock, self._sweeping = threading.RLock(), threading.RLock()
        self.rule: CaseRule | None = None
        self.rule_error = ""
        """Why there are no cases, though there is a rule."""
        self.filer, self._rule_state, self._rule_hash = Filer(Grouping(), []), "", ""

    def _run(self, work: Callable[[], Done], writes: bool = False) -> Done:
        """A broken file is made anew, and the second time in memory."""
        try:
            with self._lock, self._database:
                if writes:
                    self._database.execute("BEGIN IMMEDIATE")
                return work()
        except (sqlite3.ProgrammingError, sqlite3.IntegrityError):
            raise
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_BUSY:
                raise MilError(f"another process holds the index of {self.folder}; try again") from error
            log.warning("Making the index of %s again (%s)", self.folder, error)
            with self._lock:
                self._database = in_memory(self) if self._was_broken else open_database(self.folder, False, self, True)
                self._was_broken = True
        self.sweep()
        with self._lock, self._database:
            return work()

    def select(self, query: str, *values: object) -> list[Any]:
        return self._run(lambda: self._execute(query, *values))

    def _execute(self, query: str, *values: object) -> list[Any]:
        """Inside `_run`."""
        return self._database.execute(query, values).fetchall()

    def _note(self, name: str) -> str:
        return next((value for (value,) in self.select("SELECT value FROM notes WHERE name = ?", name)), "")

    def _set_note(self, name: str, value: str) -> None:
        if self._note(name) != value:
            self._run(lambda: self._execute("REPLACE INTO notes VALUES (?, ?)", name, value), writes=True)

    @property
    def is_ready(self) -> bool:
        return bool(self._note("mark"))

    @property
    def version(self) -> str:
        """It changes with any row or case."""
        return self._note("version")

    def ids(self, kind: str, value: str, most: int = -1) -> list[str]:
        found = self.select("SELECT id FROM lookups WHERE kind = ? AND value = ? LIMIT ?", kind, value, most)
        return [slide_id for (slide_id,) in found]

    def latest(self, kind: str, value: str, most: int) -> list[str]:
        query = """SELECT id FROM lookups JOIN entries USING (id) WHERE kind = ? AND value = ?
            ORDER BY json_extract(json, '$.written') DESC LIMIT ?"""
        return [slide_id for (slide_id,) in self.select(query, kind, value, most)]

    def entries(self, ids: Iterable[str]) -> list[Entry]:
        """As they were last read."""
        query = "SELECT entries.json FROM json_each(?) AS asked CROSS JOIN entries ON entries.id = asked.value"
        return [Entry.model_validate_json(content) for (content,) in self.select(query, json.dumps([*ids]))]

    def filed(self, entry: Entry) -> Entry:
        places = (Source(place.name, Path(place.path), place.member) for place in entry.scan.places if place.path)
        filings = [*filter(None, map(self.filer.file, places))]
        return (
            entry
            if (filings, self.filer.way) == (entry.filings, entry.way)
            else entry.but(filings=filings, way=self.filer.way)
        )

    def _put(self, slide_id: str, entry: Entry | None, stamp: str | None) -> None:
        if stamp:
            self._execute("REPLACE INTO stamps VALUES (?, ?, ?, ?)", slide_id, stamp, *base_and_number(slide_id))
        elif stamp is not None:
            self._execute("DELETE FROM stamps WHERE id = ?", slide_id)
        stored = self._execute("SELECT json FROM entries WHERE id = ?", slide_id)
        if stored == ([(content := entry.model_dump_json(exclude_defaults=True),)] if entry else []):
            return
        before = {each for (old,) in stored for each in rows.lookups(Entry.model_validate_json(old))}
        after = {*rows.lookups(entry)} if entry else set()
        many = self._database.executemany
        many("DELETE FROM lookups WHERE kind = ? AND value = ? AND id = ?", [(*e, slide_id) for e in before - after])
        many("REPLACE INTO lookups VALUES (?, ?, ?)", [(*each, slide_id) for each in after - before])
        many("REPLACE INTO outdated VALUES (?)", [(value,) for kind, value in before | after if kind == "group"])
        if entry:
            self._execute("REPLACE INTO entries VALUES (?, ?)", slide_id, content)
        for table in () if entry else ("entries", "rows", "cells"):
            self._execute(f"DELETE FROM {table} WHERE id = ?", slide_id)

    def refresh(self, ids: Iterable[str]) -> None:
        """Read those folders again whose records have changed."""
        ids = list(dict.fromkeys(ids))
        query = "SELECT stamps.id, stamp FROM json_each(?) AS asked CROSS JOIN stamps ON stamps.id = asked.value"
        known = dict(self.select(query, json.dumps(ids)))

        def read() -> None:
            self._read_rule()  # another process may have filed the others by a newer one
            for slide_id in changed:
                stamp = files_stamp(f"{self.folder}/{slide_id}")
                entry = Entry.read(self.folder / slide_id) if stamp else None
                twin = entry and entry.scan.same_as
                stamp = "again" if twin or (entry and entry.damage) else stamp  # either may end with no change here
                is_hidden = twin and files_stamp(f"{self.folder}/{twin}")
                self._put(slide_id, self.filed(entry) if entry and not is_hidden else None, stamp)

        if changed := [each for each in ids if files_stamp(f"{self.folder}/{each}") != known.get(each, "")]:
            self._run(read, writes=True)

    def _read_rule(self) -> None:
        def state(*paths: Path | None) -> str:
            return "".join(Source("", path).state() for path in paths if path)

        sheet = self.rule.grouping.sheet if self.rule else None
        if (now := f"/{state(self.folder / RULE_FILE, sheet)}") == self._rule_state and not self.rule_error:
            return
        try:
            self.rule, self.rule_error = CaseRule.stored(self.folder), ""
            self.filer = Filer(self.rule.grouping, self.rule.inputs) if self.rule else Filer(Grouping(), [])
        except (MilError, OSError) as error:
            self.filer, self.rule_error = Filer(Grouping(), []), as_text(str(error))
        self._rule_state, self._rule_hash = now, digest(self.rule, self.filer.rows, bool(self.rule_error))

    def _follow_rule(self, may_stop: MayStop) -> None:
        """Only the cases that a changed rule or sheet touches are judged again."""
        self._read_rule()
        if self._note("rule") == self._rule_hash:
            return
        rule = None if self.rule_error else self.rule
        judging = digest(rule and (rule.task, rule.class_order))

        def relist() -> None:
            before = {*self._execute("SELECT name, json FROM listed")}
            after = {(name, json.dumps(listed)) for name, listed in self.filer.listed.items()}
            self._database.executemany("DELETE FROM listed WHERE name = ? AND json = ?", before - after)
            self._database.executemany("REPLACE INTO listed VALUES (?, ?)", after - before)
            self._database.executemany("REPLACE INTO outdated VALUES (?)", [each[:1] for each in before ^ after])
            if self._execute("SELECT value FROM notes WHERE name = 'judging'") != [(judging,)]:
                self._execute("REPLACE INTO outdated SELECT value FROM lookups WHERE kind = 'group'")
                self._execute("REPLACE INTO notes VALUES ('judging', ?)", judging)

        def refile() -> str:
            found = self._execute("SELECT id, json FROM entries WHERE id > ? ORDER BY id LIMIT ?", last, AT_ONCE)
            for slide_id, content in found:
                if (filed := self.filed(entry := Entry.model_validate_json(content))) is not entry:
                    self._put(slide_id, filed, None)
            return found[-1][0] if found else ""

        self._run(relist, writes=True)
        last = ""
        while last := self._run(refile, writes=True):
            may_stop()
        self._set_note("rule", self._rule_hash)

    def _judge(self, name: str) -> None:
        query = "SELECT json FROM lookups JOIN entries USING (id) WHERE kind = 'group' AND value = ? ORDER BY id"
        entries = [Entry.model_validate_json(content) for (content,) in self._execute(query, name)]
        cases, own = [], {entry.slide_id: entry for entry in entries if rows.group_of(entry) == name}
        if (rule := self.rule) and not self.rule_error:
            cases = [*cases_named(name, entries, self.filer.listed.get(name, ()), rule)]
        self._execute("DELETE FROM cases WHERE name = ?", name)
        for number, case in enumerate([*cases, None]):
            case_key = f"{name}/{number}" if case else None
            if case:
                values = case_key, name, case.case_id, case.model_dump_json()
                self._execute("REPLACE INTO cases VALUES (?, ?, ?, ?)", *values)
            members = [
                own.pop(each) for each in ((*case.slide_ids, *case.withdrawn) if case else [*own]) if each in own
            ]
            ranks = [*map(rows.rank_of, members)]
            first = ranks and rows.rank_of_case(case, ranks)
            for entry, rank in zip(members, ranks, strict=True):
                place = f"{first}{case_key}\n{rank}{entry.slide_id}" if case else f"{rank}{entry.slide_id}"
                self._put_row(entry, case_key, place, rows.words_of(entry, case))

    def _put_row(self, entry: Entry, case_key: str | None, rank: str, words: str) -> None:
        answer, cells = entry.answer, rows.cells_of(entry)
        filters = sum(1 << rows.FILTERS.index(name) for name in rows.filters_of(entry))
        self._execute(
            "REPLACE INTO rows VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            *(entry.slide_id, case_key, rank, filters, entry.when.toordinal(), words),
            *(entry.result and entry.written, answer and answer.model_hash, entry.when.timestamp()),
            rows.is_positive(entry, answer.label) if answer and answer.negative_class else None,
            *((answer.quality.needs_review, answer.quality.distance) if answer else (None, None)),
        )
        self._execute("REPLACE INTO cells VALUES (?, ?)", entry.slide_id, cells and json.dumps(cells))

    def judge(self, may_stop: MayStop = never_stop) -> None:
        """Bring the rows and cases up to date with the entries."""

        def some() -> None:
            self._read_rule()
            for (name,) in self._execute("SELECT name FROM outdated LIMIT ?", AT_ONCE):
                self._judge(name)
                self._execute("DELETE FROM outdated WHERE name = ?", name)
            self._execute("REPLACE INTO notes VALUES ('version', hex(randomblob(8)))")

        while self.select("SELECT 1 FROM outdated LIMIT 1"):
            may_stop()
            self._run(some, writes=True)

    def _refresh_many(self, ids: Sequence[str], may_stop: MayStop) -> None:
        for start in range(0, len(ids), AT_ONCE):
            may_stop()
            self.refresh(ids[start : start + AT_ONCE])

    def sweep(self, may_stop: MayStop = never_stop) -> None:
        """Look at every folder, for what was changed by hand."""
        with self._sweeping:
            self._follow_rule(may_stop)
            mark, names = self.changes.end()[1], {slide_id for (slide_id,) in self.select("SELECT id FROM stamps")}
            with suppress(*ABSENT):
                names.update(name for name in os.listdir(self.folder) if as_text(name) == name)  # noqa: PTH208
            self._refresh_many(sorted(names), may_stop)
            self.judge(may_stop)
            self._set_note("mark", mark)

    def catch_up(self, may_stop: MayStop = never_stop) -> None:
        """Take in what any SlideMIL process has changed."""
        if not ((mark := self._note("mark")) and (found := self.changes.since(mark))):
            self.sweep(may_stop)
            found = self.changes.since(self._note("mark")) or ([], "")
        self._follow_rule(may_stop)
        self._refresh_many(found[0], may_stop)
        self._set_note("mark", found[1])
