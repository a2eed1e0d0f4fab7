"""Regions as polygons."""

from collections.abc import Sequence

import numpy as np
import shapely

from mil_engine.core.arrays import Ints
from mil_engine.scoring.regions import Region


def _merged(coords: Ints, size: int) -> shapely.Geometry:
    """Rounding can leave a pixel between neighbours, which is bridged."""
    x, y = coords[np.lexsort(coords.T)].T
    starts = np.flatnonzero(np.r_[True, (np.diff(y) != 0) | (np.diff(x) > size + 1)])
    ends = np.r_[starts[1:], len(x)] - 1
    bottoms = y[starts] + size + np.isin(y[starts] + size + 1, y)
    return shapely.union_all(shapely.box(x[starts], y[starts], x[ends] + size, bottoms))


def outlines(coords: Ints, size: int, regions: Sequence[Region]) -> list[shapely.Geometry]:
    corners = coords[[region.peak for region in regions]].T
    lone = shapely.box(*corners, *(corners + size))
    return [
        _merged(coords[region.rows], size) if len(region.rows) > 1 else box
        for region, box in zip(regions, lone, strict=True)
    ]
