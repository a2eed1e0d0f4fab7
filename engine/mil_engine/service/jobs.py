"""The queue. What is finished lives on disk, so a restart loses no result and doubles none."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from pathlib import Path

from mil_engine.core.errors import DeviceLostError, MilError, first_line
from mil_engine.inputs.source import Source
from mil_engine.outputs.folder import Output
from mil_engine.records.entry import Entry
from mil_engine.scorer import Scorer
from mil_engine.scoring.result import Result
from mil_engine.service.keeper import Keeper

log = logging.getLogger(__name__)


class QueueFullError(MilError):
    """Try again when a slide has finished."""


class Jobs:
    def __init__(
        self,
        scorer: Scorer,
        output: Output,
        capacity: int,
        on_result: Callable[[Result], None],
        slides: Path | None = None,
    ) -> None:
        """`slides` is the scan folder, if no link may be followed out of it."""
        self.scorer, self.output, self.capacity, self._on_result = scorer, output, capacity, on_result
        self.keepers = [Keeper(ledger, slides) for ledger in scorer.ledgers(output)]
        self.unsaved: dict[str, Result] = {}
        """Failures that could not be written, as on a full disk, or where an earlier answer stands."""
        self.lost: DeviceLostError | None = None
        """Once set, nothing more is scored, and the process must end."""
        self._waiting: dict[tuple[str, Path], Future[list[Result]]] = {}
        self._lock = threading.RLock()

    def require_device(self) -> None:
        if self.lost:
            raise self.lost

    def _require_room(self) -> None:
        self.require_device()
        if len(self._waiting) >= self.capacity:
            raise QueueFullError(f"{self.capacity} slides are waiting; try again shortly")

    def submit(self, source: Source) -> str:
        """Queue a slide, unless it is queued already. Returns the id that its result will have."""
        self.require_device()
        if not self.is_waiting(source):
            self._require_room()  # so that a slide which is turned away is seldom read
        source = self.scorer.claim(source, self.output)
        with self._lock:
            self.unsaved = {name: each for name, each in self.unsaved.items() if each.source != source.place}
            if (key := (source.slide_id, source.path)) not in self._waiting:
                self._require_room()
                self._waiting[key] = future = self.scorer.submit(source, self.output)
                future.add_done_callback(lambda done: self._finish(source, done))
        return source.slide_id

    def is_waiting(self, source: Source) -> bool:
        with self._lock:
            return any(path == source.path for _, path in self._waiting)

    def unfinished(self) -> dict[str, str]:
        """Slide id to `queued` or `running`."""
        with self._lock:
            return {name: "running" if job.running() else "queued" for (name, _), job in self._waiting.items()}

    def _finish(self, source: Source, done: Future[list[Result]]) -> None:
        try:
            results = done.result()
        except CancelledError:
            return
        except DeviceLostError as error:  # no fault of the slides, which the next process scores
            with self._lock:
                self.lost = self.lost or error
                for waiting in self._waiting.values():
                    waiting.cancel()
            return
        except Exception as error:  # a fault of ours on one slide must not stop an unattended service
            if self.lost:
                return
            log.exception("%s: unexpected failure", source.path)
            results = self.scorer.failures(
                source, MilError(f"unexpected failure ({first_line(error)}); please report it")
            )
        stored: list[Entry | None] = [None for _ in results]
        with suppress(OSError, MilError):  # or the slide would stay unfinished for ever
            stored = [keeper.ledger.entry(each.slide_id) for keeper, each in zip(self.keepers, results, strict=True)]
        with self._lock:
            self.unsaved.pop(source.slide_id, None)
            del self._waiting[source.slide_id, source.path]
            for result, entry, keeper in zip(results, stored, self.keepers, strict=True):
                if result.status == "error" and (not entry or result != entry.result):
                    self.unsaved[source.slide_id] = result
                self._on_result(result)
                keeper.changed.set()

    def close(self) -> None:
        """Drop unfinished slides, which have no result yet, and bring the tables up to date. Raises `lost`."""
        try:
            self.scorer.close()
        finally:
            for keeper in self.keepers:
                keeper.close()
            self.require_device()  # also in place of what closing a dead device raised
