"""DTFD-MIL (Zhang et al. 2022): ABMIL on pseudo-bags, then ABMIL on what is distilled from them."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as bce

from mil_train.config import ModelConfig
from mil_train.network.backbones.base import Attention, Backbone, BagOutput
from mil_train.network.packing import ONE_BAG, Packing, uploaded

GROUPS = 4
ABSENT = -1e9


class Dtfd(Backbone):
    def __init__(self, config: ModelConfig, channels: int) -> None:
        super().__init__()
        self.distil = config.distil
        self.attend1, self.classify1 = Attention(config), nn.Linear(config.width, channels)
        self.attend2, self.classify2 = Attention(config), nn.Linear(config.width, channels)

    def forward(self, h: Tensor, packing: Packing = ONE_BAG) -> BagOutput:
        # Pseudo-bags are random in training, and index mod 4 afterwards so that a slide has one answer.
        arrange, bags = torch.randperm if self.training else torch.arange, packing.bags
        lengths = packing.lengths(h) if bags > 1 else [h.shape[0]]
        order = torch.cat([arrange(length, device=h.device) for length in lengths])
        in_group = (order % GROUPS)[None] == torch.arange(GROUPS, device=h.device)[:, None]  # [G, N]
        member = packing.apart(in_group.float()) > 0  # [B G, N]
        filled = member.float().amax(1).reshape(bags, GROUPS)
        scores = self.attend1(h, packing.in_bf16)
        within = packing.softmax(torch.where(member, scores.T, ABSENT))  # [B G, N]
        pseudo_bags = within @ h  # [B G, W]

        distilled = pseudo_bags.reshape(bags, GROUPS, -1)
        if self.distil != "afs":
            # The classifier is linear, so a patch's Grad-CAM is its attention times its own logit.
            cam = within * (h @ self.classify1.weight.T).amax(1)[None]
            signs = (1, -1) if self.distil == "maxmins" else (1,)
            chosen = [torch.where(member, sign * cam, ABSENT).argmax(1) for sign in signs]
            distilled = torch.cat([h.index_select(0, each).reshape(bags, GROUPS, -1) for each in chosen], 1)
            filled = filled.repeat(1, len(signs))
        apart = distilled.detach()  # the tiers learn the label apart
        between = torch.where(filled > 0, self.attend2(apart)[..., 0], ABSENT).softmax(1)[:, None]  # [B, 1, G or 2G]
        attention = between.reshape(bags, -1, GROUPS).sum(1, keepdim=True) @ within.reshape(bags, GROUPS, -1)
        logits, z = self.classify2((between @ apart)[:, 0]), (between @ distilled)[:, 0]
        tier1 = self.classify1(pseudo_bags).reshape(bags, GROUPS, -1)
        return BagOutput(logits, attention[:, 0], scores, z, h, packing, tier1)

    def loss(self, out: BagOutput, target: Tensor) -> Tensor:
        assert out.parts is not None
        # A bag under four patches leaves the last groups empty.
        filled = np.arange(GROUPS) < np.array(out.packing.lengths(out.instances))[:, None]
        weights = uploaded((filled / filled.mean(1, keepdims=True)).astype(np.float32)[..., None], target.device)
        return bce(out.parts, target[:, None].expand_as(out.parts), weights) + super().loss(out, target)
