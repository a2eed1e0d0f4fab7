"""What the rival augmentations share: the backbone classifies a pseudo-bag beside the clean bag, as in C²Aug."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from mil_engine.cohort.slides import Slide
from mil_train.config import RivalsConfig
from mil_train.methods.base import Supervised, ramp
from mil_train.methods.batch import Batch, Sample
from mil_train.methods.mixture import SharePrior
from mil_train.network.model import Network
from mil_train.network.packing import uploaded

ReadBags = Callable[[Sequence[Slide]], Iterator[Sample]]


class Mixing(Supervised):
    ranks = True
    """Whether it ranks patches by attention, and so must wait until that means something."""

    def __init__(
        self, network: Network, share: SharePrior, config: RivalsConfig, labelled: Sequence[Slide], read: ReadBags
    ) -> None:
        super().__init__(network, share)
        self.config, self._labelled, self._read = config, labelled, read

    def partners(self, slide: Slide, count: int, same_class: bool) -> list[Sample]:
        """Up to `count` random training bags of other patients."""
        others = [each for each in self._labelled if each.patient != slide.patient]
        others = [each for each in others if each.label == slide.label or not same_class]
        return list(self._read([others[index] for index in torch.randperm(len(others))[:count].tolist()]))

    @torch.no_grad()
    def key_patches(self, x: Tensor, count: int) -> Tensor:
        """[count, D]: those that the teacher attends to most, in the bag's order."""
        return x[self.teacher.bag_branch(x).attention[0].topk(count).indices.sort().values]

    def pseudo_bag(self, sample: Sample) -> tuple[Sample, Slide, float]:
        """The patches, and a second slide whose label they carry, with its share."""
        raise NotImplementedError

    def labelled_loss(self, batch: Batch, progress: float) -> Tensor:
        loss, network = super().labelled_loss(batch, progress), self.network
        if weight := self.config.weight * (ramp(progress) if self.ranks else 1):
            samples, partners, shares = zip(*map(self.pseudo_bag, batch.samples), strict=True)
            mixed, share = Batch(samples), uploaded(np.array(shares, np.float32)[:, None], batch.x.device)
            target = network.target(batch.slides).lerp(network.target(partners), share)
            loss = loss + weight * network.bag.loss(network.bag_branch(mixed.x, mixed.packing), target)
        return loss
