"""Learning from held-out slides how high the peak of a normal slide gets, at any size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from mil_engine.core.arrays import Floats, Ints
from mil_engine.inputs.features.bag import Layout
from mil_engine.model.peaks import Peak, Peaks, PeakScale, peak_of

PARTS = 4
HIGH_QUANTILE = 0.85  # twice as far above the median lies one slide in 20, and one odd patient does not move it
# The best nine patches of a large slide are its very oddest, and a new slide's are often odder than the held-out ones'.
EVEN_PLACED, EVEN_UNPLACED = 1 / 3, 0.6
LEAST_RARE = 0.25  # in log odds


@dataclass(frozen=True)
class SeenPeak:
    peak: Peak
    rise: float
    """From the mean peak of the slide's quarters to its own, for each unit of log size."""

    @classmethod
    def of(cls, log_odds: Floats, layout: Layout | None) -> Self:
        peak, parts = peak_of(log_odds, layout.neighbours if layout else None), min(PARTS, len(log_odds))
        order = np.argsort(layout.neighbours.cell_of) if layout else np.arange(len(log_odds))
        heights = [
            peak_of(log_odds[rows], layout.of_rows(rows).neighbours if layout else None).height
            for rows in np.array_split(order, parts)
        ]
        return cls(peak, (peak.height - float(np.mean(heights))) / math.log(max(2, parts)))


@dataclass(frozen=True)
class SeenPeaks:
    placed: SeenPeak | None
    unplaced: SeenPeak

    @classmethod
    def of(cls, log_odds: Floats, layout: Layout | None) -> Self:
        is_placed = layout and layout.neighbours.are_a_section
        return cls(SeenPeak.of(log_odds, layout) if is_placed else None, SeenPeak.of(log_odds, None))


def _scale(seen: Sequence[SeenPeak], labels: Ints, even_at: float) -> PeakScale:
    rise = max(0.0, float(np.array([each.rise for each in seen])[labels == 0].mean()))
    heights, places = np.array([(each.peak.height, each.peak.places) for each in seen]).T
    usual, high = np.quantile((heights - rise * np.log(places))[labels == 0], [0.5, HIGH_QUANTILE])
    rare, lesion = max(2 * (high - usual), LEAST_RARE), np.median(heights[labels > 0])
    return PeakScale(usual=usual, rise=rise, rare=rare, lesion=lesion, even_at=even_at)


def fit_peaks(seen: Sequence[SeenPeaks], labels: Ints, logits: Floats) -> tuple[Peaks, Floats]:
    """With the slides' `logits` [slides, classes] once their peaks are added."""
    has_places, placed = np.array([bool(each.placed) for each in seen]), None
    if min(has_places[labels == 0].mean(), has_places[labels > 0].mean()) > 0.5:
        placed = _scale([each.placed for each in seen if each.placed], labels[has_places], EVEN_PLACED)
    unplaced = _scale([each.unplaced for each in seen], labels, EVEN_UNPLACED)
    added = [
        placed.added(own, each.placed.peak) if placed and each.placed else unplaced.added(own, each.unplaced.peak)
        for own, each in zip(logits, seen, strict=True)
    ]
    return Peaks(placed=placed, unplaced=unplaced), np.stack(added)
