"""Fitting probabilities and a threshold, on validation slides only."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import log_softmax

from mil_engine.arrays import Floats, Ints
from mil_engine.errors import CohortError
from mil_engine.task import Calibration, Task


def calibrate(logits: Floats, labels: Ints, task: Task, target_sensitivity: float | None) -> Calibration:
    """A temperature and a bias per class, by maximum likelihood. With no slides, the logits stay as they are."""
    classes = len(task.classes)
    counts = np.bincount(labels, minlength=classes)
    if not counts.all():
        if target_sensitivity:
            raise CohortError(
                "--target-sensitivity needs validation slides of every class; mark some `val` in the sheet"
            )
        return Calibration(bias=[0.0] * classes)
    # Platt's soft targets keep the scale finite when a few validation slides separate perfectly.
    doubt = 1 / (counts[labels, None] + 2)
    targets = np.where(np.eye(classes, dtype=bool)[labels], 1 - doubt, doubt / (classes - 1))

    def loss(values: NDArray[np.float64]) -> float:
        log_p = log_softmax(np.exp(values[0]) * logits + values[1:], axis=1)
        return float(-(targets * log_p).sum() + 0.1 * values @ values)

    fitted = minimize(loss, np.zeros(1 + classes)).x
    calibration = Calibration(scale=np.exp(fitted[0]), bias=fitted[1:].tolist(), slides=len(labels))
    if not target_sensitivity:
        return calibration
    positives = np.sort(1 - calibration.probabilities(logits[labels > 0])[:, 0])[::-1]
    threshold = positives[int(np.ceil(target_sensitivity * len(positives) - 1e-9)) - 1]
    return calibration.model_copy(update={"threshold": float(threshold), "target_sensitivity": target_sensitivity})
