"""Fitting the votes' weights, the probabilities and the threshold, on held-out slides.

Every fit counts the classes alike, so that no answer depends on how many slides of each were collected.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, logsumexp

from mil_engine.core.arrays import Floats, Ints
from mil_engine.model.task import Calibration, Task
from mil_engine.validation.intervals import Doubles
from mil_engine.validation.operating import OperatingPoint

MIN_SLIDES = 10  # held out, of each class, for the probabilities to count as calibrated
REVIEW_MARGIN = 0.075  # a rescan seldom moves a probability by twice this
WEIGHT_PRIOR_SD = 1.25  # in logs


def _cross_entropy(logits: Doubles, labels: Ints, task: Task) -> float:
    """Summed, and balanced: a negative class weighs as much as all the others together."""
    classes = len(task.classes)
    counts = np.bincount(labels, minlength=classes)
    shares = np.full(classes, 1 / classes)
    if task.has_negative:
        shares = np.r_[0.5, np.full(classes - 1, 0.5 / (classes - 1))]
    # Balanced, the slides hold about as much evidence as this many would.
    slides = 1 / (shares**2 / counts).sum()
    # Platt's soft targets keep the scale finite when a few slides separate perfectly.
    doubt = 1 / (slides / classes + 2)
    targets = np.where(np.eye(classes, dtype=bool)[labels], 1 - doubt, doubt / (classes - 1))
    return float(-slides * (shares / counts)[labels] @ (targets * log_softmax(logits, axis=1)).sum(1))


def spread(votes: Floats | Doubles) -> Doubles:
    """[V]: how far each of the votes [slides, V, classes] differs between slides."""
    contrasts = votes - votes.mean(2, np.float64, keepdims=True)
    return np.asarray(np.sqrt(contrasts.var(0).sum(1)).clip(min=1e-3))


def weigh_votes(votes: Floats, prior: Sequence[float], labels: Ints, task: Task) -> Doubles:
    """From votes [slides, V, classes], positive weights [V, classes] that stay near `prior` until the slides object.

    Only grades have weights of their own: those that differ in amount need steeper and steeper ones.
    """
    centred = votes - votes.mean(0, dtype=np.float64)
    start, classes = (np.array(prior) / spread(votes))[:, None], len(task.classes)

    def weights(values: Doubles) -> Doubles:
        """`values`: a bias for each class, the log of a common scale, and then the logs of the tilts."""
        return np.asarray(start * np.exp(values[classes] + values[classes + 1 :].reshape(len(start), -1)))

    def loss(values: Doubles) -> float:
        scale, tilts = values[classes], values[classes + 1 :]
        logits = (weights(values) * centred).sum(1) + values[:classes]
        return _cross_entropy(logits, labels, task) + float(tilts @ tilts / WEIGHT_PRIOR_SD**2 + scale**2 / 4) / 2

    fitted = minimize(loss, np.zeros(classes + 1 + len(start) * (classes if task.has_grades else 1))).x
    return weights(fitted) * np.ones(classes)


def _allowing_for_smaller_lesions(calibration: Calibration, logits: Floats | Doubles, labels: Ints) -> Calibration:
    """A handful of positive slides seldom shows how low the next one can score.

    So the threshold comes down to one predictive sd under their mean, as far as the negative slides' upper quartile.
    """
    scaled = calibration.scale * logits + calibration.bias
    odds = logsumexp(scaled[:, 1:], axis=1) - scaled[:, 0]
    positive = odds[labels > 0]
    low = positive.mean() - positive.std(ddof=1) * math.sqrt(1 + 1 / len(positive))
    shift = min(0, max(low, np.quantile(odds[labels == 0], 0.75)))
    return calibration.model_copy(update={"bias": [calibration.bias[0] + float(shift), *calibration.bias[1:]]})


def fit_probabilities(logits: Floats | Doubles, labels: Ints, task: Task) -> Calibration:
    """A temperature and a bias per class, by maximum likelihood. `labels` holds every class."""
    centre = logits.mean(0, dtype=np.float64)

    def loss(values: Doubles) -> float:
        scaled = np.exp(values[0]) * (logits - centre) + values[1:]
        return _cross_entropy(scaled, labels, task) + 0.1 * float(values[0]) ** 2

    fitted = minimize(loss, np.zeros(1 + len(task.classes))).x
    return Calibration(
        scale=np.exp(fitted[0]),
        bias=(fitted[1:] - np.exp(fitted[0]) * centre).tolist(),
        threshold=0.5 if task.has_negative else None,
        margin=REVIEW_MARGIN,
        slides=len(labels) if np.bincount(labels).min() >= MIN_SLIDES else 0,
    )


def place_thresholds(
    calibration: Calibration,
    logits: Floats | Doubles,
    labels: Ints,
    point: OperatingPoint | None,
    patients: Ints | None = None,
) -> Calibration:
    """`patients` numbers each slide's patient, for the targets of `point`."""
    if point:
        return point.placed(calibration, calibration.probabilities(logits), labels, patients)
    are_few = calibration.threshold is not None and 1 < np.count_nonzero(labels) < MIN_SLIDES
    return _allowing_for_smaller_lesions(calibration, logits, labels) if are_few else calibration
