"""Single-branch CLAM (Lu et al. 2021): ABMIL, plus a clustering loss on its most and least attended patches."""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as bce

from mil_train.config import ModelConfig
from mil_train.network.backbones.abmil import Abmil
from mil_train.network.backbones.base import BagOutput

EXTREMES = 8
BAG_WEIGHT = 0.7


class Clam(Abmil):
    def __init__(self, config: ModelConfig, channels: int) -> None:
        super().__init__(config, channels)
        self.cluster = nn.Linear(config.width, channels)

    def loss(self, out: BagOutput, target: Tensor) -> Tensor:
        """The most attended patches belong to the bag's class and to no other; the least attended to none."""
        bag_loss = super().loss(out, target)
        k = min(EXTREMES, len(out.instances) // 2)
        if not k:
            return bag_loss
        scores = out.evidence[:, 0]
        chosen = torch.cat([scores.topk(k).indices, scores.topk(k, largest=False).indices])
        targets = torch.cat([target.expand(k, -1), torch.zeros_like(target).expand(k, -1)])
        return BAG_WEIGHT * bag_loss + (1 - BAG_WEIGHT) * bce(self.cluster(out.instances[chosen]), targets)
