"""A TIFF as a slide."""

import logging
import re
import threading
import zlib
from pathlib import Path

import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from mil_engine.core import limits
from mil_engine.core.errors import Fault, InputError
from mil_engine.core.storage import digest
from mil_engine.inputs.slides.base import SlideFile, Tiles
from mil_engine.inputs.slides.levels import Level, true_downsample
from mil_engine.inputs.slides.planes import sharpest
from mil_engine.inputs.slides.sampling import FEW_SAMPLES, RAW_SAMPLES, stored_hash
from mil_engine.inputs.slides.scenes import Retiled, SideBySide
from mil_engine.inputs.slides.tiff_layout import Scene, find_scenes, is_described, size_of
from mil_engine.inputs.slides.tiff_tiles import Picture, TiffTiles, is_readable

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # what matters of it is raised below


def _levels(pyramid: list[Picture]) -> list[Level]:
    full, levels = size_of(pyramid[0][0]), []
    for index, (page, *_) in enumerate(pyramid):
        size = size_of(page)
        stated = (full[0] / size[0] + full[1] / size[1]) / 2
        levels.append(Level(index, *size, true_downsample(full, size, page.tilewidth, stated)))
    return levels


class TiffSlide(SlideFile):
    """One scene, in its sharpest focal plane."""

    def __init__(self, tiff: tifffile.TiffFile, lock: threading.Lock, scene: Scene) -> None:
        self._tiff, self._lock, self._pyramid, self.mpp = tiff, lock, scene.planes[0], scene.mpp
        is_grey = self._pyramid[0][0].photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
        self.suits_openslide = len(scene.planes) == 1 and not is_described(tiff) and not is_grey
        if len(scene.planes) > 1:
            chosen, self.note = sharpest([TiffTiles(lock, each[0], _levels(each)[0]) for each in scene.planes])
            self._pyramid = scene.planes[chosen]
        self.levels, page = _levels(self._pyramid), self._pyramid[0][0]
        if found := re.search(r"^Aperio.*\|AppMag = (\d+([.,]\d+)?)", page.description, re.DOTALL):
            self.magnification = float(found[1].replace(",", "."))
        if any(each[0].tags.valueof("Orientation", 1) not in (0, 1) for each in self._pyramid):
            raise InputError(
                "its Orientation tag turns or mirrors it, and viewers disagree on that; export it upright",
                Fault.UNSUPPORTED,
            )

    def stored_tiles(self, level: Level) -> TiffTiles | None:
        """None where only OpenSlide might read them."""
        picture = self._pyramid[level.index]
        return TiffTiles(self._lock, picture, level) if is_readable(picture) else None

    def tiles(self, level: Level, side: int) -> Tiles:
        tiles = TiffTiles(self._lock, self._pyramid[level.index], level)
        return tiles if tiles.width * tiles.height <= limits.TILE_PIXELS else Retiled(level, [(0, tiles)])

    def pixel_hash(self) -> str:
        path, pages = Path(self._tiff.filehandle.path), self._pyramid[0]
        samples = RAW_SAMPLES if pages[0].compression == COMPRESSION.NONE else FEW_SAMPLES
        hashes = [stored_hash(path, page.dataoffsets, page.databytecounts, samples) for page in pages]
        return digest(size_of(pages[0]), hashes)

    def coarse_hash(self) -> str:
        return digest([zlib.crc32(np.array(each[0].databytecounts, "<i8").tobytes()) for each in self._pyramid[1:]])

    def close(self) -> None:
        self._tiff.close()


def open_tiff(path: Path, vendor: str | None) -> SlideFile:
    tiff, lock = tifffile.TiffFile(path, is_ndpi=False, _multifile=False), threading.Lock()
    try:
        found, unsure = find_scenes(tiff, vendor)
        scenes = [TiffSlide(tiff, lock, scene) for scene in found]
        slide = scenes[0] if len(scenes) == 1 else SideBySide(scenes)
        slide.doubts = [
            f"its image of {page.imagewidth:,} x {page.imagelength:,} px was not scored, and may be a second scene"
            for page in unsure[:1]
        ]
        return slide
    except BaseException:
        tiff.close()
        raise
