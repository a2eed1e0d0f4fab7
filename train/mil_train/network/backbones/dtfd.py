"""DTFD-MIL (Zhang et al. 2022): ABMIL on pseudo-bags, then ABMIL on what is distilled from them."""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as bce

from mil_train.config import ModelConfig
from mil_train.network.backbones.base import Backbone, BagOutput, GatedAttention

GROUPS = 4
ABSENT = -1e9


class Dtfd(Backbone):
    def __init__(self, config: ModelConfig, channels: int) -> None:
        super().__init__()
        self.distil = config.distil
        self.attend1, self.classify1 = GatedAttention(config.width), nn.Linear(config.width, channels)
        self.attend2, self.classify2 = GatedAttention(config.width), nn.Linear(config.width, channels)

    def forward(self, h: Tensor) -> BagOutput:
        # Pseudo-bags are random in training, and index mod 4 afterwards so that a slide has one answer.
        order = (torch.randperm if self.training else torch.arange)(h.shape[0], device=h.device)
        member = (order % GROUPS)[None] == torch.arange(GROUPS, device=h.device)[:, None]  # [G, N]
        filled = member.float().amax(1, keepdim=True)  # [G, 1]
        scores = self.attend1(h)
        within = torch.where(member, scores.T, ABSENT).softmax(1)  # [G, N]
        pseudo_bags = within @ h  # [G, W]

        distilled = pseudo_bags
        if self.distil != "afs":
            # The classifier is linear, so a patch's Grad-CAM is its attention times its own logit.
            cam = within * (h @ self.classify1.weight.T).amax(1)[None]
            chosen = torch.where(member, cam, ABSENT).argmax(1)
            if self.distil == "maxmins":
                chosen = torch.cat([chosen, torch.where(member, -cam, ABSENT).argmax(1)])
                filled = filled.repeat(2, 1)
            distilled = h.index_select(0, chosen)
        distilled = distilled.detach()  # the tiers learn apart
        between = torch.where(filled > 0, self.attend2(distilled), ABSENT).T.softmax(1)  # [1, G or 2G]
        z = between @ distilled
        attention = between.reshape(-1, GROUPS).sum(0, keepdim=True) @ within
        return BagOutput(self.classify2(z), attention, scores, z, h, self.classify1(pseudo_bags))

    def loss(self, out: BagOutput, target: Tensor) -> Tensor:
        assert out.parts is not None
        tier1 = out.parts[: len(out.instances)]  # a bag under four patches leaves the last groups empty
        return bce(tier1, target.expand_as(tier1)) + super().loss(out, target)
