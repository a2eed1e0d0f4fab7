"""`results.csv` and `cases.csv`: the answers that stand, whichever run or machine gave them."""

import csv
import json
import logging
import time
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from mil_engine.cohort.grouping import Grouping
from mil_engine.core.errors import MilError, UsageError, first_line
from mil_engine.core.storage import clear_partial, write_bytes, write_text
from mil_engine.core.threads import MayStop, never_stop
from mil_engine.model.bundle import Manifest
from mil_engine.outputs.text import sheet_text
from mil_engine.records import rows
from mil_engine.records.answers import update_report
from mil_engine.records.cases import Case
from mil_engine.records.index import Index
from mil_engine.records.ledger import CASES, RESULTS, Ledger
from mil_engine.records.rule import RULE_FILE, CaseRule, with_inputs
from mil_engine.records.scan import HIDDEN
from mil_engine.records.survey import survey

log = logging.getLogger(__name__)

SOON_S, TABLES_LOCK = 2, ".results.lock"
CASE_COLUMNS = ["case_id", "label", "model_label", "reviewed_by", "answer", "needs_review", "reasons", "slides"]
CASE_COLUMNS += ["not_scored", "slide_ids", "withdrawn", "value"]
COLUMNS = {RESULTS: rows.COLUMNS, CASES: CASE_COLUMNS}
ALWAYS = {RESULTS: {"slide_id", "status", "label"}, CASES: {"case_id", "label", "answer"}}


class TableError(MilError):
    """A table or report cannot be brought up to date."""


def results_text(index: Index) -> str:
    stored = [content for (content,) in index.select("SELECT json FROM cells WHERE json NOT NULL ORDER BY id")]
    classes = [*dict.fromkeys(name for each in stored for name in json.JSONDecoder().raw_decode(each, 1)[0])]
    at = rows.PROBABILITIES_AT

    def lines() -> Iterable[list[object]]:
        yield [*rows.COLUMNS[:at], *(f"probability_{name}" for name in classes), *rows.COLUMNS[at:]]
        for chances, *cells in map(json.loads, stored):
            yield [*cells[:at], *map(chances.get, classes), *cells[at:]]

    return sheet_text(lines())


def cases_text(index: Index) -> str:
    if index.rule_error or not index.rule:
        raise TableError(index.rule_error)
    classes = index.rule.task.classes
    cases = (Case.model_validate_json(each) for (each,) in index.select("SELECT json FROM cases ORDER BY case_id"))
    lines = [
        [
            *(case.case_id, case.label, case.model_label, case.reviewed_by, case.answer),
            *(bool(case.reasons), "; ".join(case.reasons), len(case.slide_ids), case.not_scored),
            *("; ".join(case.slide_ids), "; ".join(case.withdrawn), case.value),
            *(case.probabilities.get(name) if case.model_label else None for name in classes),
        ]
        for case in cases
    ]
    return sheet_text([[*CASE_COLUMNS, *(f"probability_{name}" for name in classes)], *lines])


def require_ours(path: Path) -> None:
    """A user's own sheet of that name, or ours with their columns added, is never written over."""
    with (
        suppress(FileNotFoundError, NotADirectoryError, PermissionError),
        path.open(encoding="utf-8-sig", errors="replace", newline="") as file,
    ):
        header = {name for name in next(csv.reader(file), COLUMNS[path.name]) if not name.startswith("probability_")}
        if not ALWAYS[path.name] <= header <= {*COLUMNS[path.name]}:
            raise UsageError(f"{path} is not as SlideMIL wrote it; move it away, or choose another --out")


def keep_cases(folder: Path, grouping: Grouping, manifest: Manifest, inputs: Iterable[Path]) -> None:
    """From now on the folder has a `cases.csv`. An empty `grouping` leaves it the one it has, or none."""
    if not (grouping.checked() or CaseRule.stored(folder)):
        return
    require_ours(folder / CASES)
    with FileLock(folder / TABLES_LOCK):
        earlier = CaseRule.stored(folder)
        rule = CaseRule(
            grouping=grouping.checked() or (earlier.grouping if earlier else grouping),
            task=manifest.task,
            class_order=(manifest.card and manifest.card.class_order) or [],
            inputs=with_inputs(earlier.inputs if earlier else (), inputs, grouping.by_folder),
        )
        if rule != earlier:
            write_text(folder / RULE_FILE, rule.model_dump_json())


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", "") or first_line(error)


def _write(path: Path, text: Callable[[], str]) -> None:
    require_ours(path)
    try:
        content = text().encode()
        if not (path.is_file() and path.read_bytes() == content):
            write_bytes(staged := path.parent / HIDDEN / path.name, content)
            staged.replace(path)
    except (OSError, MilError):
        with suppress(OSError):  # or it would go on giving answers that have been overturned
            path.unlink()
        raise


def publish(ledger: Ledger) -> None:
    """Write the tables, and the reports that are behind. One that fails does not hold up the others."""
    index, folder, faults = ledger.index, ledger.folder, []

    def attempt(name: str, work: Callable[[], object]) -> None:
        try:
            work()
        except (OSError, MilError) as error:
            faults.append(f"{folder / name} is not up to date ({_cause(error)})")

    with FileLock(folder / TABLES_LOCK):
        clear_partial(folder / HIDDEN)
        index.catch_up()
        index.judge()
        attempt(RESULTS, lambda: _write(folder / RESULTS, lambda: results_text(index)))
        if index.rule or index.rule_error:
            attempt(CASES, lambda: _write(folder / CASES, lambda: cases_text(index)))
    attempt("*/report.html", lambda: [update_report(ledger, each) for each in index.ids("is", "unreported")])
    if faults:
        raise TableError(f"{'; '.join(faults)}. Each slide's own result is safe")


def _remove_tables(folder: Path) -> None:
    for name in (RESULTS, CASES):
        with suppress(OSError, MilError):
            require_ours(folder / name)
            (folder / name).unlink()


def survey_for_tables(ledger: Ledger, confined: Path | None = None, may_stop: MayStop = never_stop) -> None:
    """A slide that could not be recorded would be missing from its case, so the tables go if that happens."""
    try:
        survey(ledger, confined, may_stop)
    except (OSError, MilError) as error:
        _remove_tables(ledger.folder)
        raise TableError(f"the tables in {ledger.folder} cannot be brought up to date ({_cause(error)})") from error


def publish_soon(ledger: Ledger, confined: Path | None = None) -> None:
    """For a process that has to end. What cannot be done in a moment is left to the next, and said."""
    deadline = time.monotonic() + SOON_S

    def stop_if_late() -> None:
        if time.monotonic() > deadline:
            raise CancelledError

    try:
        survey(ledger, confined, stop_if_late)
    except (CancelledError, OSError, MilError):
        if ledger.index.rule or not ledger.index.is_ready:  # a slide that was not seen would be missing from its case
            log.warning("The tables in %s are not up to date; the next run makes them again", ledger.folder)
            _remove_tables(ledger.folder)
            return
    try:
        publish(ledger)
    except (OSError, MilError) as error:
        log.error("%s", error)
