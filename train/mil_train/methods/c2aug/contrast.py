"""C²Aug's contrastive losses: bag level (section 3.3 of its paper) and group level (section 3.4)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import kl_div, normalize

from mil_train.config import C2AugConfig
from mil_train.network.backbones.base import BagOutput

CENTRE_DECAY = 0.9


class Projections(nn.Module):
    """The heads on top of the backbone, of which student and teacher each have a set."""

    def __init__(self, width: int, prototypes: int) -> None:
        super().__init__()
        self.bag = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
        self.prototypes = nn.Parameter(torch.randn(prototypes, width))
        self.group = nn.Linear(width, width)

    def forward(self, out: BagOutput) -> tuple[Tensor, Tensor, Tensor]:
        """z [W], the groups g [C, W], and which groups hold a patch [C]."""
        h, prototypes = out.instances, self.prototypes
        products = prototypes @ h.T  # [C, N]
        nearest = (products / prototypes.norm(dim=1, keepdim=True)).argmax(0)  # by cosine
        member = nearest == torch.arange(len(prototypes), device=h.device)[:, None]
        filled = member.any(1)
        pooled = torch.where(member, products / h.shape[1] ** 0.5, -1e9).softmax(1) @ h
        groups = torch.where(filled[:, None], pooled, prototypes)
        return normalize(self.bag(out.embedding))[0], normalize(self.group(groups)), filled


class BagLoss(nn.Module):
    """Eq. 5, against a first-in, first-out bank of the teacher's other bags."""

    bank: Tensor
    owners: Tensor

    def __init__(self, width: int, config: C2AugConfig) -> None:
        super().__init__()
        self.temperature = config.bag_temperature
        self.register_buffer("bank", torch.zeros(config.bank, width))
        self.register_buffer("owners", torch.full((config.bank,), -1))

    def forward(self, z: Tensor, positive: Tensor, owner: int) -> Tensor:
        others = (self.owners >= 0) & (self.owners != owner)  # an old copy of this slide is no negative
        logits = torch.cat([(z @ positive)[None], torch.where(others, self.bank @ z, -torch.inf)]) / self.temperature
        self.bank = torch.cat([positive[None], self.bank[:-1]])
        self.owners = torch.cat([self.owners.new_tensor([owner]), self.owners[:-1]])
        return -logits.log_softmax(0)[0]


class GroupLoss(nn.Module):
    """Eq. 6 to 8, with the teacher centred for each prototype."""

    centre: Tensor

    def __init__(self, width: int, config: C2AugConfig) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("centre", torch.zeros(config.prototypes, width))

    def forward(self, student: Tensor, teacher: Tensor, filled: Tensor) -> Tensor:
        config = self.config
        counted = filled.float() if config.empty_groups == "skip" else torch.ones_like(filled, dtype=torch.float)
        log_s = (student / config.student_temperature).log_softmax(1)
        log_t = ((teacher - self.centre) / config.teacher_temperature).log_softmax(1)
        self.centre = self.centre.lerp(teacher, (1 - CENTRE_DECAY) * counted[:, None])
        log_q, log_p = (log_s, log_t) if config.group_kl == "teacher_student" else (log_t, log_s)
        return kl_div(log_q, log_p, reduction="none", log_target=True).sum(1) @ counted  # Σ KL(p ‖ q)
