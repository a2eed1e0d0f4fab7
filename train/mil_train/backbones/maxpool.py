"""A patch classifier whose logits are pooled. It is a backbone, and every model's instance branch."""

import torch
from torch import Tensor, nn

from mil_train.backbones.base import Backbone, BagOutput
from mil_train.config import ModelConfig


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
    """log mean exp: near the maximum when one patch stands out, while every suspicious patch gets a gradient."""

    def pool(self, scores: Tensor) -> Tensor:
        top = scores.amax(0, keepdim=True).detach()
        return top + torch.exp(scores - top).mean(0, keepdim=True).log()
