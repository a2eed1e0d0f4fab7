"""One slide's features, with what is known of where they came from."""

from dataclasses import dataclass

from mil_engine.core.arrays import Floats, Ints
from mil_engine.model.recipe import Recipe

SHIFTS = ("colour", "focus", "compression")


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
class Twins:
    """Some of a bag's patches, encoded again after a change that should not move the answer."""

    features: Floats
    """[M, D]"""
    rows: Ints
    """[M]: each one's patch in the bag."""
    shifts: Ints
    """[M]: each one's kind of change, as an index into `SHIFTS`."""


@dataclass(frozen=True)
class Bag:
    features: Floats
    layout: Layout | None = None
    recipe: Recipe | None = None
    patch_um: float | None = None
    """The patches' side as another tool's file states it."""
    twins: Twins | None = None
    stain_depth: Floats | None = None
    """[3]: what the recipe's stain rule measured."""
    damaged: int = 0
    """Patches left out."""
