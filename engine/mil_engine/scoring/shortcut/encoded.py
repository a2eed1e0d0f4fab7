"""The patches of a slide that have been encoded so far, and what they say about the others."""

from collections.abc import Callable

import numpy as np

from mil_engine.backends.base import Heads, RunRows
from mil_engine.core.arrays import Floats, Ints, Mask
from mil_engine.model.checked import log_odds, scores_of
from mil_engine.model.rules import Rules
from mil_engine.scoring.judge import require_finite

FEW = 4

Encode = Callable[[Ints], Floats]
"""The features of patches, by their ascending numbers."""


class EncodedPatches:
    def __init__(self, count: int, encode: Encode, heads: Heads, rules: Rules) -> None:
        self._encode, self.heads = encode, heads
        # In the order of encoding, so that the rest is never touched and takes no memory.
        self._table = np.empty((count, len(rules.summary.mean)), np.float32)
        self._places = np.full(count, -1)
        self.known: Mask = np.zeros(count, bool)
        self.sampled: Mask = np.zeros(count, bool)
        """The known patches that were chosen by their place or by chance, and so speak for others."""
        self.logits: Floats = np.zeros((count, len(rules.task.scored)), np.float32)
        """[N, K]: the log odds of the known patches' scores."""

    @property
    def count(self) -> int:
        return int(np.count_nonzero(self.known))

    def add(self, wanted: Mask, sampled: bool = False) -> bool:
        """Encode those that are not known yet. Returns whether there were any."""
        if not len(rows := np.flatnonzero(wanted & ~self.known)):
            return False
        places = np.arange(self.count, self.count + len(rows))
        self._table[places] = features = self._encode(rows)
        scores = self.heads.run(features).patch_scores
        require_finite(scores)
        self._places[rows], self.known[rows], self.logits[rows] = places, True, log_odds(scores)
        self.sampled[rows] = sampled
        return True

    def scores_stand_alone(self) -> bool:
        """Whether a patch scores the same in any bag. It does not where TransMIL is the patch branch too."""
        few = np.flatnonzero(self.known)[:: self.count // FEW]
        return np.allclose(scores_of(self.logits[few]), self.heads.run(self.features(few)).patch_scores, 0.02, 1e-5)

    def features(self, rows: Ints) -> Floats:
        return np.asarray(self._table[self._places[rows]])

    def bags(self, made_up: Floats | None = None) -> RunRows:
        """Runs the heads on bags of known patches, by their numbers, until the next call.

        The `made_up` rows are numbered from N.
        """
        table, places = self._table[: self.count], self._places
        if made_up is not None:
            table, places = np.r_[table, made_up], np.r_[places, len(table) + np.arange(len(made_up))]
        run = self.heads.holding(table)
        return lambda rows: run(places[rows])
