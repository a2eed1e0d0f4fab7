"""C²Aug: L = L_cls + α L_bag + β L_group (eq. 9), on two pseudo-bags seen by a student and its EMA teacher."""

import copy
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from mil_engine.cohort.slides import Slide
from mil_train.config import C2AugConfig, Config
from mil_train.methods.base import Method, follow
from mil_train.methods.c2aug.contrast import BagLoss, GroupLoss, Projections
from mil_train.methods.c2aug.cross_bag import CrossBag
from mil_train.methods.c2aug.donors import Donors
from mil_train.methods.mixture import SharePrior
from mil_train.network.model import Network


class C2Aug(Method):
    """Wraps the method that supplies L_cls and any loss on unlabelled bags: plain MIL, or CroCo."""

    def __init__(self, inner: Method, config: C2AugConfig, labelled: Sequence[Slide]) -> None:
        network = inner.network
        super().__init__(network, inner.share)
        self.inner, self.teacher, self.config = inner, inner.teacher, config
        features, width = len(network.mean), network.config.width
        self.augment = CrossBag(Donors(labelled, features, config), features, config, network.task.has_negative)
        self.heads = Projections(width, config.prototypes)
        self.teacher_heads = copy.deepcopy(self.heads).requires_grad_(False)
        self.bag_loss, self.group_loss = BagLoss(width, config), GroupLoss(width, config)

    def prepare(self, bags: Iterable[tuple[Slide, Tensor]]) -> None:
        for slide, x in bags:
            self.augment.donors.renew(slide, x)

    def labelled_loss(self, slide: Slide, x: Tensor, progress: float) -> Tensor:
        config, donors, network = self.config, self.augment.donors, self.network
        target = network.target(slide.label)
        donors.renew(slide, x)
        if config.clean_loss:  # patch pseudo-labels then come from the clean bag alone, whose patches are real
            out = network.bag_branch(self.augment(slide, x))
            loss = self.inner.labelled_loss(slide, x, progress) + network.bag.loss(out, target)
        else:
            loss, branches = self.inner.supervised(self.augment(slide, x), target, progress)
            out = branches.bag
        if not config.alpha and not config.beta:
            return loss
        with torch.no_grad():
            z_t, g_t, filled_t = self.teacher_heads(self.teacher.bag_branch(self.augment(slide, x)))
        z_s, g_s, filled_s = self.heads(out)
        l_bag: Tensor = self.bag_loss(z_s, z_t, donors.index[slide.slide_id])
        l_group: Tensor = self.group_loss(g_s, g_t, filled_s & filled_t)
        return loss + config.alpha * l_bag + config.beta * l_group

    def unlabelled_weight(self, progress: float) -> float:
        return self.inner.unlabelled_weight(progress)

    def unlabelled_loss(self, x: Tensor) -> Tensor:
        return self.inner.unlabelled_loss(x)

    def after_step(self, teacher_decay: float) -> None:
        self.inner.after_step(teacher_decay)
        follow(self.teacher_heads, self.heads, teacher_decay)


def build(network: Network, share: SharePrior, config: Config, labelled: Sequence[Slide]) -> Method:
    return C2Aug(Method(network, share), config.c2aug, labelled)
