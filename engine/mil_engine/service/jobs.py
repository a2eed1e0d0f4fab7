"""The queue. What is finished lives on disk, so a restart loses no result and doubles none."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from pathlib import Path

from mil_engine.core.errors import DeviceLostError, MilError, first_line
from mil_engine.core.threads import Closing
from mil_engine.inputs.source import Source
from mil_engine.outputs.folder import Output
from mil_engine.outputs.table import ResultsTable
from mil_engine.scorer import Scorer
from mil_engine.scoring.result import Result

log = logging.getLogger(__name__)

TABLE_EVERY_S = 0.5


class QueueFullError(MilError):
    """Try again when a slide has finished."""


class Jobs:
    def __init__(self, scorer: Scorer, output: Output, capacity: int, on_result: Callable[[Result], None]) -> None:
        self.scorer, self.output, self.capacity = scorer, output, capacity
        self._places = scorer.outputs(output)
        self._tables = [ResultsTable(place.folder) for place in self._places]
        self.table = self._tables[0]
        for table in self._tables:
            table.require_ours()
            table.folder.mkdir(parents=True, exist_ok=True)
        self.unsaved: dict[str, Result] = {}
        """Failures that could not be written, as on a full disk, or where an earlier answer stands."""
        self.listeners: list[Callable[[Result], object]] = [on_result]
        self.lost: DeviceLostError | None = None
        """Once set, nothing more is scored, and the process must end."""
        self._waiting: dict[tuple[str, Path], Future[list[Result]]] = {}
        self._lock = threading.RLock()
        self._changed, self._closed = threading.Event(), Closing()
        self._changed.set()
        self._keeper = threading.Thread(target=self._keep_table, name="mil-table", daemon=True)
        self._keeper.start()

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
        with self._lock:
            self.unsaved.pop(source.slide_id, None)
            del self._waiting[source.slide_id, source.path]
            for result, place in zip(results, self._places, strict=True):
                if result.status == "error" and result != place.stored(result.slide_id):
                    self.unsaved[source.slide_id] = result
                for listener in self.listeners:
                    listener(result)
        self._changed.set()

    def _refresh(self) -> bool:
        return all([table.try_refresh() for table in self._tables])  # noqa: C419

    def _keep_table(self) -> None:
        with suppress(CancelledError):
            for place in self._places:
                place.sweep(self._closed.stop_if_set)
        while not self._closed.wait(TABLE_EVERY_S):
            if self._changed.is_set():
                self._changed.clear()
                if not self._refresh():
                    self._changed.set()
                    self._closed.wait(20 * TABLE_EVERY_S)

    def close(self) -> None:
        """Drop unfinished slides, which have written nothing, and bring the table up to date. Raises `lost`."""
        self._closed.set()
        try:
            self.scorer.close()
        finally:
            self._keeper.join()
            self._refresh()
            self.require_device()  # also in place of what closing a dead device raised
