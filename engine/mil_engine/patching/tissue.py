"""The tissue rules: which cells of the grid are worth encoding. `stain-2` is `stain-1`, and also knows pink glass.

A rule's name is part of the recipe. A change that moves its results needs a new name beside these.
"""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from mil_engine.core.arrays import Floats, Mask, Pixels
from mil_engine.core.errors import InputError, NoTissueError
from mil_engine.model.recipe import TissueRule
from mil_engine.patching.geometry import Grid
from mil_engine.patching.overview import PX_PER_PATCH, Overview

MIN_SHARE = 0.15  # of a patch, stained
MIN_CHROMA = 6  # of 255, once the glass is made white
BLACK = 24
BAND_ROWS = 32


@dataclass(frozen=True)
class Tissue:
    kept: Mask
    """[rows, columns]"""
    marks: Mask
    """[rows, columns]: cells left out as pen or coverslip edge."""

    @property
    def marks_share(self) -> float:
        return float(self.marks.sum() / (self.marks.sum() + self.kept.sum()))


def _flat_colour(pixels: Pixels, least: float) -> Floats | None:
    """The commonest colour, if many of the pixels and at least `least` have it. Glass is flat; pale tissue is not."""
    if not len(pixels):
        return None
    brightness = pixels.sum(axis=1, dtype=np.int64) // 6
    colour = np.median(pixels[brightness == np.bincount(brightness).argmax()], axis=0)
    alike = (np.abs(pixels - colour).max(axis=1) <= 3).sum()
    return np.asarray(colour, np.float32) if alike >= max(least, 0.4 * len(pixels)) else None


def glass_colour(sample: Pixels, rule: TissueRule) -> Floats:
    """The commonest bright, nearly neutral colour among [N, 3] pixels; white if tissue fills the frame."""
    red, green, blue = sample.T.astype(np.int16)
    pink = (red - green >= MIN_CHROMA) & (blue - green >= MIN_CHROMA // 2)
    darkest = sample.min(axis=1)
    # Unscanned areas are pure white, and say nothing about the glass.
    bright = (darkest >= 170) & (darkest < 255) & (np.ptp(sample, axis=1) <= 30)
    colour = _flat_colour(sample[bright & ~pink], 0.02 * len(sample))
    if colour is None and rule == "stain-2":
        colour = _flat_colour(sample[bright & (np.ptp(sample, axis=1) <= 15)], 0.25 * len(sample))
    return np.full(3, 255, np.float32) if colour is None else colour


def classify(pixels: Pixels, glass: Floats) -> tuple[Mask, Mask]:
    """(stained, marked) for each pixel."""
    red, green, blue = (pixels[..., channel] * (255 / glass[channel]) for channel in range(3))
    high, low = np.maximum(np.maximum(red, green), blue), np.minimum(np.minimum(red, green), blue)
    chroma = high - low
    visible = (high > BLACK) & (low < 252)  # neither black padding nor as bright as glass
    grey = (high < 215) & (chroma < 0.08 * (255 - high) + 3)  # black pen, coverslip edge, dust
    # Haematoxylin and eosin both absorb green most. Blue and green ink absorb red most, and far more purely.
    ink = (green - red > 12) & (red < 0.55 * high)
    marked = visible & (grey | ink)
    return visible & ~marked & (chroma >= MIN_CHROMA), marked


def require_brightfield(sample: Pixels) -> None:
    dark = sample.max(axis=1) <= 2 * BLACK
    lit = sample.min(axis=1) >= 100
    if dark.mean() > 0.25 and lit.sum() <= 0.1 * (~dark).sum():
        raise InputError("not a brightfield slide: it is dark, like fluorescence; give a brightfield scan")


def find_tissue(overview: Overview, grid: Grid, rule: TissueRule) -> Tissue:
    image = overview.image
    few = image.resize((min(image.width, 192), min(image.height, 192)), Image.Resampling.NEAREST)
    sample = np.asarray(few).reshape(-1, 3)
    require_brightfield(sample)
    if not grid.columns or not grid.rows:
        raise NoTissueError("the image is smaller than one patch; check its µm/px")
    glass = glass_colour(sample, rule)
    cell = grid.side_level0 / overview.downsample
    shares = np.empty((2, grid.rows, grid.columns), np.float32)
    for top in range(0, grid.rows, BAND_ROWS):
        rows = min(BAND_ROWS, grid.rows - top)
        box = 0, top * cell, min(grid.columns * cell, image.width), min((top + rows) * cell, image.height)
        band = image.resize((grid.columns * PX_PER_PATCH, rows * PX_PER_PATCH), Image.Resampling.BOX, box)
        masks = np.stack(classify(np.asarray(band), glass))
        shares[:, top : top + rows] = masks.reshape(2, rows, PX_PER_PATCH, -1, PX_PER_PATCH).mean(axis=(2, 4))
    stained, marked = shares
    # A stroke's blurred rim looks like pale stain, so a mostly marked cell needs more than that rim to stay.
    kept = (stained >= MIN_SHARE) & ((marked < 1 / PX_PER_PATCH) | (stained >= 0.3))
    if not kept.any():
        raise NoTissueError("no tissue found; look at the scan, and rescan it if there should be some")
    return Tissue(kept, ~kept & (marked >= 1 / PX_PER_PATCH))
