"""How far a slide's mean features lie from those of the training slides."""

import base64
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import model_validator

from mil_engine.core.records import Record

FALSE_FLAGS = 0.05  # the share of ordinary slides that lie beyond the limit
MARGIN_FOR_FEW = 1.25  # on the farthest known slide, where they are too few to show that share
LEAST_LIMIT = 1e-3  # above rounding


def packed(directions: NDArray[Any]) -> str:
    return base64.b64encode(directions.astype("<f2").tobytes()).decode()


class FeatureSummary(Record):
    """The distance is Mahalanobis's: directions in which the training slides differ among themselves count less."""

    mean: list[float]
    sd: list[float]
    """Of the training patches."""
    directions: str = ""
    """V [k, D], as little-endian float16 in base64. An offset z, in standard deviations, counts as z - z Vᵀ V."""
    patch_variance: float = 0.0
    """The mean square of such an offset for one patch from its own slide's mean."""
    usual_distance: float
    limit: float

    @model_validator(mode="after")
    def _same_width(self) -> Self:
        if len(self.mean) != len(self.sd) or len(base64.b64decode(self.directions)) % (2 * len(self.sd)):
            raise ValueError("mean, sd and directions differ in length")
        return self

    def usual_at(self, distances: Sequence[float]) -> Self:
        """With the limit that these held-out slides give. A new one passes the k-th farthest of n, k times in n + 1."""
        farthest, beyond = sorted(distances, reverse=True), math.floor(FALSE_FLAGS * (len(distances) + 1))
        limit = farthest[beyond - 1] if beyond else MARGIN_FOR_FEW * farthest[0]
        return self.model_copy(update={"usual_distance": float(np.median(distances)), "limit": max(limit, LEAST_LIMIT)})

    def mean_square(self, offsets: NDArray[Any]) -> float:
        """Of raw `offsets` [..., D], as they count."""
        directions = np.frombuffer(base64.b64decode(self.directions), "<f2").reshape(-1, len(self.sd)).astype(float)
        standard = offsets / self.sd
        return float(np.mean((standard - standard @ directions.T @ directions) ** 2))

    def distance(self, slide_mean: NDArray[Any], patches: float) -> float:
        """The root mean square over features, less what chance adds to a mean of so few `patches`."""
        return math.sqrt(max(0, self.mean_square(slide_mean - self.mean) - self.patch_variance / patches))
