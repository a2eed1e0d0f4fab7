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
FEWEST_PX = 3  # of the overview, along a square that is compared


class LevelsDifferError(Exception):
    """Only level 0 can be trusted."""


def is_blank(colours: Floats) -> Mask:
    """As readers and converters fill in what they lack."""
    return np.asarray((colours.min(axis=-1) > GLASS - 1) | (colours.max(axis=-1) <= PADDING))


def _depth(colours: Floats, glass: Floats) -> Floats:
    return np.where(is_blank(colours), 0, (glass - colours).max(axis=-1).clip(0))


def shows_more(one: Floats, other: Floats, glass: Floats) -> Mask:
    """Where the first of two mean colours [..., 3] shows something that the second lacks."""
    depth = _depth(one, glass)
    return np.asarray(
        np.minimum(depth - _depth(other, glass), np.abs(one - other).max(axis=-1)) > NOISE + MOST_SHIFTED * depth
    )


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


def _suspects(colours: Floats, glass: Floats, sizes: Ints | None) -> Iterator[Ints]:
    depth = _depth(colours, glass)
    bare, covered = depth < BARE, depth > COVERED
    near = around(covered)
    yield _highest(near, is_blank(colours) & (near > 0))
    yield from (_spaced(bare & (near > 0)), _spaced(covered & (around(bare) > 0)))
    if sizes is None or np.ptp(sizes) == 0:
        yield from (_spaced(is_blank(colours)), _spaced(covered))
    else:
        yield from (_highest(sizes, bare & (sizes > 0)), _highest(depth / (sizes + 1), covered))


def check_level(tiles: Tiles, overview: Overview, glass: Floats) -> None:
    """Raises `LevelsDifferError`."""
    level, least = tiles.level, round(FEWEST_PX * overview.downsample / tiles.level.downsample)
    is_square = tiles.width == tiles.height
    step = -(-least // tiles.width) if is_square else 0
    side = step * tiles.width or max(least, 256)
    columns, rows = (int(each * overview.downsample / level.downsample) // side for each in overview.image.size)
    if not (columns and rows):
        return
    colours, sizes = mean_colours(overview, side * level.downsample, columns, rows), None
    if is_square and tiles.byte_counts is not None:
        counts = tiles.byte_counts[: rows * step, : columns * step]
        sizes = counts.reshape(rows, step, columns, step).sum(axis=(1, 3))
    chosen = np.unique(np.concatenate([*_suspects(colours, glass, sizes)]))
    if len(chosen):
        patches = Patches(tiles, np.stack([chosen % columns, chosen // columns], axis=1) * side, side, 1, "box")
        fine = np.concatenate([*read_batches(patches, SUSPECTS)]).reshape(-1, 3).astype(np.float32)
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
