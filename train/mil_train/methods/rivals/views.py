"""What the semi-supervised rivals share: a weak and a strong view of a bag (section 4.3 of the CroCo paper)."""

import torch
from torch import Tensor
from torch.nn.functional import dropout

from mil_train.config import RivalsConfig
from mil_train.methods.base import Method, ramp
from mil_train.methods.mixture import SharePrior
from mil_train.network.model import Network


class TwoViews(Method):
    def __init__(self, network: Network, share: SharePrior, config: RivalsConfig) -> None:
        super().__init__(network, share)
        self.config = config

    @torch.no_grad()
    def weak(self, judge: Network, x: Tensor) -> Tensor:
        """q [classes]: the probabilities that `judge` gives the bag with noise on its features."""
        return judge.over_classes(judge.bag_branch(x + self.config.noise * torch.randn_like(x)).logits)[0].softmax(0)

    def strong(self, x: Tensor) -> Tensor:
        """log Q [classes]: the student's, with features dropped. Dropping patches could drop the lesion."""
        out = self.network.bag_branch(dropout(x, self.config.dropout))
        return self.network.over_classes(out.logits)[0].log_softmax(0)

    def unlabelled_weight(self, progress: float) -> float:
        return self.config.weight * ramp(progress)
