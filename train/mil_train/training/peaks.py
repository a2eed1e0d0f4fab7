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
FALSE_ALARMS = 0.05  # at most this share of the normal slides have a peak that makes them positive
EVEN_AT = 1 / 3  # and such a peak is at least this far from the normal slides' usual one to the positive slides'
USUAL_LOGIT = -3.0  # of the normal slides' usual peak
LEAST_GAP = 0.5  # in log odds, from that peak to an even one
CLEAR_LESION = 0.75  # the quantile of the positive slides' peaks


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
        return cls(SeenPeak.of(log_odds, layout) if layout else None, SeenPeak.of(log_odds, None))


def _scale(seen: Sequence[SeenPeak], labels: Ints) -> PeakScale:
    rise = max(0.0, float(np.array([each.rise for each in seen])[labels == 0].mean()))
    levels = np.array([each.peak.height - rise * math.log(each.peak.places) for each in seen])
    usual, rare = np.quantile(levels[labels == 0], [0.5, 1 - FALSE_ALARMS])
    gap = max(rare - usual, EVEN_AT * (np.median(levels[labels > 0]) - usual), LEAST_GAP)
    return PeakScale(rise=rise, even=usual + gap, slope=-USUAL_LOGIT / gap)


def fit_peaks(seen: Sequence[SeenPeaks], labels: Ints, logits: Floats) -> tuple[Peaks, Floats]:
    """With the slides' `logits` [slides, classes] once their peaks are added."""
    placed, unplaced = [each.placed for each in seen if each.placed], [each.unplaced for each in seen]
    used = placed if len(placed) == len(seen) else unplaced
    peaks = Peaks(
        placed=_scale(placed, labels) if used is placed else None,
        unplaced=_scale(unplaced, labels),
        lesion=float(np.quantile(np.array([each.peak.height for each in unplaced])[labels > 0], CLEAR_LESION)),
    )
    scale = peaks.placed or peaks.unplaced
    return peaks, np.stack([scale.added(own, each.peak) for own, each in zip(logits, used, strict=True)])
