"""Recording where each scan is seen. A scan is of the case in which it was seen last."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from mil_engine.inputs.identity import Place, has_grown, identify
from mil_engine.inputs.source import Source, as_text, full_path
from mil_engine.outputs.folder import OUTPUTS, set_aside
from mil_engine.records.entry import Entry
from mil_engine.records.ledger import Ledger
from mil_engine.records.migration import earlier_entries, merged
from mil_engine.records.rows import with_member
from mil_engine.records.scan import SCAN_FILE, Scan
from mil_engine.scoring.result import RESULT_FILE

log = logging.getLogger(__name__)

RECENT = 8  # of the scans that have lain at one path, only the latest can have been half of the present one


def _slot(place: Place) -> tuple[str, str | None]:
    return place.path, place.member


def place_of(ledger: Ledger, source: Source) -> Place:
    """A file that is as it was recorded need not be read."""
    ledger.index.catch_up()
    for entry in ledger.find("state", (state := source.state()) + source.place):
        for place in entry.scan.places:
            if (place.state, place.path) == (state, source.place) and (place.header or source.is_features):
                return place
    return identify(source)


def entry_of(ledger: Ledger, source: Source, place: Place) -> Entry | None:
    """It changes nothing."""
    return next(iter(ledger.find("content", place.content) or earlier_entries(ledger, source, place)), None)


def _unfinished(ledger: Ledger, source: Source, now: Place) -> Iterator[tuple[Entry, Place]]:
    """What was recorded of this file while it was being written, and what was never read and is now written over."""
    paths = [as_text(full_path(path)) for path in source.series] or [now.path]
    asked = [("path", path) for path in paths] + ([("lineage", now.lineage)] if now.lineage else [])
    ids = {
        each: None
        for kind, value in asked
        for each in ledger.index.latest(kind, with_member(value, now.member), RECENT)
    }
    for entry in filter(None, map(ledger.entry, ids)):
        if entry.scan.content == now.content or entry.reviews:
            continue
        for before in (place for place in entry.scan.places if place.member == now.member):
            is_here, is_kin = before.path in paths, before.lineage == now.lineage and not before.is_there()
            is_part = is_kin and before.size < now.size and (bool(source.series) or not before.size)
            if (
                (is_here and not entry.is_finished)
                or is_part
                or ((is_here or is_kin) and has_grown(before, source, now))
            ):
                yield entry, before


def forget(ledger: Ledger, slide_id: str, place: Place) -> None:
    if not (entry := ledger.entry(slide_id)):
        return
    if rest := [each for each in entry.scan.places if each != place]:
        ledger.amend(slide_id, places=rest)
        return
    with ledger.changing(slide_id) as folder:
        if entry.answer or entry.damage:
            set_aside(folder, "unfinished")
        for name in (*OUTPUTS, RESULT_FILE, SCAN_FILE):
            (folder / name).unlink(missing_ok=True)


def _needed(ledger: Ledger, places: list[Place], latest: Place) -> list[Place]:
    """Those that hold it, and of the others one for each further case. A copy that is archived stays in its case."""

    def case(place: Place) -> tuple[str, ...]:
        filing = ledger.index.filer.file(Source(place.name, Path(place.path), place.member))
        return (filing.case,) if filing else ()

    def is_alias(place: Place) -> bool:
        return case(place) == case(latest) and os.path.realpath(place.path) == os.path.realpath(latest.path)

    there = [
        each
        for each in places
        if each == latest or (each.is_there() and not (each.state == latest.state and is_alias(each)))
    ]
    gone = {case(each): each for each in places if case(each) and case(each) not in map(case, there)}
    return [*gone.values(), *there]


def with_place(ledger: Ledger, entry: Entry | None, place: Place) -> Scan:
    """If it is new there, it has moved from the places that no longer hold it."""
    scan = entry.scan if entry else Scan()
    if entry and not entry.seen_in:
        scan = entry.with_cases_seen()
    if _slot(place) in map(_slot, scan.places):
        places = [place if _slot(each) == _slot(place) else each for each in scan.places]
    else:
        places = [*filter(Place.is_there, scan.places), place]
    scan = scan.model_copy(update={"content": place.content, "places": _needed(ledger, places, place)})
    return ledger.index.filed(Entry(slide_id="", scan=scan)).with_cases_seen()


def see(ledger: Ledger, source: Source, place: Place, was_asked_for: bool = True) -> Entry | None:
    """Record that `place` holds its scan. A missing file counts only if it `was_asked_for`, and has no namesake."""
    ledger.index.catch_up()
    known = ledger.find("content", place.content)
    if len(known) == 1 and not known[0].damage and known[0].scan == with_place(ledger, known[0], place):
        return known[0]
    with ledger.writing():
        if source.state() != place.state:  # another process may have recorded what is there now
            place = identify(source)
        ledger.index.refresh([place.name])
        same = [*ledger.find("content", place.content), *earlier_entries(ledger, source, place)]
        is_no_loss = (not was_asked_for or ledger.entry(place.name)) and not os.path.lexists(source.path)
        if not (place.state or same) and (ledger.index.ids("path", place.path, most=1) or is_no_loss):
            return None
        entry, freed = merged(ledger, same) if same else None, []
        for half, before in list(_unfinished(ledger, source, place)):
            if not entry or half.slide_id != entry.slide_id:
                forget(ledger, half.slide_id, before)
                freed += [half.slide_id] * (before.name == place.name and not ledger.entry(half.slide_id))
        scan = with_place(ledger, entry, place)
        if entry and scan == entry.scan and SCAN_FILE not in entry.damage:
            return entry
        now = ledger.save(entry.slide_id if entry else next(iter(freed), "") or ledger.free_id(place.name), scan)
    if now and entry and (left := entry.cases.keys() - now.cases.keys()):
        log.warning("%s has left case %s; it is now at %s", now.slide_id, entry.cases[min(left)], place.path)
    elif now and not entry and now.slide_id != place.name:
        log.info("%s is stored as %s, since its name is taken", source.path, now.slide_id)
    return now
