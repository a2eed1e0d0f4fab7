"""A patch classifier whose logits are pooled. It is a backbone, and every model's instance branch."""

import math

import torch
from torch import Tensor, nn

from mil_train.config import ModelConfig
from mil_train.network.backbones.base import Backbone, BagOutput

PACE = 10  # two numbers have further to go than a matrix's entries, at the same learning rate


class MaxPool(Backbone):
    def __init__(self, config: ModelConfig, channels: int) -> None:
        super().__init__()
        self.score = nn.Linear(config.width, channels)

    def pool(self, scores: Tensor) -> Tensor:
        return scores.amax(0, keepdim=True)

    def forward(self, h: Tensor) -> BagOutput:
        scores = self.score(h)
        attention = scores.amax(1, keepdim=True).T.softmax(1)
        return BagOutput(self.pool(scores), attention, scores, attention @ h, h)


class SoftMaxPool(MaxPool):
    """log mean exp, which is near the maximum when one patch stands out, with a learned scale and offset.

    The slide's label reaches the patch logits only faintly: at full strength they memorise the hardest slides.
    """

    def __init__(self, config: ModelConfig, channels: int) -> None:
        super().__init__(config, channels)
        self.pull, self.sharpens = config.pooling_gradient, config.patch_pooling == "format_1"
        self.log_scale, self.offset = nn.Parameter(torch.zeros(channels)), nn.Parameter(torch.zeros(channels))

    def pool(self, scores: Tensor) -> Tensor:
        if self.training:
            scores = scores.detach().lerp(scores, self.pull)
        top = scores.amax(0, keepdim=True).detach()
        sharpness: Tensor | float = 1
        if self.sharpens:
            count = torch.ones_like(scores[:, :1]).sum(0, keepdim=True)
            sharpness = ((count / 256).log() / math.log(2)).clamp(min=1)
        pooled = top + torch.exp(sharpness * (scores - top)).mean(0, keepdim=True).log() / sharpness
        return pooled * torch.exp(PACE * self.log_scale) + PACE * self.offset
