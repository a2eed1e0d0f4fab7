"""95% intervals that stay wide on few slides, where a bootstrap of a perfect score gives 1 to 1.

A patient's slides are taken to be as alike as they could be, so more slides of one patient narrow nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import betaincinv, ndtri

from mil_engine.core.arrays import Ints, Mask

Doubles = NDArray[np.float64]

TAIL = 0.025
Z = float(ndtri(1 - TAIL))
KAPPA_DRAWS, KAPPA_PRIOR_SLIDES = 2000, 2
CORRELATION_DOUBT = 4  # patients; a correlation seen in few counts for less


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float
    influence: Doubles | None = None
    """How far each patient moves the value. It shows how two models' figures go together."""


def effective_count(patients: Ints) -> float:
    """Kish's: the number of independent slides that these are worth."""
    return len(patients) ** 2 / float((np.bincount(patients) ** 2).sum())


def binomial(value: float, count: float, tail: float = TAIL) -> Estimate:
    """Clopper and Pearson's, for a count that need not be whole."""
    hits, misses = value * count, (1 - value) * count
    low = betaincinv(hits, misses + 1, tail) if hits > 0 else 0
    return Estimate(value, float(low), float(betaincinv(hits + 1, misses, 1 - tail) if misses > 0 else 1))


def share(hits: Mask, among: Mask, patients: Ints, tail: float = TAIL) -> Estimate | None:
    if not among.any():
        return None
    found = binomial(float(hits[among].mean()), effective_count(patients[among]), tail)
    return Estimate(
        found.value, found.low, found.high, np.bincount(patients, among * (hits - found.value)) / among.sum()
    )


def _placements(scores: NDArray[Any], others: NDArray[Any]) -> Doubles:
    """The share of `others` below each score, ties counting half."""
    others = np.sort(others)
    return np.asarray((np.searchsorted(others, scores) + np.searchsorted(others, scores, "right")) / 2 / len(others))


def around_auc(value: float, truth: Mask, scores: NDArray[Any], patients: Ints) -> Estimate:
    """Newcombe's score interval, widened where DeLong's variance shows more scatter than his model has."""
    moves = np.zeros(len(truth))
    moves[truth] = (_placements(scores[truth], scores[~truth]) - value) / truth.sum()
    moves[~truth] = (1 - _placements(scores[~truth], scores[truth]) - value) / (~truth).sum()
    influence = np.bincount(patients, moves).astype(float)
    positives, negatives = effective_count(patients[truth]), effective_count(patients[~truth])

    def variance(auc: float) -> float:
        shape = (1 - auc) / (2 - auc) + auc / (1 + auc)
        return auc * (1 - auc) * (1 + ((positives + negatives) / 2 - 1) * shape) / (positives * negatives)

    widening = max(1, float(influence @ influence) / variance(value)) if 0 < value < 1 else 1
    step = 0.5 / (positives * negatives)  # for continuity

    def excess(auc: float) -> float:
        return float(abs(auc - value) - step - Z * np.sqrt(widening * variance(auc)))

    low, high = (brentq(excess, end, value) if excess(end) > 0 else end for end in (0.0, 1.0))
    return Estimate(value, low, high, influence)


def around_kappa(value: float, matrix: Ints, patients: Ints) -> Estimate:
    """From the posterior of the confusion `matrix`, whose classes are in order. The weights are quadratic."""
    counts = matrix / matrix.sum() * effective_count(patients) + KAPPA_PRIOR_SLIDES / matrix.size
    tables = np.random.default_rng(0).dirichlet(counts.ravel(), KAPPA_DRAWS).reshape(-1, *matrix.shape)
    costs = np.subtract.outer(*[np.arange(len(matrix))] * 2) ** 2
    by_chance = np.einsum("dr,dc,rc->d", tables.sum(2), tables.sum(1), costs)
    low, high = np.quantile(1 - (tables * costs).sum((1, 2)) / by_chance, [TAIL, 1 - TAIL])
    # The prior pulls towards chance, which is meant for the low end only.
    return Estimate(value, min(value, float(low)), min(1, max(float(high), value + (high - low) / 2)))


def mean(parts: Sequence[Estimate | None]) -> Estimate | None:
    """Of those that there are. The mean of their limits holds however they depend on each other."""
    if not (known := [part for part in parts if part]):
        return None
    value, low, high = np.mean([(part.value, part.low, part.high) for part in known], axis=0).tolist()
    influences = [part.influence for part in known if part.influence is not None]
    return Estimate(value, low, high, np.mean(influences, axis=0) if influences else None)


def difference(first: Estimate, second: Estimate) -> Estimate:
    """`second` less `first`, on the same patients, by Newcombe's method for paired figures."""
    assert first.influence is not None and second.influence is not None
    lengths = float(np.linalg.norm(first.influence) * np.linalg.norm(second.influence))
    seen = float(first.influence @ second.influence) / lengths if lengths else 0
    count = np.count_nonzero(np.abs(first.influence) + np.abs(second.influence))
    correlation = seen * count / (count + CORRELATION_DOUBT) if seen > 0 else seen

    def reach(one: float, other: float) -> float:
        return float(np.sqrt(max(0, one**2 + other**2 - 2 * correlation * one * other)))

    value = second.value - first.value
    low = value - reach(second.value - second.low, first.high - first.value)
    return Estimate(value, low, value + reach(second.high - second.value, first.value - first.low))
