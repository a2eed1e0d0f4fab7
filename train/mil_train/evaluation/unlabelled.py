"""`unlabelled.csv`: the model's answers for the slides that have no label."""

from collections.abc import Sequence

from mil_engine.model.task import Task
from mil_engine.outputs.text import sheet_text
from mil_engine.validation.predictions import Prediction

UNLABELLED = "unlabelled.csv"


def unlabelled_csv(predictions: Sequence[Prediction], task: Task) -> str:
    header = ["slide_id", "case_id", "predicted", *(f"probability_{name}" for name in task.classes)]
    header += ["value"] * bool(task.outcome)
    rows = (
        [each.slide.slide_id, each.slide.case_id, task.classes[each.label], *each.probabilities.tolist(), each.value][
            : len(header)
        ]
        for each in predictions
    )
    return sheet_text([header, *rows])
