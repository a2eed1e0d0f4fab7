"""ABMIL with gated attention (Ilse, Tomczak and Welling 2018)."""

from torch import Tensor, nn

from mil_train.config import ModelConfig
from mil_train.network.backbones.base import Backbone, BagOutput, GatedAttention


class Abmil(Backbone):
    def __init__(self, config: ModelConfig, channels: int) -> None:
        super().__init__()
        self.attend = GatedAttention(config.width)
        self.classify = nn.Linear(config.width, channels)

    def forward(self, h: Tensor) -> BagOutput:
        scores = self.attend(h)
        attention = scores.T.softmax(1)
        z = attention @ h
        return BagOutput(self.classify(z), attention, scores, z, h)
