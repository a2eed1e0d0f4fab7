"""`results.csv`: a row for every result in a folder, whichever run or machine wrote it."""

import threading
from pathlib import Path

from filelock import FileLock

from mil_engine.core.storage import write_text
from mil_engine.outputs.text import csv_text
from mil_engine.scoring.result import RESULT_FILE, Result


class ResultsTable:
    """The slides' own `result.json` files are the record, so the table can hold no stale or doubled row."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._read: dict[Path, tuple[tuple[int, int], Result | None]] = {}
        self._lock = threading.Lock()

    def results(self) -> list[Result]:
        """Newest first. Only files that changed since the last call are read."""
        with self._lock:
            current = {}
            for slide in self.folder.glob("*"):
                try:
                    stat = (slide / RESULT_FILE).stat()
                except OSError:
                    continue
                stamp, known = (stat.st_mtime_ns, stat.st_ino), self._read.get(slide)
                current[slide] = known if known and known[0] == stamp else (stamp, Result.stored(slide))
            self._read = current
        return [result for _, result in sorted(current.values(), key=lambda entry: entry[0], reverse=True) if result]

    def refresh(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".results.lock"):
            results = sorted(self.results(), key=lambda result: result.slide_id)
            classes = list(dict.fromkeys(name for result in results for name in result.probabilities))
            header = ["slide_id", "status", "label", *(f"probability_{name}" for name in classes)]
            rows: list[list[object]] = [[*header, "needs_review", "patches", "seconds", "message", "model_hash"]]
            rows += [
                [
                    *(result.slide_id, result.status, result.label, *map(result.probabilities.get, classes)),
                    *(result.quality.needs_review, result.patches, result.seconds.get("total")),
                    *(result.message or "; ".join(result.quality.reasons), result.model_hash[:12]),
                ]
                for result in results
            ]
            write_text(self.folder / "results.csv", csv_text(rows))
