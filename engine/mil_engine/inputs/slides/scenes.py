"""Several scans of one glass slide, laid side by side as one picture."""

import threading
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, product

import numpy as np

from mil_engine.core.arrays import Pixels
from mil_engine.core.errors import Fault, InputError
from mil_engine.core.storage import digest
from mil_engine.inputs.slides.base import GLASS, SlideFile, Tiles
from mil_engine.inputs.slides.levels import Level

TILE_PX = 512
HELD_PIXELS = 32 << 20
MPP_SLACK = 0.02


class Retiled(Tiles):
    """Squares cut from other tiles. Each part is (its left edge, its tiles)."""

    def __init__(self, level: Level, parts: Sequence[tuple[int, Tiles]]) -> None:
        super().__init__(level, TILE_PX, TILE_PX)
        self._parts, self._lock = parts, threading.Lock()
        largest = max(tiles.width * tiles.height for _, tiles in parts)
        self._read = lru_cache(max(2, HELD_PIXELS // largest))(Tiles.read)

    def decode(self, column: int, row: int) -> Pixels:
        square, top = np.full((TILE_PX, TILE_PX, 3), GLASS, np.uint8), row * TILE_PX
        for edge, tiles in self._parts:
            left, width, height = column * TILE_PX - edge, tiles.width, tiles.height
            right, bottom = min(left + TILE_PX, tiles.level.width), min(top + TILE_PX, tiles.level.height)
            if max(left, 0) >= right or top >= bottom:
                continue
            for y, x in product(
                range(top - top % height, bottom, height), range(max(0, left - left % width), right, width)
            ):
                with self._lock:  # or two threads would decode one vast strip
                    pixels = self._read(tiles, x // width, y // height)
                part = pixels[max(top - y, 0) : bottom - y, max(left - x, 0) : right - x]
                square[max(y - top, 0) :, max(x - left, 0) :][: part.shape[0], : part.shape[1]] = part
        return square


class SideBySide(SlideFile):
    """From left to right, with the levels that all the scenes have."""

    def __init__(self, scenes: Sequence[SlideFile]) -> None:
        self._scenes, self.mpp = scenes, scenes[0].mpp
        if any(self.mpp and scene.mpp and abs(scene.mpp[0] / self.mpp[0] - 1) > MPP_SLACK for scene in scenes):
            raise InputError("its scenes differ in µm/px; export each as a file of its own", Fault.UNSUPPORTED)
        self._by_downsample = [{level.downsample: level for level in scene.levels} for scene in scenes]
        shared = sorted(set.intersection(*map(set, self._by_downsample)))
        step = round(shared[-1])
        *self._edges, width = accumulate((-(-scene.levels[0].width // step) * step for scene in scenes), initial=0)
        height = max(scene.levels[0].height for scene in scenes)
        self.levels = [Level(index, int(width / each), int(height / each), each) for index, each in enumerate(shared)]
        starts = f"{len(scenes)} scenes side by side, from x = {', '.join(map(str, self._edges))}"
        self.note = "; ".join([starts, *(scene.note for scene in scenes if scene.note)])

    def tiles(self, level: Level, side: int) -> Tiles:
        parts = []
        for scene, edge, levels in zip(self._scenes, self._edges, self._by_downsample, strict=True):
            parts.append((round(edge / level.downsample), scene.tiles(levels[level.downsample], side)))
        return Retiled(level, parts)

    def pixel_hash(self) -> str:
        return digest([scene.pixel_hash() for scene in self._scenes])

    def close(self) -> None:
        for scene in self._scenes:
            scene.close()
