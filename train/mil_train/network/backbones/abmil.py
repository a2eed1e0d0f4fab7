"""ABMIL (Ilse, Tomczak and Welling 2018)."""

from torch import Tensor, nn

from mil_train.config import ModelConfig
from mil_train.network.backbones.base import Attention, Backbone, BagOutput
from mil_train.network.packing import ONE_BAG, Packing


class Abmil(Backbone):
    def __init__(self, config: ModelConfig, channels: int) -> None:
        super().__init__()
        self.attend = Attention(config)
        self.classify = nn.Linear(config.width, channels)

    def forward(self, h: Tensor, packing: Packing = ONE_BAG) -> BagOutput:
        scores = self.attend(h, packing.in_bf16)
        attention = packing.softmax(scores.T)
        z = attention @ h
        return BagOutput(self.classify(z), attention, scores, z, h, packing)
