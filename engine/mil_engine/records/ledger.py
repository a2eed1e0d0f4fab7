"""A results folder: reading its entries, and changing them in turn with other threads, processes and machines."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from mil_engine.core.storage import clear_partial, write_bytes, write_text
from mil_engine.inputs.source import numbered
from mil_engine.outputs.folder import OUTPUTS
from mil_engine.records.entry import Entry
from mil_engine.records.index import Index, base_and_number
from mil_engine.records.reviews import REVIEW_FILE, Review, Reviews
from mil_engine.records.scan import HIDDEN, SCAN_FILE, Scan
from mil_engine.scoring.result import RESULT_FILE

RESULTS, CASES = "results.csv", "cases.csv"


class Ledger:
    def __init__(self, folder: Path, is_lasting: bool = False) -> None:
        """An index that `is_lasting` is kept for the next start, however small the folder is."""
        self.folder = folder.absolute()
        self.index = Index(self.folder, is_lasting)
        self._turn, self._lock = threading.RLock(), FileLock(self.folder / HIDDEN / "lock")

    def entry(self, slide_id: str) -> Entry | None:
        self.index.refresh([slide_id])
        return next(iter(self.index.entries([slide_id])), None)

    def find(self, kind: str, value: str) -> list[Entry]:
        """By one of `rows.lookups`."""
        if not (ids := self.index.ids(kind, value)):
            return []
        self.index.refresh(ids)
        return self.index.entries(self.index.ids(kind, value))

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Nobody else changes a slide's folder meanwhile, and the index is current."""
        with self._turn, self._lock:
            if self._lock.lock_counter == 1:
                self.index.catch_up()
                for slide_id in self.index.changes.end()[0]:  # its writer may have been killed
                    self._tidy(self.folder / slide_id)
            yield

    def _tidy(self, folder: Path) -> None:
        with suppress(OSError, ValueError):
            if not folder.is_symlink():
                clear_partial(folder)
                folder.rmdir()

    @contextmanager
    def changing(self, slide_id: str) -> Iterator[Path]:
        """Yields its folder."""
        with self.writing():
            self.index.changes.add(slide_id)
            try:
                yield self.folder / slide_id
            finally:
                self._tidy(self.folder / slide_id)
                self.index.refresh([slide_id])

    def save(self, slide_id: str, scan: Scan) -> Entry | None:
        with self.changing(slide_id) as folder:
            if (earlier := self.entry(slide_id)) and SCAN_FILE in earlier.damage:
                write_bytes(folder / "earlier" / SCAN_FILE, (folder / SCAN_FILE).read_bytes())
            write_text(folder / SCAN_FILE, scan.model_dump_json(indent=1))
        return self.entry(slide_id)

    def amend(self, slide_id: str, **changes: object) -> None:
        """Change fields of its `Scan`."""
        with self.writing():
            if entry := self.entry(slide_id):
                self.save(slide_id, entry.scan.model_copy(update=changes))

    def add_reviews(self, entry: Entry, new: list[Review], in_order_of_time: bool = False) -> None:
        """They are on disk when this returns. Read `entry` while `writing`."""
        with self.changing(entry.slide_id) as folder:
            entry.readable_reviews()
            path = folder / REVIEW_FILE
            stored = Reviews.model_validate_json(path.read_bytes()) if path.exists() else Reviews()
            reviews = [*stored.reviews, *new]
            if in_order_of_time:
                reviews = sorted(dict.fromkeys(reviews), key=lambda review: review.when)
            write_text(path, Reviews(reviews=reviews, dismissed=stored.dismissed).model_dump_json(indent=1))

    def free_id(self, name: str) -> str:
        """The name itself if it is free, and else with the next number. Call it while `writing`."""

        def is_free(slide_id: str) -> bool:
            folder, query = self.folder / slide_id, "SELECT 1 FROM stamps WHERE base = ? AND number = ?"
            is_taken = slide_id.casefold() in (RESULTS, CASES) or self.index.select(query, *base_and_number(slide_id))
            ours = (folder / each for each in (*OUTPUTS, RESULT_FILE, SCAN_FILE))
            return not (is_taken or folder.is_file() or any(path.exists() for path in ours))

        ((highest,),) = self.index.select("SELECT max(number) FROM stamps WHERE base = ?", name.casefold())
        return next(filter(is_free, numbered(name, (highest or 1) + 1)))
