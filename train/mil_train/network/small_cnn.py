"""A projection for bags of small images, such as CIFAR-10-MIL's, trained with the rest of the network."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from mil_engine.core.errors import UsageError

SIDE, SHIFT = 32, 3


class SmallCnn(nn.Module):
    """[N, 32 · 32 · 3] pixels, row by row, to [N, W]. It has no BatchNorm, since a batch is one bag."""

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
        if self.training:  # one random mirror and shift for the whole bag
            top, left = torch.randint(2 * SHIFT + 1, (2,)).tolist()
            images = pad(images.flip(2) if torch.rand(()) < 0.5 else images, (0, 0, SHIFT, SHIFT, SHIFT, SHIFT))
            images = images[:, top : top + SIDE, left : left + SIDE].contiguous()
        h: Tensor = self.layers(images.permute(0, 3, 1, 2))
        return h
