"""Encoding a few of a slide's patches again, as another stain and scanner would show them."""

import io
import zlib
from dataclasses import replace

import numpy as np
from PIL import Image, ImageFilter

from mil_engine.backends.base import Encoder
from mil_engine.core.arrays import Floats, Pixels
from mil_engine.inputs.features.bag import SHIFTS, TOGETHER, Twins
from mil_engine.model.recipe import Recipe
from mil_engine.patching.patches import patches_of
from mil_engine.patching.reader import apply_curves, read_batches
from mil_engine.patching.stain import Stain
from mil_engine.scoring.pipeline import Section

SHARE, FEWEST, MOST = 1 / 16, 32, 256
MIXING_SD, DEPTH_SD = 0.1, 0.4
DEPTH_ERROR_SD, GLASS_ERROR_SD = 0.1, 0.015  # of the stain's measurement, in logs
MAX_BLUR_UM, SHARPENED = 0.9, 0.2
JPEG_QUALITIES = (50, 96)


def _compressed(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """As scanners store tiles: some in RGB, and some with the colour at half resolution."""
    stream = io.BytesIO()
    image.save(stream, "JPEG", quality=int(rng.integers(*JPEG_QUALITIES)), keep_rgb=bool(rng.integers(2)))
    return Image.open(stream)


def _recoloured(patch: Pixels, stain: Stain | None, rng: np.random.Generator) -> tuple[Image.Image, Stain | None]:
    """The patch under a random mixing of optical densities, and the stain that would then be measured."""
    mixing = np.float32((np.eye(3) + rng.normal(0, MIXING_SD, (3, 3))) * np.exp(rng.normal(0, DEPTH_SD)))

    def mixed(values: Pixels | Floats) -> Floats:
        return np.asarray(256 * np.exp(np.log((values + np.float32(1)) / 256) @ mixing) - 1).clip(0, 255)

    if stain:
        depth = np.maximum(stain.depth @ mixing, 1e-3) * rng.lognormal(0, DEPTH_ERROR_SD)
        stain = Stain(mixed(stain.glass) * rng.lognormal(0, GLASS_ERROR_SD, 3).astype(np.float32), depth)
    return Image.fromarray(np.rint(mixed(patch)).astype(np.uint8)), stain


def _changed(patch: Pixels, stain: Stain | None, px_per_um: float, rng: np.random.Generator) -> Pixels:
    """In other colours, focus and compression at once, as scanners differ; then put through the recipe's stain rule."""
    image, stain = _recoloured(patch, stain, rng)
    radius_px = rng.uniform(0, MAX_BLUR_UM) * px_per_um
    focus = (
        ImageFilter.UnsharpMask(radius_px, 100, 0) if rng.random() < SHARPENED else ImageFilter.GaussianBlur(radius_px)
    )
    return apply_curves(_compressed(image.filter(focus), rng), stain.curves() if stain else None)


def encode_twins(section: Section, encoder: Encoder, recipe: Recipe) -> Twins:
    """The section has been encoded, so its damage is known. Rows count the undamaged patches."""
    corners = section.patches.corners[~section.patches.damaged()]
    count = int(np.clip(SHARE * len(corners), FEWEST, MOST))
    rows = np.sort(np.random.default_rng(0).permutation(len(corners))[:count])
    pixels = np.concatenate(list(read_batches(replace(section.patches, corners=corners[rows], curves=None), 4)))
    rng = np.random.default_rng(zlib.crc32(pixels.data))
    for patch in pixels:
        patch[...] = _changed(patch, section.stain, recipe.patch_px / recipe.patch_um, rng)
    return Twins(np.asarray(encoder.encode(patches_of(pixels))), rows, np.full(len(rows), SHIFTS.index(TOGETHER)))
