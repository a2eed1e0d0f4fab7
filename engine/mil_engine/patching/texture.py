"""A closer look at some of the grid's cells, at about 2 µm/px: their colours, their gaps and their detail."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mil_engine.core.arrays import Floats, Ints, Mask
from mil_engine.core.threads import MayStop
from mil_engine.inputs.slides.base import SlideFile
from mil_engine.patching.coarse import coarse_patches
from mil_engine.patching.geometry import Grid
from mil_engine.patching.patches import Patches
from mil_engine.patching.reader import read_batches

MICRONS_PER_PX = 2.3
BLOCKS = 4  # a side, in each cell
FINE_PX, BROAD_PX = 1, 3
TALLIES = 8  # of a block: each colour's sum, each colour's maximum, and the sums of the fine and the broad curvature
BATCH = 64

Tally = Callable[[Patches, MayStop], Floats]
"""`tally_blocks`, or the same on a GPU."""


@dataclass(frozen=True)
class Texture:
    """Of each block of each cell."""

    mean: Floats
    """[N, blocks, 3]"""
    brightest: Floats
    """[N, blocks, 3]: stain leaves gaps, and ink leaves none."""
    fine: Floats
    """[N, blocks]: the mean curvature of the green, over 2 µm."""
    broad: Floats
    """[N, blocks]: the same over 7 µm, which blur reduces far less."""
    damaged: Mask
    """[N]"""

    def appearance(self) -> Floats:
        """[N, 16]: the mean and the spread, over a cell's blocks, of the logs of what was measured."""
        logs = np.log1p(np.dstack([self.mean, self.brightest, self.fine, self.broad]))
        over_blocks = np.full(BLOCKS**2, BLOCKS**-2, np.float32)
        mean = over_blocks @ logs
        return np.hstack([mean, np.sqrt(over_blocks @ (logs - mean[:, None]) ** 2)])


def _by_block(values: NDArray[np.uint8 | np.int16], reduce: np.ufunc) -> Floats:
    """[B, px, px, C] to [B, blocks, C]. Whole rows first, which is what NumPy does fast."""
    count, side, _, channels = values.shape
    rows = reduce.reduce(values.reshape(count, BLOCKS, side // BLOCKS, -1), axis=2, dtype=np.int32)
    blocks = reduce.reduce(rows.reshape(count, BLOCKS**2, side // BLOCKS, channels), axis=2)
    return np.asarray(blocks, np.float32)


def _bends(green: NDArray[np.int16], step: int) -> Floats:
    bends = np.zeros_like(green)
    bends[:, step:-step] = np.abs(green[:, 2 * step :] + green[:, : -2 * step] - 2 * green[:, step:-step])
    bends[:, :, step:-step] += np.abs(green[:, :, 2 * step :] + green[:, :, : -2 * step] - 2 * green[:, :, step:-step])
    return _by_block(bends, np.add)


def tally_blocks(patches: Patches, may_stop: MayStop) -> Floats:
    """[N, blocks, `TALLIES`] whole numbers."""
    tallies = np.empty((len(patches), BLOCKS**2, TALLIES), np.float32)
    with closing(read_batches(patches, BATCH)) as batches:
        for start, batch in zip(range(0, len(patches), BATCH), batches, strict=True):
            may_stop()
            green = batch[..., 1:2].astype(np.int16)
            colours = _by_block(batch, np.add), _by_block(batch, np.maximum)
            tallies[start : start + BATCH] = np.dstack([*colours, _bends(green, FINE_PX), _bends(green, BROAD_PX)])
    return tallies


def texture_px(patch_um: float) -> int:
    return BLOCKS * min(max(round(patch_um / MICRONS_PER_PX / BLOCKS), 3), 64)


def texture_of(patches: Patches, tallies: Floats) -> Texture:
    size = patches.size
    fine, broad = (
        np.asarray(tallies[..., at] * BLOCKS**2 / (2 * size * (size - 2 * step)), np.float32)
        for at, step in ((6, FINE_PX), (7, BROAD_PX))
    )
    mean, brightest = tallies[..., :3] * (BLOCKS / size) ** 2, tallies[..., 3:6].copy()
    return Texture(mean, brightest, fine, broad, patches.damaged())


def measure_texture(
    slide: SlideFile, grid: Grid, cells: Ints, patch_um: float, tally: Tally, may_stop: MayStop
) -> Texture:
    patches = coarse_patches(slide, grid, cells, texture_px(patch_um))
    return texture_of(patches, tally(patches, may_stop))
