"""Storing a model's answer and a person's, and the report that shows both."""

from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from mil_engine.core.storage import digest, write_bytes, write_text
from mil_engine.core.timing import Seconds
from mil_engine.outputs.folder import DICOM, EXTRAS, REPORT, VIEW, Output, make_outputs, replace_outputs
from mil_engine.outputs.shown import Shown
from mil_engine.records import legacy
from mil_engine.records.entry import Entry
from mil_engine.records.ledger import Ledger
from mil_engine.records.reviews import Review
from mil_engine.scoring.model import Evidence
from mil_engine.scoring.reading import Reading
from mil_engine.scoring.result import RESULT_FILE, Result

if TYPE_CHECKING:
    from mil_engine.outputs.report import View


def current(ledger: Ledger, entry: Entry, reading: Reading, now: Result, output: Output) -> Result | None:
    """The stored result, if it is of the same input and promises as much. Failures are always tried again."""
    if not (earlier := entry.shown) or earlier.status == "error" or output.redo:
        return None
    stamps = [reading.stamp(now.backend, now.precision, place) for place in (reading.place, *entry.scan.places)]
    stamps.append(legacy.stamp(reading.source, reading.options, now.backend, now.precision))
    is_same = earlier.model_hash == now.model_hash and earlier.input_hash in stamps
    is_whole = not earlier.quality.damaged_patches  # a mended tile may not show in the hash
    asked = output.extras(reading.source) if earlier.label else ()
    has_all = all((ledger.folder / entry.slide_id / name).exists() for name in asked)
    if is_same and is_whole and has_all and not earlier.promises_less_than(now):
        return earlier.model_copy(update={"source": reading.source.place})
    return None


def _kept_as(entry: Entry, result: Result, loses_files: bool) -> str:
    """The name in `earlier/` for what is there now. Empty if the new result is the same or better."""
    if RESULT_FILE in entry.damage:
        return "damaged"
    if not (earlier := entry.answer):
        return ""
    is_alike = (earlier.model_hash, earlier.mpp, earlier.label) == (result.model_hash, result.mpp, result.label)
    if is_alike and not (loses_files or result.promises_less_than(earlier)):
        return ""
    how = digest(earlier.mpp, earlier.promise_mm) if earlier.promise_mm else digest(earlier.mpp)
    return f"{earlier.model_hash[:12]}-{how[:4]}"


def store(
    ledger: Ledger, reading: Reading, result: Result, evidence: Evidence | None, seconds: Seconds, output: Output
) -> Result:
    """Returns `result` with its id and timings. A failure never takes the place of an answer."""
    entry = next(iter(ledger.find("content", reading.place.content)), None)
    if not entry or (not result.label and reading.has_changed()):
        return result  # it is of no slide that is there now
    result, files = result.model_copy(update={"slide_id": entry.slide_id}), {}
    had = {name for name in EXTRAS if (ledger.folder / entry.slide_id / name).exists()}
    if evidence:
        can_make_dicom = reading.source.series and find_spec("highdicom")
        extras = output.extras(reading.source) | (had if can_make_dicom else had - {DICOM})
        shown = entry.but(result=result).shown or result
        with seconds.stage("write"):
            files = make_outputs(Shown(shown, evidence, reading.source.series), extras)
    result = result.model_copy(update={"seconds": seconds.with_total()})
    with ledger.writing():
        if not (entry := ledger.entry(entry.slide_id)) or entry.scan.content != reading.place.content:
            return result
        if entry.answer and not result.label:
            return result.model_copy(update={"message": f"{result.message}; its earlier result is kept"})
        files[RESULT_FILE] = result.model_dump_json(indent=1).encode()
        with ledger.changing(entry.slide_id) as folder:
            replace_outputs(folder, files, _kept_as(entry, result, bool(had - files.keys())))
        entry = update_report(ledger, entry.slide_id)
    return result.with_standing(entry.standing) if entry else result


def stored_view(folder: Path, result: Result) -> "View":
    from mil_engine.outputs.report import View
    from mil_engine.outputs.scene import Scene

    try:
        return View.model_validate_json((folder / VIEW).read_bytes())
    except (OSError, ValueError):
        scene = legacy.stored_scene(folder, result)
        return View(scene=Scene.model_validate_json(scene) if scene else None)


def update_report(ledger: Ledger, slide_id: str) -> Entry | None:
    """Have `report.html` show the answer that stands. One from an earlier release is kept."""
    from mil_engine.outputs.report import slide_report

    with ledger.writing():
        entry = ledger.entry(slide_id)
        if entry and entry.answer and (shown := entry.shown) and entry.scan.reported != entry.report_hash:
            with ledger.changing(slide_id) as folder:
                view = stored_view(folder, shown)
                if not (folder / VIEW).exists() and (folder / REPORT).exists():
                    write_bytes(folder / "earlier" / REPORT, (folder / REPORT).read_bytes())
                    write_text(folder / VIEW, view.model_dump_json())
                write_bytes(folder / REPORT, slide_report(shown, view))
            ledger.amend(slide_id, reported=entry.report_hash)
    return entry


def add_review(ledger: Ledger, entry: Entry, **said: object) -> Entry:
    """`said` holds the fields of a `Review` that a person gives. Read `entry` while `ledger.writing()`."""
    seen = {"model_label": entry.standing.model_label, "model_hash": entry.result.model_hash if entry.result else ""}
    seen |= {"content_hash": entry.content_hash}
    review = Review.model_validate(said | seen | {"reviewed_at": datetime.now(UTC).isoformat(timespec="seconds")})
    if not (entry.reviews and review.repeats(entry.reviews[-1])):
        ledger.add_reviews(entry, [review])
    return update_report(ledger, entry.slide_id) or entry
