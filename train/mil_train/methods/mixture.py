"""Pseudo-labels for patches, from a model of how a slide holds its class.

A slide of class k has an unknown share π of that class's patches. If r is a patch's likelihood ratio for k, then
P(bag | π) ∝ Π (1 - π + π r), and the patch is of class k with probability π r / (1 - π + π r). Averaging that over
π's posterior gives a large lesion many positive patches, a small one a few, and a clean slide none.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from mil_train.network.packing import Packed, uploaded

SHARES = 9
LARGE_BAG, ODD_WEIGHT = 500, 50
# Until the patch logits mean something, a positive bag's patches first share its label, and then its top ones take it.
SHARED_UNTIL, RANKED_UNTIL = 0.1, 0.2


@dataclass(frozen=True)
class SharePrior:
    """How much of a positive slide is lesion: a few per cent of a lymph node, and nearly all of a biopsy."""

    usual: float = 0.05
    most: float = 0.2

    @classmethod
    def around(cls, estimate: float) -> Self:
        usual = min(max(estimate, cls.usual), 0.9)
        return cls(usual, min(4 * usual, 0.95))


def posterior(log_ratios: Tensor, packing: Packed, prior: SharePrior) -> tuple[Tensor, Tensor]:
    """From log r [N, K]: the patches' probabilities [N, K] given the class, and the bags' log odds [B, K]."""
    least = np.minimum(1 / packing.patches, prior.most)
    grid = least * (prior.most / least) ** (np.arange(SHARES, dtype=np.float32)[:, None] / (SHARES - 1))
    shares = uploaded(grid, log_ratios.device)[:, None]  # [shares, 1, B]
    joint = shares.log().index_select(2, packing.owners) + log_ratios.T  # [shares, K, N]
    either = torch.logaddexp(torch.log1p(-shares).index_select(2, packing.owners), joint)
    likelihood = either @ packing.shares.T * packing.sizes(log_ratios).T  # [shares, K, B]
    patches = (likelihood.softmax(0).index_select(2, packing.owners) * (joint - either).exp()).sum(0)
    return patches.T, likelihood.logsumexp(0).T - math.log(SHARES)


def patch_weights(x: Tensor, packing: Packed, progress: float) -> Tensor | float:
    """[N, 1]: how much each of the standardised patches [N, D] counts in the patch loss, whatever its bag's label."""
    if packing.patches.max() < LARGE_BAG:
        return 1
    parts = []
    for rows, counts, size in zip(x.split(packing.lengths(x)), packing.counts, packing.patches.tolist(), strict=True):
        weights = torch.ones(len(rows), device=x.device)
        if progress < SHARED_UNTIL:  # a lesion of 0.1% does not move a bag's mean, but may be among its oddest patches
            oddest = rows.float().norm(dim=1).topk(min(len(rows), int(size) // LARGE_BAG)).indices
            weights[oddest] += (ODD_WEIGHT - 1) / uploaded(counts, x.device)[oddest]
        # A large bag is more evidence against the weight decay, though not in proportion: its patches are much alike.
        parts.append(weights * max(1, size / LARGE_BAG) ** 0.5)
    return torch.cat(parts)[:, None]


def patch_targets(log_ratios: Tensor, packing: Packed, prior: SharePrior, progress: float) -> Tensor:
    """[N, K]: each patch's pseudo-label, for each class that its bag holds, from `SHARED_UNTIL` on."""
    if progress >= RANKED_UNTIL:
        return posterior(log_ratios, packing, prior)[0]
    order = log_ratios.argsort(0, descending=True)
    shares = packing.shares[:, order]  # [B, N, K]
    above = ((shares.cumsum(1) - shares) * (shares > 0)).sum(0)  # the share of its own bag that outranks a patch
    return torch.empty_like(log_ratios).scatter_(0, order, (above < prior.usual - 1e-6).float())
