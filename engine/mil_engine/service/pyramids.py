"""The viewer's tiles. At zoom `z`, a tile's pixel covers 2 ** z pixels of level 0."""

import threading
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mil_engine.core.errors import DamagedTileError
from mil_engine.inputs.slides.slide import open_slide
from mil_engine.inputs.source import Source
from mil_engine.outputs.scene import jpeg
from mil_engine.patching.squares import Squares
from mil_engine.records.entry import Entry
from mil_engine.service.scan_folder import ScanFolder, SlideGoneError

TILE_PX = 256
MOST_READ_PX = 4096
MOST_OPEN, IDLE_S = 8, 60


@dataclass(frozen=True)
class Tiling:
    width: int
    height: int
    zooms: list[int]
    """Those that the slide's levels make cheap. The stored overview stands in for the others."""
    tile_px: int = TILE_PX


class Pyramid:
    """An open slide. It closes when the last request lets go of it."""

    def __init__(self, source: Source) -> None:
        self._source, self._state = source, source.state()
        slide = open_slide(source.path)
        weakref.finalize(self, slide.close)
        self._squares, full = Squares(slide), slide.levels[0]
        zooms = range(((max(full.width, full.height) - 1) // TILE_PX).bit_length() + 1)
        cheap = [zoom for zoom in zooms if self._squares.pixels_read(TILE_PX, 2**zoom) <= MOST_READ_PX]
        self.tiling = Tiling(full.width, full.height, cheap)

    @property
    def is_current(self) -> bool:
        return self._source.state() == self._state

    def tile(self, zoom: int, column: int, row: int) -> bytes | None:
        """A JPEG, cut at the slide's edge. None where there is no such tile."""
        tiling = self.tiling
        if zoom not in tiling.zooms:
            return None
        width, height = -(-tiling.width >> zoom) - column * TILE_PX, -(-tiling.height >> zoom) - row * TILE_PX
        if min(column, row, width - 1, height - 1) < 0:
            return None
        (pixels,) = self._squares.read(np.array([[column, row]]) * (TILE_PX << zoom), TILE_PX, 2**zoom)
        if pixels is None:
            raise DamagedTileError("this part of the slide is damaged")
        return jpeg(pixels[:height, :width])


class Pyramids:
    """Slides stay open while they are looked at, and no longer, since Windows cannot move an open file."""

    def __init__(self, scans: ScanFolder) -> None:
        self._scans, self._lock = scans, threading.Lock()
        self._open: dict[tuple[str, str], Pyramid] = {}
        self._used: set[tuple[str, str]] = set()
        self._timer: threading.Timer | None = None

    def _close_idle_later(self) -> None:
        if self._open and not self._timer:
            self._timer = threading.Timer(IDLE_S, self._close_idle)
            self._timer.daemon = True
            self._timer.start()

    def _close_idle(self) -> None:
        with self._lock:
            self._open = {key: pyramid for key, pyramid in self._open.items() if key in self._used}
            self._used, self._timer = set(), None
            self._close_idle_later()

    def of(self, entry: Entry) -> Pyramid:
        """Raises `InputError`, with a sentence for the page."""
        key = entry.slide_id, entry.scan.content
        if Source("", Path(entry.place.path)).is_features:
            raise SlideGoneError("It was scored from a feature file, which holds no pixels.")
        if not ((pyramid := self._open.get(key)) and pyramid.is_current):
            pyramid = Pyramid(self._scans.slide_of(entry))
        with self._lock:
            self._open.pop(key, None)
            self._open = dict([*self._open.items(), (key, pyramid)][-MOST_OPEN:])
            self._used.add(key)
            self._close_idle_later()
        return pyramid
