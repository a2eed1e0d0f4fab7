"""CroCo: two-level cross consistency between a bag branch and an instance branch (section 3.4 of its paper).

P is the bag branch's probability and u its normalised attention (eq. 4 and 5); p the instance branch's patch
probabilities (eq. 7) and Q their pooling. Each class has a channel, which extends the paper's binary task.
"""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as bce

from mil_train.config import CrocoConfig
from mil_train.methods.base import Supervised, ramp
from mil_train.methods.batch import Batch
from mil_train.methods.mixture import SharePrior
from mil_train.network.model import Branches, Network

MARGIN = 0.01  # keeps u from 0 and 1, where its cross entropy has no bound


class Croco(Supervised):
    def __init__(self, network: Network, share: SharePrior, config: CrocoConfig) -> None:
        super().__init__(network, share)
        self.config = config
        if config.pseudo_labels != "mixture":
            network.prevalence.fill_(0.5)  # p is a probability as it stands

    def _u(self, out: Branches) -> Tensor:
        """[N, K] logits of the normalised attention."""
        scores = out.bag.evidence
        if self.config.pseudo_labels == "min_max":
            packing = out.bag.packing
            a = out.bag.relative_attention()
            low, high = -packing.to_rows(packing.amax(-a)), packing.to_rows(packing.amax(a))
            scores = (MARGIN + (1 - 2 * MARGIN) * (a - low) / (high - low + 1e-6)).logit()
        return scores.expand(-1, out.bag.logits.shape[1])

    def _cross(self, from_bag: Tensor, from_instance: Tensor, weight: Tensor | None = None) -> Tensor:
        """Each branch's detached prediction as the other's target: BCE(p, sg u) + BCE(u, sg p), or P and Q."""
        loss = from_bag.new_zeros(())
        if self.config.directions != "instance_to_bag":
            loss = loss + bce(from_instance, from_bag.detach().sigmoid(), weight)
        if self.config.directions != "bag_to_instance":
            loss = loss + bce(from_bag, from_instance.detach().sigmoid(), weight)
        return loss

    def instance_level(self, out: Branches, batch: Batch, target: Tensor, progress: float) -> Tensor:
        """BCE(p, 0) for each class that the bag lacks, and cross supervision for the one it holds.

        Outlines, which the paper does not have, take the place of cross supervision.
        """
        u, held, weights = self._u(out), batch.packing.to_rows(target), batch.packing.weights
        p = out.patch.evidence.expand_as(u)
        known, truth = 1 - held if self.config.true_negatives else torch.zeros_like(p), torch.zeros_like(p)
        if batch.outlines:
            outlined, lesion = batch.outlines
            known, truth = known.maximum(outlined), held * lesion
        return bce(p, truth, known * weights) + self._cross(u, p, (1 - known) * weights)

    def unlabelled_weight(self, progress: float) -> float:
        return self.config.tau * (ramp(progress) if self.config.ramp else 1)

    def unlabelled_loss(self, batch: Batch) -> Tensor:
        out = self.network(batch.x, batch.packing)
        u = self._u(out)
        loss = u.new_zeros(())
        if self.config.levels != "instance":
            loss = loss + self._cross(out.bag.logits, out.patch.logits)
        if self.config.levels != "bag":
            loss = loss + self._cross(u, out.patch.evidence.expand_as(u), batch.packing.weights)
        return loss
