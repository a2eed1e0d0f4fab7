"""What the index keeps of a slide, for lookups, for the worklist and for `results.csv`."""

from collections.abc import Iterator
from datetime import date
from enum import IntEnum

from mil_engine.cohort.columns import key
from mil_engine.records.cases import Case
from mil_engine.records.entry import Entry

FILTERS = ("all", "positive", "flagged", "failed", "unreviewed", "disputed", "dismissed", "withdrawn")


class Urgency(IntEnum):
    POSITIVE = 0
    FAILED = 1
    FLAGGED = 2
    OTHER = 3
    WAITING = 4
    DONE = 5


def group_of(entry: Entry) -> str:
    """Slides are judged together with those of their group. One that has no case is a group alone."""
    return entry.filings[-1].case if entry.filings else f"/{entry.slide_id}/"


def with_member(value: str, member: str | None) -> str:
    """The slides of one `.npz` share a file."""
    return value if member is None else f"{value}/{member}"


def lookups(entry: Entry) -> Iterator[tuple[str, str]]:
    """The kinds and values under which it is found."""
    scan = entry.scan
    yield "group", group_of(entry)
    yield from (("group", case) for case in (*entry.cases, *entry.left))
    yield from [("content", scan.content)] if scan.content else (("former", each) for each in scan.former)
    for place in scan.places:
        yield from (("path", with_member(place.path, place.member)), ("name", key(place.name)))
        if place.state and not scan.passed_over:
            yield from (
                ("state", place.state + place.path),
                ("lineage", with_member(place.lineage, place.member)),
                ("size", str(place.size)),
            )
    states = {
        "copied": len(scan.places) > 1,
        "passed over": scan.passed_over,
        "reviewed": entry.reviews or entry.damage,
        "unmigrated": not entry.is_migrated or (entry.cases and not entry.seen_in and not entry.damage),
        "refiled": entry.seen_in and entry.cases.keys() - entry.seen_in,
        "unmatched": not scan.content,
        "unreported": entry.answer and scan.reported != entry.report_hash,
    }
    yield from (("is", name) for name, holds in states.items() if holds)


def is_positive(entry: Entry, label: str | None) -> bool:
    return bool(entry.answer and label and entry.answer.negative_class not in (None, label))


def filters_of(entry: Entry) -> set[str]:
    """Those that it passes. A slide is positive if the model or a reviewer says so."""
    standing = entry.standing
    if standing.verdict == "withdrawn":
        return {"all", "withdrawn"}
    passed = {
        "all": not entry.is_dismissed,
        "positive": is_positive(entry, standing.label) or is_positive(entry, standing.model_label),
        "flagged": entry.answer and standing.needs_review,
        "failed": entry.failure and not entry.is_dismissed,
        "unreviewed": entry.answer and (entry.is_reopened or not standing.verdict),
        "disputed": standing.verdict == "disputed",
        "dismissed": entry.is_dismissed,
    }
    return {name for name, passes in passed.items() if passes}


def urgency_of(entry: Entry) -> Urgency:
    passed = filters_of(entry)
    is_open, is_waiting = "unreviewed" in passed, not entry.result and "withdrawn" not in passed
    holds = (
        (is_open and "positive" in passed) or "disputed" in passed,
        "failed" in passed,
        "flagged" in passed,
        is_open,
        is_waiting,
        True,
    )
    return Urgency(holds.index(True))


def rank_of(entry: Entry) -> str:
    """Text that sorts the most urgent first; then the latest day, the likeliest to be positive, and the newest."""
    urgency, answer = urgency_of(entry), entry.answer
    negative = answer.probabilities.get(answer.negative_class or "", 1) if answer and urgency < Urgency.DONE else 1
    days = date.max.toordinal() - entry.when.toordinal()
    return f"{urgency}1{days:07}{negative:.6f}{10**11 - entry.when.timestamp():011.0f}"


def rank_of_case(case: Case | None, ranks: list[str]) -> str:
    """It stands where its most urgent slide would, and ahead of its equals if it needs review."""
    first = min(ranks)
    return f"{first[0]}0{first[2:]}" if case and case.reasons and int(first[0]) == Urgency.OTHER else first


def words_of(entry: Entry, case: Case | None) -> str:
    """What a search looks through."""
    said = [each for review in entry.reviews for each in (review.note, review.reviewer)]
    known = entry.slide_id, entry.standing.label, entry.standing.model_label, case.case_id if case else ""
    return key("\n".join(filter(None, [*known, *(place.path for place in entry.scan.places), *said])))


COLUMNS = ["slide_id", "status", "label", "model_label", "reviewed_by"]
COLUMNS += ["needs_review", "patches", "seconds", "message", "model_hash", "source", "scored_at"]
COLUMNS += ["threshold", "rule_in_threshold", "area_mm2", "largest_region_mm"]
COLUMNS += ["patches_encoded", "promise_mm", "probability_error", "pieces", "pieces_positive", "area_note"]
COLUMNS += ["verdict", "name", "copies", "value"]
PROBABILITIES_AT = COLUMNS.index("needs_review")


def cells_of(entry: Entry) -> list[object] | None:
    """Its probabilities by class, and then its cells under `COLUMNS`."""
    result, standing = entry.result, entry.standing
    if not result:
        return None
    return [
        result.probabilities,
        *(entry.slide_id, result.status, standing.label, standing.model_label, standing.reviewed_by),
        *(standing.needs_review, result.patches, result.seconds.get("total")),
        *(result.message or "; ".join(standing.reasons), result.model_hash[:12]),
        *(entry.place.path, result.scored_at, result.threshold, result.rule_in_threshold),
        *(result.area_mm2, result.largest_region_mm),
        *(result.patches_encoded, result.promise_mm, result.probability_error),
        *(len(result.pieces) or None, result.pieces_positive, result.area_note),
        *(standing.verdict, entry.place.name, "; ".join(place.path for place in entry.scan.places[:-1])),
        result.value,
    ]
