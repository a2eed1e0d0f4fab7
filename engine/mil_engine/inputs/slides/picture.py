"""A field in a PNG or JPEG file."""

from pathlib import Path

from PIL import Image

from mil_engine.core.arrays import Pixels
from mil_engine.core.errors import Fault, InputError
from mil_engine.inputs.slides.base import NOT_RGB, SlideFile, Tiles, on_glass
from mil_engine.inputs.slides.levels import Level
from mil_engine.inputs.slides.sampling import decoded_hash

TILE_PX = 512


class PictureTiles(Tiles):
    def __init__(self, pixels: Pixels, level: Level) -> None:
        super().__init__(level, TILE_PX, TILE_PX)
        self._pixels = pixels

    def decode(self, column: int, row: int) -> Pixels:
        return self._pixels[row * TILE_PX :, column * TILE_PX :][:TILE_PX, :TILE_PX]


class PictureSlide(SlideFile):
    """What such a file says of its resolution is for print, so it states no µm/px."""

    def __init__(self, path: Path) -> None:
        with Image.open(path, formats=["PNG", "JPEG"]) as image:
            if image.mode not in ("RGB", "RGBA", "P"):
                raise InputError(NOT_RGB, Fault.NOT_BRIGHTFIELD)
            self._pixels = on_glass(image.convert("RGBA"))
        self.levels, self.mpp = [Level(0, *image.size, 1)], None

    def tiles(self, level: Level, side: int) -> Tiles:
        return PictureTiles(self._pixels, level)

    def pixel_hash(self) -> str:
        return decoded_hash(self._pixels)

    def close(self) -> None:
        """The file is closed already."""
