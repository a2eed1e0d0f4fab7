"""Whether two of a file's images show the same thing, where the file does not say."""

from contextlib import suppress

import numpy as np
from PIL import Image

from mil_engine.core.arrays import Floats
from mil_engine.core.errors import DamagedTileError
from mil_engine.inputs.slides.base import Tiles
from mil_engine.inputs.slides.planes import likely_tissue
from mil_engine.inputs.slides.scenes import TILE_PX, Retiled

WINDOWS, SHRINK = 6, 8
LEAST_CORRELATION = 0.4
EVEN = 1.0  # in grey levels


def _edges(squares: Retiled, x: float, y: float, side: float, px: int) -> Floats:
    column, row = int(x // TILE_PX), int(y // TILE_PX)
    left, top = x - column * TILE_PX, y - row * TILE_PX
    across, down = (range(1 + (start + side > TILE_PX)) for start in (left, top))
    pixels = np.vstack([np.hstack([squares.read(column + right, row + below) for right in across]) for below in down])
    window = (
        Image.fromarray(pixels)
        .convert("F")
        .resize((px, px), Image.Resampling.BOX, (left, top, left + side, top + side))
    )
    return np.diff(np.asarray(window)).ravel()


def show_the_same(fine: Tiles, coarse: Tiles, downsample: float, if_blank: bool = True) -> bool:
    squares = [Retiled(each.level, [(0, each)]) for each in (fine, coarse)]
    px, edges = max(4, int(TILE_PX / max(SHRINK, downsample))), []
    for column, row in likely_tissue(fine, WINDOWS):
        x, y = (int((at + 0.5) * size) // TILE_PX * TILE_PX for at, size in ((column, fine.width), (row, fine.height)))
        with suppress(DamagedTileError):
            small = _edges(squares[1], x / downsample, y / downsample, TILE_PX / downsample, px)
            edges.append([_edges(squares[0], x, y, TILE_PX, px), small])
    if not edges:
        return False
    one, other = np.concatenate(edges, axis=1)
    are_blank = max(one.std(), other.std()) < EVEN
    return (
        if_blank if are_blank else bool(one @ other > LEAST_CORRELATION * np.linalg.norm(one) * np.linalg.norm(other))
    )
