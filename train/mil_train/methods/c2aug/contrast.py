"""C²Aug's contrastive losses: bag level (section 3.3 of its paper) and group level (section 3.4)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import kl_div, normalize

from mil_train.config import C2AugConfig
from mil_train.network.backbones.base import BagOutput

CENTRE_DECAY = 0.9


class Projections(nn.Module):
    """The heads on top of the backbone, of which student and teacher each have a set."""

    def __init__(self, width: int, config: C2AugConfig) -> None:
        super().__init__()
        self.of_outputs = config.groups_of == "outputs"
        self.bag = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
        self.prototypes = nn.Parameter(torch.randn(config.prototypes, width))
        self.group = nn.Linear(width, width)

    def forward(self, out: BagOutput) -> tuple[Tensor, Tensor, Tensor]:
        """z [B, W], the groups g [B, C, W], and which groups hold a patch [B, C]."""
        h, prototypes, packing = out.outputs() if self.of_outputs else out.instances, self.prototypes, out.packing
        products = prototypes @ h.T  # [C, N]
        nearest = (products / prototypes.norm(dim=1, keepdim=True)).detach().max(0).indices  # by cosine
        member = nearest == torch.arange(len(prototypes), device=h.device)[:, None]
        filled = packing.mean(member.T.float()) > 0
        pooled = packing.softmax(packing.apart(torch.where(member, products / h.shape[1] ** 0.5, -1e9))) @ h
        groups = torch.where(filled[..., None], pooled.view(*filled.shape, -1), prototypes)
        return normalize(self.bag(out.embedding)), normalize(self.group(groups), dim=2), filled


class BagLoss(nn.Module):
    """Eq. 5, against a first-in, first-out bank of the teacher's other bags."""

    bank: Tensor
    owners: Tensor

    def __init__(self, width: int, config: C2AugConfig) -> None:
        super().__init__()
        self.temperature = config.bag_temperature
        self.register_buffer("bank", torch.zeros(config.bank, width))
        self.register_buffer("owners", torch.full((config.bank,), -1))

    def forward(self, z: Tensor, positive: Tensor, owners: Tensor) -> Tensor:
        """Of z and z⁺ [B, W], and the number of each one's slide [B]."""
        others = (self.owners >= 0) & (self.owners != owners[:, None])  # an old copy of this slide is no negative
        logits = torch.cat([(z * positive).sum(1, keepdim=True), torch.where(others, z @ self.bank.T, -torch.inf)], 1)
        self.bank = torch.cat([positive, self.bank])[: len(self.bank)]
        self.owners = torch.cat([owners, self.owners])[: len(self.owners)]
        return -(logits / self.temperature).log_softmax(1)[:, 0].mean()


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
        log_s = (student / config.student_temperature).log_softmax(2)
        log_t = ((teacher - self.centre) / config.teacher_temperature).log_softmax(2)
        seen = counted.sum(0)[:, None]
        mean = (teacher * counted[..., None]).sum(0) / seen.clamp(min=1)
        self.centre = mean.lerp(self.centre, CENTRE_DECAY**seen)
        log_q, log_p = (log_s, log_t) if config.group_kl == "teacher_student" else (log_t, log_s)
        return (kl_div(log_q, log_p, reduction="none", log_target=True).sum(2) * counted).sum(1).mean()  # Σ KL(p ‖ q)
