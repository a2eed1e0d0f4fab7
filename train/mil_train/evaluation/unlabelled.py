"""`unlabelled.csv`: the model's answers for the slides that have no label, the least sure first.

That order is no advice: labelling in it gained no more than labelling at random (benchmarks/few_labels.py).
"""

from collections.abc import Sequence

import numpy as np

from mil_engine.model.task import Task
from mil_engine.outputs.text import sheet_text
from mil_engine.validation.predictions import Prediction

UNLABELLED = "unlabelled.csv"


def ranked(predictions: Sequence[Prediction]) -> list[Prediction]:
    """By the margin between the two likeliest classes. A patient's second slide comes after everyone's first."""
    places: dict[str, list[Prediction]] = {}
    by_margin = sorted(predictions, key=lambda each: np.ptp(np.sort(each.probabilities)[-2:]))
    keyed = []
    for each in by_margin:
        keyed.append((len(earlier := places.setdefault(each.slide.patient, [])), each))
        earlier.append(each)
    return [each for _, each in sorted(keyed, key=lambda pair: pair[0])]


def unlabelled_csv(predictions: Sequence[Prediction], task: Task) -> str:
    header = ["slide_id", "case_id", "predicted", *(f"probability_{name}" for name in task.classes)]
    header += ["value"] * bool(task.outcome)
    rows = (
        [each.slide.slide_id, each.slide.case_id, task.classes[each.label], *each.probabilities.tolist(), each.value][
            : len(header)
        ]
        for each in ranked(predictions)
    )
    return sheet_text([header, *rows])
