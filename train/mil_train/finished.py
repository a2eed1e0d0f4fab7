"""Keeping a finished run or evaluation from being written over by one of other input."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mil_engine.cohort.slides import Slide
from mil_engine.core.errors import UsageError
from mil_engine.core.storage import digest
from mil_train.cohort.store import BagStore

EVALUATION_FILES = ("metrics.json", "predictions.csv", "report.html")
RUN_FILES = (*EVALUATION_FILES, "config.toml", "model.pt")


def input_hash(slides: Sequence[Slide], store: BagStore, *settings: object) -> str:
    rows = [(s.slide_id, s.patient, s.label, s.split, sorted(store.moments[s.source].marks)) for s in slides]
    return digest(rows, settings)


def earlier_metrics(out: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((out / "metrics.json").read_bytes()))
    return {}


def require_room(out: Path, names: Sequence[str], key: str, expected: str) -> None:
    """`metrics.json` is written first, so whatever is there must come with one that has this hash."""
    if (present := [name for name in names if (out / name).exists()]) and earlier_metrics(out).get(key) != expected:
        raise UsageError(f"{out} holds {', '.join(present)} from other input; choose another --out, or delete those")
