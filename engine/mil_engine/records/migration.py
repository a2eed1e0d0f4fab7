"""Taking over the folders of earlier releases. Each step is whole in itself, so a kill costs nothing."""

import math
from collections.abc import Sequence
from contextlib import suppress

from mil_engine.cohort.columns import key
from mil_engine.core.errors import UsageError
from mil_engine.inputs.identity import Place, identify
from mil_engine.inputs.source import Source
from mil_engine.records import legacy
from mil_engine.records.entry import Entry
from mil_engine.records.ledger import Ledger

AT_ONCE = 100


def _differ(one: Entry, other: Entry) -> bool:
    """The earlier hash was too sparse to tell all scans apart."""
    a, b = one.answer, other.answer
    if one.scan.content or not (a and b and (a.model_hash, a.mpp) == (b.model_hash, b.mpp)):
        return False
    pairs = zip(a.probabilities.values(), b.probabilities.values(), strict=True)
    return a.patches != b.patches or not all(math.isclose(x, y, abs_tol=0.05) for x, y in pairs)


def merged(ledger: Ledger, entries: Sequence[Entry]) -> Entry:
    """Earlier releases gave a renamed slide a second folder. The latest answer's takes over, and the others stay."""
    *others, kept = sorted(entries, key=lambda entry: (bool(entry.answer), entry.when, -len(entry.slide_id)))
    for other in others:
        if other.damage:
            continue
        ledger.add_reviews(kept, other.reviews, in_order_of_time=True)
        scan, copies = kept.scan, filter(Place.is_there, other.scan.places)
        places = {place.path: place for place in (*copies, *scan.places)}
        changes = {
            "content": scan.content or other.scan.content,
            "former": sorted({*scan.former, *other.scan.former}),
            "places": [*places.values()],
            "same_as": "",
            "mpp": scan.mpp or other.scan.mpp,
        }
        kept = ledger.save(kept.slide_id, scan.model_copy(update=changes)) or kept
        ledger.save(other.slide_id, other.scan.model_copy(update={"same_as": kept.slide_id}))
    return kept


def merge_twins(ledger: Ledger) -> None:
    query = "SELECT kind, value FROM lookups WHERE kind = ? AND value != '' GROUP BY value HAVING count(*) > 1"
    for kind, value in (*ledger.index.select(query, "former"), *ledger.index.select(query, "content")):
        with ledger.writing():
            twins = [entry for entry in ledger.find(kind, value) if not entry.damage]
            if twins and not any(_differ(twins[0], other) for other in twins):
                merged(ledger, twins)


def earlier_entries(ledger: Ledger, source: Source, place: Place) -> list[Entry]:
    """Those of earlier formats that are of this scan."""
    if not (place.size and ledger.index.ids("is", "unmatched", most=1)):
        return []
    file_hash = source.file_hash()

    def is_of_another(entry: Entry) -> bool:
        others = (each.source() for each in entry.scan.places if each.path != place.path)
        return any(each.file_hash() == file_hash and identify(each).content != place.content for each in others)

    found = [entry for entry in ledger.find("former", file_hash) if file_hash and not is_of_another(entry)]
    if len(found) > 1:
        found = [entry for entry in found if entry.place.path == place.path or entry.place.name == place.name][:1]
    if (named := ledger.entry(place.name)) and not (named.scan.places or named.scan.content or found):
        return [named]  # its result is damaged, and only its name tells what it was
    if named and named.scan.former == [""] and not named.scan.content and named.result:
        with suppress(UsageError):
            is_its = not named.is_finished or legacy.is_slide_of(source, named.result)
            found += [named] * (is_its and key(named.place.name) == key(place.name))
    return found


def migrate_some(ledger: Ledger) -> bool:
    """Write `scan.json` for some of the folders that lack it, or its cases. Returns whether there were any."""
    with ledger.writing():
        for slide_id in (ids := ledger.index.ids("is", "unmigrated", AT_ONCE)):
            if entry := ledger.entry(slide_id):
                ledger.save(slide_id, entry.with_cases_seen())
    return bool(ids)
