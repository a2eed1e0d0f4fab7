"""Asking the heads what a lesion would do that lay unseen between the encoded patches.

This only decides how hard to search for lesions that are smaller than the promise.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mil_engine.backends.base import HeadOutputs
from mil_engine.core.arrays import Floats, Ints
from mil_engine.model.checked import log_odds
from mil_engine.model.rules import Rules
from mil_engine.scoring.shortcut.encoded import EncodedPatches
from mil_engine.scoring.shortcut.lattice import Cells

LESION_LOG_ODDS = 6.0  # for a model that has not noted its own: few real lesions weigh more with the heads
HOTTEST = 4
STEPS = np.geomspace(0.02, 200, 64, dtype=np.float32)[:, None]  # in standard deviations


def _lesion_features(encoded: EncodedPatches, rules: Rules, channel: int) -> Floats | None:
    """A bundle holds no lesion's features. So go from the slide's hottest patches up the slope of the score."""

    def scored(features: Floats) -> Floats:
        return log_odds(encoded.heads.run(features).patch_scores[:, channel])

    rows, sd = np.flatnonzero(encoded.known), np.array(rules.summary.sd, np.float32)
    start = encoded.features(rows[np.argsort(-encoded.logits[rows, channel])[:HOTTEST]]).mean(axis=0)
    nudged = scored(np.r_[start[None], start + np.diag(sd)])
    slope = nudged[1:] - nudged[0]
    line = start + STEPS * sd * slope / (np.linalg.norm(slope) or np.float32(1))
    is_lesion = scored(line) >= (rules.peaks.unplaced.lesion if rules.peaks else LESION_LOG_ODDS)
    return line[is_lesion.argmax()] if is_lesion.any() else None


class HiddenLesions:
    """A made-up lesion of each scored class."""

    def __init__(self, encoded: EncodedPatches, cells: Cells, rules: Rules) -> None:
        self._encoded, self._cells = encoded, cells
        self._features = [_lesion_features(encoded, rules, channel) for channel in range(encoded.logits.shape[1])]

    def outputs(self, bag: Ints, scores: Floats, radius: float) -> Iterator[HeadOutputs | None]:
        """Of `bag` with each lesion in it, round and where least is known. None where none could be made up.

        The other places keep their `scores`.
        """
        deepest, planted = int(self._cells.count_within(~self._encoded.known, radius).argmax()), bag.copy()
        planted[np.argsort(self._cells.distances(deepest), kind="stable")[: math.ceil(math.pi * radius**2)]] = len(bag)
        for features in self._features:
            if features is None:
                yield None
                continue
            found = self._encoded.bags(features[None])(planted)
            yield replace(found, patch_scores=np.where((planted == bag)[:, None], scores, found.patch_scores))
