"""The rows that one network trains on: all of a small bag, and a bounded sample of a large one.

A sample holds the bag's top-scoring patches, which stand for themselves, and a random draw that stands for the rest.
So a small lesion, or a hard negative, is in every step, at its true weight. The draw is new at each step, from a pool
that is kept in memory, so that the whole bag is read and ranked only a few times.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mil_engine.cohort.slides import Slide
from mil_engine.core.arrays import Floats, Mask
from mil_engine.inputs.source import Source
from mil_train.catalogue import BACKBONES, load
from mil_train.cohort.splits import Division
from mil_train.config import Config
from mil_train.methods.batch import Sample, host_rng
from mil_train.network.model import Network
from mil_train.network.packing import uploaded
from mil_train.training.scaling import ScaledBags

RENEWALS = (0, 2, 4, 8, 14)  # rounds; each costs a pass over the whole bags, and the early ones change the most
TOP_SHARE = 0.25
POOLED_ROWS = 400_000  # over all slides; a network learns far fewer by heart
CHUNK_ROWS = 1024
LARGE_STEP_ROWS = 4096

Rows = NDArray[np.int64]


def row_limit(config: Config) -> int | None:
    """The most rows that a bag has in a step."""
    limit = config.training.max_patches
    return limit if limit != "all" and load(BACKBONES[config.backbone]).packs else None


def _sizes(bags: ScaledBags, slides: Sequence[Slide]) -> Rows:
    return np.array([bags.store.moments[slide.source].count for slide in slides])


def _pool_limit(slides: Sequence[Slide], config: Config) -> int | None:
    limit = row_limit(config)
    return limit and max(limit, POOLED_ROWS // len(slides))


def has_large_steps(bags: ScaledBags, slides: Sequence[Slide], config: Config) -> bool:
    """Whether one bag is work enough for a step, and for several threads."""
    return bool(_sizes(bags, slides).clip(0, row_limit(config)).mean() > LARGE_STEP_ROWS)


def pool_bytes(bags: ScaledBags, slides: Sequence[Slide], config: Config) -> Rows:
    rows: Rows = _sizes(bags, slides).clip(0, _pool_limit(slides, config))
    return rows * bags.store.width * bags.dtype.itemsize


def choose_rows(scores: Floats, top: int, count: int, rng: np.random.Generator) -> Rows:
    """The `top` best rows of `scores` [N, rankings], for which the rankings take turns; then others, up to `count`."""
    order = rng.permutation(len(scores))
    ranked = order[np.argsort(-scores[order], axis=0, kind="stable")[:top]]
    in_turn = ranked[np.take_along_axis(scores, ranked, 0) > -np.inf]
    best = in_turn[np.sort(np.unique(in_turn, return_index=True)[1])[:top]]
    return np.append(best, order[~np.isin(order, best)])[:count]


class Samples:
    """Kept on the training device, up to `training.cache_gb`. What they hold does not depend on that."""

    def __init__(
        self, bags: ScaledBags, division: Division, outlines: Mapping[Source, Mask], config: Config, seed: int
    ) -> None:
        self.bags, self.seed, self.limit = bags, seed, row_limit(config)
        slides = [*division.labelled, *division.validation, *division.unlabelled]
        self._numbers = {slide.source: number for number, slide in enumerate(slides)}
        self._pool_limit = _pool_limit(slides, config)
        self._held_out = {slide.source for slide in division.validation}
        self._outlines = outlines
        self._fitting = np.searchsorted(pool_bytes(bags, slides, config).cumsum(), config.training.cache_gb * 1e9)
        self._kept: dict[int, Sample] = {}
        self._chosen: dict[int, Tensor] = {}
        self._judge: Network | None = None
        self._round = 0

    def state_dict(self) -> dict[str, Any]:
        return {"chosen": self._chosen}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._chosen = state["chosen"]

    def begin_round(self, index: int, teacher: Network) -> None:
        """From the first renewal on, the teacher ranks the patches. Until then, the oddest are on top."""
        self._round = max(start for start in RENEWALS if start <= index)
        if self._round and self.limit:
            self._judge = copy.deepcopy(teacher)
            self.bags.fold_into(self._judge)
        if index and index == self._round:
            self._kept = {number: each for number, each in self._kept.items() if number not in self._chosen}
            self._chosen = {}

    @torch.no_grad()
    def _scores(self, features: Tensor) -> Floats:
        parts = []
        for rows in features.split(CHUNK_ROWS):
            z = self.bags.standardise(rows)
            if self._judge:
                out = self._judge(z.to(self.bags.dtype))
                parts.append(torch.cat([out.patch.evidence, out.bag.evidence], 1))
            else:
                parts.append(z.norm(dim=1, keepdim=True))
        return torch.cat(parts).cpu().numpy()

    def _pool(self, slide: Slide, features: Floats) -> Sample:
        """Of a large bag, its top rows come first."""
        number, lesion, device = self._numbers[slide.source], self._outlines.get(slide.source), self.bags.device
        if self.limit and self._pool_limit and len(features) > self.limit:
            if number not in self._chosen:
                scores = self._scores(torch.from_numpy(features).to(device))
                if lesion is not None:
                    scores = np.c_[np.where(lesion, 0, -np.inf), scores]
                # A held-out slide keeps its draw, so that the rounds' losses differ by the network alone.
                period, count = (0, self.limit) if slide.source in self._held_out else (self._round, self._pool_limit)
                rng = np.random.default_rng([self.seed, number, period])
                self._chosen[number] = torch.from_numpy(choose_rows(scores, int(TOP_SHARE * self.limit), count, rng))
            rows = self._chosen[number].numpy()
            features, lesion = features[rows], None if lesion is None else lesion[rows]
        parts = torch.from_numpy(features).to(device).split(CHUNK_ROWS)
        return replace(Sample.whole(slide, torch.cat([self.bags.for_training(rows) for rows in parts])), lesion=lesion)

    def _drawn(self, pool: Sample) -> Sample:
        size, limit = self.bags.store.moments[pool.slide.source].count, self.limit
        if not limit or size <= limit:
            return pool
        top = int(TOP_SHARE * limit)
        counts = np.repeat(np.array([1, (size - top) / (limit - top)], np.float32), [top, limit - top])
        if len(pool.x) == limit:
            return replace(pool, counts=counts)
        rows = np.append(np.arange(top), top + host_rng().choice(len(pool.x) - top, limit - top, replace=False))
        x = pool.x.index_select(0, uploaded(rows, pool.x.device))
        return Sample(pool.slide, x, counts, None if pool.lesion is None else pool.lesion[rows])

    def read(self, slides: Sequence[Slide]) -> Iterator[Sample]:
        """Bags that have to come from the disk are read ahead."""
        numbers, coming, unread = [self._numbers[slide.source] for slide in slides], set(self._kept), {}
        for place, number in enumerate(numbers):
            if number not in coming:
                unread[place] = slides[place]
            if number < self._fitting:
                coming.add(number)
        bags = self.bags.store.bags(unread.values())
        for place, number in enumerate(numbers):
            pool = self._pool(slides[place], next(bags)[1].features) if place in unread else self._kept[number]
            if number < self._fitting:
                self._kept[number] = pool
            yield self._drawn(pool)


def usable_outlines(outlines: Mapping[Source, Mask], division: Division) -> dict[Source, Mask]:
    """Those of the labelled training slides. One that marks no patch has missed the lesion that its label tells of."""
    given = ((slide.source, outlines.get(slide.source)) for slide in division.labelled)
    return {source: mask for source, mask in given if mask is not None and mask.any()}
