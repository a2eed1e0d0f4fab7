"""What a model was checked for on held-out slides, and the doubts about a slide that lies outside it."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mil_engine.core.arrays import Floats
from mil_engine.core.records import Record

SIZE_SLACK = 1.5
ODD_SIZE_IN = 20  # at each end, one slide in this many is too odd to vouch for its size
BACKGROUND_SLACK, LEAST_BACKGROUND_SLACK = 0.25, 0.5  # of the range, and in log odds
STAIN_SLACK = (1.1, 0.7, 0.6)  # of the `_colour`: about as far as twins go
CERTAIN = 1e-6  # runtimes round a score that is nearer than this to 0 or 1, each in its own way

Ranges = list[tuple[float, float]]


def log_odds(scores: Floats) -> Floats:
    bounded = scores.astype(np.float64).clip(CERTAIN, 1 - CERTAIN)
    return np.asarray(np.log(bounded / (1 - bounded)), np.float32)


def scores_of(logits: Floats) -> Floats:
    """The inverse of `log_odds`."""
    return np.asarray((1 + np.tanh(logits.astype(np.float64) / 2)) / 2, np.float32)


def background(patch_scores: Floats) -> Floats:
    """[K]: the log odds of the lower quartile of the scores [N, K].

    A lesion moves the top scores. Whatever moves the low ones too has moved the whole slide, along the very direction
    that decides the answer.
    """
    return log_odds(np.quantile(patch_scores, 0.25, axis=0))


def _colour(stain_depth: Floats) -> Floats:
    """In logs: the depth in green, and red's and blue's against it."""
    red, green, blue = np.log(stain_depth)
    return np.array([green, red - green, blue - green])


def _ranges(rows: Sequence[Floats]) -> Ranges:
    return [(float(min(column)), float(max(column))) for column in zip(*rows, strict=True)]


def _usual(sizes: Sequence[int]) -> tuple[int, int]:
    odd = len(sizes) // ODD_SIZE_IN
    return sorted(sizes)[odd], sorted(sizes)[-1 - odd]


def _outside(values: Floats, ranges: Ranges, slack: NDArray[Any]) -> bool:
    low, high = np.array(ranges).T
    return bool(((values < low - slack) | (values > high + slack)).any())


class Checked(Record):
    patches: tuple[int, int] | None
    """The range of the slides' sizes. None if the answer holds at any size."""
    backgrounds: Ranges
    """For each scored class."""
    stains: Ranges
    """Of the stain's `_colour`, before the recipe evens it out. Empty if the recipe does not."""
    shifts: list[str]
    """The changes of scanner that training learned to ignore."""

    @classmethod
    def around(
        cls,
        sizes: Sequence[int] | None,
        backgrounds: Sequence[Floats],
        stain_depths: Sequence[Floats],
        shifts: list[str],
    ) -> Self:
        patches, stains = _usual(sizes) if sizes else None, _ranges([_colour(depth) for depth in stain_depths])
        return cls(patches=patches, backgrounds=_ranges(backgrounds), stains=stains, shifts=shifts)

    def doubts(self, patches: int, background: Floats, stain_depth: Floats | None) -> list[str]:
        found = []
        if self.patches and not self.patches[0] / SIZE_SLACK <= patches <= self.patches[1] * SIZE_SLACK:
            found.append(
                "the model was checked on {:,} to {:,} patches, and it has {:,}".format(*self.patches, patches)
            )
        if (
            self.stains
            and stain_depth is not None
            and _outside(_colour(stain_depth), self.stains, np.array(STAIN_SLACK))
        ):
            found.append("its stain is unlike the training slides' (another stain, or a very pale or dark one)")
        slack = np.maximum(BACKGROUND_SLACK * np.ptp(self.backgrounds, axis=1), LEAST_BACKGROUND_SLACK)
        if _outside(background, self.backgrounds, slack):
            found.append("its patches as a whole score unlike the training slides' (another scanner, or a vast lesion)")
        return found
