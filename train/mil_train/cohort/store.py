"""Bags on demand: kept in memory up to a budget, and streamed from disk beyond it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mil_engine.cohort.slides import Slide
from mil_engine.core.arrays import Floats
from mil_engine.core.errors import InputError, ModelError
from mil_engine.core.threads import ordered_map
from mil_engine.inputs.features.bag import Bag, Layout
from mil_engine.inputs.features.files import read_features
from mil_engine.inputs.features.marks import bag_marks
from mil_engine.inputs.source import Source
from mil_engine.model.recipe import PeerRecipe, Recipe
from mil_engine.scoring.judge import own_doubts
from mil_train.cohort.patients import joined

SAMPLED_ROWS = 16


@dataclass(frozen=True)
class Moments:
    count: int
    mean: NDArray[np.float64]
    variance: NDArray[np.float64]
    offsets: Floats
    """Of a few of its patches from its mean."""
    layout: Layout | None
    doubts: list[str]
    shifts: frozenset[int]
    """The kinds of change among its twins."""
    stain_depth: Floats | None
    marks: frozenset[str]
    """Hashes of its features and of its slide, by which a copy is known."""


class BagStore:
    """Reads every bag once on creation, so that a bad file or a second recipe stops a run before it trains."""

    def __init__(self, slides: Sequence[Slide], cache_gb: float) -> None:
        self._kept: dict[Source, Bag] = {}
        self.moments: dict[Source, Moments] = {}
        self.peer = PeerRecipe()
        room = cache_gb * 1e9
        first: tuple[Source, Recipe | None, int] | None = None
        for slide, bag in self.bags(slides):
            source, features = slide.source, bag.features
            first = first or (source, bag.recipe, features.shape[1])
            require_same(source, bag, *first[1:], self.peer, str(first[0].path))
            self.peer = self.peer.joined(bag.peer)
            shifts = frozenset(bag.twins.shifts.tolist() if bag.twins else ())
            mean, variance = features.mean(0, np.float64), features.var(0).astype(float)
            offsets = features[:: -(-len(features) // SAMPLED_ROWS)] - mean.astype(np.float32)
            doubts = own_doubts(bag.doubts, bag.damaged)
            self.moments[source] = Moments(
                len(features), mean, variance, offsets, bag.layout, doubts, shifts, bag.stain_depth, bag_marks(bag)
            )
            if features.nbytes <= room:
                self._kept[source], room = bag, room - features.nbytes
        assert first
        _, self.recipe, self.width = first

    def _read(self, slide: Slide) -> tuple[Slide, Bag]:
        source = slide.source
        try:
            if slide.parts and source not in self._kept:
                return slide, joined([self._read(replace(slide, source=each, parts=()))[1] for each in slide.parts])
            return slide, self._kept.get(source) or read_features(source)
        except InputError as error:
            raise InputError(f"{source.path}{f' ({source.member})' if source.member else ''}: {error}") from error

    def bags(self, slides: Iterable[Slide]) -> Iterator[tuple[Slide, Bag]]:
        if self._kept and len(self._kept) == len(self.moments):
            return map(self._read, slides)
        return ordered_map(self._read, slides, threads=1)

    def tensors(self, slides: Iterable[Slide], device: torch.device) -> Iterator[tuple[Slide, Tensor]]:
        """Features [N, D], which the caller must not change in place."""
        return ((slide, torch.from_numpy(bag.features).to(device)) for slide, bag in self.bags(slides))


def require_same(source: Source, bag: Bag, recipe: Recipe | None, width: int, peer: PeerRecipe, other: str) -> None:
    if bag.features.shape[1] != width:
        raise ModelError(
            f"{source.path} has {bag.features.shape[1]} features a patch and {other} {width}; use one encoder"
        )
    how = bag.peer.differences(peer)
    if bag.recipe != recipe:
        how = bag.recipe.differences(recipe) if bag.recipe and recipe else "only one states its recipe"
    if how:
        raise ModelError(f"{source.path} and {other} are of different recipes ({how}); extract all slides alike")
