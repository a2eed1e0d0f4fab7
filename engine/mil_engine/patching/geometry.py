"""The patch grid, and the level that it is laid on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mil_engine.core import limits
from mil_engine.core.arrays import Ints
from mil_engine.core.errors import Fault, InputError
from mil_engine.inputs.slides.levels import Level

LEVEL_SLACK = 1.02
MAX_ENLARGEMENT = 1.25


@dataclass(frozen=True)
class Grid:
    """Square cells of `side` whole pixels of `level`, from (0, 0). Cells cut by the slide's edge are left out."""

    level: Level
    side: int
    columns: int
    rows: int

    @property
    def side_level0(self) -> float:
        return self.side * self.level.downsample

    def level0(self, cells: Ints) -> Ints:
        """Top-left (x, y) in level-0 pixels of cells given as (column, row)."""
        return np.asarray(np.rint(cells * self.side_level0), np.int64)


def coarsest(levels: Sequence[Level], downsample: float) -> Level:
    """The coarsest level that is at least as fine as `downsample`, or level 0."""
    fine_enough = [level for level in levels if level.downsample <= downsample * LEVEL_SLACK]
    return max(fine_enough, key=lambda level: level.downsample, default=levels[0])


def lay_grid(levels: Sequence[Level], mpp: float, patch_um: float, patch_px: int) -> Grid:
    wanted_mpp = patch_um / patch_px
    if mpp > wanted_mpp * MAX_ENLARGEMENT:
        raise InputError(
            f"{mpp:.4g} µm/px is too coarse for patches at {wanted_mpp:.3g} µm/px; "
            "use a scan at higher magnification, or a recipe with a larger --patch-um",
            Fault.TOO_COARSE,
        )
    level = coarsest(levels, wanted_mpp / mpp)
    side = round(patch_um / (mpp * level.downsample))
    if side > limits.PATCH_SIDE_PX:
        raise InputError(
            f"a patch would span {side:,} px, over the limit of {limits.PATCH_SIDE_PX:,}; add a pyramid",
            Fault.UNSUPPORTED,
        )
    columns = min(level.width, round(levels[0].width / level.downsample)) // side
    rows = min(level.height, round(levels[0].height / level.downsample)) // side
    if columns * rows > limits.GRID_CELLS:
        raise InputError(
            f"the slide spans {columns * rows:,} patches, over the limit of {limits.GRID_CELLS:,}; "
            "check its µm/px, or use a larger --patch-um",
            Fault.DOUBTFUL_SCALE,
        )
    return Grid(level, side, columns, rows)
