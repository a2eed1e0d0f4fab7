"""CroCo's default form: the same two levels and two directions, with targets from the EMA teacher."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as bce

from mil_engine.cohort.slides import Slide
from mil_train.config import Config
from mil_train.methods.base import Method
from mil_train.methods.c2aug.method import C2Aug
from mil_train.methods.croco.paper import Croco
from mil_train.methods.mixture import SharePrior, posterior
from mil_train.network.model import Branches, Network

# Subtyping only, where the student would otherwise just repeat its teacher: its targets are sharpened, and
# it sees each slide moved as a whole, as another stain or scanner would move it.
SHARPENING, SHIFT_SD = 2, 1.0


class MixtureCroco(Croco):
    def _patch_level(self, out: Branches, labels: Tensor, x: Tensor, progress: float, directions: str) -> Tensor:
        """The pseudo-labels supervise p, and u where they single patches out."""
        loss = labels.new_zeros(())
        if directions != "instance_to_bag":
            loss = loss + self.patch_loss(out.patch, labels, x, progress)
        if directions != "bag_to_instance" and self.network.task.has_negative:
            loss = loss + bce(out.bag.evidence + self.network.prevalence.logit(), labels)
        return loss

    def instance_level(self, out: Branches, x: Tensor, target: Tensor, progress: float) -> Tensor:
        held = target if self.config.true_negatives else torch.ones_like(target)
        return self._patch_level(out, self.pseudo_labels(x, held, progress), x, progress, "both")

    @torch.no_grad()
    def _targets(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The teacher's belief that the bag holds each class [1, K], and that each patch is of it [N, K]."""
        taught = self.teacher(x)
        if self.network.task.has_negative:
            given_class, odds = posterior(taught.patch.evidence, self.share)
            from_bag, from_instance = taught.bag.logits.sigmoid(), odds.sigmoid()
            both = (from_bag + from_instance) / 2
        else:
            given_class = torch.ones_like(x[:, :1])
            from_bag, from_instance = ((SHARPENING * branch.logits).softmax(1) for branch in (taught.bag, taught.patch))
            both = from_bag  # the instance branch is the weaker judge of a subtype
        belief = {"both": both, "bag_to_instance": from_bag, "instance_to_bag": from_instance}[self.config.directions]
        return belief, belief * given_class

    def unlabelled_loss(self, x: Tensor) -> Tensor:
        directions, levels = self.config.directions, self.config.levels
        belief, labels = self._targets(x)
        if not self.network.task.has_negative:
            x = x + SHIFT_SD * torch.randn_like(x[:1])
        out = self.network(x)
        loss = x.new_zeros(())
        if levels != "bag":
            loss = loss + self._patch_level(out, labels, x, 1, directions)
        if levels != "instance" and directions != "instance_to_bag":
            loss = loss + bce(out.patch.logits, belief)
        if levels != "instance" and directions != "bag_to_instance":
            loss = loss + bce(out.bag.logits, belief)
        return loss


def build(network: Network, share: SharePrior, config: Config, labelled: Sequence[Slide]) -> Method:
    croco = (MixtureCroco if config.croco.pseudo_labels == "mixture" else Croco)(network, share, config.croco)
    return C2Aug(croco, config.c2aug, labelled) if config.croco.c2aug else croco
