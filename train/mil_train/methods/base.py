"""Plain supervised MIL, which the other methods extend."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from mil_train.cohort.slides import Slide
from mil_train.model import Branches, Network


def absent_loss(evidence: Tensor, target: Tensor) -> Tensor:
    """BCE(p, 0) on the channels of classes that the bag does not hold, whose patches are all true negatives."""
    return (softplus(evidence) * (1 - target)).mean()


@torch.no_grad()
def follow(average: nn.Module, current: nn.Module, decay: float) -> None:
    """One step of an exponential moving average of the weights."""
    torch._foreach_lerp_(list(average.parameters()), list(current.parameters()), 1 - decay)


class Method(nn.Module):
    """The backbone learns from the bag's label alone. The patch branch learns beside it and leaves it untouched."""

    patch_trains_encoder = False

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def prepare(self, bags: Iterable[tuple[Slide, Tensor]]) -> None:
        """A look at the labelled bags before the first step."""

    def supervised(self, out: Branches, target: Tensor) -> Tensor:
        bag_level = self.network.bag.loss(out.bag, target) + self.network.patch.loss(out.patch, target)
        return bag_level + absent_loss(out.patch.evidence, target)

    def labelled_loss(self, slide: Slide, x: Tensor) -> Tensor:
        """For one bag of standardised features [N, D]."""
        assert slide.label is not None
        return self.supervised(self.network(x, self.patch_trains_encoder), self.network.target(slide.label))

    def unlabelled_weight(self, progress: float) -> float:
        """`progress` runs from 0 to 1 over the schedule."""
        return 0

    def unlabelled_loss(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def after_step(self) -> None:
        """Called once the weights have changed."""
