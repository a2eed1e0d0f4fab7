"""One slide's features, with what is known of where they came from."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from mil_engine.core.arrays import Floats, Ints
from mil_engine.core.neighbours import Neighbours
from mil_engine.core.records import Record
from mil_engine.model.recipe import PeerRecipe, Recipe

TOGETHER = "colour, focus and compression together"
SHIFTS = ("colour", "focus", "compression", TOGETHER)  # files of format 2 hold the first three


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
    mpp_assumed: bool = False
    """Whether `mpp` is the user's word."""
    focus: Floats | None = None
    """[N]"""

    @cached_property
    def pitch(self) -> float:
        """From one patch to the next. `size` is rounded, and that would add up across a slide."""
        steps = np.concatenate([np.diff(np.unique(axis)) for axis in self.coords.T])
        steps = steps[np.abs(steps - self.size) <= 1]
        return float(np.clip(steps.mean(), self.size - 0.5, self.size + 0.5)) if len(steps) else self.size

    @cached_property
    def places(self) -> Ints:
        """[N, 2]: each patch's nearest (column, row), from 0."""
        return np.asarray(np.rint((self.coords - self.coords.min(axis=0)) / self.pitch), np.int64)

    @cached_property
    def neighbours(self) -> Neighbours:
        return Neighbours(self.places)

    def of_rows(self, rows: Ints) -> Self:
        return replace(self, coords=self.coords[rows], focus=None if self.focus is None else self.focus[rows])


@dataclass(frozen=True)
class Twins:
    """Some of a bag's patches, encoded again after a change that should not move the answer."""

    features: Floats
    """[M, D]"""
    rows: Ints
    """[M]: each one's patch in the bag."""
    shifts: Ints
    """[M]: each one's kind of change, as an index into `SHIFTS`."""


class Origin(Record):
    """The slide that our features were made from."""

    name: str
    place: str
    content: str
    """A hash of the file's bytes."""
    pixels: str = ""
    """The scan's hash, from format 4 on."""


@dataclass(frozen=True)
class Bag:
    features: Floats
    layout: Layout | None = None
    recipe: Recipe | None = None
    peer: PeerRecipe = field(default_factory=PeerRecipe)
    twins: Twins | None = None
    stain_depth: Floats | None = None
    """[3]: what the recipe's stain rule measured."""
    damaged: int = 0
    """Patches left out."""
    doubts: Sequence[str] = ()
    """About the slide itself."""
    origin: Origin | None = None
