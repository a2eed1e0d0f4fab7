"""CroCo's default form: the same two levels and two directions, with targets from the EMA teacher."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as bce

from mil_engine.cohort.slides import Slide
from mil_train.config import Config
from mil_train.methods.base import Method
from mil_train.methods.batch import Batch
from mil_train.methods.c2aug.method import C2Aug
from mil_train.methods.croco.paper import Croco
from mil_train.methods.mixture import SharePrior, posterior
from mil_train.network.model import Branches, Network

# Subtyping only, where the student would otherwise just repeat its teacher: its targets are sharpened, and
# it sees each slide moved as a whole, as another stain or scanner would move it.
SHARPENING, SHIFT_SD = 2, 1.0


class MixtureCroco(Croco):
    def _patch_level(self, out: Branches, labels: Tensor, batch: Batch, progress: float, directions: str) -> Tensor:
        """The pseudo-labels supervise p, and u where they single patches out."""
        loss = labels.new_zeros(())
        if directions != "instance_to_bag":
            loss = loss + self.patch_loss(out.patch, labels, batch, progress)
        if directions != "bag_to_instance" and self.network.task.has_negative:
            u = (out.bag.evidence + self.network.prevalence.logit()).expand_as(labels)
            loss = loss + bce(u, labels, batch.packing.weights)
        return loss

    def instance_level(self, out: Branches, batch: Batch, target: Tensor, progress: float) -> Tensor:
        labels = self.patch_labels(batch, target, progress, self.config.true_negatives)
        return self._patch_level(out, labels, batch, progress, "both")

    @torch.no_grad()
    def _targets(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The teacher's belief that each bag holds each class [B, K], and that each patch is of it [N, K]."""
        taught = self.teacher(batch.x, batch.packing)
        if self.network.task.has_negative:
            given_class, odds = posterior(taught.patch.evidence, batch.packing, self.share)
            from_bag, from_instance = taught.bag.logits.sigmoid(), odds.sigmoid()
            both = (from_bag + from_instance) / 2
        else:
            given_class = torch.ones_like(batch.packing.weights)
            from_bag, from_instance = ((SHARPENING * branch.logits).softmax(1) for branch in (taught.bag, taught.patch))
            both = from_bag  # the instance branch is the weaker judge of a subtype
        belief = {"both": both, "bag_to_instance": from_bag, "instance_to_bag": from_instance}[self.config.directions]
        return belief, batch.packing.to_rows(belief) * given_class

    def unlabelled_loss(self, batch: Batch) -> Tensor:
        directions, levels = self.config.directions, self.config.levels
        (belief, labels), x, packing = self._targets(batch), batch.x, batch.packing
        if not self.network.task.has_negative:
            x = x + packing.to_rows(SHIFT_SD * torch.randn(packing.bags, x.shape[1], dtype=x.dtype, device=x.device))
        out = self.network(x, packing)
        loss = belief.new_zeros(())
        if levels != "bag":
            loss = loss + self._patch_level(out, labels, batch, 1, directions)
        if levels != "instance" and directions != "instance_to_bag":
            loss = loss + bce(out.patch.logits, belief)
        if levels != "instance" and directions != "bag_to_instance":
            loss = loss + bce(out.bag.logits, belief)
        return loss


def build(network: Network, share: SharePrior, config: Config, labelled: Sequence[Slide]) -> Method:
    croco = (MixtureCroco if config.croco.pseudo_labels == "mixture" else Croco)(network, share, config.croco)
    return C2Aug(croco, config.c2aug, labelled) if config.croco.c2aug else croco
