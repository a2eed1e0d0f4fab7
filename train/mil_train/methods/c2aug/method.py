"""C²Aug: L = L_cls + α L_bag + β L_group (eq. 9), on two pseudo-bags seen by a student and its EMA teacher."""

import copy
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from mil_engine.cohort.slides import Slide
from mil_train.config import C2AugConfig, Config
from mil_train.methods.base import Average, Method, Supervised
from mil_train.methods.batch import Batch, Sample, host_rng
from mil_train.methods.c2aug.contrast import BagLoss, GroupLoss, Projections
from mil_train.methods.c2aug.cross_bag import CrossBag
from mil_train.methods.c2aug.donors import Donors
from mil_train.methods.mixture import SharePrior
from mil_train.network.model import Network
from mil_train.network.packing import uploaded


class C2Aug(Method):
    """Wraps plain MIL or CroCo, which trains the patch branch on the clean bags, whose patches are real."""

    def __init__(self, inner: Supervised, config: C2AugConfig, labelled: Sequence[Slide]) -> None:
        super().__init__()
        network = inner.network
        self.inner, self.network, self.teacher, self.config = inner, network, inner.teacher, config
        features, width = len(network.mean), network.config.width
        self.augment = CrossBag(Donors(labelled, features, config), features, config, network.task.has_negative)
        self.heads = Projections(width, config)
        self.teacher_heads = copy.deepcopy(self.heads).requires_grad_(False)
        self.bag_loss, self.group_loss = BagLoss(width, config), GroupLoss(width, config)

    def prepare(self, samples: Iterable[Sample]) -> None:
        rng = host_rng()
        for sample in samples:
            self.augment.donors.renew(sample, rng)

    def labelled_loss(self, batch: Batch, progress: float) -> Tensor:
        config, donors, network = self.config, self.augment.donors, self.network
        self.prepare(batch.samples)
        pseudo = self.augment(batch)
        out = network.bag_branch(pseudo.x, pseudo.packing)
        on_clean, rest = self.inner.supervised(batch, progress)
        loss = network.bag.loss(out, network.target(batch.slides)) + (rest + on_clean if config.clean_loss else rest)
        if not config.alpha and not config.beta:
            return loss
        with torch.no_grad():
            pseudo = self.augment(batch)
            z_t, g_t, filled_t = self.teacher_heads(self.teacher.bag_branch(pseudo.x, pseudo.packing))
        z_s, g_s, filled_s = self.heads(out)
        owners = uploaded(np.array([donors.index[slide.slide_id] for slide in batch.slides]), z_s.device)
        l_bag: Tensor = self.bag_loss(z_s, z_t, owners)
        l_group: Tensor = self.group_loss(g_s, g_t, filled_s & filled_t)
        return loss + config.alpha * l_bag + config.beta * l_group

    def unlabelled_weight(self, progress: float) -> float:
        return self.inner.unlabelled_weight(progress)

    def unlabelled_loss(self, batch: Batch) -> Tensor:
        return self.inner.unlabelled_loss(batch)

    def averages(self) -> list[Average]:
        return [*super().averages(), Average(self.teacher_heads, self.heads)]


def build(network: Network, share: SharePrior, config: Config, labelled: Sequence[Slide]) -> Method:
    return C2Aug(Supervised(network, share), config.c2aug, labelled)
