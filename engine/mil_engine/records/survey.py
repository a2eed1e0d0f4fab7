"""Looking through the scanned folders, for slides that have moved, that wait, or that are passed over."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from mil_engine.cohort.columns import key
from mil_engine.core.threads import MayStop, never_stop
from mil_engine.inputs.discover import Found
from mil_engine.inputs.features.discover import inputs_around
from mil_engine.inputs.identity import Place, identify, unopened
from mil_engine.inputs.source import Source, as_text, full_path, strip_suffixes
from mil_engine.records.ledger import Ledger
from mil_engine.records.migration import merge_twins
from mil_engine.records.scan import Scan
from mil_engine.records.sightings import forget, see, with_place

ABOUT_A_SLIDE = re.compile(r"[\W_]*(label|macro|thumb(nail)?|overview|preview|barcode)$", re.IGNORECASE)


def _may_matter(ledger: Ledger, source: Source) -> bool:
    """Whether it has a case, or may be a known scan. The others are read only when they are scored."""
    place = unopened(source)
    clues = {"path": place.path, "name": key(place.name), "lineage": place.lineage, "size": str(place.size)}
    is_new_link = source.path.is_symlink() and not ledger.index.ids("path", place.path, most=1)  # though it is broken
    if not (place.state or is_new_link):
        return False
    return bool(ledger.index.filer.file(source)) or any(ledger.index.ids(*each, most=1) for each in clues.items())


def _passed_over(found: Found) -> Iterator[Source]:
    """A picture that is named after a slide, such as `A1_label.jpg`, is part of that slide."""
    slides = {(slide.path.parent, slide.name) for slide in found.slides}
    for path in found.passed_over:
        name = as_text(strip_suffixes(path.name))
        if path.is_dir():
            yield Source(name, path / "*")
        elif (path.parent, strip_suffixes(ABOUT_A_SLIDE.sub("", name))) not in slides or path.is_symlink():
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
                forget(ledger, entry.slide_id, entry.place)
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
    confined = confined and full_path(confined)
    scanned = [*filter(None, [confined]), *(ledger.index.rule.inputs if ledger.index.rule else ())]
    found = inputs_around({path.resolve(): path for path in reversed(scanned)}.values())
    for source in _unrecorded(ledger, found.slides, may_stop):
        if confined and source.path.is_relative_to(confined) and not source.lies_within(confined):
            found.passed_over.append(source.path)
        elif _may_matter(ledger, source):
            see(ledger, source, identify(source), was_asked_for=False)
    _note_passed_over(ledger, found, set(scanned))
    for entry in (*ledger.find("is", "copied"), *ledger.find("is", "refiled")):
        there = [*filter(Place.is_there, entry.scan.places)]
        if there and with_place(ledger, entry, there[-1]) != entry.scan:
            see(ledger, there[-1].source(), there[-1], was_asked_for=False)
    ledger.index.judge(may_stop)


def _unrecorded(ledger: Ledger, slides: Iterable[Source], may_stop: MayStop) -> Iterator[Source]:
    recorded = {value for (value,) in ledger.index.select("SELECT value FROM lookups WHERE kind = 'state'")}
    for source in slides:
        may_stop()
        if source.state() + source.place not in recorded:
            yield source
