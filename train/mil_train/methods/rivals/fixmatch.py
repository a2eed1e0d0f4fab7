"""FixMatch (Sohn et al. 2020) on bags."""

from torch import Tensor

from mil_train.methods.batch import Batch
from mil_train.methods.rivals.views import TwoViews


class FixMatch(TwoViews):
    def unlabelled_loss(self, batch: Batch) -> Tensor:
        """1[max q ≥ τ] H(argmax q, Q), with q from the student itself."""
        confidence, label = self.weak(self.network, batch).max(1, keepdim=True)
        return -(self.strong(batch).gather(1, label) * (confidence >= self.config.confidence)).mean()
