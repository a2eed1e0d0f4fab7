"""Choosing among a scan's focal planes."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from mil_engine.core.errors import DamagedTileError
from mil_engine.inputs.slides.base import Tiles

SAMPLED_PIXELS = 64 * 256 * 256
MIDDLE_LEAD = 1.02  # so that the middle plane wins where the sample shows only noise


def _detail(tiles: Tiles, places: Sequence[tuple[int, int]]) -> float:
    total = 1.0
    for place in places:
        with suppress(DamagedTileError):
            total += np.square(np.diff(tiles.read(*place)[..., 1].astype(np.float32), 2)).sum()
    return total


def sharpest(planes: Sequence[Tiles]) -> tuple[int, str]:
    """Its index, and a note that names it."""
    first = planes[0]
    order = np.random.default_rng(0).permutation(first.rows * first.columns)
    if first.byte_counts is not None:  # tissue takes more bytes than glass
        order = order[np.argsort(first.byte_counts.ravel()[order] < first.byte_counts.mean(), kind="stable")]
    count = max(1, SAMPLED_PIXELS // (first.width * first.height))
    places = [(index % first.columns, index // first.columns) for index in order[:count].tolist()]
    details = [_detail(plane, places) for plane in planes]
    details[len(planes) // 2] *= MIDDLE_LEAD
    chosen = int(np.argmax(details))
    return chosen, f"focal plane {chosen + 1} of {len(planes)}, the sharpest"
