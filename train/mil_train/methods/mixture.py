"""Pseudo-labels for patches, from a model of how a slide holds its class.

A slide of class k has an unknown share π of that class's patches. If r is a patch's likelihood ratio for k, then
P(bag | π) ∝ Π (1 - π + π r), and the patch is of class k with probability π r / (1 - π + π r). Averaging that over
π's posterior gives a large lesion many positive patches, a small one a few, and a clean slide none.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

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


def posterior(log_ratios: Tensor, prior: SharePrior) -> tuple[Tensor, Tensor]:
    """From log r [N, K]: the patches' probabilities [N, K] given the class, and the bag's log odds [1, K]."""
    least = min(1 / len(log_ratios), prior.most)
    shares = torch.logspace(math.log10(least), math.log10(prior.most), SHARES, device=log_ratios.device)[:, None, None]
    joint = shares.log() + log_ratios  # [shares, N, K]
    either = torch.logaddexp(torch.log1p(-shares), joint)
    likelihood = either.sum(1, keepdim=True)
    return (likelihood.softmax(0) * (joint - either).exp()).sum(0), likelihood.logsumexp(0) - math.log(SHARES)


def patch_weights(x: Tensor, progress: float) -> Tensor:
    """[N, 1]: how much each of the standardised patches [N, D] counts in the patch loss, whatever its bag's label."""
    # A large bag is more evidence against the weight decay, though not in proportion: its patches are much alike.
    weights = x.new_full((len(x), 1), max(1, len(x) / LARGE_BAG) ** 0.5)
    if progress < SHARED_UNTIL:  # a lesion of 0.1% does not move a bag's mean, but may be among its oddest patches
        weights[x.norm(dim=1).topk(len(x) // LARGE_BAG).indices] *= ODD_WEIGHT
    return weights


def patch_targets(log_ratios: Tensor, prior: SharePrior, progress: float) -> Tensor:
    """[N, K]: each patch's pseudo-label, for each class that the bag holds."""
    if progress < SHARED_UNTIL:
        return torch.full_like(log_ratios, prior.usual)
    if progress < RANKED_UNTIL:
        cut = log_ratios.topk(math.ceil(prior.usual * len(log_ratios)), dim=0).values[-1]
        return (log_ratios >= cut).float()
    return posterior(log_ratios, prior)[0]
