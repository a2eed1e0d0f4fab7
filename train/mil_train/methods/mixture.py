"""Pseudo-labels for patches, from a model of how a slide holds its class.

A slide of class k has an unknown share π of that class's patches. If r is a patch's likelihood ratio for k, then
P(bag | π) ∝ Π (1 - π + π r), and the patch is of class k with probability π r / (1 - π + π r). Averaging that over
π's posterior gives a large lesion many positive patches, a small one a few, and a clean slide none.
"""

import math

import torch
from torch import Tensor

SHARES = 9
MAX_SHARE = 0.2
FIRST_SHARE = 0.05
LARGE_BAG, ODD_WEIGHT = 500, 50
# Until the patch logits mean something, a positive bag's patches first share its label, and then its top ones take it.
SHARED_UNTIL, RANKED_UNTIL = 0.1, 0.2


def posterior(log_ratios: Tensor) -> tuple[Tensor, Tensor]:
    """From log r [N, K]: the patches' probabilities [N, K] given the class, and the bag's log odds [1, K]."""
    least = min(1 / len(log_ratios), MAX_SHARE)
    shares = torch.logspace(math.log10(least), math.log10(MAX_SHARE), SHARES, device=log_ratios.device)[:, None, None]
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


def patch_targets(log_ratios: Tensor, progress: float) -> Tensor:
    """[N, K]: each patch's pseudo-label, for each class that the bag holds."""
    if progress < SHARED_UNTIL:
        return torch.full_like(log_ratios, FIRST_SHARE)
    if progress < RANKED_UNTIL:
        cut = log_ratios.topk(math.ceil(FIRST_SHARE * len(log_ratios)), dim=0).values[-1]
        return (log_ratios >= cut).float()
    return posterior(log_ratios)[0]
