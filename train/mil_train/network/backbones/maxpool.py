"""A patch classifier whose logits are pooled. It is a backbone, and every model's instance branch."""

import math

import torch
from torch import Tensor, nn

from mil_train.config import ModelConfig
from mil_train.network.backbones.base import Backbone, BagOutput
from mil_train.network.packing import ONE_BAG, Packing

SPEED_UP = 10  # two numbers have further to go than a matrix's entries, at the same learning rate
SMALL_BAG, MOST_GAIN = 400, 10


class MaxPool(Backbone):
    def __init__(self, config: ModelConfig, channels: int) -> None:
        super().__init__()
        self.score = nn.Linear(config.width, channels)

    def pool(self, scores: Tensor, packing: Packing) -> Tensor:
        return packing.amax(scores)

    def forward(self, h: Tensor, packing: Packing = ONE_BAG) -> BagOutput:
        scores = self.score(h)
        attention = packing.softmax(scores.amax(1, keepdim=True).T)
        return BagOutput(self.pool(scores, packing), attention, scores, attention @ h, h, packing)


class SoftMaxPool(MaxPool):
    """log mean exp, which is near the maximum when one patch stands out, with a learned scale and offset.

    The slide's label reaches the patch logits only faintly: at full strength they memorise the hardest slides.
    A large bag passes more of it, or a kind of lesion that the first pseudo-labels miss is never learned.
    """

    def __init__(self, config: ModelConfig, channels: int) -> None:
        super().__init__(config, channels)
        self.pull, self.sharpens = config.pooling_gradient, config.patch_pooling == "format_1"
        self.log_scale, self.offset = nn.Parameter(torch.zeros(channels)), nn.Parameter(torch.zeros(channels))

    def pool(self, scores: Tensor, packing: Packing) -> Tensor:
        if self.training:
            gain = ((packing.sizes(scores) / SMALL_BAG) ** 2).clamp(1, MOST_GAIN)
            scores = scores.detach().lerp(scores, packing.to_rows(self.pull * gain).clamp(max=1))
        top = packing.amax(scores.detach())
        below = scores - packing.to_rows(top)
        if self.sharpens:
            sharpness = ((packing.sizes(scores) / 256).log() / math.log(2)).clamp(min=1)
            pooled = top + packing.mean(torch.exp(packing.to_rows(sharpness) * below)).log() / sharpness
        else:
            pooled = top + packing.mean(below.exp()).log()
        return pooled * torch.exp(SPEED_UP * self.log_scale) + SPEED_UP * self.offset
