"""A set of patches on a level's tiles: which tiles each needs, and which of those proved damaged."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from mil_engine.core.arrays import Ints, Mask, Pixels
from mil_engine.inputs.slides.base import Tiles
from mil_engine.inputs.slides.levels import Level
from mil_engine.model.recipe import Resample

# Stands in for a damaged tile until its patches are dropped. A stain's colour, so that it never passes for glass.
DAMAGE_COLOUR = (200, 100, 180)


@dataclass(frozen=True)
class TilePlan:
    """The tiles that the patches touch, numbered in the order of first use."""

    tiles: Ints
    """[T, 2]: each tile's (column, row)."""
    of_patch: Ints
    """[N, rows, columns]: the numbers of each patch's tiles. The last row or column repeats where it needs fewer."""


@dataclass
class Patches:
    """Squares of `side` level pixels at `corners` [N, 2], each to be resampled to `size`."""

    tiles: Tiles
    corners: Ints
    side: int
    size: int
    resample: Resample | Literal["box"]
    curves: Pixels | None = None
    """[3, 256]: what each value of each colour becomes after resampling."""
    damage: dict[tuple[int, int], str] = field(default_factory=dict)
    """(column, row) of each damaged tile met so far, with the decoder's complaint."""

    def __len__(self) -> int:
        return len(self.corners)

    @cached_property
    def plan(self) -> TilePlan:
        tile = np.array([self.tiles.width, self.tiles.height])
        first, last = self.corners // tile, (self.corners + self.side - 1) // tile
        across, down = (last - first).max(axis=0) + 1
        columns = np.minimum(first[:, :1] + np.arange(across), last[:, :1])
        rows = np.minimum(first[:, 1:] + np.arange(down), last[:, 1:])
        stride = columns.max() + 1
        keys = rows[:, :, None] * stride + columns[:, None, :]
        distinct, first_use, inverse = np.unique(keys, return_index=True, return_inverse=True)
        order = np.argsort(first_use)
        numbers = np.argsort(order)[inverse].reshape(keys.shape)
        return TilePlan(np.stack([distinct[order] % stride, distinct[order] // stride], axis=1), numbers)

    def read_tiles(self, numbers: range, out: Pixels) -> None:
        """Decode these tiles of the plan. Damage is noted in `damage`, for the caller to act on when all is read."""
        places = self.plan.tiles[numbers.start : numbers.stop]
        for index, complaint in self.tiles.read_into(places, out).items():
            column, row = places[index].tolist()
            self.damage[column, row], out[index] = complaint, DAMAGE_COLOUR

    def read_tile(self, number: int) -> Pixels:
        tile = np.empty((self.tiles.height, self.tiles.width, 3), np.uint8)
        self.read_tiles(range(number, number + 1), tile[None])
        return tile

    def damaged(self) -> Mask:
        """[N]: the patches that touch a damaged tile."""
        if not self.damage:
            return np.zeros(len(self), bool)
        bad = np.array([tuple(tile) in self.damage for tile in self.plan.tiles.tolist()])
        return np.asarray(bad[self.plan.of_patch].any(axis=(1, 2)))

    def describe_damage(self, level: Level) -> str:
        (column, row), complaint = min(self.damage.items())
        x, y = round(column * self.tiles.width * level.downsample), round(row * self.tiles.height * level.downsample)
        return f"{len(self.damage)} damaged tile(s), the first at x={x}, y={y} ({complaint})"


class Stack(Tiles):
    """Square images in memory, as a row of tiles."""

    def __init__(self, images: Pixels) -> None:
        count, side = images.shape[:2]
        super().__init__(Level(0, count * side, side, 1), side, side)
        self.images = images

    def decode(self, column: int, row: int) -> Pixels:
        return np.asarray(self.images[column])

    def read_into(self, places: Ints, out: Pixels) -> dict[int, str]:
        out[...] = self.images[places[:, 0]]
        return {}


def patches_of(images: Pixels) -> Patches:
    """Square images [N, side, side, 3] as patches, so that they take the same way to an encoder as a slide's."""
    count, side = images.shape[:2]
    return Patches(Stack(images), np.arange(count)[:, None] * np.array([side, 0]), side, side, "bilinear")
