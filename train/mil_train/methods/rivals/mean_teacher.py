"""Mean Teacher (Tarvainen and Valpola 2017) on bags."""

from torch import Tensor

from mil_train.methods.batch import Batch
from mil_train.methods.rivals.views import TwoViews


class MeanTeacher(TwoViews):
    def unlabelled_loss(self, batch: Batch) -> Tensor:
        """‖Q - q‖², with q from the EMA teacher."""
        return (self.strong(batch).exp() - self.weak(self.teacher, batch)).square().sum(1).mean()
