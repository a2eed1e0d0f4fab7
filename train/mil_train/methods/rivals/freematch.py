"""FreeMatch (Wang et al. 2023) on bags: FixMatch with self-adaptive thresholds, and a fairness term.

A step has one bag, so the paper's means over a batch are moving averages here.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from mil_train.config import RivalsConfig
from mil_train.methods.mixture import SharePrior
from mil_train.methods.rivals.views import TwoViews
from mil_train.network.model import Network

RATE = 0.01  # 1 - λ
BATCH = 32
FAIRNESS = 0.01  # w_f


class FreeMatch(TwoViews):
    level: Tensor
    """τ_t: the mean confidence on weak views."""
    on_weak: Tensor
    """[2, classes]: p̃ and h̃, the mean probabilities and the histogram of predictions."""
    on_strong: Tensor
    """p̄ and h̄: the same on the strong views of recent confident bags."""

    def __init__(self, network: Network, share: SharePrior, config: RivalsConfig) -> None:
        super().__init__(network, share, config)
        classes = len(network.task.classes)
        self.register_buffer("level", torch.tensor(1 / classes))
        self.register_buffer("on_weak", torch.full((2, classes), 1 / classes))
        self.register_buffer("on_strong", torch.full((2, classes), 1 / classes))

    def unlabelled_loss(self, x: Tensor) -> Tensor:
        q = self.weak(self.network, x)
        confidence, label = q.max(0)
        self.level.lerp_(confidence, RATE)
        self.on_weak.lerp_(_tally(q), RATE)
        if confidence < self.level * self.on_weak[0, label] / self.on_weak[0].max():  # τ_t(c) = MaxNorm(p̃)(c) τ_t
            return x.new_zeros(())
        log_q = self.strong(x)
        on_strong = self.on_strong.lerp(_tally(log_q.exp()), 1 / BATCH)
        self.on_strong = on_strong.detach()
        fairness = _balanced(self.on_weak) @ _balanced(on_strong).log()  # L_f = -H(·, ·)
        return -log_q[label] + FAIRNESS * (fairness.detach().lerp(fairness, BATCH))  # this bag's gradient, in full


def _tally(probabilities: Tensor) -> Tensor:
    return torch.stack([probabilities, one_hot(probabilities.argmax(), len(probabilities)).float()])


def _balanced(tally: Tensor) -> Tensor:
    """SumNorm(p / h)"""
    return normalize((tally[0] + 1e-6) / (tally[1] + 1e-6), p=1, dim=0)
