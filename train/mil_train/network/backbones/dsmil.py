"""DSMIL (Li, Li and Eliceiri 2021): a max-pooling stream, and attention to each class's critical patch."""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as bce

from mil_train.config import ModelConfig
from mil_train.network.backbones.base import Backbone, BagOutput


class Dsmil(Backbone):
    def __init__(self, config: ModelConfig, channels: int) -> None:
        super().__init__()
        width = config.width
        self.score = nn.Linear(width, channels)
        self.query = nn.Sequential(nn.Linear(width, width), nn.Tanh())
        self.value = nn.Linear(width, width)
        self.classify = nn.Linear(channels * width, channels)

    def forward(self, h: Tensor) -> BagOutput:
        c = self.score(h)  # [N, K]
        q = self.query(h)  # [N, W]
        critical = q.index_select(0, c.argmax(0))  # [K, W]
        u = (critical @ q.T / q.shape[1] ** 0.5).softmax(1)  # [K, N]
        b = self.value(u @ h)  # [K, W]; the values are linear, so they may follow the pooling
        streams = torch.cat([c.amax(0, keepdim=True), self.classify(b.reshape(1, -1))])
        return BagOutput(streams.mean(0, keepdim=True), u.mean(0, keepdim=True), c, b.mean(0, keepdim=True), h, streams)

    def loss(self, out: BagOutput, target: Tensor) -> Tensor:
        assert out.parts is not None
        return bce(out.parts, target.expand_as(out.parts))
