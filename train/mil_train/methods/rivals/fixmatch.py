"""FixMatch (Sohn et al. 2020) on bags."""

from torch import Tensor

from mil_train.methods.rivals.views import TwoViews


class FixMatch(TwoViews):
    def unlabelled_loss(self, x: Tensor) -> Tensor:
        """1[max q ≥ τ] H(argmax q, Q), with q from the student itself."""
        confidence, label = self.weak(self.network, x).max(0)
        return -self.strong(x)[label] * (confidence >= self.config.confidence)
