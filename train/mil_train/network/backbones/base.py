"""What every backbone takes and gives.

Shapes: B bags (1 outside training), N patches in all, W the projection's width, K channels (a class each, the negative
class excepted).
To build in TensorRT, a backbone takes softmax over 2-D tensors only, and neither sorts nor indexes by a mask.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as bce

from mil_train.config import ModelConfig
from mil_train.network.packing import ONE_BAG, Packing
from mil_train.network.quick import bf16_linear


@dataclass
class BagOutput:
    logits: Tensor
    """[B, K]: each channel against the rest."""
    attention: Tensor
    """[B, N], each row summing to 1."""
    evidence: Tensor
    """[N, K] or [N, 1]: the attention before its softmax, or the patches' own logits."""
    embedding: Tensor
    """[B, W]"""
    instances: Tensor
    """[N, W]"""
    packing: Packing
    parts: Tensor | None = None
    """[B, M, K]: logits of streams or pseudo-bags, which the bag's label also supervises."""
    last_layer: Callable[[], Tensor] | None = None
    """Computes [N, W], for a backbone that transforms the patches further than pooling them needs."""

    def relative_attention(self) -> Tensor:
        """[N, 1]: each patch's attention, as a multiple of its bag's mean."""
        return self.attention.sum(0)[:, None] / self.packing.row_shares(self.instances)

    def outputs(self) -> Tensor:
        """[N, W]: the patches as they leave the backbone, which for most is scaled by their attention."""
        return self.last_layer() if self.last_layer else self.instances * self.relative_attention()


class Backbone(nn.Module):
    packs = True
    """Whether it takes several bags at once, and a sample in place of a bag."""

    def forward(self, h: Tensor, packing: Packing = ONE_BAG) -> BagOutput:
        """Aggregate the projected patches [N, W]."""
        raise NotImplementedError

    def loss(self, out: BagOutput, target: Tensor) -> Tensor:
        """The backbone's own supervised loss. `target` [B, K] is one-hot, or all zero for a negative bag."""
        return bce(out.logits, target)


class Attention(nn.Module):
    """wᵀ(tanh(Vh) ⊙ sigm(Uh)), or wᵀtanh(Vh): Ilse et al. 2018, eq. 9 or 8, before the softmax. [N, W] to [N, 1]."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.v = nn.Linear(config.width, config.width // 2)
        self.u = nn.Linear(config.width, config.width // 2) if config.gated else None
        self.w = nn.Linear(config.width // 2, 1)

    def forward(self, h: Tensor, in_bf16: bool = False) -> Tensor:
        if self.u and in_bf16:  # one product and one sigmoid, since tanh a = 2 sigm(2a) - 1
            weight, bias = torch.cat([2 * self.v.weight, self.u.weight]), torch.cat([2 * self.v.bias, self.u.bias])
            doubled, gate = bf16_linear(h, weight, bias).sigmoid().chunk(2, 1)
            hidden = (2 * doubled - 1) * gate
        else:
            hidden = torch.tanh(self.v(h)) * torch.sigmoid(self.u(h)) if self.u else torch.tanh(self.v(h))
        scores: Tensor = self.w(hidden)
        return scores
