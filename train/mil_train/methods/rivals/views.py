"""What the semi-supervised rivals share: a weak and a strong view of a bag (section 4.3 of the CroCo paper)."""

import torch
from torch import Tensor
from torch.nn.functional import dropout

from mil_train.config import RivalsConfig
from mil_train.methods.base import Supervised, ramp
from mil_train.methods.batch import Batch
from mil_train.methods.mixture import SharePrior
from mil_train.network.model import Network


class TwoViews(Supervised):
    def __init__(self, network: Network, share: SharePrior, config: RivalsConfig) -> None:
        super().__init__(network, share)
        self.config = config

    @torch.no_grad()
    def weak(self, judge: Network, batch: Batch) -> Tensor:
        """q [B, classes]: the probabilities that `judge` gives the bags with noise on their features."""
        noisy = batch.x + self.config.noise * torch.randn_like(batch.x)
        return judge.over_classes(judge.bag_branch(noisy, batch.packing).logits).softmax(1)

    def strong(self, batch: Batch) -> Tensor:
        """log Q [B, classes]: the student's, with features dropped. Dropping patches could drop the lesion."""
        out = self.network.bag_branch(dropout(batch.x, self.config.dropout), batch.packing)
        return self.network.over_classes(out.logits).log_softmax(1)

    def unlabelled_weight(self, progress: float) -> float:
        return self.config.weight * ramp(progress)
