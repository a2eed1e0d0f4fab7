"""The fast reader: a TIFF's compressed tiles, read straight from the file."""

import logging
import threading
from pathlib import Path

import numpy as np
import tifffile

from mil_engine.core.arrays import Pixels
from mil_engine.core.errors import DamagedTileError, InputError, first_line
from mil_engine.inputs.slides.base import SlideFile, Tiles
from mil_engine.inputs.slides.jpeg import decode_jpeg, stream_head
from mil_engine.inputs.slides.levels import Level, true_downsample

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # what matters of it is raised below

MICRONS_PER_UNIT = {2: 25_400.0, 3: 10_000.0, 4: 1_000.0, 5: 1.0}


class TiffTiles(Tiles):
    """One TIFF page. A page in strips counts as tiles of the image's width."""

    def __init__(self, tiff: tifffile.TiffFile, lock: threading.Lock, page: tifffile.TiffPage, level: Level) -> None:
        super().__init__(level, page.chunks[1], page.chunks[0])
        self._file, self._lock, self._page = tiff.filehandle, lock, page
        self._stored_columns = -(-page.imagewidth // self.width)
        if len(page.dataoffsets) != len(page.databytecounts) or len(page.dataoffsets) != np.prod(page.chunked):
            raise InputError("its table of tiles is damaged; copy the file again")
        is_jpeg = page.is_tiled and page.compression == tifffile.COMPRESSION.JPEG
        rgb = page.photometric == tifffile.PHOTOMETRIC.RGB
        self._jpeg_head = stream_head(page.jpegtables, rgb) if is_jpeg else None

    def fullest(self) -> tuple[int, int]:
        """(column, row) of the tile with the most bytes, which is the likeliest to show tissue."""
        row, column = divmod(int(np.argmax(self._page.databytecounts)), self._stored_columns)
        return column, row

    def _stored(self, index: int) -> bytes:
        with self._lock:
            self._file.seek(self._page.dataoffsets[index])
            return self._file.read(self._page.databytecounts[index])

    def jpeg(self, column: int, row: int) -> bytes | None:
        index = row * self._stored_columns + column
        if self._jpeg_head is None or not self._page.databytecounts[index]:
            return None
        return self._jpeg_head + self._stored(index)[2:]

    def decode(self, column: int, row: int) -> Pixels | None:
        index = row * self._stored_columns + column
        if not self._page.databytecounts[index]:
            return None
        if stream := self.jpeg(column, row):
            return decode_jpeg(stream, self.width, self.height)
        data = self._stored(index)
        if self._page.compression == tifffile.COMPRESSION.JPEG:
            head = stream_head(self._page.jpegtables, self._page.photometric == tifffile.PHOTOMETRIC.RGB)
            return decode_jpeg(
                head + data[2:], self.width, min(self.height, self._page.imagelength - row * self.height)
            )
        try:
            segment = self._page.decode(data, index)[0]
        except Exception as error:  # each codec has an error class of its own
            raise DamagedTileError(first_line(error)) from error
        assert segment is not None
        return np.ascontiguousarray(segment[0, ..., :3], np.uint8)


class TiffSlide(SlideFile):
    """A TIFF pyramid of 8-bit RGB pages, kept in the main chain of pages or below the first."""

    def __init__(self, path: Path) -> None:
        self._tiff = tifffile.TiffFile(path, is_ndpi=False)
        self._lock = threading.Lock()
        try:
            self._pages = self._pyramid()
        except BaseException:
            self.close()
            raise
        full = self._pages[0].imagewidth, self._pages[0].imagelength
        self.levels = []
        for index, page in enumerate(self._pages):
            size = page.imagewidth, page.imagelength
            stated = (full[0] / size[0] + full[1] / size[1]) / 2
            self.levels.append(Level(index, *size, true_downsample(full, size, page.tilewidth, stated)))
        self.mpp = self._stated_mpp()

    def _pyramid(self) -> list[tifffile.TiffPage]:
        pages = [page.aspage() for page in self._tiff.pages]
        first = pages[0]
        pages += [page.aspage() for page in first.pages or ()]
        file = self._tiff.filehandle
        file.seek(self._tiff.pages.next_page_offset or 0)
        cut_off = any(file.read(self._tiff.tiff.offsetsize))
        if cut_off or any(np.add(page.dataoffsets, page.databytecounts).max() > file.size for page in pages):
            raise InputError("the file is cut off; copy it again")
        pyramid = {first.imagewidth: first}
        for page in pages:
            # Labels and macro images are untiled, or differ in shape from the slide.
            expected_height = page.imagewidth * first.imagelength / first.imagewidth
            if page.is_tiled and abs(page.imagelength - expected_height) <= 2 * page.tilelength:
                pyramid.setdefault(page.imagewidth, page)
        return [pyramid[width] for width in sorted(pyramid, reverse=True) if width <= first.imagewidth]

    def _stated_mpp(self) -> tuple[float, float] | None:
        page = self._pages[0]
        if self._tiff.is_ome:
            image = tifffile.xml2dict(page.description)["OME"]["Image"]
            pixels = (image[0] if isinstance(image, list) else image)["Pixels"]
            unit = {"nm": 1e-3, "µm": 1.0, "mm": 1e3}.get(pixels.get("PhysicalSizeXUnit", "µm"))
            if unit and "PhysicalSizeX" in pixels and "PhysicalSizeY" in pixels:
                return pixels["PhysicalSizeX"] * unit, pixels["PhysicalSizeY"] * unit
        unit = MICRONS_PER_UNIT.get(page.resolutionunit)
        x, y = page.resolution
        return (unit / x, unit / y) if unit and x > 1 and y > 1 else None

    def is_readable(self, level: Level) -> bool:
        """Whether this reader knows the level's colours for certain."""
        page = self._pages[level.index]
        ycbcr_jpeg = page.photometric == tifffile.PHOTOMETRIC.YCBCR and page.compression == tifffile.COMPRESSION.JPEG
        return (
            page.dtype == np.uint8
            and page.samplesperpixel == 3
            and page.planarconfig == tifffile.PLANARCONFIG.CONTIG
            and (page.photometric == tifffile.PHOTOMETRIC.RGB or ycbcr_jpeg)
        )

    def tiles(self, level: Level, side: int) -> TiffTiles:
        if not self.is_readable(level):
            raise InputError("not an 8-bit RGB brightfield slide; export it as one from the scanner's software")
        return TiffTiles(self._tiff, self._lock, self._pages[level.index], level)

    def close(self) -> None:
        self._tiff.close()
