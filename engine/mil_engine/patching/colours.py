"""The first look at a slide: how much of each cell is stained, and how much marked, by the overview's colours."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from mil_engine.core.arrays import Floats, Mask, Pixels
from mil_engine.core.errors import Fault, InputError, NoTissueError
from mil_engine.core.threads import MayStop
from mil_engine.model.recipe import TissueRule
from mil_engine.patching.artefacts import PADDING
from mil_engine.patching.geometry import Grid
from mil_engine.patching.overview import PX_PER_PATCH, Overview

MIN_CHROMA = 6  # of 255, once the glass is made white
BLACK = 24
BAND_ROWS = 32
EVEN_PX = 9
DIMMEST_GLASS, MOST_TINT = 120, 60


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


def tinted_glass(picture: Pixels) -> Floats | None:
    """For `stain-3`: an even area of any tint or brightness, than which next to nothing is brighter."""
    pixels = picture[:-1, :-1].astype(np.int16)
    steps = np.maximum(np.abs(pixels - picture[1:, :-1]), np.abs(pixels - picture[:-1, 1:])).max(axis=2)
    scanned = (pixels.min(axis=2) < 255) & (pixels.max(axis=2) > PADDING)
    if not scanned.any() or min(scanned.shape) < EVEN_PX:
        return None
    top = np.quantile(pixels[scanned], 0.95, axis=0)
    even = scanned & (steps <= 8) & (pixels >= np.maximum(top - 12, DIMMEST_GLASS)).all(axis=2)
    wide = np.pad(even, EVEN_PX // 2, "edge")  # unlike pale tissue
    for axis in (0, 1):
        wide = np.asarray(sliding_window_view(wide, EVEN_PX, axis).all(axis=2))
    colour = _flat_colour(picture[:-1, :-1][wide], max(0.05 * scanned.size, 0.5 * even.sum()))
    return colour if colour is not None and np.ptp(colour) <= MOST_TINT else None


def classify(pixels: Pixels, glass: Floats, rule: TissueRule) -> tuple[Mask, Mask]:
    """(stained, marked) for each pixel."""
    red, green, blue = (pixels[..., channel] * (255 / glass[channel]) for channel in range(3))
    high, low = np.maximum(np.maximum(red, green), blue), np.minimum(np.minimum(red, green), blue)
    chroma = high - low
    visible = (high > (PADDING if rule == "stain-3" else BLACK)) & (
        low < 252
    )  # neither black padding nor as bright as glass
    grey = (high < 215) & (chroma < 0.08 * (255 - high) + 3)  # black pen, coverslip edge, dust
    # Haematoxylin and eosin both absorb green most. Blue and green ink absorb red most, and far more purely.
    ink = (green - red > 12) & (red < 0.55 * high)
    marked = visible & (grey if rule == "stain-3" else grey | ink)
    return visible & ~marked & (chroma >= MIN_CHROMA), marked


def require_brightfield(sample: Pixels) -> None:
    scanned = sample[sample.min(axis=1) < 255]
    dark = scanned.max(axis=1) <= 2 * BLACK
    lit = scanned.min(axis=1) >= (100 if len(scanned) == len(sample) else 60)
    if dark.sum() > 0.25 * len(scanned) and lit.sum() <= 0.1 * (~dark).sum():
        raise InputError(
            "not a brightfield slide in 8-bit RGB: it is dark, like fluorescence or 12-bit values; give such a scan",
            Fault.NOT_BRIGHTFIELD,
        )


def require_true_colours(sample: Pixels) -> None:
    """In YCbCr taken for RGB, green and blue stay near 128. RGB taken for YCbCr turns the glass magenta."""
    red, green, blue = sample[(sample.min(axis=1) < 255) & (sample.max(axis=1) > PADDING)].T.astype(np.float32)
    if not len(red):
        return
    is_flat = (
        max(green.std(), blue.std()) < 0.5 * red.std() and max(abs(green.mean() - 128), abs(blue.mean() - 128)) < 30
    )
    if is_flat or ((np.minimum(red, blue) >= 250) & (np.abs(green - 120) < 15)).mean() > 0.2:
        raise InputError(
            "its colours come out wrong, as when the file's tags confuse YCbCr and RGB; convert the scan again",
            Fault.UNSUPPORTED,
        )


def _few_pixels(overview: Overview) -> Pixels:
    image = overview.image
    return np.asarray(image.resize((min(image.width, 192), min(image.height, 192)), Image.Resampling.NEAREST))


def find_glass(overview: Overview, rule: TissueRule) -> Floats:
    few = _few_pixels(overview)
    glass = tinted_glass(few) if rule == "stain-3" else None
    return glass_colour(few.reshape(-1, 3), rule) if glass is None else glass


def colour_shares(overview: Overview, grid: Grid, glass: Floats, rule: TissueRule, may_stop: MayStop) -> Floats:
    """[2, rows, columns]: the stained and the marked share of each cell."""
    image, sample = overview.image, _few_pixels(overview).reshape(-1, 3)
    require_brightfield(sample)
    require_true_colours(sample)
    if not grid.columns or not grid.rows:
        raise NoTissueError("the image is smaller than one patch; check its µm/px", Fault.DOUBTFUL_SCALE)
    cell = grid.side_level0 / overview.downsample
    shares = np.zeros((2, grid.rows, grid.columns), np.float32)
    for top in range(0, grid.rows, BAND_ROWS):
        rows = min(BAND_ROWS, grid.rows - top)
        box = 0, top * cell, min(grid.columns * cell, image.width), min((top + rows) * cell, image.height)
        band = image.resize((grid.columns * PX_PER_PATCH, rows * PX_PER_PATCH), Image.Resampling.BOX, box)
        may_stop()
        cells = np.asarray(band).reshape(rows, PX_PER_PATCH, -1, PX_PER_PATCH * 3)
        row, column = np.nonzero(cells.min(axis=1).min(axis=2) < 252 * glass.max() / 255)  # the rest is all glass
        masks = classify(cells[row, :, column].reshape(-1, PX_PER_PATCH**2, 3), glass, rule)
        shares[:, top + row, column] = np.mean(masks, axis=2)
    return shares
