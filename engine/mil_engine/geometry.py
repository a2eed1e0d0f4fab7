"""Pyramid levels, and the patch grid laid on one of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mil_engine import limits
from mil_engine.arrays import Ints
from mil_engine.errors import InputError

LEVEL_SLACK = 1.02
MAX_ENLARGEMENT = 1.25


@dataclass(frozen=True)
class Level:
    index: int
    width: int
    height: int
    downsample: float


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


def true_downsample(full: tuple[int, int], size: tuple[int, int], tile_px: int, stated: float) -> float:
    """A level's scale, freed of the rounding and tile padding that distort the ratio of its size to level 0's."""

    def fits(downsample: int, padding: int) -> bool:
        return all(-1 <= have - whole / downsample <= padding for whole, have in zip(full, size, strict=True))

    if round(stated) >= 1 and fits(round(stated), 1):
        return float(round(stated))
    if tile_px and not size[0] % tile_px and not size[1] % tile_px:
        for power in range(1, 12):
            if fits(2**power, tile_px):
                return float(2**power)
    return stated


def coarsest(levels: Sequence[Level], downsample: float) -> Level:
    """The coarsest level that is at least as fine as `downsample`, or level 0."""
    fine_enough = [level for level in levels if level.downsample <= downsample * LEVEL_SLACK]
    return max(fine_enough, key=lambda level: level.downsample, default=levels[0])


def lay_grid(levels: Sequence[Level], mpp: float, patch_um: float, patch_px: int) -> Grid:
    wanted_mpp = patch_um / patch_px
    if mpp > wanted_mpp * MAX_ENLARGEMENT:
        raise InputError(
            f"{mpp:.4g} µm/px is too coarse for patches at {wanted_mpp:.3g} µm/px; "
            "use a scan at higher magnification, or a recipe with a larger --patch-um"
        )
    level = coarsest(levels, wanted_mpp / mpp)
    side = round(patch_um / (mpp * level.downsample))
    if side > limits.PATCH_SIDE_PX:
        raise InputError(f"a patch would span {side:,} px, over the limit of {limits.PATCH_SIDE_PX:,}; add a pyramid")
    columns = min(level.width, round(levels[0].width / level.downsample)) // side
    rows = min(level.height, round(levels[0].height / level.downsample)) // side
    if columns * rows > limits.GRID_CELLS:
        raise InputError(
            f"the slide spans {columns * rows:,} patches, over the limit of {limits.GRID_CELLS:,}; "
            "check its µm/px, or use a larger --patch-um"
        )
    return Grid(level, side, columns, rows)
