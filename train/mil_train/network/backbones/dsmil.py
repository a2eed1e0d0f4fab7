"""DSMIL (Li, Li and Eliceiri 2021): a max-pooling stream, and attention to each class's critical patch."""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as bce

from mil_train.config import ModelConfig
from mil_train.network.backbones.base import Backbone, BagOutput
from mil_train.network.packing import ONE_BAG, Packing


class Dsmil(Backbone):
    def __init__(self, config: ModelConfig, channels: int) -> None:
        super().__init__()
        width = config.width
        self.score = nn.Linear(width, channels)
        self.query = nn.Sequential(nn.Linear(width, width), nn.Tanh())
        self.value = nn.Linear(width, width)
        self.classify = nn.Linear(channels * width, channels)

    def forward(self, h: Tensor, packing: Packing = ONE_BAG) -> BagOutput:
        c = self.score(h)  # [N, K]
        q = self.query(h)  # [N, W]
        critical = q.index_select(0, packing.apart(c.T).argmax(1))  # [B K, W]
        u = packing.softmax(critical @ q.T / q.shape[1] ** 0.5)  # [B K, N]
        b = self.value(u @ h)  # [B K, W]; the values are linear, so they may follow the pooling
        streams = torch.stack([packing.amax(c), self.classify(b.reshape(packing.bags, -1))], 1)
        attention, z = (each.reshape(packing.bags, c.shape[1], -1).mean(1) for each in (u, b))
        return BagOutput(streams.mean(1), attention, c, z, h, packing, streams, lambda: self.value(h))

    def loss(self, out: BagOutput, target: Tensor) -> Tensor:
        assert out.parts is not None
        return bce(out.parts, target[:, None].expand_as(out.parts))
