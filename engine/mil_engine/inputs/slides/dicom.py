"""DICOM whole-slide series, indexed by wsidicom and decoded by our strict decoders."""

import io
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pydicom
from PIL import Image
from pydicom.uid import JPEG2000TransferSyntaxes, JPEGBaseline8Bit
from wsidicom import WsiDicom
from wsidicom.geometry import Point
from wsidicom.instance import ImageData

from mil_engine.core.arrays import Pixels
from mil_engine.core.errors import DamagedTileError, Fault, InputError, first_line
from mil_engine.core.storage import digest
from mil_engine.inputs.slides.base import NOT_RGB, SlideFile, Tiles
from mil_engine.inputs.slides.jpeg import decode_jpeg, stream_head, without_jfif
from mil_engine.inputs.slides.levels import Level, true_downsample
from mil_engine.inputs.slides.planes import sharpest
from mil_engine.inputs.slides.sampling import MANY_SAMPLES, RAW_SAMPLES, stored_hash

LEAST_STEP = 0.1  # between levels, in log µm/px


def _decode_jpeg2000(stream: bytes, said_ycbcr: bool) -> Pixels:
    """Aperio's streams hold YCbCr samples and do not say so. The decoder infers it only from subsampled ones."""
    image = Image.open(io.BytesIO(stream), formats=["JPEG2000"])
    if said_ycbcr and stream.startswith(b"\xff\x4f\xff\x51"):
        is_subsampled = stream[46:48] != b"\1\1"
        is_transformed = stream[stream.index(b"\xff\x52\x00", 51) + 8]
        if not is_subsampled and not is_transformed:
            image = Image.merge("YCbCr", image.split())  # type: ignore[assignment]
    return np.asarray(image.convert("RGB"))


class DicomTiles(Tiles):
    def __init__(self, image: ImageData, level: Level, z: float) -> None:
        if image.samples_per_pixel != 3 or image.bits != 8:
            raise InputError(NOT_RGB, Fault.NOT_BRIGHTFIELD)
        super().__init__(level, image.tile_size.width, image.tile_size.height)
        self._image, self._is_rgb = image, image.photometric_interpretation == "RGB"
        self._layer = min(image.focal_planes, key=lambda plane: abs(plane - z)), image.default_path

    def _stored(self, column: int, row: int) -> bytes:
        return bytes(self._image.get_encoded_tile(Point(column, row), *self._layer))

    def jpeg(self, column: int, row: int) -> bytes | None:
        if self._image.transfer_syntax != JPEGBaseline8Bit:
            return None
        stored = self._stored(column, row)
        return stream_head(None, True) + without_jfif(stored)[2:] if self._is_rgb else stored

    def decode(self, column: int, row: int) -> Pixels:
        try:
            if stream := self.jpeg(column, row):
                return decode_jpeg(stream, self.width, self.height)
            if self._image.transfer_syntax in JPEG2000TransferSyntaxes:
                return _decode_jpeg2000(self._stored(column, row), not self._is_rgb)
            return np.asarray(self._image.get_decoded_tile(Point(column, row), *self._layer))
        except Exception as error:  # each codec has an error class of its own
            raise DamagedTileError(first_line(error)) from error


def _require_whole(headers: Sequence[pydicom.Dataset]) -> None:
    """A large level may be a concatenation of several files."""
    for uid in {header.ConcatenationUID for header in headers if "ConcatenationUID" in header}:
        parts = [header for header in headers if header.get("ConcatenationUID") == uid]
        numbers, first = {part.InConcatenationNumber for part in parts}, parts[0]
        total = first.get("InConcatenationTotalNumber") or max(2, *numbers)
        tiles = -(-first.TotalPixelMatrixColumns // first.Columns) * -(-first.TotalPixelMatrixRows // first.Rows)
        is_full = first.get("DimensionOrganizationType") == "TILED_FULL"
        if len(numbers) < total or (is_full and sum(part.NumberOfFrames for part in parts) < tiles):
            raise InputError("a part of this DICOM series is missing; copy all of its files", Fault.DAMAGED)


def _files_by_level(series: Sequence[Path]) -> list[dict[Path, pydicom.Dataset]]:
    """Finest first, without the label and the overview."""
    headers = {path: pydicom.dcmread(path, stop_before_pixels=True) for path in series}
    scans = {path: header for path, header in headers.items() if "VOLUME" in header.get("ImageType", ())}
    if not scans:
        raise InputError("this DICOM series holds no whole-slide scan; copy all of its files", Fault.DAMAGED)
    _require_whole(list(scans.values()))
    widths = sorted({header.TotalPixelMatrixColumns for header in scans.values()}, reverse=True)
    return [{path: each for path, each in scans.items() if each.TotalPixelMatrixColumns == width} for width in widths]


def _require_one_scan(stored: Sequence[WsiDicom], by_level: Sequence[dict[Path, pydicom.Dataset]]) -> None:
    """Each level is coarser than the last, and its images differ in their focal planes."""
    steps = np.diff(np.log([each.mpp.width for each in stored]))
    for level, headers in zip(stored, by_level, strict=True):
        images = {header.get("ConcatenationUID") or header.SOPInstanceUID for header in headers.values()}
        planes = {z for each in level.levels[0].instances.values() for z in each.image_data.focal_planes}
        if len(images) > len(planes) or len(level.pyramids) > 1 or (steps < LEAST_STEP).any():
            raise InputError(
                "this DICOM series holds several scans; put each in a series of its own", Fault.UNSUPPORTED
            )


class DicomSlide(SlideFile):
    def __init__(self, series: Sequence[Path]) -> None:
        by_level = _files_by_level(series)
        self._finest = list(by_level[0])
        with ExitStack() as opened:
            # Each by itself, since wsidicom takes only pyramids of powers of two.
            stored = [opened.enter_context(WsiDicom.open(list(files))) for files in by_level]
            _require_one_scan(stored, by_level)
            self._images = [[one.image_data for one in each.levels[0].instances.values()] for each in stored]
            self.mpp = stored[0].mpp.width, stored[0].mpp.height
            sizes, self.levels = [(each.size.width, each.size.height) for each in stored], []
            for index, (size, each) in enumerate(zip(sizes, stored, strict=True)):
                stated = each.mpp.width / stored[0].mpp.width
                self.levels.append(Level(index, *size, true_downsample(sizes[0], size, each.tile_size.width, stated)))
            planes = sorted({z for image in self._images[0] for z in image.focal_planes})
            self._z = planes[0]
            if len(planes) > 1:
                chosen, self.note = sharpest([self._plane(self.levels[0], z) for z in planes])
                self._z = planes[chosen]
            self._opened = opened.pop_all()

    def _plane(self, level: Level, z: float) -> Tiles:
        image = min(self._images[level.index], key=lambda each: min(abs(plane - z) for plane in each.focal_planes))
        return DicomTiles(image, level, z)

    def tiles(self, level: Level, side: int) -> Tiles:
        return self._plane(level, self._z)

    def pixel_hash(self) -> str:
        """A file's pixel data follow its header."""
        hashes = []
        for path in self._finest:
            with path.open("rb") as file:
                is_compressed = pydicom.dcmread(file, stop_before_pixels=True).file_meta.TransferSyntaxUID.is_compressed
                start, samples = file.tell(), MANY_SAMPLES if is_compressed else RAW_SAMPLES
            hashes.append(stored_hash(path, [start], [path.stat().st_size - start], samples))
        return digest(sorted(hashes))

    def close(self) -> None:
        self._opened.close()
