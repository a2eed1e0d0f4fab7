"""A projection for bags of small images, such as CIFAR-10-MIL's, trained with the rest of the network."""

import torch
from torch import Tensor, nn

from mil_engine.core.errors import UsageError

SIDE, SHIFT, JITTER = 32, 4, 0.2


def _jittered(images: Tensor) -> Tensor:
    """Each image [N, 32, 32, 3] with a random mirror, shift, contrast and brightness of its own."""
    count, device = len(images), images.device
    across = torch.arange(SIDE, device=device)
    top, left = torch.randint(-SHIFT, SHIFT + 1, (2, count, 1), device=device)
    mirrored = torch.rand(count, 1, device=device) < 0.5
    rows, columns = (each.clamp(0, SIDE - 1) for each in (top + across, left + across.where(mirrored, across.flip(0))))
    pixels = SIDE * (SIDE * torch.arange(count, device=device)[:, None] + rows)[:, :, None] + columns[:, None]
    moved = images.reshape(-1, 3).index_select(0, pixels.flatten()).view(count, -1)
    contrast, brightness = (JITTER * torch.randn(2, count, 1, device=device)).to(images.dtype)
    return moved.mul_(contrast.exp()).add_(brightness).view_as(images)


class SmallCnn(nn.Module):
    """[N, 32 · 32 · 3] pixels, row by row, to [N, W]. No BatchNorm: it would tie a patch's score to its bag."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        if features != SIDE * SIDE * 3:
            raise UsageError(f'model.projection = "cnn" needs the 3072 pixel values of a patch, and not {features}')
        self.layers = nn.Sequential(
            *(nn.Conv2d(3, 24, 4, stride=2, padding=1), nn.ReLU()),
            *(nn.Conv2d(24, 48, 3, stride=2, padding=1), nn.ReLU()),
            *(nn.Conv2d(48, 96, 3, stride=2, padding=1), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(96 * 4 * 4, width)),
        )
        for weight in self.parameters():
            if weight.ndim > 1:  # PyTorch's own start shrinks the signal at each layer, until the weight decay wins
                nn.init.kaiming_normal_(weight, nonlinearity="relu")

    def forward(self, x: Tensor) -> Tensor:
        images = x.reshape(-1, SIDE, SIDE, 3)
        h: Tensor = self.layers((_jittered(images) if self.training else images).permute(0, 3, 1, 2))
        return h
