"""Plain supervised MIL, which the other methods extend."""

import copy
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as bce

from mil_engine.cohort.slides import Slide
from mil_train.config import Config
from mil_train.methods.mixture import SharePrior, patch_targets, patch_weights
from mil_train.network.backbones.base import BagOutput
from mil_train.network.model import Branches, Network

PREVALENCE_RATE = 0.01
MIN_PREVALENCE = 1e-4
RAMP_START, RAMP_END = 0.25, 0.35


def ramp(progress: float) -> float:
    """From 0 to 1, for a loss that rests on the network's own predictions, which start as noise."""
    return min(1, max(0, progress - RAMP_START) / (RAMP_END - RAMP_START))


@torch.no_grad()
def follow(average: nn.Module, current: nn.Module, decay: float) -> None:
    """One step of an exponential moving average of the weights."""
    torch._foreach_lerp_(list(average.parameters()), list(current.parameters()), 1 - decay)


class Method(nn.Module):
    """The backbone learns from the bag's label. The patch branch learns from pseudo-labels by an EMA teacher.

    `x` is always one bag of standardised features [N, D], and `progress` runs from 0 to 1 over the schedule.
    """

    def __init__(self, network: Network, share: SharePrior) -> None:
        super().__init__()
        self.network, self.share = network, share
        # A lesion's channel learns from its own slides and from as many negative ones.
        network.prevalence.fill_(share.usual / 2 if network.task.has_negative else 1 / len(network.task.classes))
        self.teacher = copy.deepcopy(network).requires_grad_(False).eval()

    def prepare(self, bags: Iterable[tuple[Slide, Tensor]]) -> None:
        """A look at the labelled bags before the first step."""

    @torch.no_grad()
    def pseudo_labels(self, x: Tensor, target: Tensor, progress: float) -> Tensor:
        """[N, K]; zero for each class that the bag does not hold. A subtype is taken to show in every patch."""
        if not target.any() or not self.network.task.has_negative:
            return target.expand(len(x), -1)
        return target * patch_targets(self.teacher.patch_branch(x).evidence, self.share, progress)

    def patch_loss(self, out: BagOutput, labels: Tensor, x: Tensor, progress: float) -> Tensor:
        """With the running prevalence as an offset, the logits learn to be log likelihood ratios."""
        prevalence = self.network.prevalence
        task, taught = self.network.task, torch.ones_like(prevalence)
        if task.has_grades:
            # Another class's lesion may be the very same tissue, so its slide teaches this channel nothing.
            # The fewer steps that remain count for more.
            taught = (labels.any(0) | ~labels.any()) * (len(task.classes) / 2)
        weights = patch_weights(x, progress) * taught * len(taught) if task.has_negative else None
        prevalence.lerp_(labels.mean(0), PREVALENCE_RATE * taught).clamp_(MIN_PREVALENCE, 0.5)
        return bce(out.evidence + prevalence.logit(), labels, weights)

    def supervised(self, x: Tensor, target: Tensor, progress: float) -> tuple[Tensor, Branches]:
        out = self.network(x)
        bag_level = self.network.bag.loss(out.bag, target) + self.network.patch.loss(out.patch, target)
        return bag_level + self.instance_level(out, x, target, progress), out

    def instance_level(self, out: Branches, x: Tensor, target: Tensor, progress: float) -> Tensor:
        return self.patch_loss(out.patch, self.pseudo_labels(x, target, progress), x, progress)

    def labelled_loss(self, slide: Slide, x: Tensor, progress: float) -> Tensor:
        return self.supervised(x, self.network.target(slide.label), progress)[0]

    def unlabelled_weight(self, progress: float) -> float:
        return 0

    def unlabelled_loss(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def after_step(self, teacher_decay: float) -> None:
        follow(self.teacher, self.network, teacher_decay)


def build(network: Network, share: SharePrior, config: Config, labelled: Sequence[Slide]) -> Method:
    return Method(network, share)
