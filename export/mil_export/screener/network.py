"""The screener: a small network that estimates a patch's features from a coarse picture of it."""

import torch
from torch import Tensor, nn

LARGEST_PX = 56
LAYERS = ((32, 4, 4), (64, 3, 2), (64, 3, 1), (128, 3, 2), (192, 1, 1))  # channels, kernel and stride
HIDDEN = 256


def screener_px(patch_px: int) -> int:
    """At 20x, a 224 px patch has 64 px on the pyramid's usual second level."""
    return min(LARGEST_PX, max(16, patch_px // 2))


def _layer(before: int, after: int, kernel: int, stride: int) -> list[nn.Module]:
    return [
        nn.Conv2d(before, after, kernel, stride, (kernel - stride + 1) // 2, bias=False),
        nn.BatchNorm2d(after),
        nn.ReLU(),
    ]


class Screener(nn.Module):
    """[B, px, px, 3] uint8 to [B, D] float32, like the encoder, so that every backend runs it in the same way."""

    mean: Tensor
    sd: Tensor

    def __init__(self, mean: Tensor, sd: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("sd", sd)
        layers, before = [], 3
        for channels, kernel, stride in LAYERS:
            layers += _layer(before, channels, kernel, stride)
            before = channels
        self.body = nn.Sequential(*layers)
        last = nn.Linear(HIDDEN, len(mean))
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
        self.estimate = nn.Sequential(nn.Linear(before, HIDDEN), nn.ReLU(), last)

    def forward(self, patches: Tensor) -> Tensor:
        images = (patches.float().permute(0, 3, 1, 2) - 160) / 64
        return torch.addcmul(self.mean, self.estimate(self.body(images).mean((2, 3))).float(), self.sd)
