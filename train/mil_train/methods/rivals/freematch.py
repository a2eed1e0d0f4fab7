"""FreeMatch (Wang et al. 2023) on bags: FixMatch with self-adaptive thresholds, and a fairness term.

A step has few bags, so the paper's means over a batch are moving averages here.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from mil_train.config import RivalsConfig
from mil_train.methods.batch import Batch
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

    def unlabelled_loss(self, batch: Batch) -> Tensor:
        q = self.weak(self.network, batch)
        (confidence, label), rate = q.max(1, keepdim=True), 1 - (1 - RATE) ** len(q)
        self.level.lerp_(confidence.mean(), rate)
        self.on_weak.lerp_(_tally(q).mean(1), rate)
        # τ_t(c) = MaxNorm(p̃)(c) τ_t
        confident = (confidence >= self.level * self.on_weak[0][label] / self.on_weak[0].max()).float()  # [B, 1]
        log_q = self.strong(batch)
        moves = (_tally(log_q.exp()) - self.on_strong[:, None]) * confident
        on_strong = self.on_strong + moves.sum(1) / max(BATCH, len(q))
        self.on_strong = on_strong.detach()
        fairness = _balanced(self.on_weak) @ _balanced(on_strong).log()  # L_f = -H(·, ·)
        fairness = fairness.detach().lerp(fairness, max(BATCH / len(q), 1))  # these bags' gradient, in full
        return -(log_q.gather(1, label) * confident).mean() + FAIRNESS * fairness * confident.max()


def _tally(probabilities: Tensor) -> Tensor:
    """[2, B, classes]: the probabilities, and the predictions as one-hot rows."""
    return torch.stack([probabilities, (probabilities == probabilities.amax(1, keepdim=True)).float()])


def _balanced(tally: Tensor) -> Tensor:
    """SumNorm(p / h)"""
    return normalize((tally[0] + 1e-6) / (tally[1] + 1e-6), p=1, dim=0)
