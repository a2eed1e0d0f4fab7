"""OpenSlide: the reader of most formats, and the reference that the fast reader must match."""

import logging
import re
import threading
from pathlib import Path

import numpy as np
import openslide
from PIL import Image

from mil_engine.core.arrays import Pixels
from mil_engine.core.errors import DamagedTileError
from mil_engine.inputs.slides.base import GLASS, SlideFile, Tiles
from mil_engine.inputs.slides.levels import Level, true_downsample
from mil_engine.inputs.slides.tiff import TiffSlide, TiffTiles

log = logging.getLogger(__name__)

PLAIN_TIFF_VENDORS = ("aperio", "generic-tiff", "philips")
ROUNDING = 3  # grey levels by which two sound decoders may differ
MAX_REGION_PX = 4096


class RegionTiles(Tiles):
    """Squares of one level, each read with one OpenSlide call."""

    def __init__(self, slide: "OpenSlideFile", level: Level, side: int) -> None:
        super().__init__(level, side, side)
        self._slide, self._level = slide, level

    def decode(self, column: int, row: int) -> Pixels:
        return self._slide.region(self._level, column * self.width, row * self.height, self.width, self.height)


class OpenSlideFile(SlideFile):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._handle = openslide.OpenSlide(path)
        self._recovery = threading.Lock()
        self._tiff: TiffSlide | None = None
        self._downsamples = self._handle.level_downsamples
        properties = self._handle.properties
        self._vendor = properties["openslide.vendor"]
        self.origin = int(properties.get("openslide.bounds-x", 0)), int(properties.get("openslide.bounds-y", 0))
        self.levels = []
        for index, size in enumerate(self._handle.level_dimensions):
            tile_px = int(properties.get(f"openslide.level[{index}].tile-width", 0))
            downsample = true_downsample(self._handle.dimensions, size, tile_px, self._downsamples[index])
            self.levels.append(Level(index, *size, downsample))
        if self._vendor in PLAIN_TIFF_VENDORS:
            self._tiff = TiffSlide(path)
        self.mpp = self._stated_mpp()

    def _stated_mpp(self) -> tuple[float, float] | None:
        properties = self._handle.properties
        if self._vendor == "aperio" and (found := re.fullmatch(r"\d*[.,]?\d+", properties.get("aperio.MPP", ""))):
            return (float(found[0].replace(",", ".")),) * 2
        if self._vendor == "generic-tiff" and self._tiff:
            return self._tiff.mpp
        x, y = properties.get("openslide.mpp-x"), properties.get("openslide.mpp-y")
        return (float(x), float(y or x)) if x else None

    def region(self, level: Level, x: int, y: int, width: int, height: int) -> Pixels:
        """Pixels at (x, y) of `level`, with transparent areas as glass."""
        scale = self._downsamples[level.index]
        where = (round(x * scale), round(y * scale)), level.index, (width, height)
        try:
            image = self._handle.read_region(*where)
        except openslide.OpenSlideError:
            # An error sticks to a handle, so this one may stem from another thread's tile. Ask a handle of our own.
            with self._recovery:
                try:
                    handle = openslide.OpenSlide(self._path)
                    image = handle.read_region(*where)
                except openslide.OpenSlideError as error:
                    raise DamagedTileError(str(error)) from error
                self._handle = handle
        glass = Image.new("RGB", image.size, (GLASS,) * 3)
        glass.paste(image, mask=image)
        return np.asarray(glass)

    def tiles(self, level: Level, side: int) -> Tiles:
        if self._tiff and len(self._tiff.levels) >= len(self.levels):
            stored = self._tiff.levels[level.index]
            if stored.width >= level.width and stored.height >= level.height and self._tiff.is_readable(stored):
                fast = self._tiff.tiles(stored, side)
                if self._agrees(fast, level):
                    return fast
                log.info("%s: the fast reader's pixels differ from OpenSlide's, so OpenSlide reads it", self._path)
        return RegionTiles(self, level, min(side, MAX_REGION_PX))

    def _agrees(self, fast: TiffTiles, level: Level) -> bool:
        for column, row in {fast.fullest(), (fast.columns // 2, fast.rows // 2)}:
            x, y = column * fast.width, row * fast.height
            width, height = min(fast.width, level.width - x), min(fast.height, level.height - y)
            if width <= 0 or height <= 0:
                continue
            try:
                ours = fast.read(column, row)[:height, :width]
            except DamagedTileError:
                continue  # no reason to change readers: the damage is reported where that tile is needed
            try:
                difference = ours.astype(np.int16) - self.region(level, x, y, width, height)
            except DamagedTileError:
                return False
            scale = self._downsamples[level.index]
            if (x * scale).is_integer() and (y * scale).is_integer():
                error = np.abs(difference).max()
            else:  # OpenSlide interpolates between pixels here, which keeps only the mean colour
                error = np.abs(difference.mean(axis=(0, 1))).max()
            if error > ROUNDING:
                return False
        return True

    def close(self) -> None:
        self._handle.close()
        if self._tiff:
            self._tiff.close()
