"""Where a slide's patches lie, and which of them leave no gap of a given size. Lengths are in patches."""

import math
from collections.abc import Iterator
from functools import cache, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mil_engine.core.arrays import Floats, Ints, Mask

CELLS_PER_SQUARE_RADIUS = 1.5 * math.sqrt(3)  # of a hexagonal lattice, which no other beats


@cache
def sparsest_lattice(radius: float) -> tuple[int, int, int, int]:
    """The steps (a, b) and (c, d) of the lattice with the fewest points that has one within `radius` of any place.

    The farthest place is the centre of the circle around the two steps' triangle, if that has no obtuse angle.
    """
    most = math.ceil(2 * radius) + 1
    a, b, c, d = np.mgrid[1:most, :2, :most, 1:most].reshape(4, -1)
    sides = np.array([a**2 + b**2, c**2 + d**2, (a - c) ** 2 + (b - d) ** 2])
    area = a * d - b * c
    fits = (2 * sides.max(axis=0) <= sides.sum(axis=0)) & (sides.prod(axis=0) <= (2 * radius * area) ** 2)
    best = np.argmax(area * fits)
    return (int(a[best]), int(b[best]), int(c[best]), int(d[best])) if fits[best] else (1, 0, 0, 1)


class Cells:
    """The patches' places on their grid. Every array that goes in or out has a row for each patch."""

    def __init__(self, places: Ints) -> None:
        self._columns, self._rows = (places - places.min(axis=0)).T
        self._shape = int(self._rows.max()) + 1, int(self._columns.max()) + 1

    def __len__(self) -> int:
        return len(self._rows)

    def _laid(self, values: NDArray[Any], margin: int, on_glass: float) -> NDArray[Any]:
        grid = np.full((*np.add(self._shape, 2 * margin), *values.shape[1:]), on_glass, values.dtype)
        grid[self._rows + margin, self._columns + margin] = values
        return grid

    def _picked(self, grid: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(grid[self._rows, self._columns])

    def _around(self, values: NDArray[Any], radius: float, on_glass: float) -> Iterator[NDArray[Any]]:
        """The grid of `values`, moved by each step that is no longer than `radius`."""
        reach, (height, width) = int(radius), self._shape
        grid = self._laid(values, reach, on_glass)
        for y, x in np.ndindex(2 * reach + 1, 2 * reach + 1):
            if math.hypot(x - reach, y - reach) <= radius:
                yield grid[y : y + height, x : x + width]

    def sum_within(self, values: NDArray[Any], radius: float) -> NDArray[Any]:
        return self._picked(reduce(np.add, self._around(values, radius, 0)))

    def count_within(self, marked: Mask, radius: float) -> Ints:
        """How many marked patches lie within `radius` of each patch, itself included."""
        return self.sum_within(marked.astype(np.int32), radius)

    def near(self, marked: Mask, radius: float) -> Mask:
        return self.count_within(marked, radius) > 0

    def highest_within(self, values: NDArray[Any], radius: float) -> NDArray[Any]:
        return self._picked(reduce(np.maximum, self._around(values, radius, -np.inf)))

    def sum_of_others(self, values: Floats, fading: float) -> Floats:
        """[N, V]: the sum over the other patches, each weighed by e^-(steps across and down / `fading`)."""
        reach = math.ceil(4 * fading)
        weights = np.exp(-np.abs(np.arange(-reach, reach + 1, dtype=np.float32)) / fading)
        grid, (height, width) = self._laid(values, reach, 0), self._shape
        grid = reduce(np.add, (weight * grid[at : at + height] for at, weight in enumerate(weights)))
        grid = reduce(np.add, (weight * grid[:, at : at + width] for at, weight in enumerate(weights)))
        return np.asarray(self._picked(grid) - values)

    def distances(self, row: int) -> Floats:
        return np.asarray(np.hypot(self._columns - self._columns[row], self._rows - self._rows[row]), np.float32)

    def lattice(self, radius: float) -> Mask:
        """Any disc of `radius` that lies in the tissue holds the centre of one of these patches."""
        a, b, c, d = sparsest_lattice(radius)
        x, y, area = self._columns, self._rows, a * d - b * c
        return np.asarray(((x * d - y * c) % area == 0) & ((y * a - x * b) % area == 0))

    def covering(self, chosen: Mask, radius: float) -> Mask:
        """`chosen` and few more, so that every patch has one within `radius`: at edges, by holes and in crumbs too."""
        chosen, tie_breaks = chosen.copy(), np.random.default_rng(0).permutation(len(self)) / len(self)
        while (uncovered := ~self.near(chosen, radius)).any():
            gains = self.count_within(uncovered, radius) + tie_breaks
            chosen |= (gains >= 1) & (gains == self.highest_within(gains, 2 * radius))
        return chosen
