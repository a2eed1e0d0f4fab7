"""A closer look at some of the grid's cells, at about 2 µm/px: their colours, their gaps and their detail."""

from contextlib import closing
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mil_engine.core.arrays import Floats, Ints, Mask, Pixels
from mil_engine.core.threads import MayStop
from mil_engine.inputs.slides.base import SlideFile
from mil_engine.patching.coarse import coarse_patches
from mil_engine.patching.geometry import Grid
from mil_engine.patching.reader import read_batches

MICRONS_PER_PX = 2.3
BLOCKS = 4  # a side, in each cell
FINE_PX, BROAD_PX = 1, 3
BATCH = 64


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


def _by_block(values: NDArray[np.uint8 | np.int16], reduce: np.ufunc) -> Floats:
    """[B, px, px, C] to [B, blocks, C]. Whole rows first, which is what NumPy does fast."""
    count, side, _, channels = values.shape
    rows = reduce.reduce(values.reshape(count, BLOCKS, side // BLOCKS, -1), axis=2, dtype=np.int32)
    blocks = reduce.reduce(rows.reshape(count, BLOCKS**2, side // BLOCKS, channels), axis=2)
    return np.asarray(blocks, np.float32)


def _curvature(green: NDArray[np.int16], step: int) -> Floats:
    bends = np.zeros_like(green)
    bends[:, step:-step] = np.abs(green[:, 2 * step :] + green[:, : -2 * step] - 2 * green[:, step:-step])
    bends[:, :, step:-step] += np.abs(green[:, :, 2 * step :] + green[:, :, : -2 * step] - 2 * green[:, :, step:-step])
    side = green.shape[1]
    return np.asarray(_by_block(bends, np.add)[..., 0] * BLOCKS**2 / (2 * side * (side - 2 * step)))


def _measure(pixels: Pixels) -> tuple[Floats, ...]:
    green = pixels[..., 1:2].astype(np.int16)
    mean = _by_block(pixels, np.add) * (BLOCKS / pixels.shape[1]) ** 2
    return mean, _by_block(pixels, np.maximum), _curvature(green, FINE_PX), _curvature(green, BROAD_PX)


def measure_texture(slide: SlideFile, grid: Grid, cells: Ints, patch_um: float, may_stop: MayStop) -> Texture:
    size = BLOCKS * min(max(round(patch_um / MICRONS_PER_PX / BLOCKS), 3), 64)
    patches, measured = coarse_patches(slide, grid, cells, size), []
    with closing(read_batches(patches, BATCH)) as batches:
        for batch in batches:
            may_stop()
            measured.append(_measure(batch))
    mean, brightest, fine, broad = map(np.concatenate, zip(*measured, strict=True))
    return Texture(mean, brightest, fine, broad, patches.damaged())
