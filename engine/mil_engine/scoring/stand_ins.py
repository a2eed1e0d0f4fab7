"""Features for the patches that were not encoded, and how far the answer from them can be trusted.

Estimates vary less than real features, which would bias the answer. So each one borrows the error of a sampled patch
of about its rank on the same slide. The true answer may then differ in two ways: as the answers from separate parts
of the sample do, and by a share of what the borrowing changed, since that hangs on rare errors that few samples meet.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from mil_engine.backends.base import AddRows, Features, HeadOutputs
from mil_engine.core.arrays import Floats, Ints, Mask
from mil_engine.model.task import Calibration

PARTS, NEAREST = 4, 32
BORROWED = 0.85  # part of an error is the estimate's own noise, which the borrower has already
DOUBTED = 0.4  # of the change that borrowing makes
LEAST_SPREAD = 0.02  # in calibrated logits
TOLERANCE = 0.03
LIKELY, SURE = 2.0, 4.0  # in standard errors
ROWS_AT_ONCE = 128  # so that the sums stay in the processor's cache


def _taken(table: Floats, rows: Ints) -> Floats:
    taken = table[rows]
    taken[rows < 0] = 0
    return taken


class HostRows:
    """An `AddRows` in main memory."""

    def __init__(self) -> None:
        self._sums = np.empty((0, 0), np.float32)

    def __call__(self, first: Features, first_rows: Ints, second: Floats, second_rows: Ints) -> Floats:
        if len(self._sums) < len(first_rows):
            self._sums = np.empty((len(first_rows), second.shape[1]), np.float32)
        sums = self._sums[: len(first_rows)]
        for start in range(0, len(sums), ROWS_AT_ONCE):
            some = slice(start, start + ROWS_AT_ONCE)
            np.add(_taken(np.asarray(first), first_rows[some]), _taken(second, second_rows[some]), out=sums[some])
        return sums


class Donors:
    """The sampled patches, whose errors the others borrow. `places` [N] are rows of `found`, or -1 if not encoded."""

    def __init__(
        self, estimates: Features, found: Floats, places: Ints, order: Ints, sampled: Mask, add_rows: AddRows
    ) -> None:
        self._estimates, self._found, self._places, self._add_rows = estimates, found, places, add_rows
        self._ranks = np.flatnonzero(sampled[order])
        donors = order[self._ranks]
        guessed = add_rows(estimates, donors, found[:1], np.full(len(donors), -1))
        errors = found[places[donors]] - np.asarray(guessed)
        self._errors = BORROWED * errors + (1 - BORROWED) * errors.mean(axis=0)
        self._open_ranks = np.flatnonzero(places[order] < 0)
        self._open = order[self._open_ranks]

    def _filled(self, errors: Floats, borrowed: Ints) -> Features:
        """The exact features where there are some, and elsewhere the estimate plus a borrowed error."""
        added = self._places.copy()
        added[self._open] = len(self._found) + borrowed
        estimated = np.where(self._places < 0, np.arange(len(added)), -1)
        return self._add_rows(self._estimates, estimated, np.concatenate([self._found, errors]), added)

    def centred(self) -> Features:
        """Each estimate, less the screener's mean error on this slide."""
        return self._filled(self._errors.mean(axis=0, keepdims=True), np.zeros_like(self._open))

    def scattered(self, part: slice = slice(None)) -> Features:
        ranks = self._ranks[part]
        near = np.searchsorted(ranks, self._open_ranks) + np.arange(len(self._open)) % NEAREST - NEAREST // 2
        return self._filled(self._errors[part], np.pad(np.arange(len(ranks)), NEAREST, "symmetric")[near + NEAREST])

    def spread(self, heads: Callable[[Features], HeadOutputs]) -> Floats:
        """The standard error of the logits that comes from the choice of the sample."""
        by_part = [heads(self.scattered(slice(first, None, PARTS))).bag_logits[0] for first in range(PARTS)]
        return np.asarray(np.std(by_part, axis=0, ddof=1) / PARTS**0.5)


def _extremes(calibration: Calibration, logits: Floats, spread: Floats, reach: float) -> NDArray[np.float64]:
    """The probabilities when each class in turn gains on all the others, and when it loses."""
    gains = reach * np.hypot(spread, LEAST_SPREAD / calibration.scale / 2) * (2 * np.eye(len(logits)) - 1)
    return calibration.probabilities(logits + np.r_[gains, -gains])


def probability_error(calibration: Calibration, logits: Floats, spread: Floats) -> float:
    return float(np.abs(_extremes(calibration, logits, spread, LIKELY) - calibration.probabilities(logits)).max())


def is_sure(calibration: Calibration, logits: Floats, spread: Floats) -> bool:
    labels = {calibration.decide(each) for each in _extremes(calibration, logits, spread, SURE)}
    return len(labels) == 1 and probability_error(calibration, logits, spread) <= TOLERANCE
