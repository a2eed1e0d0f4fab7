"""One slide's features, with what is known of where they came from."""

from dataclasses import dataclass

from mil_engine.arrays import Floats, Ints
from mil_engine.recipe import Recipe


@dataclass(frozen=True)
class Layout:
    """Where the patches lie."""

    coords: Ints
    """[N, 2]: top-left (x, y)."""
    size: int
    mpp: float | None = None
    in_pixels: bool = True
    """Level-0 pixels; else µm, for a file that gives those and no scale."""
    origin: tuple[int, int] = (0, 0)
    """The level-0 pixel that QuPath calls (0, 0)."""


@dataclass(frozen=True)
class Bag:
    features: Floats
    layout: Layout | None = None
    recipe: Recipe | None = None
    patch_um: float | None = None
    """The patches' side as another tool's file states it."""
