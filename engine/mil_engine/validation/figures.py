"""The figures of a set of answers, each with its interval. One that the slides cannot give is None."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import metrics

from mil_engine.core.arrays import Ints, Mask
from mil_engine.model.task import Task
from mil_engine.validation import intervals
from mil_engine.validation.intervals import Doubles, Estimate
from mil_engine.validation.predictions import Prediction, as_arrays, patient_numbers, rankings

Estimates = dict[str, Estimate | None]

NAMES = {
    "auc": "AUC",
    "pr_auc": "PR-AUC",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "f1": "F1",
    "kappa": "Weighted kappa",
}


def auc(truth: Mask, scores: NDArray[Any]) -> float | None:
    return float(metrics.roc_auc_score(truth, scores)) if 0 < truth.sum() < len(truth) else None


def auc_estimate(truth: Mask, scores: Doubles, patients: Ints) -> Estimate | None:
    return None if (value := auc(truth, scores)) is None else intervals.around_auc(value, truth, scores, patients)


def confusion(truth: Ints, predicted: Ints, classes: int) -> Ints:
    """Rows are the truth."""
    return np.asarray(metrics.confusion_matrix(truth, predicted, labels=range(classes)))


def class_estimates(truth: Mask, called: Mask, scores: Doubles, patients: Ints) -> Estimates:
    """Of one class against the rest."""
    found: Estimates = {
        "auc": auc_estimate(truth, scores, patients),
        "pr_auc": None,
        "sensitivity": intervals.share(called, truth, patients),
        "specificity": intervals.share(~called, ~truth, patients),
        "precision": intervals.share(truth, called, patients),
        "f1": None,
    }
    if found["auc"]:
        precision = float(metrics.average_precision_score(truth, scores))
        found["pr_auc"] = intervals.binomial(min(precision, 1), intervals.effective_count(patients[truth]))
    if overlap := intervals.share(truth & called, truth | called, patients):  # F1 is 2 J / (1 + J) of Jaccard's J
        low, high = (2 * limit / (1 + limit) for limit in (overlap.low, overlap.high))
        found["f1"] = Estimate(float(metrics.f1_score(truth, called)), low, high)
    return found


def estimates(
    truth: Ints, predicted: Ints, probabilities: Doubles, patients: Ints, order: Sequence[int] = ()
) -> Estimates:
    """With two classes, of the second; with more, the mean of each against the rest. `order` ranks the classes."""
    classes = probabilities.shape[1]
    judged = [
        class_estimates(truth == label, predicted == label, probabilities[:, label], patients)
        for label in range(classes == 2, classes)
    ]
    found = {name: intervals.mean([each[name] for each in judged]) for name in judged[0] if name in NAMES}
    is_right, present = truth == predicted, np.unique(truth)
    if classes > 2:
        # A class that has no slide is easy to rule out, and one class alone has no rest to be told from.
        found["specificity"] = intervals.mean([judged[label]["specificity"] for label in present])
        found |= dict.fromkeys(("sensitivity", "f1") if len(present) == 1 else ())
    found["accuracy"] = intervals.share(is_right, np.ones(len(truth), bool), patients)
    recalls = [intervals.share(is_right, truth == label, patients) for label in present]
    found["balanced_accuracy"] = intervals.mean(recalls) if len(present) > 1 else None
    if order:
        found["kappa"] = None
    if order and len(present) > 1:
        kappa = float(metrics.cohen_kappa_score(truth, predicted, labels=order, weights="quadratic"))
        matrix = confusion(truth, predicted, classes)[np.ix_(order, order)]
        found["kappa"] = intervals.around_kappa(kappa, matrix, patients)
    return found


def estimates_of(predictions: Sequence[Prediction], order: Sequence[int] = ()) -> Estimates:
    truth, predicted, _ = as_arrays(predictions)
    return estimates(
        truth, predicted, rankings(predictions), patient_numbers(each.slide for each in predictions), order
    )


def values(found: Mapping[str, Estimate | None]) -> dict[str, float | None]:
    return {name: each.value if each else None for name, each in found.items()}


def with_intervals(found: Mapping[str, Estimate | None]) -> dict[str, Any]:
    """As `metrics.json` has them."""
    return values(found) | {"intervals": {name: [each.low, each.high] for name, each in found.items() if each}}


def slide_figures(truth: Ints, predicted: Ints, probabilities: Doubles, task: Task) -> dict[str, float | None]:
    return values(estimates(truth, predicted, probabilities[:, : len(task.classes)], np.arange(len(truth))))
