"""TransMIL (Shao et al. 2021): two Nyström attention layers around a convolutional position encoding."""

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, pad

from mil_train.config import ModelConfig
from mil_train.network.backbones.base import Backbone, BagOutput
from mil_train.network.packing import ONE_BAG, Packing

LANDMARKS = 256
INVERSE_STEPS = 6
HEAD_WIDTH = 64
RESIDUAL_KERNEL = 33


def pseudo_inverse(a: Tensor) -> Tensor:
    """The iteration of Xiong et al. 2021 (Nyströmformer), for [heads, m, m] matrices whose rows sum to 1."""
    identity = torch.eye(a.shape[-1], device=a.device)
    z = a.mT / a.sum(1, keepdim=True).amax(2, keepdim=True)
    for _ in range(INVERSE_STEPS):
        az = a @ z
        z = 0.25 * z @ (13 * identity - az @ (15 * identity - az @ (7 * identity - az)))
    return z


class NystromAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = width // HEAD_WIDTH if width % HEAD_WIDTH == 0 else 1
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.residual = nn.Conv2d(
            self.heads,
            self.heads,
            (RESIDUAL_KERNEL, 1),
            padding=(RESIDUAL_KERNEL // 2, 0),
            groups=self.heads,
            bias=False,
        )
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, first_only: bool = False) -> tuple[Tensor, Tensor]:
        """The update of each of the tokens [T, W], or of the first alone; and the first's attention [1, T]."""
        count, width = x.shape
        segment = (count + LANDMARKS - 1) // LANDMARKS
        padding = segment * LANDMARKS - count  # goes in front, so the tokens are the last rows
        padded = pad(self.norm(x), (0, 0, padding, 0))
        q, k, v = self.qkv(padded).reshape(-1, 3, self.heads, width // self.heads).permute(1, 2, 0, 3).unbind(0)
        q = q * q.shape[-1] ** -0.5
        q_marks, k_marks = (t.reshape(self.heads, LANDMARKS, segment, t.shape[-1]).mean(2) for t in (q, k))
        tokens = torch.arange(count, device=x.device) + padding
        rows = tokens[:1] if first_only else tokens
        to_marks = (q.index_select(1, rows) @ k_marks.mT).softmax(2)  # [heads, rows, m]
        inverse = pseudo_inverse((q_marks @ k_marks.mT).softmax(2))  # [heads, m, m]
        from_marks = (q_marks @ k.mT).softmax(2)  # [heads, m, padded]
        update = to_marks @ (inverse @ (from_marks @ v)) + self.residual(v[None])[0].index_select(1, rows)
        first = (to_marks[:, :1] @ inverse @ from_marks).mean(0).index_select(1, tokens)
        return self.out(update.transpose(0, 1).reshape(-1, width)), first


class Ppeg(nn.Module):
    """The identity plus depthwise 7x7, 5x5 and 3x3 convolutions, summed into one kernel."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.large, self.medium, self.small = (nn.Conv2d(width, width, size, groups=width) for size in (7, 5, 3))

    def forward(self, tokens: Tensor, side: int) -> Tensor:
        width = tokens.shape[1]
        kernel = self.large.weight + pad(self.medium.weight, (1,) * 4) + pad(self.small.weight, (2,) * 4)
        grid = tokens.T.reshape(1, width, side, side)
        return tokens + conv2d(grid, kernel, self.large.bias, padding=3, groups=width).reshape(width, side * side).T


def square_side(count: int) -> int:
    """⌈√count⌉ from tensor operations, since the exporter has no symbolic square root."""
    side: int = torch.full((), count, dtype=torch.float32).sub(0.5).sqrt().ceil().long().item()  # type: ignore[assignment]
    torch._check(side >= (2 if torch.compiler.is_exporting() else 1))  # spares the tracer a branch on side == 1
    return side


class TransMil(Backbone):
    packs = False  # a patch's place in the bag matters

    def __init__(self, config: ModelConfig, channels: int) -> None:
        super().__init__()
        self.class_token = nn.Parameter(0.02 * torch.randn(1, config.width))
        self.first, self.second = NystromAttention(config.width), NystromAttention(config.width)
        self.position = Ppeg(config.width)
        self.norm = nn.LayerNorm(config.width)
        self.classify = nn.Linear(config.width, channels)

    def forward(self, h: Tensor, packing: Packing = ONE_BAG) -> BagOutput:
        count = h.shape[0]
        side = square_side(count)
        cells = torch.arange(side * side, device=h.device)
        square = h.index_select(0, torch.where(cells < count, cells, cells - count))  # refilled from the start
        x = torch.cat([self.class_token, square])
        x = x + self.first(x)[0]
        x = torch.cat([x[:1], self.position(x[1:], side)])
        update, row = self.second(x, first_only=True)
        z = self.norm(x[:1] + update)
        patches = torch.arange(count, device=h.device) + 1
        weights = row.index_select(1, patches).clamp(min=1e-12)  # the approximation can dip below zero
        evidence = (weights / weights.mean(1, keepdim=True)).log().T

        def last_layer() -> Tensor:
            tokens: Tensor = self.norm(x + self.second(x)[0])
            return tokens.index_select(0, patches)

        attention, instances = weights / weights.sum(1, keepdim=True), x.index_select(0, patches)
        return BagOutput(self.classify(z), attention, evidence, z, instances, packing, None, last_layer)
