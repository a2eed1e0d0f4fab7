"""Seeded H&E-like patches, on which reduced precisions are compared with fp32."""

import numpy as np
from PIL import Image

from mil_engine.core.arrays import Floats, Pixels

COUNT = 16
# Optical density per RGB channel of each stain, roughly.
HAEMATOXYLIN, EOSIN = np.array([0.65, 0.70, 0.29]), np.array([0.07, 0.99, 0.11])


def _texture(rng: np.random.Generator, side: int, grain_px: float) -> Floats:
    """Smooth noise of about unit spread."""
    cells = max(2, round(side / grain_px))
    noise = Image.fromarray(rng.standard_normal((cells, cells), np.float32))
    return np.asarray(noise.resize((side, side), Image.Resampling.BICUBIC))


def probe_patches(side: int) -> Pixels:
    """Patches from sparse pink stroma to crowded dark nuclei, with gaps of glass."""
    rng = np.random.default_rng(0)
    patches = []
    for _ in range(COUNT):
        nuclei = np.clip(3 * (_texture(rng, side, rng.uniform(4, 12)) - rng.uniform(0, 1.5)), 0, 1)
        stroma = np.clip(0.7 + 0.3 * _texture(rng, side, rng.uniform(3, 20)), 0, None)
        tissue = np.clip(4 * (_texture(rng, side, rng.uniform(20, 80)) + rng.uniform(0, 2)), 0, 1)
        chromatin = 1 + 0.2 * _texture(rng, side, 2)
        density = (nuclei * chromatin * rng.uniform(1, 2) + 0.15)[..., None] * HAEMATOXYLIN
        density += (stroma * rng.uniform(0.2, 0.9))[..., None] * EOSIN
        patches.append(244 * np.exp(-density * tissue[..., None]) + rng.normal(0, 2, (side, side, 3)))
    return np.asarray(np.clip(patches, 0, 255), np.uint8)
