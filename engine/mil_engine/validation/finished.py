"""Keeping a finished run or evaluation from being written over by one of other input."""

import json
from collections.abc import Sequence, Set
from contextlib import suppress
from pathlib import Path
from typing import Any

from mil_engine.cohort.copies import Marks
from mil_engine.cohort.slides import Slide
from mil_engine.core.errors import UsageError
from mil_engine.core.storage import digest

EVALUATION_FILES = ("metrics.json", "predictions.csv", "report.html")


def input_hash(slides: Sequence[Slide], marks: Marks, *settings: object) -> str:
    rows = [(s.slide_id, s.patient, s.label, s.split, s.site, s.fold, sorted(marks[s.source])) for s in slides]
    return digest(rows, settings, *(slide.observed for slide in slides if slide.observed))


def earlier_metrics(out: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((out / "metrics.json").read_bytes()))
    return {}


def require_room(out: Path, names: Sequence[str], key: str, expected: str, marks: Set[str] = frozenset()) -> None:
    """`metrics.json` is written first, so whatever is there must come with one that has this hash.

    If it lists its slides' marks, they must all be among `marks`.
    """
    earlier = earlier_metrics(out)
    is_same = earlier.get(key) == expected and {*earlier.get("slide_hashes", ())} <= marks
    if (present := [name for name in names if (out / name).exists()]) and not is_same:
        raise UsageError(f"{out} holds {', '.join(present)} from other input; choose another --out, or delete those")
