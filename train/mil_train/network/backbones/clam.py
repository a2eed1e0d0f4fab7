"""Single-branch CLAM (Lu et al. 2021): ABMIL, plus a clustering loss on its most and least attended patches."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as bce

from mil_train.config import ModelConfig
from mil_train.network.backbones.abmil import Abmil
from mil_train.network.backbones.base import BagOutput
from mil_train.network.packing import uploaded

EXTREMES = 8
BAG_WEIGHT = 0.7


class Clam(Abmil):
    def __init__(self, config: ModelConfig, channels: int) -> None:
        super().__init__(config, channels)
        self.cluster = nn.Linear(config.width, channels)

    def loss(self, out: BagOutput, target: Tensor) -> Tensor:
        """The most attended patches belong to the bag's class and to no other; the least attended to none."""
        packing, scores = out.packing, out.evidence.detach().T
        k = np.minimum(EXTREMES, np.array(packing.lengths(out.instances)) // 2)[:, None]  # [B, 1]
        bag_loss, most = super().loss(out, target), int(k.max())
        if not most:
            return BAG_WEIGHT * bag_loss
        chosen = torch.stack([packing.apart(sign * scores).topk(most).indices for sign in (1, -1)])  # [2, B, most]
        targets = torch.stack([target, torch.zeros_like(target)])[:, :, None].expand(-1, -1, most, -1)
        weights = ((np.arange(most) < k) * most / k.clip(1)).astype(np.float32)[..., None]
        clustering = bce(self.cluster(out.instances[chosen]), targets, uploaded(weights, target.device))
        return BAG_WEIGHT * bag_loss + (1 - BAG_WEIGHT) * clustering
