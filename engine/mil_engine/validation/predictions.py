"""A model's answer for a slide, with the truth beside it, and `predictions.csv`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from mil_engine.cohort.slides import Slide
from mil_engine.core.arrays import Floats, Ints, Mask
from mil_engine.model.rules import Rules
from mil_engine.model.task import Calibration, Task
from mil_engine.outputs.text import csv_text
from mil_engine.scoring.judge import Measures, review_reasons


@dataclass(frozen=True)
class Prediction:
    slide: Slide
    probabilities: NDArray[np.float64]
    label: int
    patch_scores: Floats = field(default_factory=lambda: np.empty(0, np.float32))
    """[N]: each patch's highest class score."""
    patch_truth: Mask | None = None
    """None without annotations, and for a positive slide that has none."""
    needs_review: bool = False
    calibration: Calibration | None = None
    """That which gave the label. Each fold has its own."""
    fold: str = ""
    ranking: NDArray[np.float64] | None = None
    """The probabilities under a calibration that all the slides share, where `probabilities` are each of another."""

    @classmethod
    def of(cls, slide: Slide, probabilities: NDArray[np.float64], calibration: Calibration, needs_review: bool) -> Self:
        return cls(
            slide, probabilities, calibration.decide(probabilities), needs_review=needs_review, calibration=calibration
        )

    @classmethod
    def judged(cls, slide: Slide, rules: Rules, measures: Measures, own: Sequence[str]) -> Self:
        """As scoring would answer."""
        probabilities = rules.calibration.probabilities(measures.logits)
        return cls.of(slide, probabilities, rules.calibration, bool(review_reasons(rules, measures, own)))

    @property
    def value(self) -> float | None:
        """The risk or the score."""
        return self.calibration.value(self.probabilities) if self.calibration else None

    @property
    def is_between(self) -> bool:
        return bool(self.calibration and self.calibration.is_between(self.probabilities))

    @property
    def ranked_by(self) -> NDArray[np.float64]:
        """What AUC, PR-AUC and their curves go by."""
        return self.probabilities if self.ranking is None else self.ranking


def as_arrays(predictions: Sequence[Prediction]) -> tuple[Ints, Ints, NDArray[np.float64]]:
    """Truth, predicted label and probabilities."""
    return (
        np.array([each.slide.label for each in predictions]),
        np.array([each.label for each in predictions]),
        np.stack([each.probabilities for each in predictions]),
    )


def rankings(predictions: Sequence[Prediction]) -> NDArray[np.float64]:
    return np.stack([each.ranked_by for each in predictions])


def patient_numbers(slides: Iterable[Slide]) -> Ints:
    return np.unique([slide.patient for slide in slides], return_inverse=True)[1]


def _outcomes_csv(predictions: Sequence[Prediction], task: Task) -> str:
    truths = ["time", "event"] if task.outcome and task.outcome.kind == "survival" else ["observed"]
    rows = (
        [
            *(each.slide.slide_id, each.slide.case_id, *(seen.value, int(seen.event))[: len(truths)]),
            *(each.value, task.classes[each.label], each.needs_review, each.fold, each.slide.site),
        ]
        for each in predictions
        if (seen := each.slide.observed)
    )
    return csv_text([["slide_id", "case_id", *truths, "value", "predicted", "needs_review", "fold", "site"], *rows])


def predictions_csv(predictions: Sequence[Prediction], task: Task) -> str:
    if task.outcome:
        return _outcomes_csv(predictions, task)
    header = ["slide_id", "case_id", "label", "predicted", *(f"probability_{name}" for name in task.classes)]
    header += ["threshold", "rule_in_threshold", "needs_review", "fold", "site"]
    if any(each.ranking is not None for each in predictions):
        header += [f"ranking_{name}" for name in task.classes]
    rows = (
        [
            *(each.slide.slide_id, each.slide.case_id),
            *(None if each.slide.label is None else task.classes[each.slide.label], task.classes[each.label]),
            *each.probabilities.tolist(),
            *((each.calibration.cut, each.calibration.rule_in) if each.calibration else (None, None)),
            *(each.needs_review, each.fold, each.slide.site),
            *(() if each.ranking is None else each.ranking.tolist()),
        ]
        for each in predictions
    )
    return csv_text([header, *rows])
