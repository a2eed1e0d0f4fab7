"""`results.csv`: a row for every result in a folder, whichever run or machine wrote it."""

import csv
import logging
import os
import threading
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from mil_engine.core.errors import MilError, UsageError
from mil_engine.core.storage import write_text
from mil_engine.outputs.case_table import CaseTable
from mil_engine.outputs.text import sheet_text
from mil_engine.scoring.result import RESULT_FILE, Result

log = logging.getLogger(__name__)

TABLE = "results.csv"
FIRST_COLUMNS = ["slide_id", "status", "label"]
LAST_COLUMNS = ["needs_review", "patches", "seconds", "message", "model_hash", "source", "scored_at"]
LAST_COLUMNS += ["threshold", "rule_in_threshold", "area_mm2", "largest_region_mm"]
LAST_COLUMNS += ["patches_encoded", "promise_mm", "probability_error", "pieces", "pieces_positive", "area_note"]


class ResultsTable:
    """The slides' own `result.json` files are the record, so the table can hold no stale or doubled row."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._read: dict[str, tuple[tuple[int, int], Result | None]] = {}
        self._lock = threading.Lock()

    def written(self) -> list[tuple[float, Result]]:
        """Each result with the time of its file, newest first. Only files that changed since the last call are read."""
        with self._lock:
            current, names = {}, []
            with suppress(OSError):
                names = os.listdir(self.folder)  # noqa: PTH208
            for name in names:  # as plain strings, since there may be 100,000
                try:
                    stat = os.stat(f"{self.folder}/{name}/{RESULT_FILE}")  # noqa: PTH116
                except OSError:
                    continue
                stamp, known = (stat.st_mtime_ns, stat.st_ino), self._read.get(name)
                current[name] = known if known and known[0] == stamp else (stamp, Result.stored(self.folder / name))
            self._read = current
        newest = sorted(current.values(), key=lambda entry: entry[0], reverse=True)
        return [(time_ns / 1e9, result) for (time_ns, _), result in newest if result]

    def results(self) -> list[Result]:
        return [result for _, result in self.written()]

    def require_ours(self) -> None:
        """A user's own sheet of that name, or ours with their columns added, is never written over."""
        path = self.folder / TABLE
        with (
            suppress(FileNotFoundError, PermissionError),
            path.open(encoding="utf-8-sig", errors="replace", newline="") as file,
        ):
            header = next(csv.reader(file), FIRST_COLUMNS)
            others = {name for name in header[3:] if not name.startswith("probability_")}
            if header[:3] != FIRST_COLUMNS or not others <= {*LAST_COLUMNS}:
                raise UsageError(f"{path} is not as SlideMIL wrote it; move it away, or choose another --out")

    def try_refresh(self) -> bool:
        """On Windows, a spreadsheet that has the table open is enough to prevent it."""
        try:
            self.refresh()
        except (OSError, MilError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            log.warning("Cannot write %s now (%s); each slide's own result is safe", self.folder / TABLE, cause)
            return False
        return True

    def refresh(self) -> None:
        self.require_ours()
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".results.lock"):
            results = sorted(self.results(), key=lambda result: result.slide_id)
            classes = list(dict.fromkeys(name for result in results for name in result.probabilities))
            rows: list[list[object]] = [[*FIRST_COLUMNS, *(f"probability_{name}" for name in classes), *LAST_COLUMNS]]
            rows += [
                [
                    *(result.slide_id, result.status, result.label, *map(result.probabilities.get, classes)),
                    *(result.quality.needs_review, result.patches, result.seconds.get("total")),
                    *(result.message or "; ".join(result.quality.reasons), result.model_hash[:12]),
                    *(result.source, result.scored_at, result.threshold, result.rule_in_threshold),
                    *(result.area_mm2, result.largest_region_mm),
                    *(result.patches_encoded, result.promise_mm, result.probability_error),
                    *(len(result.pieces) or None, result.pieces_positive, result.area_note),
                ]
                for result in results
            ]
            write_text(self.folder / TABLE, sheet_text(rows))
            if cases := CaseTable.stored(self.folder):
                cases.write(self.folder, results)
