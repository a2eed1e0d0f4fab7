"""Cross-bag augmentation: section 3.2 of the C²Aug paper. It acts on features [N, D], in training only."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from mil_train.config import C2AugConfig
from mil_train.methods.batch import Batch, Sample, host_rng
from mil_train.methods.c2aug.donors import Donors
from mil_train.network.packing import uploaded

KEY_WIDTH = 32
MASKED = -9999.0


def visible_views(scores: Tensor, mask: str) -> Tensor:
    """Which of the m views each patch attends to, [n, m]. One always stays, or the softmax would average them all."""
    n, m = scores.shape
    if mask == "none":
        return torch.ones_like(scores, dtype=torch.bool)
    draw = torch.rand_like(scores)
    if mask == "element":  # eq. 3, p = 1/2
        return (draw < 0.5) | (draw == draw.amin(1, keepdim=True))
    rank = (scores if mask == "top_k" else draw).argsort(1).argsort(1)  # top-k masks the highest scores
    return rank < torch.randint(1, m + 1, (n, 1), device=scores.device)  # eq. 4


class CrossBag(nn.Module):
    def __init__(self, donors: Donors, features: int, config: C2AugConfig, has_negative: bool) -> None:
        super().__init__()
        self.donors, self.config, self.has_negative = donors, config, has_negative
        width = features if config.full_attention else KEY_WIDTH
        self.query, self.key = nn.Linear(features, width, bias=False), nn.Linear(features, width, bias=False)
        self.value = nn.Linear(features, features, bias=False) if config.full_attention else nn.Identity()
        self.fold_query = nn.Parameter(torch.zeros(features))

    def attend(self, x: Tensor, views: Tensor) -> Tensor:
        """Eq. 2, of patches [n, D] over their views [n, m, D]."""
        # q·(Kv) as (Kᵀq)·v, and V after the pooling, which projects n vectors instead of n m.
        scores = ((self.query(x) @ self.key.weight)[:, None] @ views.mT)[:, 0] / len(self.key.weight) ** 0.5
        weights = torch.where(visible_views(scores.detach(), self.config.mask), scores, MASKED).softmax(1)
        fused: Tensor = self.value((weights[:, None] @ views)[:, 0])
        return fused

    def fuse(self, samples: list[Sample], rng: np.random.Generator) -> list[Sample]:
        """Multi-view fusion, of all these bags at once."""
        config, x = self.config, torch.cat([each.x for each in samples])
        lengths = [len(each.x) for each in samples]
        counts = np.minimum(lengths, config.max_fused or len(x))
        donors = [
            self.donors.choose(each.slide, n * config.views, rng) for each, n in zip(samples, counts, strict=True)
        ]
        views = self.donors.take(np.concatenate(donors)).view(-1, config.views, x.shape[1])
        own, chosen = x.float(), None
        if len(views) < len(x):
            spans = zip(np.cumsum(lengths), lengths, counts, strict=True)
            chosen = uploaded(np.concatenate([end - 1 - rng.permutation(n)[:some] for end, n, some in spans]), x.device)
            own = own.index_select(0, chosen)
        if config.fusion == "add":
            fused = own + self.attend(own, views)
        else:
            blend = np.repeat(config.max_blend * rng.random((len(samples), 1), np.float32), counts, axis=0)
            fused = own.lerp(self.attend(own, views), uploaded(blend, x.device))
        x = fused.to(x.dtype) if chosen is None else x.index_copy(0, chosen, fused.to(x.dtype))
        return [replace(each, x=rows) for each, rows in zip(samples, x.split(lengths), strict=True)]

    def compress(self, sample: Sample, ratio: int, rng: np.random.Generator) -> Sample:
        """Instance compression: shuffled folds of `ratio` patches, each pooled by one learned query."""
        x = sample.x
        order = np.resize(rng.permutation(len(x)), (-(-len(x) // ratio), ratio))
        folds = x.index_select(0, uploaded(order.ravel(), x.device)).view(*order.shape, -1).float()
        weights = (folds @ self.fold_query / x.shape[1] ** 0.5).softmax(1)
        # In a sampled bag, a fold is as rare as its rarest row.
        return Sample(sample.slide, (weights[:, None] @ folds)[:, 0].to(x.dtype), sample.counts[order].min(1))

    def _donated(self, sample: Sample, count: int, rng: np.random.Generator) -> Tensor:
        return self.donors.take(self.donors.choose(sample.slide, count, rng)).to(sample.x.dtype)

    def _input(self, sample: Sample, keep: bool, rng: np.random.Generator) -> Sample:
        """Table 4's "No Keep" swaps a negative bag for donors."""
        if keep or not self.has_negative or sample.slide.label:
            return sample
        return replace(sample, x=self._donated(sample, len(sample.x), rng))

    def resize(self, sample: Sample, rng: np.random.Generator) -> Sample:
        """Expanded, compressed or left at its size."""
        config, n, way = self.config, len(sample.x), rng.integers(3)
        if way == 1 and config.expansion:
            most = n if config.expansion_limit == "own_size" else self.donors.sizes.max() - n
            if extra := int(rng.integers(most + 1)):
                x = torch.cat(
                    [self._input(sample, config.expansion_keeps_input, rng).x, self._donated(sample, extra, rng)]
                )
                return Sample(sample.slide, x, np.append(sample.counts, np.full(extra, sample.counts.mean())))
        if way == 2 and config.compression:
            return self.compress(sample, int(rng.integers(2, config.max_ratio + 1)), rng)
        return sample

    def forward(self, batch: Batch) -> Batch:
        """A pseudo-bag for each bag: perhaps fused, then perhaps resized."""
        config, rng, samples = self.config, host_rng(), list(batch.samples)
        if chosen := np.flatnonzero(rng.random(len(samples)) < config.fusion_probability).tolist():
            inputs = [self._input(samples[index], config.fusion_keeps_input, rng) for index in chosen]
            for index, fused in zip(chosen, self.fuse(inputs, rng), strict=True):
                samples[index] = fused
        return Batch([self.resize(each, rng) for each in samples])
