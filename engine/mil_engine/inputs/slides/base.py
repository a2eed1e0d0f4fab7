"""What the rest of the engine needs from a slide format."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from mil_engine.core import limits
from mil_engine.core.arrays import Pixels
from mil_engine.core.errors import InputError
from mil_engine.inputs.slides.levels import Level

GLASS = 255


class Tiles(ABC):
    """One level as a lattice of equal RGB tiles. Threads may call `read` at once."""

    def __init__(self, level: Level, width: int, height: int) -> None:
        if not 0 < width * height <= limits.TILE_PIXELS:
            raise InputError(f"tiles of {width} x {height} px are outside the limit; convert it to a tiled pyramid")
        self.width, self.height = width, height
        self.columns, self.rows = -(-level.width // width), -(-level.height // height)

    def read(self, column: int, row: int) -> Pixels:
        """uint8 [height, width, 3]; glass where nothing was scanned. Raises `DamagedTileError`."""
        pixels = self.decode(column, row) if column < self.columns and row < self.rows else None
        if pixels is not None and pixels.shape == (self.height, self.width, 3):
            return pixels
        tile = np.full((self.height, self.width, 3), GLASS, np.uint8)
        if pixels is not None:
            tile[: pixels.shape[0], : pixels.shape[1]] = pixels
        return tile

    @abstractmethod
    def decode(self, column: int, row: int) -> Pixels | None:
        """The tile's pixels, fewer at the level's edge, or None where the file holds none."""

    def jpeg(self, column: int, row: int) -> bytes | None:
        """The tile as a complete JPEG stream for a GPU decoder, if it is stored as one."""
        return None


class SlideFile(ABC):
    """An open slide. `mpp` is (x, y) as the file states it; `origin` is where QuPath puts (0, 0)."""

    levels: Sequence[Level]
    mpp: tuple[float, float] | None
    origin: tuple[int, int] = (0, 0)

    @abstractmethod
    def tiles(self, level: Level, side: int) -> Tiles:
        """The level's own tiles or, where they are out of reach, squares of `side` pixels."""

    @abstractmethod
    def close(self) -> None: ...
