"""Plain supervised MIL, which the other methods extend."""

import copy
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as bce

from mil_engine.cohort.slides import Slide
from mil_train.config import Config
from mil_train.methods.batch import Batch, Sample
from mil_train.methods.mixture import SHARED_UNTIL, SharePrior, patch_targets, patch_weights
from mil_train.network.backbones.base import BagOutput
from mil_train.network.backbones.maxpool import MaxPool
from mil_train.network.model import Branches, Network

# A bag. When the prevalence lags, the logits take up the difference, and a small lesion is unlearned. But where a step
# holds one bag, or few of a grade's, a fast one would swing with their labels.
PREVALENCE_RATE, STEADY_RATE = 0.05, 0.01
MIN_PREVALENCE = 1e-4
RAMP_START, RAMP_END = 0.25, 0.35


def ramp(progress: float) -> float:
    """From 0 to 1, for a loss that rests on the network's own predictions, which start as noise."""
    return min(1, max(0, progress - RAMP_START) / (RAMP_END - RAMP_START))


class Average:
    """Makes one module's weights an exponential moving average of another's."""

    def __init__(self, average: nn.Module, current: nn.Module) -> None:
        self._average: list[Tensor] = list(average.parameters())
        self._current: list[Tensor] = list(current.parameters())

    @torch.no_grad()
    def update(self, decay: float) -> None:
        torch._foreach_lerp_(self._average, self._current, 1 - decay)


class Method(nn.Module):
    """Turns a step's bags into a loss, which is a mean over them. `progress` runs from 0 to 1 over the schedule."""

    network: Network
    teacher: Network

    def prepare(self, samples: Iterable[Sample]) -> None:
        """A look at the labelled bags before the first step."""

    def labelled_loss(self, batch: Batch, progress: float) -> Tensor:
        raise NotImplementedError

    def unlabelled_weight(self, progress: float) -> float:
        return 0

    def unlabelled_loss(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def averages(self) -> list[Average]:
        """The teachers, for the loop to update after each step."""
        return [Average(self.teacher, self.network)]


class Supervised(Method):
    """The backbone learns from the bag's label; the patch branch from outlines, or an EMA teacher's pseudo-labels."""

    def __init__(self, network: Network, share: SharePrior) -> None:
        super().__init__()
        self.network, self.share = network, share
        # A lesion's channel learns from its own slides and from as many negative ones.
        network.prevalence.fill_(share.usual / 2 if network.task.has_negative else 1 / len(network.task.classes))
        self.teacher = copy.deepcopy(network).requires_grad_(False).eval()

    @torch.no_grad()
    def _given_class(self, batch: Batch, guessed: Sequence[bool], progress: float) -> Tensor:
        """[N, K]: each patch's pseudo-label if its bag holds the class, for the bags that are to be `guessed`."""
        channels, device = len(self.network.prevalence), batch.x.device
        if progress < SHARED_UNTIL or not any(guessed):
            return torch.full((len(batch.x), channels), self.share.usual, device=device)
        some = batch if all(guessed) else Batch([each for each, its in zip(batch.samples, guessed, strict=True) if its])
        targets = patch_targets(
            self.teacher.patch_branch(some.x, some.packing).evidence, some.packing, self.share, progress
        )
        parts = iter(targets.split(some.packing.lengths(targets)))
        pairs = zip(batch.samples, guessed, strict=True)
        return torch.cat([next(parts) if its else targets.new_zeros(len(each.x), channels) for each, its in pairs])

    def patch_labels(self, batch: Batch, target: Tensor, progress: float, true_negatives: bool = True) -> Tensor:
        """[N, K]; zero for each class that the bag does not hold. A subtype is taken to show in every patch."""
        held = batch.packing.to_rows(target)
        labels = held if true_negatives else torch.ones_like(held)
        if self.network.task.has_negative:
            guessed = [each.lesion is None and (bool(each.slide.label) or not true_negatives) for each in batch.samples]
            labels = labels * self._given_class(batch, guessed, progress)
        if batch.outlines:
            outlined, lesion = batch.outlines
            labels = labels.lerp(held * lesion, outlined)
        return labels

    def patch_loss(self, out: BagOutput, labels: Tensor, batch: Batch, progress: float) -> Tensor:
        """With the running prevalence as an offset, the logits learn to be log likelihood ratios."""
        prevalence, task, packing = self.network.prevalence, self.network.task, batch.packing
        shares, weights = packing.mean(labels), packing.weights
        taught = torch.ones_like(shares)
        if task.has_grades:
            # Another class's lesion may be the very same tissue, so its slide teaches this channel nothing.
            # The fewer steps that remain count for more.
            held = shares > 0
            taught = (held | ~held.any(1, keepdim=True)) * (len(task.classes) / 2)
            weights = weights * packing.to_rows(taught) * len(prevalence)
        if task.has_negative:
            weights = weights * patch_weights(batch.x, packing, progress)
        seen, rate = taught.sum(0), STEADY_RATE if task.has_grades or packing.bags == 1 else PREVALENCE_RATE
        prevalence.lerp_((taught * shares).sum(0) / seen.clamp(min=1), (rate * seen).clamp(max=1))
        prevalence.clamp_(MIN_PREVALENCE, 0.5)
        return bce(out.evidence + prevalence.logit(), labels, weights)

    def instance_level(self, out: Branches, batch: Batch, target: Tensor, progress: float) -> Tensor:
        return self.patch_loss(out.patch, self.patch_labels(batch, target, progress), batch, progress)

    def supervised(self, batch: Batch, progress: float) -> tuple[Tensor, Tensor]:
        """The backbone's loss on the bags' labels, and all the rest."""
        network = self.network
        out, target = network(batch.x, batch.packing), network.target(batch.slides)
        if batch.outlines and type(network.patch) is MaxPool:  # or the label would raise a patch known to be normal
            outlined, lesion = batch.outlines
            out.patch.logits = batch.packing.amax(out.patch.evidence.where(outlined == lesion, -torch.inf))
        rest = network.patch.loss(out.patch, target) + self.instance_level(out, batch, target, progress)
        return network.bag.loss(out.bag, target), rest

    def labelled_loss(self, batch: Batch, progress: float) -> Tensor:
        return torch.add(*self.supervised(batch, progress))


def build(network: Network, share: SharePrior, config: Config, labelled: Sequence[Slide]) -> Method:
    return Supervised(network, share)
