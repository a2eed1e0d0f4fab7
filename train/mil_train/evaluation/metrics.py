"""The figures of `metrics.json`. A figure that the slides cannot give is null."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import rankdata

from mil_engine.core.arrays import Ints, Mask
from mil_engine.model.task import Task
from mil_train.evaluation.predict import Prediction

FORMAT_VERSION = 1
RESAMPLES = 1000
LESION_SIZES = {"under 1%": (0, 0.01), "1% to 10%": (0.01, 0.1), "over 10%": (0.1, np.inf)}


def auc(truth: Mask, scores: NDArray[Any]) -> float | None:
    positives, negatives = int(truth.sum()), int((~truth).sum())
    if not positives or not negatives:
        return None
    return float(
        (rankdata(scores.astype(float))[truth].sum() - positives * (positives + 1) / 2) / (positives * negatives)
    )


def confusion(truth: Ints, predicted: Ints, classes: int) -> Ints:
    """Rows are the truth."""
    return np.bincount(truth * classes + predicted, minlength=classes**2).reshape(classes, classes)


def _mean_share(part: NDArray[Any], whole: NDArray[Any]) -> float | None:
    return float(np.mean(part[whole > 0] / whole[whole > 0])) if whole.any() else None


def slide_figures(
    truth: Ints, predicted: Ints, probabilities: NDArray[np.float64], task: Task
) -> dict[str, float | None]:
    """With two classes, of the second; with more, the mean of each class against the rest."""
    classes = len(task.classes)
    matrix = confusion(truth, predicted, classes)
    hits, actual, called = matrix.diagonal(), matrix.sum(1), matrix.sum(0)
    judged = np.arange(classes)[classes == 2 :]
    aucs = [found for label in judged if (found := auc(truth == label, probabilities[:, label])) is not None]
    others = len(truth) - actual
    return {
        "auc": float(np.mean(aucs)) if aucs else None,
        "accuracy": float(hits.sum() / len(truth)),
        "balanced_accuracy": _mean_share(hits, actual),
        "f1": _mean_share(2 * hits[judged], (actual + called)[judged]),
        "sensitivity": _mean_share(hits[judged], actual[judged]),
        "specificity": _mean_share((others - called + hits)[judged], others[judged]),
    }


def as_arrays(predictions: Sequence[Prediction]) -> tuple[Ints, Ints, NDArray[np.float64]]:
    """Truth, predicted label and probabilities."""
    return (
        np.array([each.slide.label for each in predictions]),
        np.array([each.label for each in predictions]),
        np.stack([each.probabilities for each in predictions]),
    )


def intervals(predictions: Sequence[Prediction], task: Task) -> dict[str, list[float]]:
    """95% percentile intervals, from resampling whole patients."""
    arrays = as_arrays(predictions)
    by_patient: dict[str, list[int]] = {}
    for row, each in enumerate(predictions):
        by_patient.setdefault(each.slide.patient, []).append(row)
    patients, rng = list(by_patient.values()), np.random.default_rng(0)
    values: dict[str, list[float]] = {}
    for _ in range(RESAMPLES):
        rows = [row for patient in rng.integers(len(patients), size=len(patients)) for row in patients[patient]]
        for name, value in slide_figures(arrays[0][rows], arrays[1][rows], arrays[2][rows], task).items():
            if value is not None:
                values.setdefault(name, []).append(value)
    return {name: np.quantile(found, [0.025, 0.975]).tolist() for name, found in values.items()}


def patch_figures(predictions: Sequence[Prediction], task: Task) -> dict[str, Any]:
    known = [(each, each.patch_truth) for each in predictions if each.patch_truth is not None]
    if not known:
        return {}
    truth, scores = (
        np.concatenate([mask for _, mask in known]),
        np.concatenate([each.patch_scores for each, _ in known]),
    )
    figures: dict[str, Any] = {
        "patch_auc": auc(truth, scores),
        "slides_without_annotation": len(predictions) - len(known),
    }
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


def all_metrics(predictions: Sequence[Prediction], task: Task, evaluated_on: str) -> dict[str, Any]:
    head = {"format_version": FORMAT_VERSION, "evaluated_on": evaluated_on, "classes": task.classes}
    if not predictions:
        return head | dict.fromkeys(("auc", "accuracy", "f1")) | {"slides": 0, "patients": 0}
    truth, predicted, probabilities = as_arrays(predictions)
    return {
        **head,
        **slide_figures(truth, predicted, probabilities, task),
        **patch_figures(predictions, task),
        "slides": len(predictions),
        "patients": len({each.slide.patient for each in predictions}),
        "brier": float(((probabilities - np.eye(len(task.classes))[truth]) ** 2).sum(1).mean() / 2),
        "confusion": confusion(truth, predicted, len(task.classes)).tolist(),
        "intervals": intervals(predictions, task),
    }
