"""A slide's peak, which is its best group of patches, as evidence of a lesion that is too small to count by its share.

The peak of a normal slide rises with the log of its size, since there are more places for a false alarm. Less that
rise, a peak means the same on a slide of any size.
"""

import math
from dataclasses import dataclass

import numpy as np
from pydantic import Field

from mil_engine.core.arrays import Floats
from mil_engine.core.neighbours import STEPS, Neighbours
from mil_engine.core.records import Record

GROUP = len(STEPS)
FEWEST_PLACES = 10 * GROUP  # in a smaller slide a group is a large share, and its peak adds only false alarms
SLOPE, BEND = 3.0, 3.0  # a normal slide's usual peak has a logit of -6, and a mark is passed gently


@dataclass(frozen=True)
class Peak:
    heights: Floats
    """For each scored class, the group's mean log odds."""
    places: int
    """How many there were to choose from."""

    @property
    def height(self) -> float:
        return float(self.heights.max())


def _best_group(log_odds: Floats, neighbours: Neighbours | None) -> float:
    """The slide's median patch stands in for glass, and for the patches that a very small bag lacks."""
    if neighbours is None:
        filled = np.r_[log_odds, np.full(max(0, GROUP - len(log_odds)), np.median(log_odds))]
        return float(np.partition(filled, -GROUP)[-GROUP:].mean())
    cells = neighbours.highest(log_odds)
    return float(neighbours.mean_around(cells, float(np.median(cells))).max())


def peak_of(log_odds: Floats, neighbours: Neighbours | None) -> Peak:
    """From the patches' [N, K]. A group is 3 x 3 patches, or any nine where their places are unknown."""
    heights = np.array([_best_group(each, neighbours) for each in log_odds.T], np.float32)
    return Peak(heights, len(neighbours or log_odds))


class PeakScale(Record):
    """The heights of the held-out slides' peaks. A normal slide's is usually `usual` + `rise` * log(places)."""

    usual: float
    rise: float
    rare: float = Field(gt=0)
    """Few normal slides' peaks lie this far above that."""
    lesion: float
    """The usual one of a positive slide."""
    even_at: float
    """The share of the way from a normal slide's usual peak to that, from which a peak can make a slide positive."""

    def logit(self, peak: Peak) -> float:
        """It is 0 where a peak is both rare for a normal slide of its size, and well on the way to a lesion's."""
        usual = self.usual + self.rise * math.log(peak.places)
        short = 1 - (peak.height - usual) / max(self.rare, self.even_at * (self.lesion - usual))
        return -SLOPE * short - BEND * max(0, short) ** 3

    def added(self, logits: Floats, peak: Peak) -> Floats:
        """Either a large share or a high peak makes a slide positive, so their odds add up. `logits` is [classes].

        The positive classes divide the peak's odds by their own logits and, where those see no lesion, by its heights.
        """
        if peak.places < FEWEST_PLACES:
            return logits
        claims = logits[1:] + np.exp(logits[0] - np.logaddexp.reduce(logits)) * peak.heights
        positive = np.logaddexp(logits[1:], logits[0] + self.logit(peak) + claims - np.logaddexp.reduce(claims))
        return np.asarray(np.r_[logits[0], positive], np.float32)


class Peaks(Record):
    placed: PeakScale | None
    """None unless most training slides had coordinates."""
    unplaced: PeakScale

    def added(self, logits: Floats, log_odds: Floats, neighbours: Neighbours | None) -> Floats:
        if self.placed and neighbours and neighbours.are_a_section:
            return self.placed.added(logits, peak_of(log_odds, neighbours))
        return self.unplaced.added(logits, peak_of(log_odds, None))
