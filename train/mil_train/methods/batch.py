"""What a step learns from."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from mil_engine.cohort.slides import Slide
from mil_engine.core.arrays import Floats, Mask
from mil_train.network.packing import Packed, uploaded


@dataclass(frozen=True)
class Sample:
    """A slide's bag, or some rows of it."""

    slide: Slide
    x: Tensor
    """[n, D], standardised. Nobody may change it in place."""
    counts: Floats
    """[n]: how many of the slide's patches each row stands for."""
    lesion: Mask | None = None
    """[n], if the slide is outlined."""

    @classmethod
    def whole(cls, slide: Slide, x: Tensor) -> Self:
        return cls(slide, x, np.ones(len(x), np.float32))


class Batch:
    """B samples end to end, as N rows."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self.samples = samples
        self.slides = [each.slide for each in samples]
        self.x = torch.cat([each.x for each in samples]) if len(samples) > 1 else samples[0].x
        self.packing = Packed(self.x, [each.counts for each in samples])

    @cached_property
    def outlines(self) -> tuple[Tensor, Tensor] | None:
        """Which rows are of an outlined slide, and which of those are lesion: [N, 1] each, of 0 and 1."""
        if all(each.lesion is None for each in self.samples):
            return None
        marks = np.concatenate(
            [np.full(len(each.x), -1) if each.lesion is None else each.lesion for each in self.samples]
        )
        outlined, lesion = uploaded(np.stack([marks >= 0, marks > 0])[..., None].astype(np.float32), self.x.device)
        return outlined, lesion


def host_rng() -> np.random.Generator:
    """For choosing rows, which NumPy does faster and without waiting for a GPU. It follows PyTorch's seed."""
    return np.random.default_rng(int(torch.randint(1 << 62, ())))
