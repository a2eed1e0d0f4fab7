"""The watch folder. It polls, since network shares send no change events."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

from mil_engine.inputs.discover import SLIDE_SUFFIXES, Source, source_of, walk
from mil_engine.outputs.folder import Output
from mil_engine.scorer import Scorer
from mil_engine.scoring.result import Result
from mil_engine.service.jobs import Jobs, QueueFullError

log = logging.getLogger(__name__)

CAPACITY = 256
POLL_S = 0.25
RETRY_UNSAVED_S = 30


class Watcher:
    """Hands a slide to the queue once its files have stayed unchanged for `settle` seconds, and again after a change.

    A writer that pauses for longer gets an error result for the unfinished file, which the finished one replaces.
    """

    def __init__(self, folders: Sequence[Path], jobs: Jobs, settle: float, confined: bool = False) -> None:
        """`confined` passes over links that lead out of the folders."""
        self.folders, self.jobs, self.settle, self.confined = folders, jobs, settle, confined
        self._seen: dict[Source, tuple[str, float]] = {}
        self._submitted: dict[Source, tuple[str, float]] = {}

    def _present(self) -> Iterator[Source]:
        for folder in self.folders:
            for path in walk(folder, SLIDE_SUFFIXES):
                with suppress(OSError):  # renamed since it was listed
                    source = source_of(path)
                    if not self.confined or source.lies_within(folder):
                        yield source

    def poll(self) -> None:
        now, unfinished = time.monotonic(), self.jobs.unfinished()
        seen = {}
        for source in set(self._present()):
            fingerprint, before = source.fingerprint(), self._seen.get(source)
            seen[source] = before if before and before[0] == fingerprint else (fingerprint, now)
        self._seen = seen
        self._submitted = {source: entry for source, entry in self._submitted.items() if source in seen}

        by_id: dict[str, list[Source]] = {}
        for source in sorted(seen, key=lambda source: (seen[source][1], source.path)):
            by_id.setdefault(source.slide_id.casefold(), []).append(source)
        for source, *namesakes in by_id.values():
            fingerprint, since = seen[source]
            state = repr((fingerprint, namesakes))
            last, when = self._submitted.get(source, ("", 0))
            retry = source.slide_id in self.jobs.unsaved and now - when > RETRY_UNSAVED_S
            settled = fingerprint and now - max(since, *(seen[other][1] for other in namesakes), 0) >= self.settle
            if not settled or source.slide_id in unfinished or (state == last and not retry):
                continue
            refusal = (
                f"{namesakes[0].path} has the same id, so a result could be of either; rename one" if namesakes else ""
            )
            try:
                self.jobs.submit(source, refusal)
            except QueueFullError:
                return
            self._submitted[source] = state, now

    def run(self, stop: threading.Event) -> None:
        while True:
            start = time.monotonic()
            self.poll()
            if stop.wait(max(POLL_S, 4 * (time.monotonic() - start))):  # a large share takes a fifth of a core at most
                return


def watch_until_stopped(
    scorer: Scorer, folders: Sequence[Path], output: Output, settle: float, on_result: Callable[[Result], None]
) -> None:
    """Until SIGTERM or Ctrl-C. Call it from the main thread."""
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())  # `wait` may hold the event's lock
    with closing(Jobs(scorer, output, CAPACITY, on_result)) as jobs:
        log.info("Watching %s", ", ".join(map(str, folders)))
        Watcher(folders, jobs, settle).run(stop)
