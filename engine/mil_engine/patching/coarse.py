"""The same patches, as small pictures from a coarser level."""

import numpy as np

from mil_engine.core.arrays import Ints
from mil_engine.inputs.slides.base import SlideFile
from mil_engine.patching.geometry import Grid, coarsest
from mil_engine.patching.patches import Patches

SLACK = 1.15  # 0.55 µm/px is still called 20x


def coarse_patches(slide: SlideFile, grid: Grid, cells: Ints, size: int) -> Patches:
    level = coarsest(slide.levels, SLACK * grid.side_level0 / size)
    step = grid.side_level0 / level.downsample
    side = round(step)
    corners = np.rint(cells * step).astype(np.int64)
    return Patches(slide.tiles(level, side), corners, side, size, "bilinear")
