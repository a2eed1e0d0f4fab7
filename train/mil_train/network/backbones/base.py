"""What every backbone takes and gives.

Shapes: N patches, W the projection's width, K channels (a class each, the negative class excepted).
To build in TensorRT, a backbone takes softmax over 2-D tensors only, and neither sorts nor indexes by a mask.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as bce


@dataclass
class BagOutput:
    logits: Tensor
    """[1, K]: each channel against the rest."""
    attention: Tensor
    """[1, N], summing to 1."""
    evidence: Tensor
    """[N, K] or [N, 1]: the attention before its softmax, or the patches' own logits."""
    embedding: Tensor
    """[1, W]"""
    instances: Tensor
    """[N, W]"""
    parts: Tensor | None = None
    """[M, K]: logits of streams or pseudo-bags, which the bag's label also supervises."""


class Backbone(nn.Module):
    def forward(self, h: Tensor) -> BagOutput:
        """Aggregate the projected patches [N, W]."""
        raise NotImplementedError

    def loss(self, out: BagOutput, target: Tensor) -> Tensor:
        """The backbone's own supervised loss. `target` [1, K] is one-hot, or all zero for a negative bag."""
        return bce(out.logits, target)


class GatedAttention(nn.Module):
    """wᵀ(tanh(Vh) ⊙ sigm(Uh)): Ilse et al. 2018, eq. 9, before the softmax. [N, W] to [N, 1]."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.v, self.u = nn.Linear(width, width // 2), nn.Linear(width, width // 2)
        self.w = nn.Linear(width // 2, 1)

    def forward(self, h: Tensor) -> Tensor:
        scores: Tensor = self.w(torch.tanh(self.v(h)) * torch.sigmoid(self.u(h)))
        return scores
