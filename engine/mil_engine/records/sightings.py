"""Recording where each scan is seen. A scan is of the case in which it was seen last."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

from mil_engine.cohort.columns import key
from mil_engine.core.threads import MayStop, never_stop
from mil_engine.inputs.discover import Found
from mil_engine.inputs.features.discover import inputs_around
from mil_engine.inputs.identity import Place, has_grown, identify, unopened
from mil_engine.inputs.source import Source, as_text, strip_suffixes
from mil_engine.outputs.folder import OUTPUTS, set_aside
from mil_engine.records.entry import Entry
from mil_engine.records.ledger import Ledger
from mil_engine.records.migration import earlier_entries, merge_twins, merged
from mil_engine.records.scan import SCAN_FILE, Scan
from mil_engine.scoring.result import RESULT_FILE

log = logging.getLogger(__name__)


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
    paths = [as_text(path.absolute()) for path in source.series] or [now.path]
    asked = [*(("path", path) for path in paths), *[("lineage", now.lineage)] * bool(now.lineage)]
    for entry in {entry.slide_id: entry for each in asked for entry in ledger.find(*each)}.values():
        if entry.scan.content == now.content or entry.reviews:
            continue
        for before in (place for place in entry.scan.places if place.member == now.member):
            is_here, is_kin = before.path in paths, before.lineage == now.lineage and not before.is_there()
            is_part = bool(source.series) and is_kin and before.size < now.size
            if (
                (is_here and not entry.is_finished)
                or is_part
                or ((is_here or is_kin) and has_grown(before, source, now))
            ):
                yield entry, before


def _forget(ledger: Ledger, slide_id: str, place: Place) -> None:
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


def _with_place(scan: Scan, place: Place) -> Scan:
    """Without the places that no longer hold it."""
    others = [each for each in scan.places if _slot(each) != _slot(place) and each.is_there()]
    at = next((number for number, each in enumerate(scan.places) if _slot(each) == _slot(place)), len(others))
    return scan.model_copy(update={"content": place.content, "places": [*others[:at], place, *others[at:]]})


def see(ledger: Ledger, source: Source, place: Place) -> Entry | None:
    """Record that `place` holds its scan. None for a file that is missing, if a slide of its name is known."""
    ledger.index.catch_up()
    known = ledger.find("content", place.content)
    if len(known) == 1 and known[0].scan.places == [place] and not known[0].damage:
        return known[0]
    with ledger.writing():
        if source.state() != place.state:  # another process may have recorded what is there now
            place = identify(source)
        ledger.index.refresh([place.name])
        same = [*ledger.find("content", place.content), *earlier_entries(ledger, source, place)]
        if not (place.state or same) and (ledger.find("path", place.path) or ledger.entry(place.name)):
            return None
        entry, freed = merged(ledger, same) if same else None, []
        for half, before in list(_unfinished(ledger, source, place)):
            if not entry or half.slide_id != entry.slide_id:
                _forget(ledger, half.slide_id, before)
                freed += [half.slide_id] * (before.name == place.name and not ledger.entry(half.slide_id))
        scan = _with_place(entry.scan if entry else Scan(), place)
        if entry and scan == entry.scan and SCAN_FILE not in entry.damage:
            return entry
        now = ledger.save(entry.slide_id if entry else next(iter(freed), "") or ledger.free_id(place.name), scan)
    if now and entry and {each.case for each in entry.filings} - {each.case for each in now.filings}:
        log.warning("%s has left case %s; it is now at %s", now.slide_id, entry.filings[-1].name, place.path)
    elif now and not entry and now.slide_id != place.name:
        log.info("%s is stored as %s, since its name is taken", source.path, now.slide_id)
    return now


def _may_matter(ledger: Ledger, source: Source) -> bool:
    """Whether it has a case, or may be a known scan. The others are read only when they are scored."""
    place = unopened(source)
    clues = {"path": place.path, "name": key(place.name), "lineage": place.lineage, "size": str(place.size)}
    return bool(place.state) and (
        bool(ledger.index.filer.file(source)) or any(ledger.index.ids(*each, most=1) for each in clues.items())
    )


def _passed_over(found: Found) -> Iterator[Source]:
    """A picture that is named after a slide, such as `A1_label.jpg`, is part of that slide."""
    slides = {(slide.path.parent, slide.name) for slide in found.slides}
    for path in found.passed_over:
        name = as_text(strip_suffixes(path.name))
        stems = (name[:end] for end in range(1, len(name) + 1) if not name[end : end + 1].isalnum())
        if path.is_dir():
            yield Source(name, path / "*")
        elif not any((path.parent, stem) in slides for stem in stems):
            yield Source(name or "_", path)


def _note_passed_over(ledger: Ledger, found: Found, scanned: set[Path]) -> None:
    """Each one keeps its case from being negative, until it is scored, removed or withdrawn."""
    present = {
        source.place: source
        for source in _passed_over(found)
        if ledger.index.filer.file(source) and not (source.path.name == "*" and source.path.parent in scanned)
    }
    for entry in ledger.find("is", "passed over"):
        path = Path(entry.place.path.removesuffix("*"))
        if entry.place.path not in present and not entry.reviews and path.parent.is_dir():
            with ledger.writing():
                _forget(ledger, entry.slide_id, entry.place)
    for source in present.values():
        if not ledger.index.ids("path", source.place, most=1):
            with ledger.writing():
                scan = Scan(content=(place := unopened(source)).content, places=[place], passed_over=True)
                if not ledger.find("path", source.place):
                    ledger.save(ledger.free_id(source.name), scan)


def survey(ledger: Ledger, confined: Path | None = None, may_stop: MayStop = never_stop) -> None:
    """Bring the records up to date with the scanned folders, and with `confined`, out of which no link is followed."""
    ledger.index.sweep(may_stop)
    merge_twins(ledger)
    scanned = {*(ledger.index.rule.inputs if ledger.index.rule else ()), *([confined.absolute()] if confined else ())}
    found = inputs_around(sorted(scanned))
    for source in _changed(ledger, found.slides, may_stop):
        if confined and source.path.is_relative_to(confined.absolute()) and not source.lies_within(confined):
            found.passed_over.append(source.path)
            found.slides.remove(source)
        elif _may_matter(ledger, source):
            see(ledger, source, identify(source))
    _note_passed_over(ledger, found, scanned)
    for entry in ledger.find("is", "copied"):
        if 0 < sum(place.is_there() for place in entry.scan.places) < len(entry.scan.places):
            with ledger.writing():
                for now in ledger.find("content", entry.scan.content):
                    ledger.amend(now.slide_id, places=[*filter(Place.is_there, now.scan.places)] or now.scan.places)
    ledger.index.judge(may_stop)


def _changed(ledger: Ledger, slides: Iterable[Source], may_stop: MayStop) -> Iterator[Source]:
    recorded = {value for (value,) in ledger.index.select("SELECT value FROM lookups WHERE kind = 'state'")}
    for source in list(slides):
        may_stop()
        if source.state() + source.place not in recorded:
            yield source
