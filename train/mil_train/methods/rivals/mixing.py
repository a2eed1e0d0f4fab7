"""What the rival augmentations share: the backbone classifies a pseudo-bag beside the clean bag, as in C²Aug."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from mil_engine.cohort.slides import Slide
from mil_train.config import RivalsConfig
from mil_train.methods.base import Method, ramp
from mil_train.methods.mixture import SharePrior
from mil_train.network.model import Network

ReadBags = Callable[[Sequence[Slide]], Iterator[tuple[Slide, Tensor]]]


class Mixing(Method):
    ranks = True
    """Whether it ranks patches by attention, and so must wait until that means something."""

    def __init__(
        self, network: Network, share: SharePrior, config: RivalsConfig, labelled: Sequence[Slide], read: ReadBags
    ) -> None:
        super().__init__(network, share)
        self.config, self._labelled, self._read = config, labelled, read

    def partners(self, slide: Slide, count: int, same_class: bool) -> list[tuple[Slide, Tensor]]:
        """Up to `count` random training bags of other patients."""
        others = [each for each in self._labelled if each.patient != slide.patient]
        others = [each for each in others if each.label == slide.label or not same_class]
        return list(self._read([others[index] for index in torch.randperm(len(others))[:count].tolist()]))

    @torch.no_grad()
    def key_patches(self, x: Tensor, count: int) -> Tensor:
        """[count, D]: those that the teacher attends to most, in the bag's order."""
        return x[self.teacher.bag_branch(x).attention[0].topk(count).indices.sort().values]

    def pseudo_bag(self, slide: Slide, x: Tensor) -> tuple[Tensor, list[tuple[Slide, float]]]:
        """The patches [M, D], and each slide whose label they carry, with its share."""
        raise NotImplementedError

    def labelled_loss(self, slide: Slide, x: Tensor, progress: float) -> Tensor:
        loss, network = super().labelled_loss(slide, x, progress), self.network
        if weight := self.config.weight * (ramp(progress) if self.ranks else 1):
            mixed, shares = self.pseudo_bag(slide, x)
            out = network.bag_branch(mixed)
            for source, share in shares:
                loss = loss + weight * share * network.bag.loss(out, network.target(source.label))
        return loss
