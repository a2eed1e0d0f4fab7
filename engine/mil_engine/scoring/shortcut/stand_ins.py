"""A whole bag from a part of a slide, and how far its answer may lie from that of the true bag.

Each patch that was not encoded borrows the features of a sampled one that was guessed alike, which is known as
predictive mean matching. So the heads see every place of the slide, with real features that scatter as the true ones
do. Bags that borrow from random halves of the sampled patches show how much the answer hangs on which ones were met.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import product

import numpy as np
from numpy.typing import NDArray

from mil_engine.backends.base import HeadOutputs
from mil_engine.core.arrays import Floats, Ints, Mask
from mil_engine.scoring.judge import Measures, StandIns
from mil_engine.scoring.shortcut.encoded import EncodedPatches

LENDERS = 16  # a patch borrows from one of this many, whose guesses are nearest to its own
STRIDE = 7  # through those, so that a few borrowers already take from both sides
HALVES = 6
WIDENING = 2.8  # from a standard error, known from so few halves, to a 95% interval
RARE_PATCHES = 6.0  # what patches too rare to be met add to the error of the calibrated log odds, times the root of n

Measured = Callable[[HeadOutputs, StandIns], Measures]
"""Of a whole bag in the slide's places."""


def lenders(guesses: Floats, known: Mask, lending: Ints, turn: int = 0) -> Ints:
    """[N]: each known patch itself, and one of `lending` for each other. `lending` is in the order of its guesses."""
    borrowing = np.flatnonzero(~known)
    borrowing = borrowing[np.argsort(guesses[borrowing], kind="stable")]
    offsets = (np.arange(len(borrowing)) + turn) * STRIDE % LENDERS
    places = np.searchsorted(guesses[lending], guesses[borrowing]) + offsets
    chosen = np.arange(len(known))
    chosen[borrowing] = np.pad(lending, LENDERS // 2, "symmetric")[places]
    return chosen


def _halves(lending: Ints) -> Iterator[Ints]:
    rng = np.random.default_rng(len(lending))
    for _ in range(HALVES // 2):
        is_first = rng.permutation(len(lending)) % 2 == 0
        yield from (lending[is_first], lending[~is_first])


def _figures(measures: Measures) -> NDArray[np.float64]:
    return np.asarray(
        np.r_[measures.logits - measures.logits.mean(), measures.distance, measures.background], np.float64
    )


class Estimate:
    """The heads on a bag with stand-ins. It holds until more patches are encoded."""

    def __init__(
        self, encoded: EncodedPatches, guesses: Floats, scores: Floats, measured: Measured, scale: float
    ) -> None:
        """`scores` [N, K] are those that the heatmap would show, and `scale` is the calibration's."""
        self._encoded, self._guesses, self._known = encoded, guesses, encoded.known
        self.scores, self._measured, self._scale = scores, measured, scale
        lending = np.flatnonzero(encoded.sampled)[np.argsort(guesses[encoded.sampled], kind="stable")]
        # A patch in a lesion that has been traced is guessed higher than any unknown one, and speaks for none of them.
        alike = np.searchsorted(guesses[lending], guesses[~self._known].max(), side="right")
        self._lending = lending[: max(alike, len(lending) // 2)]
        self.bag = lenders(guesses, self._known, self._lending)
        self.outputs = encoded.bags()(self.bag)
        self.measures = self._measures(self.bag, self.outputs)
        self.logits = self.measures.logits

    def _measures(self, bag: Ints, outputs: HeadOutputs) -> Measures:
        return self._measured(outputs, StandIns(len(bag) ** 2 / float((np.bincount(bag) ** 2).sum()), self.scores))

    @cached_property
    def _errors(self) -> list[NDArray[np.float64]]:
        """Half the width of a 95% interval: of the logits, the distance and the background."""
        bags = (lenders(self._guesses, self._known, half, turn) for turn, half in enumerate(_halves(self._lending)))
        run = self._encoded.bags()
        changes = [_figures(self._measures(bag, run(bag))) for bag in bags] - _figures(self.measures)
        errors = WIDENING * np.sqrt(np.mean(changes**2, axis=0) / (1 - self._known.mean()))
        return np.split(errors, len(self.logits) + np.arange(2))

    def extreme_logits(self, times: float = 1) -> NDArray[np.float64]:
        """[2 classes, classes]: when each class in turn gains on all the others, and when it loses."""
        unmet = RARE_PATCHES * np.sqrt(1 / self._encoded.count - 1 / len(self.bag))
        error = np.hypot(self._errors[0], unmet / self._scale / 2)
        gains = times * error * (2 * np.eye(len(error)) - 1)
        return np.asarray(self.logits + np.r_[gains, -gains])

    def extremes(self) -> Iterator[Measures]:
        """At each corner of the errors."""
        own, (_, (distance_error,), background_error) = self.measures, self._errors
        for logits, far, high in product(self.extreme_logits(), (-1, 1), (-1, 1)):
            background = own.background + high * background_error.astype(np.float32)
            yield replace(own, logits=logits, distance=own.distance + far * distance_error, background=background)
