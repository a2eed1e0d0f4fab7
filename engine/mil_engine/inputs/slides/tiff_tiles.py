"""The fast reader: a TIFF's compressed tiles, read straight from the file."""

import os
import threading

import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG

from mil_engine.core import limits
from mil_engine.core.arrays import Pixels
from mil_engine.core.errors import DamagedTileError, Fault, InputError, first_line
from mil_engine.inputs.slides.base import NOT_RGB, Tiles, on_glass
from mil_engine.inputs.slides.jpeg import decode_into, decode_jpeg, stream_head
from mil_engine.inputs.slides.levels import Level

READS_AT_OFFSET = hasattr(os, "pread")  # Windows cannot, so there threads take turns

Picture = tuple[tifffile.TiffPage, ...]
"""One page, or a page each for red, green and blue."""


def is_readable(picture: Picture) -> bool:
    """Whether this reader knows its colours for certain."""
    page = picture[0]
    if len(picture) == 3:
        return page.dtype == np.uint8 and page.samplesperpixel == 1 and page.photometric == PHOTOMETRIC.MINISBLACK
    is_jpeg, is_apart = page.compression == COMPRESSION.JPEG, page.planarconfig == PLANARCONFIG.SEPARATE
    is_rgb = page.photometric == PHOTOMETRIC.RGB or (page.photometric == PHOTOMETRIC.YCBCR and is_jpeg and not is_apart)
    return page.dtype == np.uint8 and is_rgb and page.samplesperpixel in ((3,) if is_jpeg else (3, 4))


class TiffTiles(Tiles):
    """One level. A page in strips counts as tiles of the image's width."""

    def __init__(self, lock: threading.Lock, picture: Picture, level: Level) -> None:
        if not is_readable(picture):
            raise InputError(NOT_RGB, Fault.NOT_BRIGHTFIELD)
        self._lock, self._page = lock, (page := picture[0])
        shape = (page.tilewidth, page.tilelength) if page.is_tiled else (page.imagewidth, page.rowsperstrip)
        super().__init__(level, *shape, limits.TILE_PIXELS if page.is_tiled else limits.STRIP_PIXELS)
        count, apart = self.columns * self.rows, page.shaped[0]
        if any(not len(each.dataoffsets) == len(each.databytecounts) == count * apart for each in picture):
            raise InputError("its table of tiles is damaged; copy the file again", Fault.DAMAGED)
        self._parts = [(each, plane * count) for each in picture for plane in range(apart)]
        self.byte_counts = np.reshape(page.databytecounts[:count], (self.rows, self.columns))
        is_rgb = page.photometric == PHOTOMETRIC.RGB and len(self._parts) == 1
        self._heads = [stream_head(each.jpegtables, is_rgb) for each, _ in self._parts]
        self._is_jpeg = page.compression == COMPRESSION.JPEG and page.is_tiled and len(self._parts) == 1
        self._file = page.parent.filehandle
        self._file_size = self._file.size

    def _stored(self, part: int, column: int, row: int) -> bytes:
        page, first = self._parts[part]
        index = first + row * self.columns + column
        offset, size = page.dataoffsets[index], page.databytecounts[index]
        if offset + size > self._file_size:  # the decoder will say that it is cut off
            offset, size = min(offset, self._file_size), max(0, self._file_size - offset)
        if READS_AT_OFFSET:
            return os.pread(self._file.fileno(), size, offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)

    def jpeg(self, column: int, row: int) -> bytes | None:
        if not (self._is_jpeg and self.is_stored(column, row)):
            return None
        return self._heads[0] + memoryview(self._stored(0, column, row))[2:]

    def fill(self, column: int, row: int, out: Pixels) -> None:
        if stream := self.jpeg(column, row):
            decode_into(stream, out)
        else:
            super().fill(column, row, out)

    def _samples(self, part: int, column: int, row: int) -> Pixels:
        (page, first), data = self._parts[part], self._stored(part, column, row)
        if page.compression == COMPRESSION.JPEG:
            height = self.height if page.is_tiled else min(self.height, page.imagelength - row * self.height)
            return decode_jpeg(self._heads[part] + data[2:], self.width, height)
        try:
            segment = page.decode(data, first + row * self.columns + column)[0]
        except MemoryError:
            raise
        except Exception as error:  # each codec has an error class of its own
            raise DamagedTileError(first_line(error)) from error
        assert segment is not None
        return np.ascontiguousarray(segment[0], np.uint8)

    def decode(self, column: int, row: int) -> Pixels:
        parts = [self._samples(part, column, row) for part in range(len(self._parts))]
        pixels = parts[0] if len(parts) == 1 else np.dstack([part[..., 0] for part in parts])
        has_alpha = pixels.shape[2] == 4 and any(self._page.extrasamples)
        return on_glass(Image.fromarray(pixels)) if has_alpha else np.ascontiguousarray(pixels[..., :3])
