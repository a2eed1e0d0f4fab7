"""MIL aggregators. Each is one file, and one line in `mil_train.catalogue`."""

from mil_train.catalogue import BACKBONES, load
from mil_train.config import ModelConfig
from mil_train.network.backbones.base import Backbone


def build_backbone(name: str, config: ModelConfig, channels: int) -> Backbone:
    backbone: Backbone = load(BACKBONES[name])(config, channels)
    return backbone
