"""Whether the levels that are read show the same tissue. Tissue is found on coarse levels, and judged on a fine one.

Reading a fine level whole would cost more than all the rest. So a few of its tiles are read: those whose size in the
file fits the overview least, and some along the tissue's edge.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mil_engine.core.arrays import Floats, Ints, Mask
from mil_engine.core.errors import Fault, InputError
from mil_engine.inputs.slides.base import GLASS, Tiles
from mil_engine.patching.artefacts import PADDING
from mil_engine.patching.geometry import Grid
from mil_engine.patching.neighbourhood import around, densest_place
from mil_engine.patching.overview import Overview
from mil_engine.patching.patches import Patches
from mil_engine.patching.reader import read_batches

SUSPECTS = 5  # of each kind
NOISE, MOST_SHIFTED = 10, 0.6  # grey levels, and a share of the darker one's depth
BARE, COVERED = 4, 15  # grey levels below the glass
SQUARE_SIDE = 5 / 8  # of a patch's side, for the squares that are compared
MOST_SQUARES = 4096  # in a tile; a larger one, such as a strip, says too little by its size
LOST_GREY = 128  # what a JPEG decoder leaves where its data ends


class LevelsDifferError(Exception):
    """Only level 0 can be trusted."""


def _extreme(choose: np.ufunc, colours: Floats) -> Floats:
    """NumPy is slow along an axis of three."""
    return np.asarray(choose.reduce([colours[..., channel] for channel in range(3)]))


def is_blank(colours: Floats) -> Mask:
    """As readers and converters fill in what they lack."""
    low, high = _extreme(np.minimum, colours), _extreme(np.maximum, colours)
    return np.asarray((low > GLASS - 1) | (high <= PADDING) | ((low > LOST_GREY - 2) & (high < LOST_GREY + 2)))


def _depth(colours: Floats, glass: Floats) -> Floats:
    return np.where(is_blank(colours), 0, _extreme(np.maximum, glass - colours).clip(0))


def shows_more(one: Floats, other: Floats, glass: Floats) -> Mask:
    """Where the first of two mean colours [..., 3] shows something that the second lacks."""
    depth = _depth(one, glass)
    is_deeper = depth - _depth(other, glass) > NOISE + MOST_SHIFTED * depth
    return np.asarray(is_deeper & (np.abs(one - other).max(axis=-1) > 2 * NOISE))  # black pen is nearly blank


def require_same(one: Floats, other: Floats, glass: Floats) -> None:
    if (shows_more(one, other, glass) | shows_more(other, one, glass)).any():
        raise LevelsDifferError


def mean_colours(overview: Overview, side_level0: float, columns: int, rows: int) -> Floats:
    """[rows, columns, 3], of a lattice of squares from (0, 0)."""
    image, step = overview.image, side_level0 / overview.downsample
    box = 0, 0, min(columns * step, image.width), min(rows * step, image.height)
    return np.asarray(image.resize((columns, rows), Image.Resampling.BOX, box), np.float32)


def cell_colours(overview: Overview, grid: Grid) -> Floats:
    return mean_colours(overview, grid.side_level0, grid.columns, grid.rows)


def _highest(scores: NDArray[np.number], among: Mask) -> Ints:
    found = np.flatnonzero(among)
    return found[np.argsort(scores.ravel()[found])[-SUSPECTS:]]


def _spaced(among: Mask) -> Ints:
    found = np.flatnonzero(among)
    return found[len(found) // SUSPECTS // 2 :: len(found) // SUSPECTS + 1]


def _by_picture(colours: Floats, depth: Floats, has_sizes: bool) -> Iterator[Ints]:
    bare, covered, blank = depth < BARE, depth > COVERED, is_blank(colours)
    near = around(covered)
    yield from (_highest(near, blank & (near > 0)), _highest(near, bare & (near > 0)))
    yield from (_spaced(bare & (near > 0)), _spaced(covered & (around(bare) > 0)))
    if not has_sizes:
        yield from (_spaced(blank), _spaced(covered))


def _by_size(depth: Floats, side: int, tiles: Tiles, sizes: Ints) -> Ints:
    """The squares of the fullest tiles that show nothing, and of the emptiest that show much."""
    rows, columns = (
        (np.arange(count) * side + side // 2) // size
        for count, size in zip(depth.shape, (tiles.height, tiles.width), strict=True)
    )
    tile_of = (rows[:, None] * tiles.columns + columns).ravel()
    counts, sizes = np.bincount(tile_of, minlength=sizes.size), sizes.ravel()
    shown = np.bincount(tile_of, depth.ravel(), sizes.size) / counts.clip(1)
    chosen = _highest(sizes, (counts > 0) & (shown < BARE) & (sizes > 0)), _highest(shown / (sizes + 1), shown > BARE)
    return np.flatnonzero(np.isin(tile_of, np.concatenate(chosen)))


def check_level(tiles: Tiles, overview: Overview, grid: Grid, glass: Floats) -> None:
    """Raises `LevelsDifferError`."""
    scale, sizes = overview.downsample / tiles.level.downsample, tiles.byte_counts
    side = max(1, round(SQUARE_SIDE * grid.side_level0 / tiles.level.downsample))
    side = tiles.width // max(1, round(tiles.width / side)) if side < 2 * tiles.width else side
    columns, rows = (
        min(int(px * scale), size) // side
        for px, size in zip(overview.image.size, (tiles.level.width, tiles.level.height), strict=True)
    )
    if not (columns and rows):
        return
    colours = mean_colours(overview, side * tiles.level.downsample, columns, rows)
    depth = _depth(colours, glass)
    if sizes is not None and (np.ptp(sizes) == 0 or tiles.width * tiles.height > MOST_SQUARES * side**2):
        sizes = None
    suspects = [
        *_by_picture(colours, depth, sizes is not None),
        *([] if sizes is None else [_by_size(depth, side, tiles, sizes)]),
    ]
    if len(chosen := np.unique(np.concatenate(suspects))):
        patches = Patches(tiles, np.stack([chosen % columns, chosen // columns], axis=1) * side, side, 1, "box")
        fine = np.concatenate([*read_batches(patches, 16)]).reshape(-1, 3).astype(np.float32)
        sound = ~patches.damaged()  # damage is reported where its patches are encoded
        require_same(fine[sound], colours.reshape(-1, 3)[chosen[sound]], glass)


def lost_tissue(coarse: Overview, fine: Overview, grid: Grid, glass: Floats, max_damaged: float) -> list[str]:
    """Level 0 decides, unless it lacks what the coarser levels show."""
    shown, held = (cell_colours(each, grid) for each in (coarse, fine))
    lost = shows_more(shown, held, glass)
    if not lost.any():
        return []
    where = densest_place(lost, grid)
    blank, tissue = (lost & is_blank(held)).sum(), shows_more(shown, glass, glass).sum()
    if blank > max_damaged * tissue and not shows_more(held, shown, glass).any():
        raise InputError(
            f"it is damaged: level 0 lacks tiles where a coarser level shows tissue, as at {where}; copy or scan the "
            "slide again, or accept a share with --max-damaged",
            Fault.DAMAGED,
        )
    return [f"its levels do not line up: a coarser one shows tissue that level 0 lacks, as at {where}"]
