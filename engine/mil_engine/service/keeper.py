"""Keeping a results folder's index and tables up to date while a service runs."""

import logging
import threading
import time
from concurrent.futures import CancelledError
from contextlib import suppress
from pathlib import Path

from mil_engine.core.errors import MilError, first_line
from mil_engine.core.threads import Closing
from mil_engine.inputs.source import Source
from mil_engine.records.ledger import CASES, RESULTS, Ledger
from mil_engine.records.migration import migrate_some
from mil_engine.records.tables import publish, publish_soon, require_ours, survey_for_tables

log = logging.getLogger(__name__)

QUICK_S, SHORTEST_REST_S, LONGEST_REST_S, REST_FACTOR = 0.1, 0.5, 15, 9


class Keeper:
    def __init__(self, ledger: Ledger, confined: Path | None) -> None:
        require_ours(ledger.folder / RESULTS)
        ledger.folder.mkdir(parents=True, exist_ok=True)
        self.ledger, self._confined = ledger, confined
        self.problem = ""
        """Why the tables are not up to date."""
        self.changed, self._closed, self._surveying = threading.Event(), Closing(), threading.Lock()
        self._survey_s = float("inf")
        self._published: tuple[str, ...] = ()
        self._thread = threading.Thread(target=self._run, name="mil-keeper", daemon=True)
        self._thread.start()

    def survey(self) -> None:
        with self._surveying:
            start = time.monotonic()
            survey_for_tables(self.ledger, self._confined, self._closed.stop_if_set)
            self._survey_s = time.monotonic() - start

    def catch_up(self) -> None:
        """For a page, which waits for nothing long. In a large folder, what is changed by hand shows later."""
        if self._survey_s < QUICK_S:
            with suppress(MilError):  # the page says so, once the keeper has met it too
                self.survey()
        if self.ledger.index.is_ready:
            self.ledger.index.catch_up()
            self.ledger.index.judge()

    def _state(self) -> tuple[str, ...]:
        index = self.ledger.index
        return index.version, index.rule_error, *(Source("", index.folder / name).state() for name in (RESULTS, CASES))

    def _update(self) -> None:
        try:
            self.survey()
            if (before := self._state()) != self._published or self.problem:
                publish(self.ledger)
                self._published, self.problem = (*before[:2], *self._state()[2:]), ""
            if migrate_some(self.ledger):
                self.changed.set()
        except CancelledError:
            pass
        except Exception as error:  # it must go on, and `/health` says so meanwhile
            if (problem := str(error) if isinstance(error, MilError) else first_line(error)) != self.problem:
                log.error("%s", problem, exc_info=not isinstance(error, MilError | OSError))
            self.problem = problem

    def _run(self) -> None:
        while not self._closed.is_set():
            start = time.monotonic()
            self.changed.clear()
            self._update()
            took = time.monotonic() - start
            if not self._closed.wait(min(max(SHORTEST_REST_S, took), LONGEST_REST_S)):
                self.changed.wait(min(REST_FACTOR * took, LONGEST_REST_S))

    def close(self) -> None:
        self._closed.set()
        self.changed.set()
        self._thread.join()
        publish_soon(self.ledger, self._confined)
