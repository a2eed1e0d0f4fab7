"""DICOM whole-slide series, indexed by wsidicom and decoded by our strict decoders."""

from pathlib import Path

import numpy as np
from pydicom.uid import JPEGBaseline8Bit
from wsidicom import WsiDicom
from wsidicom.geometry import Point
from wsidicom.instance import ImageData

from mil_engine.core.arrays import Pixels
from mil_engine.core.errors import DamagedTileError, InputError, first_line
from mil_engine.inputs.discover import dicom_series
from mil_engine.inputs.slides.base import SlideFile, Tiles
from mil_engine.inputs.slides.jpeg import decode_jpeg, stream_head
from mil_engine.inputs.slides.levels import Level


class DicomTiles(Tiles):
    def __init__(self, image: ImageData, level: Level) -> None:
        if image.samples_per_pixel != 3 or image.bits != 8:
            raise InputError("not an 8-bit RGB brightfield slide; export it as one from the scanner's software")
        super().__init__(level, image.tile_size.width, image.tile_size.height)
        self._image = image

    def jpeg(self, column: int, row: int) -> bytes | None:
        image = self._image
        if image.transfer_syntax != JPEGBaseline8Bit:
            return None
        stored: bytes = image.get_encoded_tile(Point(column, row), image.default_z, image.default_path)
        return stream_head(None, image.photometric_interpretation == "RGB") + stored[2:]

    def decode(self, column: int, row: int) -> Pixels:
        image = self._image
        try:
            if stream := self.jpeg(column, row):
                return decode_jpeg(stream, self.width, self.height)
            return np.asarray(image.get_decoded_tile(Point(column, row), image.default_z, image.default_path))
        except Exception as error:  # each codec has an error class of its own
            raise DamagedTileError(first_line(error)) from error


class DicomSlide(SlideFile):
    """The series that `path` belongs to."""

    def __init__(self, path: Path) -> None:
        self._series = WsiDicom.open(dicom_series(path))
        stored = sorted(self._series.levels, key=lambda level: level.mpp.width)
        self._images = [level.default_instance.image_data for level in stored]
        self.mpp = stored[0].mpp.width, stored[0].mpp.height
        self.levels = [
            Level(index, level.size.width, level.size.height, 2.0 ** (level.level - stored[0].level))
            for index, level in enumerate(stored)
        ]

    def tiles(self, level: Level, side: int) -> Tiles:
        return DicomTiles(self._images[level.index], level)

    def close(self) -> None:
        self._series.close()
