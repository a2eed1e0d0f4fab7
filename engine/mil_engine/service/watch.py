"""The watch folder. It polls, since network shares send no change events."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from mil_engine.core.errors import DeviceLostError
from mil_engine.inputs.discover import name_passed_over, search
from mil_engine.inputs.source import Source
from mil_engine.outputs.folder import Output
from mil_engine.scorer import IN_FLIGHT, Scorer
from mil_engine.scoring.result import Result
from mil_engine.service.jobs import Jobs, QueueFullError
from mil_engine.service.scan_folder import ScanFolder

log = logging.getLogger(__name__)

CAPACITY = 256
POLL_S, LONGEST_REST_S, SPARE_S = 0.25, 2, 1
RETRY_UNSAVED_S = 30


@dataclass
class Seen:
    state: str
    changed_at: float
    since: float
    is_old: bool
    """Whether it was there at the start, as the results folder has it."""
    slide_id: str | None = None
    """Once it has been handed over."""
    retry_at: float = 0
    retry_after: float = RETRY_UNSAVED_S


class Watcher:
    """Hands a slide to the queue once its files have stayed unchanged for `settle` seconds, and again after a change.

    A writer that pauses for longer gets a result for the unfinished file, which the finished one replaces.
    Old slides are checked against their results in spare time, so that a new one never waits for many of them.
    """

    def __init__(self, folders: Sequence[Path], jobs: Jobs, settle: float, confined: bool = False) -> None:
        """`confined` passes over links that lead out of the folders."""
        self.folders, self.jobs, self.settle, self.confined = folders, jobs, settle, confined
        self._seen: dict[Path, dict[Source, Seen]] = {}
        self._scans = {folder: ScanFolder(folder) for folder in folders}
        self._lost: set[Path] = set()
        self._named: set[Path] = set()
        self._index = jobs.keepers[0].ledger.index
        self._stop = threading.Event()

    def _stop_if_told(self) -> None:
        if self._stop.is_set():
            raise CancelledError

    def _look(self, folder: Path) -> None:
        if self._scans[folder].is_lost:
            if folder not in self._lost:
                log.warning("%s cannot be read; waiting for it to come back", folder)
            self._lost.add(folder)
            return
        if folder in self._lost:
            log.info("%s is back", folder)
            self._lost.remove(folder)
        found, before, seen, now = search(folder, is_inbox=True), self._seen.get(folder), {}, time.monotonic()
        name_passed_over([path for path in found.passed_over if path not in self._named])
        self._named.update(found.passed_over)
        for source in found.slides:
            if self._stop.is_set():
                return
            with suppress(OSError):  # renamed since it was listed
                state, known = source.state(), before and before.get(source)
                if known and known.state == state:
                    seen[source] = known
                elif not self.confined or source.lies_within(folder):
                    is_old = before is None and bool(self._index.ids("state", state + source.place))
                    seen[source] = Seen(state, source.path.stat().st_ctime, now, is_old)
        self._seen[folder] = seen

    def _is_due(self, source: Source, seen: Seen, now: float) -> bool:
        if seen.slide_id is None:
            return now - seen.since >= self.settle and (seen.is_old or not self.jobs.is_waiting(source))
        return seen.slide_id in self.jobs.unsaved and now > seen.retry_at

    def _submit(self, source: Source, seen: Seen) -> None:
        seen.slide_id = self.jobs.submit(source)
        seen.retry_at, seen.retry_after = time.monotonic() + seen.retry_after, 2 * seen.retry_after

    def poll(self) -> None:
        with suppress(CancelledError, OSError):  # the keeper reports a results folder that is lost
            self._index.catch_up(self._stop_if_told)
        for folder in self.folders:
            self._look(folder)
        now = time.monotonic()
        present = (each for folder, seen in self._seen.items() if folder not in self._lost for each in seen.items())
        due = [(source, seen) for source, seen in present if self._is_due(source, seen, now)]
        # Slides that lay there at the start go last, and of those the latest first.
        due.sort(key=lambda each: (each[1].is_old, -each[1].since, -each[1].changed_at))
        for source, seen in due:
            is_late = time.monotonic() > now + SPARE_S
            if (
                self._stop.is_set()
                or is_late
                or len(self.jobs.unfinished()) >= (IN_FLIGHT if seen.is_old else CAPACITY)
            ):
                return
            if seen.is_old and all(self.jobs.scorer.current(source, self.jobs.output)):
                seen.slide_id = ""
                continue
            try:
                self._submit(source, seen)
            except (QueueFullError, DeviceLostError):
                return

    def run(self, stop: threading.Event) -> None:
        self._stop = stop
        while not self.jobs.lost:
            start = time.monotonic()
            self.poll()
            if stop.wait(min(max(POLL_S, 4 * (time.monotonic() - start)), LONGEST_REST_S)):
                return


def watch_until_stopped(
    scorer: Scorer, folders: Sequence[Path], output: Output, settle: float, on_result: Callable[[Result], None]
) -> None:
    """Until SIGTERM or Ctrl-C, or `DeviceLostError`. Call it from the main thread."""
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())  # `wait` may hold the event's lock
    with closing(Jobs(scorer, output, CAPACITY, on_result)) as jobs:
        log.info("Watching %s", ", ".join(map(str, folders)))
        Watcher(folders, jobs, settle).run(stop)
