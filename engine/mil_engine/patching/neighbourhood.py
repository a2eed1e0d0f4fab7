"""Cells of a grid, and those around them."""

import numpy as np
from numpy.typing import NDArray

from mil_engine.core.arrays import Mask
from mil_engine.patching.geometry import Grid


def around(values: NDArray[np.bool_ | np.int32]) -> NDArray[np.int32]:
    """The sum over each cell and its eight neighbours."""
    padded = np.pad(values, 1).astype(np.int32)
    rows = padded[:-2] + padded[1:-1] + padded[2:]
    return np.asarray(rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:])


def reachable(start: Mask, through: Mask, steps: int) -> Mask:
    """The cells of `through` that can be reached from `start`."""
    reached = np.zeros_like(through)
    for _ in range(steps if through.any() else 0):
        reached = through & (around(start | reached) > 0)
    return reached


def in_clusters(cells: Mask, fewest: int = 4) -> Mask:
    """Sound tissue has the odd smooth, dense or dusty patch."""
    return cells & (around(cells & (around(cells) >= fewest)) > 0)


def densest_place(cells: Mask, grid: Grid) -> str:
    row, column = np.unravel_index((around(around(cells)) * cells).argmax(), cells.shape)
    x, y = grid.level0(np.array([column, row]) + 0.5)
    return f"x={x}, y={y}"
