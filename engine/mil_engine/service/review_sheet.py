"""`reviews.csv`: the reviewers' labels, as a sheet that `mil-train` and `mil-validate` read as it is."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import PurePath

from mil_engine.cohort.columns import SPLITS, key
from mil_engine.inputs.source import strip_suffixes
from mil_engine.outputs.text import sheet_text
from mil_engine.scoring.cases import Case
from mil_engine.scoring.result import Result
from mil_engine.service.reviews import Review, ReviewError
from mil_engine.service.scans import ScanFolder, SlideGoneError, name_of
from mil_engine.service.worklist import Entry

# With `patient_id` and `split` named, the reader takes no other column for either.
COLUMNS = ["slide_id", "patient_id", "label", "split", "verdict", "model_label", "reviewer_label", "note", "reviewer"]
COLUMNS += ["reviewed_at", "result_id"]


def _free_text(text: str) -> str:
    """A column in which most cells say "test" would still be a second split."""
    return f"“{text}”" if key(text) in SPLITS else text


def _place(entry: Entry, result: Result, scans: ScanFolder, is_latest: bool) -> str | None:
    """Where its slide is or was. None if a label by that name could land on another slide."""
    now = scans.at_its_path(result)
    if now and is_latest and now.path.stat().st_ctime < entry.when.timestamp():
        return result.source
    if not (now or scans.named(name_of(result))):
        return result.source if is_latest else None
    try:
        return scans.slide_of(result).place
    except SlideGoneError:
        return None


def _path_cell(place: str, name: str, folders: Counter[tuple[str, PurePath]]) -> str:
    """The reader tells namesakes by their folders, so a second one in a folder gets another spelling of that."""
    path = PurePath(place)
    path = path if strip_suffixes(path.name) == name else path.parent  # a DICOM series has its folder's name
    folders[key(name), path.parent] += 1
    return path.anchor + "./" * (folders[key(name), path.parent] - 1) + str(path).removeprefix(path.anchor)


def _renamed_id(result: Result, scans: ScanFolder) -> str:
    """The id of the result that its slide has under its present name."""
    if twins := scans.twins(result):
        with suppress(SlideGoneError):
            name = scans.slide_of(result).name
            return next((each for each in (result, *twins) if name_of(each) == name), result).slide_id
    return result.slide_id


def _latest_reviews(entries: Sequence[Entry], scans: ScanFolder) -> dict[str, Review]:
    """By id. A review follows its slide to a new name."""
    found = [
        (review.reviewed_at, entry.when, _renamed_id(entry.result, scans), review)
        for entry in entries
        if entry.result and (review := entry.review)
    ]
    return {slide_id: review for _, _, slide_id, review in sorted(found, key=lambda each: each[:2])}


def review_sheet(entries: Sequence[Entry], cases: Mapping[str, Case], scans: ScanFolder) -> str:
    """A row for each reviewed slide, with its latest review."""
    if unreadable := next((entry.review_error for entry in entries if entry.review_error), None):
        raise ReviewError(unreadable)
    by_time = sorted(entries, key=lambda entry: (entry.when, len(entry.slide_id), entry.slide_id))
    results = [result for entry in by_time if (result := entry.result or entry.failure)]
    names = Counter(key(name_of(result)) for result in results)
    # Format 1 recorded no path, so any later namesake may have taken such a slide's place.
    latest = {place: result for result in results for place in (result.source, key(name_of(result)))}
    rows, folders, reviews = [COLUMNS], Counter[tuple[str, PurePath]](), _latest_reviews(entries, scans)
    for entry in sorted(entries, key=lambda entry: entry.slide_id):
        if not ((result := entry.result) and (review := reviews.get(entry.slide_id))):
            continue
        name, case = name_of(result), cases.get(entry.slide_id)
        if (place := _place(entry, result, scans, latest[result.source or key(name)] is result)) is None:
            cell, label = f"{entry.slide_id} (gone)", ""
        else:
            cell, label = _path_cell(place, name, folders) if names[key(name)] > 1 else name, review.label
        verdict = "agreed" if review.agreed else "corrected"
        rest = verdict, review.model_label or "", review.label, review.note, review.reviewer, review.reviewed_at
        rows.append([cell, case.case_id if case else "", label, "", *map(_free_text, (*rest, entry.slide_id))])
    return sheet_text(rows)
