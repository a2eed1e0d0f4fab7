"""What a validation validated: how and when the results behind its figures were scored."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from mil_engine.scoring.result import Result

SETTINGS = ("backend", "device", "precision", "shortcut", "promise_mm", "version")


def _shortcut(result: Result) -> str:
    """Before format 3, a result could leave patches out with no promise."""
    if result.promise_mm:
        return "promise"
    return "exhaustive" if result.patches_encoded == result.patches else "no promise"


def scored_with(results: Iterable[Result]) -> list[dict[str, Any]]:
    """One entry for each way of scoring, the commonest first. Stored results can differ from each other."""
    groups: dict[tuple[object, ...], list[Result]] = defaultdict(list)
    for each in results:
        shortcut = _shortcut(each), each.promise_mm or None
        groups[each.backend, each.device, each.precision, *shortcut, each.version].append(each)
    found = []
    for settings, those in sorted(groups.items(), key=lambda group: -len(group[1])):
        times = sorted((each.scored_at for each in those if each.scored_at), key=datetime.fromisoformat) or [""]
        counted = {"slides": len(those), "first_scored_at": times[0], "last_scored_at": times[-1]}
        found.append(dict(zip(SETTINGS, settings, strict=True)) | counted)
    return found
