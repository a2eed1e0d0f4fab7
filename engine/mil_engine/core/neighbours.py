"""Which of a slide's patches touch each other."""

import numpy as np

from mil_engine.core.arrays import Floats, Ints, Mask

STEPS = [(x, y) for y in (-1, 0, 1) for x in (-1, 0, 1)]
MOST_IN_A_CELL, FEWEST_TOUCHING = 5, 4  # patches that overlap by half are four to a cell


class Neighbours:
    """The cells of a grid that hold a patch, in row-major order. Patches that overlap may share a cell."""

    def __init__(self, places: Ints) -> None:
        """`places` [N, 2] is each patch's (column, row), from 0."""
        stride = places[:, 0].max() + 2
        keys, firsts, self.cell_of = np.unique(places @ [1, stride], return_index=True, return_inverse=True)
        self.cells: Ints = places[firsts]
        wanted = keys + (np.array(STEPS) @ [1, stride])[:, None]
        found = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
        self.is_glass: Mask = (keys[found] != wanted).T
        """[cells, 9]: for each cell and those around it."""
        self.around: Ints = np.where(self.is_glass, np.arange(len(keys))[:, None], found.T)
        """[cells, 9]: their numbers. The cell itself stands in for glass."""

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def are_a_section(self) -> bool:
        """Whether the patches tile tissue, unlike a sparse sample or coordinates on another scale."""
        touching = len(STEPS) - 1 - self.is_glass.sum(axis=1)
        return bool(len(self.cell_of) <= MOST_IN_A_CELL * len(self) and np.median(touching) >= FEWEST_TOUCHING)

    def highest(self, values: Floats) -> Floats:
        """For each cell, the highest of its patches' values."""
        best = np.full(len(self), -np.inf, values.dtype)
        np.maximum.at(best, self.cell_of, values)
        return best

    def mean_around(self, values: Floats, on_glass: float) -> Floats:
        """For each cell, the mean of the cells' values over 3 x 3."""
        return np.asarray(np.where(self.is_glass, on_glass, values[self.around]).mean(axis=1))

    def parts(self, inside: Mask) -> Ints:
        """For each cell, the first cell that it is connected with through `inside`."""
        cells, first = np.flatnonzero(inside), np.arange(len(inside))
        links = np.where(inside[self.around[cells]], self.around[cells], cells[:, None])
        while ((least := first[links].min(axis=1)) < first[cells]).any():
            np.minimum.at(first, first[cells], least)
            while (first[first] < first).any():
                first = first[first]
        return first
