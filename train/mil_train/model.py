"""The trained model: a few two-branch networks, averaged."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from mil_engine.task import Task
from mil_train.backbones import BACKBONES
from mil_train.backbones.base import Backbone, BagOutput
from mil_train.backbones.maxpool import MaxPool, SoftMaxPool
from mil_train.config import BackboneName, ModelConfig


@dataclass
class Branches:
    bag: BagOutput
    patch: BagOutput


class Network(nn.Module):
    """A projection of the features, under a bag branch (the backbone) and a branch that scores patches."""

    mean: Tensor
    sd: Tensor

    def __init__(self, features: int, task: Task, backbone: BackboneName, config: ModelConfig) -> None:
        super().__init__()
        self.task, self.config = task, config
        channels = len(task.scored)
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("sd", torch.ones(features))
        self.project = nn.Linear(features, config.width)
        self.project_patch = None if config.shared_encoder else nn.Linear(features, config.width)
        self.dropout = nn.Dropout(config.dropout)
        self.bag: Backbone = BACKBONES[backbone](config, channels)
        instance = MaxPool if config.patch_pooling == "max" else SoftMaxPool
        self.patch: Backbone = (BACKBONES[backbone] if config.patch_branch == "bag" else instance)(config, channels)

    def standardise(self, features: Tensor) -> Tensor:
        return (features - self.mean).div_(self.sd)

    def forward(self, x: Tensor, patch_trains_encoder: bool = True) -> Branches:
        """Both branches on standardised features [N, D]."""
        h = self.dropout(self.project(x).relu())
        if self.project_patch:
            return Branches(self.bag(h), self.patch(self.dropout(self.project_patch(x).relu())))
        return Branches(self.bag(h), self.patch(h if patch_trains_encoder else h.detach()))

    def on_raw(self, features: Tensor) -> Branches:
        """The same for inference, with the standardisation folded into the weights to spare a copy of the bag."""

        def projected(layer: nn.Linear) -> Tensor:
            weight = layer.weight / self.sd
            return linear(features, weight, layer.bias - (weight * self.mean).sum(1)).relu()

        h = projected(self.project)
        return Branches(self.bag(h), self.patch(projected(self.project_patch) if self.project_patch else h))

    def class_logits(self, out: Branches) -> Tensor:
        """[1, classes], for a softmax."""
        logits = out.bag.logits
        if vote := self.config.patch_vote:
            logits = (1 - vote) * logits + vote * out.patch.logits
        if self.task.has_negative:
            return torch.cat([torch.zeros_like(logits[:, :1]), logits], dim=1)
        return logits.clamp(max=0) - torch.log(1 + torch.exp(-logits.abs()))  # log sigmoid, safe in any runtime

    def target(self, label: int) -> Tensor:
        """[1, K]: one-hot over the channels, and all zero for the negative class."""
        return torch.eye(len(self.task.classes), device=self.mean.device)[label : label + 1, self.task.has_negative :]


class Ensemble(nn.Module):
    """What `head.onnx` computes: features [N, D] to bag logits [1, classes], patch scores [N, K], attention [N]."""

    def __init__(self, members: list[Network]) -> None:
        super().__init__()
        self.members = members
        self.networks = nn.ModuleList(members)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        outputs = []
        for member in self.members:
            out = member.on_raw(features)
            evidence = out.patch.evidence.expand(-1, len(member.task.scored))
            outputs.append((member.class_logits(out), evidence, out.bag.attention[0]))
        logits, evidence, attention = (torch.stack(each).mean(0) for each in zip(*outputs, strict=True))
        return logits, evidence.sigmoid(), attention
