"""OpenSlide: the reader of most formats, and the reference that the fast reader must match."""

import logging
import threading
from math import ceil
from pathlib import Path

import numpy as np
import openslide

from mil_engine.core.arrays import Pixels
from mil_engine.core.errors import DamagedTileError
from mil_engine.core.storage import digest
from mil_engine.inputs.slides.base import SlideFile, Tiles, on_glass
from mil_engine.inputs.slides.levels import Level, true_downsample
from mil_engine.inputs.slides.sampling import RAW_SAMPLES, decoded_hash, stored_hash
from mil_engine.inputs.slides.tiff import TiffSlide
from mil_engine.inputs.slides.tiff_tiles import TiffTiles
from mil_engine.inputs.source import Source

log = logging.getLogger(__name__)

ROUNDING = 3  # grey levels by which two sound decoders may differ
MAX_REGION_PX = 4096
HASHED_PIXELS = 1 << 20


class RegionTiles(Tiles):
    """Squares of one level, each read with one OpenSlide call."""

    def __init__(self, slide: "OpenSlideFile", level: Level, side: int) -> None:
        super().__init__(level, side, side)
        self._slide, self._level = slide, level

    def decode(self, column: int, row: int) -> Pixels:
        return self._slide.region(self._level, column * self.width, row * self.height, self.width, self.height)


class OpenSlideFile(SlideFile):
    def __init__(self, path: Path, tiff: TiffSlide | None = None) -> None:
        """`tiff` is the same file in the fast reader, which also knows a level from a label."""
        self._path = path
        self._handle = openslide.OpenSlide(path)
        self._recovery = threading.Lock()
        self._tiff, self.doubts = tiff, tiff.doubts if tiff else ()
        self._downsamples = self._handle.level_downsamples
        properties = self._handle.properties
        self._vendor = properties["openslide.vendor"]
        if self._vendor != "generic-tiff":  # QuPath's OpenSlide sets no bounds on those
            self.origin = int(properties.get("openslide.bounds-x", 0)), int(properties.get("openslide.bounds-y", 0))
        self._stored = {}
        if tiff and self._vendor == "philips":  # OpenSlide gives its levels without their padding
            self._stored = dict(enumerate(tiff.levels)) if len(tiff.levels) >= self._handle.level_count else {}
        elif tiff:
            sizes = self._handle.level_dimensions
            listed = [level for level in tiff.levels if (level.width, level.height) in sizes]
            self._stored = {sizes.index((level.width, level.height)): level for level in listed}
        self.levels = []
        for index, size in enumerate(self._handle.level_dimensions):
            tile_px = int(properties.get(f"openslide.level[{index}].tile-width", 0))
            downsample = true_downsample(self._handle.dimensions, size, tile_px, self._downsamples[index])
            if index in self._stored or not self._stored:
                self.levels.append(Level(index, *size, downsample))
        self.mpp, self._agreeing = self._stated_mpp(), dict[Level, bool]()
        if self._vendor == "hamamatsu":
            self.magnification = float(properties.get("openslide.objective-power", 0))
        elif tiff:
            self.magnification = tiff.magnification

    def _stated_mpp(self) -> tuple[float, float] | None:
        properties = self._handle.properties
        if self._tiff and (self._vendor == "generic-tiff" or (self._vendor == "aperio" and self._tiff.mpp)):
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
        return on_glass(image)

    def tiles(self, level: Level, side: int) -> Tiles:
        stored = self._stored.get(level.index)
        is_whole = stored and stored.width >= level.width and stored.height >= level.height
        if self._tiff and stored and is_whole and (fast := self._tiff.stored_tiles(stored)):
            if level not in self._agreeing:
                self._agreeing[level] = self._agrees(fast, level)
            if self._agreeing[level]:
                return fast
            log.info("%s: the fast reader's pixels differ from OpenSlide's, so OpenSlide reads it", self._path)
        return RegionTiles(self, level, min(side, MAX_REGION_PX))

    def _is_over_a_gap(self, level: Level, x: int, y: int, width: int, height: int) -> bool:
        """For Aperio, OpenSlide leaves out a stored tile if level 0 lacks one below it, and so would hide the loss."""
        full = self._tiff.stored_tiles(self._tiff.levels[0]) if self._tiff and self._vendor == "aperio" else None
        if not (level.index and full and full.byte_counts is not None):
            return False
        across, down = level.downsample / full.width, level.downsample / full.height
        rows, columns = (
            slice(int(y * down), ceil((y + height) * down)),
            slice(int(x * across), ceil((x + width) * across)),
        )
        return not full.byte_counts[rows, columns].all()

    def _agrees(self, fast: TiffTiles, level: Level) -> bool:
        assert fast.byte_counts is not None
        fullest = divmod(int(fast.byte_counts.argmax()), fast.columns)  # the likeliest to show tissue
        for row, column in {fullest, (fast.rows // 2, fast.columns // 2)}:
            x, y = column * fast.width, row * fast.height
            width, height = min(fast.width, level.width - x), min(fast.height, level.height - y)
            if width <= 0 or height <= 0 or self._is_over_a_gap(level, x, y, width, height):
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

    def pixel_hash(self) -> str:
        """Where the stored tiles are out of reach, it is of a whole coarse level, or else of the files."""
        if self._tiff:
            return self._tiff.pixel_hash()
        level = next((each for each in self.levels if each.width * each.height <= HASHED_PIXELS), self.levels[-1])
        if max(level.width, level.height) <= MAX_REGION_PX:
            return digest(self._handle.dimensions, decoded_hash(self.region(level, 0, 0, level.width, level.height)))
        files = Source("", self._path).files()
        return digest([stored_hash(path, [0], [path.stat().st_size], RAW_SAMPLES) for path in files])

    def coarse_hash(self) -> str:
        return self._tiff.coarse_hash() if self._tiff else ""

    def close(self) -> None:
        self._handle.close()
        if self._tiff:
            self._tiff.close()
