"""C²Aug: L = L_cls + α L_bag + β L_group (eq. 9), on two pseudo-bags seen by a student and its EMA teacher."""

import copy
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from mil_train.cohort.slides import Slide
from mil_train.config import C2AugConfig
from mil_train.methods.base import Method, follow
from mil_train.methods.contrast import BagLoss, GroupLoss, Projections
from mil_train.methods.cross_bag import CrossBag
from mil_train.methods.donors import Donors


class C2Aug(Method):
    """Wraps the method that supplies L_cls and any loss on unlabelled bags: plain MIL, or CroCo."""

    def __init__(self, inner: Method, config: C2AugConfig, labelled: Sequence[Slide]) -> None:
        network = inner.network
        super().__init__(network)
        self.inner, self.config = inner, config
        features, width = len(network.mean), network.config.width
        self.augment = CrossBag(Donors(labelled, features, config), features, config, network.task.has_negative)
        self.heads = Projections(width, config.prototypes)
        self.teacher = copy.deepcopy(network).requires_grad_(False)
        self.teacher_heads = copy.deepcopy(self.heads).requires_grad_(False)
        self.bag_loss, self.group_loss = BagLoss(width, config), GroupLoss(width, config)

    def prepare(self, bags: Iterable[tuple[Slide, Tensor]]) -> None:
        for slide, x in bags:
            self.augment.donors.renew(slide, x)

    def labelled_loss(self, slide: Slide, x: Tensor) -> Tensor:
        assert slide.label is not None
        config, donors = self.config, self.augment.donors
        donors.renew(slide, x)
        out = self.network(self.augment(slide, x), self.inner.patch_trains_encoder)
        loss = self.inner.supervised(out, self.network.target(slide.label))
        if config.clean_loss:
            loss = (loss + self.inner.labelled_loss(slide, x)) / 2
        if not config.alpha and not config.beta:
            return loss
        with torch.no_grad():
            z_t, g_t, filled_t = self.teacher_heads(self.teacher.eval()(self.augment(slide, x)).bag)
        z_s, g_s, filled_s = self.heads(out.bag)
        l_bag: Tensor = self.bag_loss(z_s, z_t, donors.index[slide.slide_id])
        l_group: Tensor = self.group_loss(g_s, g_t, filled_s & filled_t)
        return loss + config.alpha * l_bag + config.beta * l_group

    def unlabelled_weight(self, progress: float) -> float:
        return self.inner.unlabelled_weight(progress)

    def unlabelled_loss(self, x: Tensor) -> Tensor:
        return self.inner.unlabelled_loss(x)

    def after_step(self) -> None:
        self.inner.after_step()
        follow(self.teacher, self.network, self.config.teacher_decay)
        follow(self.teacher_heads, self.heads, self.config.teacher_decay)
