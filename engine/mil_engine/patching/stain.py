"""The stain rule `levels-1`: a curve for each colour, which gives every slide the same glass and depth of stain.

A stronger stain or a paler scanner multiplies optical density, so the curve is a power. The rule's name is part of
the recipe. A change that moves its results needs a new name beside this one.
"""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from mil_engine.core.arrays import Floats, Ints, Pixels
from mil_engine.core.threads import MayStop
from mil_engine.patching.overview import Overview
from mil_engine.patching.patches import Patches
from mil_engine.patching.reader import read_batches

GLASS = 245
DEPTH = np.array([0.5, 0.9, 0.5], np.float32)  # of a usual H&E section, in red, green and blue
MAX_GAIN = 8
DARKEST_GLASS = 200
SAMPLED_PATCHES = 128
SPOTS, SPOT_PX, SPOT_UM = 8, 4, 4  # a side: the spots of a patch, the pixels read of a spot, and its size
ITERATIONS = 6
# Of all the stain in the sampled patches, from pale ones to dark. Fat and edges lie below; folds and ink above.
TYPICAL = (0.2, 0.8)


@dataclass(frozen=True)
class Stain:
    glass: Floats
    """[3], from 0 to 255."""
    depth: Floats
    """[3]: the optical density of the stained pixels."""

    def curves(self) -> Pixels:
        """[3, 256]: the new value of each old one."""
        gain = np.clip(DEPTH / self.depth, 1 / MAX_GAIN, MAX_GAIN)
        passed = ((np.arange(256) + 1) / (self.glass[:, None] + 1)) ** gain[:, None]
        return np.asarray(np.clip(np.rint(passed * (GLASS + 1) - 1), 0, 255), np.uint8)


def _glass(overview: Overview) -> Floats:
    """The brightest that was scanned. Unlike the tissue rule's estimate, it does not jump where glass is scarce."""
    pixels = np.asarray(overview.image.resize((192, 192), Image.Resampling.NEAREST)).reshape(-1, 3)
    scanned = pixels[pixels.min(axis=1) < 255]
    brightest = np.quantile(scanned, 0.99, axis=0) if len(scanned) else np.full(3, 255)
    return np.asarray(np.maximum(brightest, DARKEST_GLASS), np.float32)


def _sampled(patches: Patches) -> Ints:
    """Chosen by a hash of their place, so that a rescan with a few patches more or less has nearly the same sample."""
    column, row = (patches.corners // patches.side).astype(np.uint64).T
    mixed = (column << np.uint64(32) | row) * np.uint64(0x9E3779B97F4A7C15)
    return np.sort(np.argsort((mixed ^ mixed >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9))[:SAMPLED_PATCHES])


def _spots(patches: Patches, patch_um: float, may_stop: MayStop) -> Pixels:
    """[patches, 3, spots, pixels]: a grid of small squares from each sampled patch, as they were scanned."""
    within = np.linspace(0, min(SPOT_UM / patch_um, 1 / SPOTS), SPOT_PX, endpoint=False)
    lines = (patches.side * (np.arange(SPOTS)[:, None] / SPOTS + within)).astype(int).ravel()
    sample = Patches(patches.tiles, patches.corners[_sampled(patches)], patches.side, patches.side, "bilinear")
    grids = []
    for batch in read_batches(sample, 4):
        may_stop()
        grids.append(batch[:, lines][:, :, lines])
    pixels = np.concatenate(grids)
    if not (damaged := sample.damaged()).all():
        pixels = pixels[~damaged]
    squares = pixels.reshape(-1, SPOTS, SPOT_PX, SPOTS, SPOT_PX, 3).transpose(0, 5, 1, 3, 2, 4)
    return squares.reshape(-1, 3, SPOTS**2, SPOT_PX**2)


def _typical(density: Floats) -> Floats:
    """[3], from the spots' optical densities [patches, 3, spots]."""
    # Each spot counts by its own density, so the gaps in a patch do not dilute its stain.
    weights = density.sum(axis=1)
    amounts = weights.sum(axis=1)
    depths = np.einsum("ns,ncs->nc", weights, density) / amounts[:, None]
    order = np.argsort(depths.sum(axis=1))
    shares = np.diff(np.clip(np.cumsum(amounts[order]) / amounts.sum(), *TYPICAL), prepend=TYPICAL[0])
    return np.asarray(np.average(depths[order], axis=0, weights=shares), np.float32)


def measure_stain(patches: Patches, overview: Overview, patch_um: float, may_stop: MayStop) -> Stain:
    """Find the gains after which the slide has the usual `DEPTH`.

    Light is averaged over spots the size of a nucleus, so that focus does not matter. That follows the gain, since
    the density of an average is not the average of densities.
    """
    glass = _glass(overview)
    log_passed = np.log((_spots(patches, patch_um, may_stop) + np.float32(1)) / (glass[:, None, None] + 1)).clip(
        max=-1e-3
    )
    gain = np.ones(3, np.float32)
    for _ in range(ITERATIONS):
        found = _typical(-np.log(np.exp(log_passed * gain[:, None, None]).mean(axis=3)))
        gain = np.clip(gain * DEPTH / found, 1 / MAX_GAIN, MAX_GAIN)
    return Stain(glass, DEPTH / gain)
