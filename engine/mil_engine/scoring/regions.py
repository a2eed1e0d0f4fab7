"""Hot patches joined into regions, and their sizes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mil_engine.core.arrays import Floats, Ints, Mask
from mil_engine.core.neighbours import Neighbours
from mil_engine.inputs.features.bag import Layout
from mil_engine.model.task import HOT

EDGE_AT = 0.45  # of the way from the background to the level
LOWEST_CUT, HIGHEST_CUT = 0.2, 0.6
HIGHEST_BACKGROUND = 0.3  # on a slide that is mostly lesion, the median is no background


@dataclass(frozen=True)
class Region:
    rows: Ints
    """Its patches."""
    peak: int
    """The one with the highest score."""
    counts: bool = False
    """Towards the slide's area. Hot patches that are scattered beside a lesion do not: most are false alarms."""
    area_mm2: float | None = None
    diameter_mm: float | None = None
    """Its greatest length."""


def _lesions(scores: Floats, neighbours: Neighbours) -> Mask:
    """Where the scores, averaged over 3 x 3, are about halfway from the slide's background to its lesions' level.

    No fixed cut suits two models: one scores half of a lesion under 0.5, and another a tenth of the rest above it.
    """
    background, around = min(float(np.median(scores)), HIGHEST_BACKGROUND), neighbours.around
    mean = neighbours.mean_around(scores, background)
    level = mean[mean >= min((background + mean.max()) / 2, mean.max())].mean()
    cut = np.clip(background + EDGE_AT * (level - background), LOWEST_CUT, HIGHEST_CUT)
    core = (mean >= cut) & (scores >= min(cut, HOT))
    near = np.asarray(core[around].any(axis=1))
    closed = core | np.asarray((near[around] & ~neighbours.is_glass).all(axis=1))  # fills gaps of up to two patches
    parts = neighbours.parts(closed)
    return np.asarray(closed & np.isin(parts, parts[closed & (scores >= HOT)]))


def _length(cells: Ints) -> float:
    """In patches, for cells in row-major order. Only the ends of rows can lie farthest apart."""
    turns = np.diff(cells[:, 1]) != 0
    ends = cells[np.r_[True, turns] | np.r_[turns, True]] @ [1, 1j]
    return float(np.abs(ends[:, None] - ends).max()) + 1


def find_regions(layout: Layout, scores: Floats, exact: Mask | bool = True) -> list[Region]:
    """The regions of the hot patches. Those that count come first, then the longest, then the hottest.

    Patches that overlap, or lie off a grid, go by their nearest cell. Each peak is an `exact` patch, since a
    region of guesses alone is no finding.
    """
    if not (scores >= HOT).any():
        return []
    step, neighbours, is_exact = layout.pitch, layout.neighbours, np.broadcast_to(exact, len(scores))
    cells, cell_of, best = neighbours.cells, neighbours.cell_of, neighbours.highest(scores)
    for_peaks = scores.astype(np.float64) + is_exact
    lesions = _lesions(best, neighbours)
    scattered = (best >= HOT) & ~lesions
    region_of = np.where(lesions, neighbours.parts(lesions), neighbours.parts(scattered))[cell_of]
    rows = np.flatnonzero((lesions | scattered)[cell_of])
    rows = rows[np.argsort(region_of[rows], kind="stable")]
    mm, has_lesion, ranked = layout.mpp and step * layout.mpp / 1000, lesions.any(), []
    for those in np.split(rows, np.flatnonzero(np.diff(region_of[rows])) + 1):
        peak, count, length = int(those[for_peaks[those].argmax()]), 1, 1.0
        if len(those) > 1:
            own = cells[np.unique(cell_of[those])]
            count, length = len(own), _length(own)
        counts = bool(lesions[cell_of[peak]] or not has_lesion)
        region = Region(those, peak, counts, mm and round(count * mm**2, 5), mm and round(length * mm, 4))
        ranked.append(((counts, length, count, scores[peak]), region))
    return [region for _, region in sorted(ranked, key=lambda each: each[0], reverse=True) if is_exact[region.peak]]


def extent(regions: Sequence[Region]) -> dict[str, float]:
    """A result's keys, from the regions of its label."""
    counted = [region for region in regions if region.counts]
    return {
        "area_mm2": round(math.fsum(region.area_mm2 or 0.0 for region in counted), 5),
        "largest_region_mm": max((region.diameter_mm or 0.0 for region in counted), default=0.0),
    }
