"""Any square of a slide at any scale, for people to look at. Only the pyramid is read, never a label or macro image."""

from functools import cache

import numpy as np

from mil_engine.core.arrays import Ints, Pixels
from mil_engine.inputs.slides.base import SlideFile
from mil_engine.patching.geometry import coarsest
from mil_engine.patching.patches import Patches
from mil_engine.patching.reader import read_batches

READ_PX = 256


class Squares:
    def __init__(self, slide: SlideFile) -> None:
        self.slide = slide
        self._tiles = cache(lambda level: slide.tiles(level, READ_PX))

    def pixels_read(self, side: int, downsample: float) -> int:
        """Along one side, for a square of `side` pixels that each cover `downsample` of level 0."""
        return round(side * downsample / coarsest(self.slide.levels, downsample).downsample)

    def read(self, corners: Ints, side: int, downsample: float) -> list[Pixels | None]:
        """At level-0 `corners` [N, 2], in the slide's own colours. None for a square that touches a damaged tile."""
        level = coarsest(self.slide.levels, downsample)
        corners = np.rint(corners / level.downsample).astype(np.int64)
        read = self.pixels_read(side, downsample)
        patches = Patches(self._tiles(level), corners, read, side, "bilinear" if read % side else "box")
        squares = [square for (square,) in read_batches(patches, 1)]
        return [None if damaged else square for square, damaged in zip(squares, patches.damaged(), strict=True)]
