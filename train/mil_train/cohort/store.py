"""Bags on demand: kept in memory up to a budget, and streamed from disk beyond it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mil_engine.cohort.slides import Slide
from mil_engine.core.arrays import Floats
from mil_engine.core.errors import InputError, ModelError
from mil_engine.core.storage import digest
from mil_engine.core.threads import ordered_map
from mil_engine.inputs.features.bag import Bag
from mil_engine.inputs.features.files import read_features
from mil_engine.inputs.source import Source
from mil_engine.model.recipe import PeerRecipe, Recipe
from mil_engine.model.task import FeatureSummary

MARKED_COLUMNS = 128
MIN_SD = 0.1  # of the median sd, or a feature that is all but constant would magnify rounding noise
# Slides are flagged beyond this multiple of the training slides' 99th percentile, and never below the floor.
DISTANCE_MARGIN, DISTANCE_FLOOR = 1.25, 0.5


@dataclass(frozen=True)
class Moments:
    count: int
    mean: NDArray[np.float64]
    variance: NDArray[np.float64]
    shifts: frozenset[int]
    """The kinds of change among its twins."""
    stain_depth: Floats | None
    marks: frozenset[str]
    """Hashes of its features and of its slide, by which a copy is known."""


def _marks(bag: Bag) -> frozenset[str]:
    """That of the features survives half precision and another order of the rows."""
    with np.errstate(over="ignore"):
        halved = bag.features[:, :: -(-bag.features.shape[1] // MARKED_COLUMNS)].astype(np.float16)
    of_features = digest(halved.view(np.uint16).sum(axis=0, dtype=np.int64).tolist())
    return frozenset(mark[:16] for mark in (of_features, *([bag.origin.content] if bag.origin else [])))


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
            self.moments[source] = Moments(len(features), mean, variance, shifts, bag.stain_depth, _marks(bag))
            if features.nbytes <= room:
                self._kept[source], room = bag, room - features.nbytes
        assert first
        _, self.recipe, self.width = first

    def _read(self, slide: Slide) -> tuple[Slide, Bag]:
        source = slide.source
        try:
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

    def summary(self, slides: Sequence[Slide]) -> FeatureSummary:
        """Mean and spread of these slides' patches, each slide counting alike."""
        means = np.stack([self.moments[slide.source].mean for slide in slides])
        sd = np.sqrt(means.var(0) + np.mean([self.moments[slide.source].variance for slide in slides], axis=0))
        sd = np.maximum(sd, MIN_SD * np.median(sd[sd > 0]) if sd.any() else 1)
        draft = FeatureSummary(mean=means.mean(0).tolist(), sd=sd.tolist(), usual_distance=0, limit=0)
        usual, far = np.quantile([draft.distance(mean) for mean in means], [0.5, 0.99]).tolist()
        return draft.model_copy(update={"usual_distance": usual, "limit": max(DISTANCE_FLOOR, DISTANCE_MARGIN * far)})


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
