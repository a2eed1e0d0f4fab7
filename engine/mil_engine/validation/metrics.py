"""The content of `metrics.json`. A figure that the slides cannot give is null."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from mil_engine.cohort.columns import key
from mil_engine.cohort.labels import label_text
from mil_engine.cohort.slides import Slide
from mil_engine.core.errors import UsageError
from mil_engine.model.card import Card
from mil_engine.model.task import Calibration, Task
from mil_engine.validation.figures import auc, class_estimates, confusion, estimates_of, with_intervals
from mil_engine.validation.operating import choices
from mil_engine.validation.outcomes import outcome_figures
from mil_engine.validation.patients import by_patient
from mil_engine.validation.predictions import Prediction, as_arrays, patient_numbers, rankings
from mil_engine.validation.sites import worse_sites

FORMAT_VERSION = 3
LESION_SIZES = {"under 1%": (0, 0.01), "1% to 10%": (0.01, 0.1), "over 10%": (0.1, np.inf)}

Metrics = dict[str, Any]


@dataclass(frozen=True)
class Reporting:
    """What the figures take from the user."""

    prevalence: float | None = None
    """Of positive slides, for the predictive values. Default: that of the slides at hand."""
    class_order: Sequence[str] | None = None
    """From the lowest grade to the highest, for weighted kappa."""

    def given(self, card: Card | None) -> Self:
        """With the order of classes that a model was trained with, unless another is stated."""
        return replace(self, class_order=self.class_order or (card.class_order if card else None))

    def order(self, task: Task) -> list[int]:
        names, given = list(map(key, task.classes)), [key(label_text(name)) for name in self.class_order or ()]
        if given and sorted(given) != sorted(names):
            raise UsageError(f"--class-order must name each class once: {','.join(task.classes)}")
        return list(map(names.index, given))


def patch_figures(predictions: Sequence[Prediction], task: Task) -> Metrics:
    known = [(each, each.patch_truth) for each in predictions if each.patch_truth is not None]
    if not known:
        return {}
    truth, scores = (
        np.concatenate([mask for _, mask in known]),
        np.concatenate([each.patch_scores for each, _ in known]),
    )
    figures: Metrics = {"patch_auc": auc(truth, scores), "slides_without_annotation": len(predictions) - len(known)}
    if task.has_negative:
        negatives = [each for each in predictions if each.slide.label == 0]
        figures["by_lesion_size"] = {}
        for name, (low, high) in LESION_SIZES.items():
            if those := [each for each, mask in known if each.slide.label and low <= mask.mean() < high]:
                labels, predicted, probabilities = as_arrays(those + negatives)
                figures["by_lesion_size"][name] = {
                    "slides": len(those),
                    "sensitivity": float((predicted[labels > 0] > 0).mean()),
                    "auc": auc(labels > 0, -probabilities[:, 0]),
                }
    return figures


def headline(predictions: Sequence[Prediction], order: Sequence[int]) -> Metrics:
    if predictions[0].slide.observed:
        return outcome_figures(predictions)
    wrong = [each for each in predictions if each.label != each.slide.label]
    return with_intervals(estimates_of(predictions, order)) | {
        "patients": len({each.slide.patient for each in predictions}),
        "flagged": sum(each.needs_review for each in predictions),
        "errors": len(wrong),
        "errors_flagged": sum(each.needs_review for each in wrong),
    }


def by_group(
    predictions: Sequence[Prediction], group: Callable[[Prediction], str], order: Sequence[int]
) -> dict[str, Metrics]:
    groups: dict[str, list[Prediction]] = {}
    for each in predictions:
        groups.setdefault(group(each), []).append(each)
    return {name: headline(those, order) | {"slides": len(those)} for name, those in groups.items()}


def all_metrics(
    predictions: Sequence[Prediction],
    task: Task,
    calibration: Calibration,
    evaluated_on: str,
    reporting: Reporting,
    unscored: Sequence[Slide] = (),
) -> Metrics:
    """The `unscored` slides count only in their patients' answers and truths."""
    found: Metrics = {"format_version": FORMAT_VERSION, "evaluated_on": evaluated_on, "classes": task.classes}
    found["negative_class"] = task.classes[0] if task.has_negative else None
    found |= {"threshold": calibration.cut, "rule_in_threshold": calibration.rule_in, "slides": len(predictions)}
    if not predictions:
        return found | dict.fromkeys(("auc", "accuracy", "f1")) | {"patients": 0}
    found["not_calibrated"] = sum(not (each.calibration and each.calibration.slides) for each in predictions)
    if any(each.slide.site for each in predictions):
        by_site = by_group(predictions, lambda each: each.slide.site, reporting.order(task))
        found["by_site"] = dict(sorted(by_site.items()))
    if task.outcome and (observed := predictions[0].slide.observed):
        return (
            found
            | {"target": observed.outcome.name, "trained_for": task.outcome.name, "auc": None}
            | outcome_figures(predictions)
        )
    truth, predicted, probabilities = as_arrays(predictions)
    order, numbers = reporting.order(task), patient_numbers(each.slide for each in predictions)
    found |= headline(predictions, order) | patch_figures(predictions, task)
    found["brier"] = float(((probabilities - np.eye(len(task.classes))[truth]) ** 2).sum(1).mean() / 2)
    found["confusion"] = confusion(truth, predicted, len(task.classes)).tolist()
    scores = rankings(predictions)
    found["by_class"] = {
        name: with_intervals(class_estimates(truth == label, predicted == label, scores[:, label], numbers))
        | {"slides": int((truth == label).sum()), "patients": len(set(numbers[truth == label]))}
        for label, name in enumerate(task.classes)
    }
    patients = by_patient(predictions, task, order, unscored)
    found["by_patient"] = headline([each.prediction for each in patients], order) | {
        "without_label": sum(not each.has_answer for each in patients),
        "with_several_classes": sum(each.has_several_classes for each in patients),
    }
    if "by_site" in found:
        found["worse_sites"] = worse_sites(predictions)
    if task.has_negative:
        found["prevalence"] = reporting.prevalence or float((truth > 0).mean())
        found["operating_points"] = choices(predictions, calibration, found["prevalence"])
    return found
