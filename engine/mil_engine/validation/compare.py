"""Two runs' answers on the same slides, compared patient by patient."""

import csv
from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mil_engine.cohort.columns import key, patient_key
from mil_engine.cohort.matching import some
from mil_engine.cohort.slides import Slide
from mil_engine.core.errors import CohortError, UsageError
from mil_engine.inputs.source import Source
from mil_engine.validation.figures import estimates_of
from mil_engine.validation.intervals import Estimate, difference
from mil_engine.validation.predictions import Prediction

COMPARED = ("auc", "sensitivity", "specificity", "accuracy", "balanced_accuracy")


@dataclass(frozen=True)
class Comparison:
    slides: int
    patients: int
    left_out: int
    """Slides that only one of the two judged."""
    folds_differ: bool
    """Whether they part the shared slides into folds in different ways, or only one records folds."""
    figures: dict[str, tuple[Estimate, Estimate, Estimate]]
    """The first's, the second's, and the second's less the first's."""


def _read(run: Path) -> tuple[list[str], dict[str, Prediction]]:
    path = run / "predictions.csv"
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = list(reader := csv.DictReader(file))
            columns = [name for name in reader.fieldnames or () if name.startswith("probability_")]
            ranked = [name for name in reader.fieldnames or () if name.startswith("ranking_")]
        if "value" in (reader.fieldnames or ()):
            raise UsageError(f"{run} predicts a risk or a score, and only classes can be compared")
        classes = [name.removeprefix("probability_") for name in columns]
        numbers = {guard + name: number for guard in ("'", "") for number, name in enumerate(classes)}
        return list(map(key, classes)), {
            key(row["slide_id"]): Prediction(
                Slide(Source(row["slide_id"], path), patient_key(row["case_id"]), numbers[row["label"]], "test"),
                np.array([float(row[name]) for name in columns]),
                numbers[row["predicted"]],
                fold=row.get("fold") or "",
                ranking=np.array([float(row[name]) for name in ranked]) if ranked else None,
            )
            for row in rows
        }
    except (FileNotFoundError, NotADirectoryError) as error:
        raise UsageError(f"{run}: no predictions.csv there; give the folder of a run or a validation") from error
    except (ValueError, KeyError, TypeError, AttributeError, csv.Error) as error:
        raise CohortError(f"{path} is not as SlideMIL wrote it; use the original") from error


def _folds_differ(pairs: Set[tuple[str, str]]) -> bool:
    """From each slide's fold in both runs. The folds' names do not matter."""
    ones, others = zip(*pairs, strict=True)
    return len(set(ones)) < len(pairs) or len(set(others)) < len(pairs)


def compare(first: Path, second: Path) -> Comparison:
    (classes, ones), (other_classes, others) = _read(first), _read(second)
    if classes != other_classes:
        raise CohortError(f"the classes differ: {', '.join(classes)} against {', '.join(other_classes)}")
    if not (shared := sorted(ones.keys() & others.keys())):
        raise CohortError("the two judged no slide in common; give both the same test rows, or --folds")
    pairs = [(ones[name].slide, others[name].slide) for name in shared]
    if differing := [one.slide_id for one, other in pairs if (one.label, one.patient) != (other.label, other.patient)]:
        raise CohortError(f"the two sheets give another label or patient to {some(differing)}; use one sheet for both")
    before, after = (estimates_of([run[name] for name in shared]) for run in (ones, others))
    figures = {
        name: (one, other, difference(one, other))
        for name in COMPARED
        if (one := before[name]) and (other := after[name])
    }
    patients, left_out = len({one.patient for one, _ in pairs}), len(ones.keys() ^ others.keys())
    folds_differ = _folds_differ({(ones[name].fold, others[name].fold) for name in shared})
    return Comparison(len(shared), patients, left_out, folds_differ, figures)
