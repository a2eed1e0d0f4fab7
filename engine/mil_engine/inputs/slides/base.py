"""What the rest of the engine needs from a slide format."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from PIL import Image

from mil_engine.core import limits
from mil_engine.core.arrays import Ints, Pixels
from mil_engine.core.errors import DamagedTileError, Fault, InputError
from mil_engine.inputs.slides.levels import Level

GLASS = 255
NOT_RGB = "not an 8-bit RGB brightfield slide; export it as one from the scanner's software"


def on_glass(image: Image.Image) -> Pixels:
    """RGBA as RGB."""
    glass = Image.new("RGB", image.size, (GLASS,) * 3)
    glass.paste(image, mask=image)
    return np.asarray(glass)


class Tiles(ABC):
    """One level as a lattice of equal RGB tiles. Threads may call `read` at once."""

    byte_counts: Ints | None = None
    """[rows, columns]: what each tile takes in the file, where that is known. 0 if it was not scanned."""

    def __init__(self, level: Level, width: int, height: int, most_pixels: int = limits.TILE_PIXELS) -> None:
        if not 0 < width * height <= most_pixels:
            raise InputError(
                f"tiles of {width} x {height} px are outside the limit; convert it to a tiled pyramid",
                Fault.UNSUPPORTED,
            )
        self.level, self.width, self.height = level, width, height
        self.columns, self.rows = -(-level.width // width), -(-level.height // height)

    def is_stored(self, column: int, row: int) -> bool:
        return (
            column < self.columns
            and row < self.rows
            and (self.byte_counts is None or bool(self.byte_counts[row, column]))
        )

    def read(self, column: int, row: int) -> Pixels:
        """uint8 [height, width, 3]; glass where nothing was scanned. Raises `DamagedTileError`."""
        pixels = self.decode(column, row) if self.is_stored(column, row) else None
        if pixels is not None and pixels.shape == (self.height, self.width, 3):
            return pixels
        tile = np.full((self.height, self.width, 3), GLASS, np.uint8)
        if pixels is not None:
            tile[: pixels.shape[0], : pixels.shape[1]] = pixels
        return tile

    def read_into(self, places: Ints, out: Pixels) -> dict[int, str]:
        """Fill `out` with the tiles at `places` [T, 2]. Returns the decoder's complaint for each that is damaged."""
        complaints = {}
        for index, (column, row) in enumerate(places.tolist()):
            try:
                self.fill(column, row, out[index])
            except DamagedTileError as error:
                complaints[index] = str(error)
        return complaints

    def fill(self, column: int, row: int, out: Pixels) -> None:
        out[...] = self.read(column, row)

    @abstractmethod
    def decode(self, column: int, row: int) -> Pixels:
        """A stored tile's pixels, fewer at the level's edge."""

    def jpeg(self, column: int, row: int) -> bytes | None:
        """The tile as a complete JPEG stream for a GPU decoder, if it is stored as one."""
        return None


class SlideFile(ABC):
    """An open slide. `mpp` is (x, y) as the file states it; `origin` is where QuPath puts (0, 0)."""

    levels: Sequence[Level]
    mpp: tuple[float, float] | None
    origin: tuple[int, int] = (0, 0)
    magnification = 0.0
    """The objective's, where the format ties that to a scale."""
    doubts: Sequence[str] = ()
    note = ""
    """Which scenes or focal plane it shows, if the file has several."""

    @abstractmethod
    def tiles(self, level: Level, side: int) -> Tiles:
        """The level's own tiles or, where they are out of reach, squares of `side` pixels."""

    @abstractmethod
    def pixel_hash(self) -> str:
        """Of the scanned pixels alone, so no name, header or label image changes it."""

    def coarse_hash(self) -> str:
        """Of the coarser levels, where that is cheap. They decide where tissue is sought."""
        return ""

    @abstractmethod
    def close(self) -> None: ...
