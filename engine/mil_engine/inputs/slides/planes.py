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


def likely_tissue(tiles: Tiles, count: int) -> list[tuple[int, int]]:
    """(column, row) of some tiles. Tissue takes more bytes than glass."""
    order = np.random.default_rng(0).permutation(tiles.rows * tiles.columns)
    if tiles.byte_counts is not None:
        order = order[np.argsort(tiles.byte_counts.ravel()[order] < tiles.byte_counts.mean(), kind="stable")]
    return [(index % tiles.columns, index // tiles.columns) for index in order[:count].tolist()]


def sharpest(planes: Sequence[Tiles]) -> tuple[int, str]:
    """Its index, and a note that names it."""
    places = likely_tissue(planes[0], max(1, SAMPLED_PIXELS // (planes[0].width * planes[0].height)))
    details = [_detail(plane, places) for plane in planes]
    details[len(planes) // 2] *= MIDDLE_LEAD
    chosen = int(np.argmax(details))
    return chosen, f"focal plane {chosen + 1} of {len(planes)}, the sharpest"
