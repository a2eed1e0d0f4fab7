"""A small picture of the whole slide, built from its pixels and never from its label or macro image."""

from contextlib import closing
from dataclasses import dataclass

import numpy as np
from PIL import Image

from mil_engine.core.arrays import Ints
from mil_engine.core.errors import Fault, InputError
from mil_engine.core.threads import MayStop
from mil_engine.inputs.slides.base import GLASS, SlideFile, Tiles
from mil_engine.inputs.slides.levels import Level
from mil_engine.patching.geometry import Grid, coarsest
from mil_engine.patching.patches import Patches
from mil_engine.patching.reader import read_batches

PX_PER_PATCH = 8
MIN_SIDE_PX = 512
BLOCK_PX = 480


@dataclass(frozen=True)
class Overview:
    image: Image.Image
    downsample: float
    """Level-0 pixels per pixel of `image`."""

    def within(self, side_px: int) -> "Overview":
        factor = -(-max(self.image.size) // side_px)
        return Overview(self.image.reduce(factor), self.downsample * factor)


def _scanned_blocks(tiles: Tiles, level: Level, side: int) -> Ints:
    """[B, 2]: the corners of the first block, and of those that touch a stored tile."""
    x, y = np.meshgrid(np.arange(0, level.width, side), np.arange(0, level.height, side))
    wanted = np.ones(x.shape, bool)
    if tiles.byte_counts is not None:
        before = np.pad((tiles.byte_counts > 0).cumsum(0).cumsum(1), [(1, 0), (1, 0)])
        left, right = x // tiles.width, np.minimum((x + side - 1) // tiles.width + 1, tiles.columns)
        top, bottom = y // tiles.height, np.minimum((y + side - 1) // tiles.height + 1, tiles.rows)
        wanted = before[bottom, right] - before[top, right] - before[bottom, left] + before[top, left] > 0
        wanted[0, 0] = True
    return np.stack([x[wanted], y[wanted]], axis=1)


def read_overview(slide: SlideFile, grid: Grid, damage_allowed: bool, may_stop: MayStop) -> Overview:
    """Read about `PX_PER_PATCH` pixels for each patch, or more where that would make a poor picture."""
    full = slide.levels[0]
    wanted = min(grid.side_level0 / PX_PER_PATCH, max(full.width, full.height) / MIN_SIDE_PX)
    level = coarsest(slide.levels, wanted * 1.15)
    factor = max(1, round(wanted / level.downsample))
    size = -(-BLOCK_PX // factor)
    side = size * factor
    tiles = slide.tiles(level, side)
    corners = _scanned_blocks(tiles, level, side)
    blocks = Patches(tiles, corners, side, size, "box")
    width, height = (
        min(have, whole / level.downsample) for have, whole in ((level.width, full.width), (level.height, full.height))
    )
    image = Image.new("RGB", (max(1, int(width / factor)), max(1, int(height / factor))), (GLASS,) * 3)
    with closing(read_batches(blocks, 1)) as batches:
        for corner, (block,) in zip((corners // factor).tolist(), batches, strict=True):
            may_stop()
            image.paste(Image.fromarray(block), tuple(corner))
    # Damage at the patches' own level shows as stain, so those patches are met again and counted.
    if blocks.damage and not (damage_allowed and level == grid.level):
        raise InputError(
            f"{blocks.describe_damage(level)}, so tissue could be missed; copy or scan the slide again", Fault.DAMAGED
        )
    return Overview(image, level.downsample * factor)
