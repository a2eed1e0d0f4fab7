"""`reviews.csv`: people's labels, as a sheet that `mil-train` and `mil-validate` read as it is."""

from collections import Counter
from functools import cache
from pathlib import PurePath

from mil_engine.cohort.columns import SPLITS, key
from mil_engine.inputs.source import strip_suffixes
from mil_engine.outputs.text import sheet_text
from mil_engine.records.entry import Entry
from mil_engine.records.ledger import Ledger
from mil_engine.records.reviews import opinions

# With `patient_id` and `split` named, the reader takes no other column for either.
COLUMNS = ["slide_id", "patient_id", "label", "split", "verdict", "model_label", "reviewer_label", "note", "reviewer"]
COLUMNS += ["reviewed_at", "result_id"]


def _free_text(text: str | None) -> str:
    """A column in which most cells say "test" would still be a second split."""
    return f"“{text}”" if key(text or "") in SPLITS else text or ""


def _path_cell(place: str, name: str, folders: Counter[tuple[str, PurePath]]) -> str:
    """The reader tells namesakes by their folders, so a second one in a folder gets another spelling of that."""
    path = PurePath(place)
    path = path if strip_suffixes(path.name) == name else path.parent  # a DICOM series has its folder's name
    folders[key(name), path.parent] += 1
    return path.anchor + "./" * (folders[key(name), path.parent] - 1) + str(path).removeprefix(path.anchor)


def label_sheet(ledger: Ledger) -> str:
    """A row for each slide that somebody has answered for. `survey` should have run."""
    index, lines, folders = ledger.index, [COLUMNS], Counter[tuple[str, PurePath]]()

    @cache
    def is_in_use(name: str) -> bool:
        places = (place for entry in index.entries(index.ids("name", name)) for place in entry.scan.places)
        return any(key(place.name) == name and place.is_there() for place in places)

    def is_displaced(entry: Entry) -> bool:
        """Whether a label by its name could land on another scan."""
        later = (each.written > entry.written for each in index.entries(index.latest("path", entry.place.path, 1)))
        return not entry.place.is_there() and (
            is_in_use(key(entry.place.name)) or (entry.place.path != "" and any(later))
        )

    for entry in index.entries(index.ids("is", "reviewed")):
        if not (said := opinions(entry.readable_reviews())):
            continue
        review, place, verdict = said[-1], entry.place, entry.standing.verdict
        cell, label = place.name, entry.standing.label if verdict in ("agreed", "corrected") else None
        verdict = ("agreed" if review.agreed else "corrected") if label else verdict
        if len(index.ids("name", key(place.name), most=2)) > 1 or len(entry.scan.places) > 1:
            is_gone = is_displaced(entry) or not place.path
            cell, label = (
                (f"{entry.slide_id} (gone)", None) if is_gone else (_path_cell(place.path, cell, folders), label)
            )
        rest = verdict, review.model_label, review.label, review.note, review.reviewer, review.reviewed_at
        case_id = entry.filings[-1].name if entry.filings else ""
        lines.append([cell, case_id, label or "", "", *map(_free_text, (*rest, entry.slide_id))])
    return sheet_text(lines)
