"""One member of the ensemble: a network with a bag branch and a patch branch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from mil_engine.cohort.slides import Slide
from mil_engine.model.task import Task
from mil_train.config import BackboneName, ModelConfig
from mil_train.network.backbones import build_backbone
from mil_train.network.backbones.base import Backbone, BagOutput
from mil_train.network.backbones.maxpool import MaxPool, SoftMaxPool
from mil_train.network.packing import ONE_BAG, Packing, uploaded
from mil_train.network.quick import bf16_linear, dropout
from mil_train.network.small_cnn import SmallCnn


def _projected(layer: nn.Module, x: Tensor) -> Tensor:
    """Most of a training step. It is done in the precision of the rows, which training may make bf16."""
    h: Tensor
    if x.dtype != torch.bfloat16:
        h = layer(x)
    elif isinstance(layer, nn.Linear):
        h = bf16_linear(x, layer.weight, layer.bias)
    else:
        with torch.autocast(x.device.type, torch.bfloat16):
            h = layer(x).float()
    return h


@dataclass
class Branches:
    bag: BagOutput
    patch: BagOutput


class Network(nn.Module):
    """A projection of the features, under a bag branch (the backbone) and a branch that scores patches."""

    mean: Tensor
    sd: Tensor
    prevalence: Tensor
    """[K]: the share of training patches of each class, which turns a likelihood ratio into a probability."""

    def __init__(self, features: int, task: Task, backbone: BackboneName, config: ModelConfig) -> None:
        super().__init__()
        self.task, self.config = task, config
        channels = len(task.scored)
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("sd", torch.ones(features))
        self.register_buffer("prevalence", torch.full((channels,), 0.5))
        projection = SmallCnn if config.projection == "cnn" else nn.Linear
        self.project = projection(features, config.width)
        self.project_patch = projection(features, config.width) if config.encoder == "separate" else None
        self.bag = build_backbone(backbone, config, channels)
        instance = MaxPool if config.patch_pooling == "max" else SoftMaxPool
        second_bag = config.patch_branch == "bag"
        self.patch = build_backbone(backbone, config, channels) if second_bag else instance(config, channels)

    def standardise(self, features: Tensor) -> Tensor:
        return (features - self.mean).div_(self.sd)

    def _encode(self, layer: nn.Module, x: Tensor) -> Tensor:
        h = _projected(layer, x).relu()
        return dropout(h, self.config.dropout) if self.training and self.config.dropout else h

    def _branch(self, branch: Backbone, h: Tensor, packing: Packing) -> BagOutput:
        # Where lesions are sought, a bag's one label teaches the encoder to memorise, and its patches to generalise.
        leader = self.patch if self.task.has_negative else self.bag
        out: BagOutput = branch(h.detach() if self.config.encoder == "led" and branch is not leader else h, packing)
        return out

    def bag_branch(self, x: Tensor, packing: Packing = ONE_BAG) -> BagOutput:
        return self._branch(self.bag, self._encode(self.project, x), packing)

    def patch_branch(self, x: Tensor, packing: Packing = ONE_BAG) -> BagOutput:
        return self._branch(self.patch, self._encode(self.project_patch or self.project, x), packing)

    def forward(self, x: Tensor, packing: Packing = ONE_BAG) -> Branches:
        """Both branches on standardised features [N, D]."""
        if self.project_patch:
            return Branches(self.bag_branch(x, packing), self.patch_branch(x, packing))
        h = self._encode(self.project, x)
        return Branches(self._branch(self.bag, h, packing), self._branch(self.patch, h, packing))

    def on_raw(self, features: Tensor) -> Branches:
        """The same for inference, with the standardisation folded into the weights to spare a copy of the bag."""

        def projected(layer: nn.Module) -> Tensor:
            if not isinstance(layer, nn.Linear):
                return self._encode(layer, self.standardise(features))
            weight = layer.weight / self.sd
            return linear(features, weight, layer.bias - (weight * self.mean).sum(1)).relu()

        h = projected(self.project)
        return Branches(self.bag(h), self.patch(projected(self.project_patch) if self.project_patch else h))

    def class_logits(self, out: Branches) -> Tensor:
        logits = out.bag.logits
        # Until the ensemble's weights are fitted, `auto` gives the branches equal shares.
        if self.task.has_negative and (vote := 0.5 if self.config.patch_vote == "auto" else self.config.patch_vote):
            logits = (1 - vote) * logits + vote * out.patch.logits
        return self.over_classes(logits)

    def over_classes(self, logits: Tensor) -> Tensor:
        """From the channels' logits [B, K] to [B, classes], for a softmax."""
        if self.task.has_negative:
            return torch.cat([torch.zeros_like(logits[:, :1]), logits], dim=1)
        return logits.clamp(max=0) - torch.log(1 + torch.exp(-logits.abs()))  # log sigmoid, safe in any runtime

    def patch_logits(self, out: Branches) -> Tensor:
        """[N, K]"""
        return out.patch.evidence + torch.log(self.prevalence / (1 - self.prevalence))

    def target(self, slides: Sequence[Slide]) -> Tensor:
        """[B, K]: one-hot over the channels, and all zero for the negative class."""
        channels = np.arange(self.task.has_negative, len(self.task.classes))
        return uploaded(
            (np.array([[slide.label] for slide in slides]) == channels).astype(np.float32), self.mean.device
        )
