"""A small picture of the whole slide, built from its pixels and never from its label or macro image."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from mil_engine.core.errors import InputError
from mil_engine.inputs.slides.base import SlideFile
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


def read_overview(slide: SlideFile, grid: Grid, damage_allowed: bool) -> Overview:
    """Read about `PX_PER_PATCH` pixels for each patch, or more where that would make a poor picture."""
    full = slide.levels[0]
    wanted = min(grid.side_level0 / PX_PER_PATCH, max(full.width, full.height) / MIN_SIDE_PX)
    level = coarsest(slide.levels, wanted * 1.15)
    factor = max(1, round(wanted / level.downsample))
    size = -(-BLOCK_PX // factor)
    side = size * factor
    corners = np.array([(x, y) for y in range(0, level.height, side) for x in range(0, level.width, side)])
    blocks = Patches(slide.tiles(level, side), corners, side, size, "box")
    width, height = (
        min(have, whole / level.downsample) for have, whole in ((level.width, full.width), (level.height, full.height))
    )
    image = Image.new("RGB", (max(1, int(width / factor)), max(1, int(height / factor))))
    for corner, (block,) in zip((corners // factor).tolist(), read_batches(blocks, 1), strict=True):
        image.paste(Image.fromarray(block), tuple(corner))
    # Damage at the patches' own level shows as stain, so those patches are met again and counted.
    if blocks.damage and not (damage_allowed and level == grid.level):
        raise InputError(f"{blocks.describe_damage(level)}, so tissue could be missed; copy or scan the slide again")
    return Overview(image, level.downsample * factor)
