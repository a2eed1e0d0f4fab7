"""Mean Teacher (Tarvainen and Valpola 2017) on bags."""

from torch import Tensor

from mil_train.methods.rivals.views import TwoViews


class MeanTeacher(TwoViews):
    def unlabelled_loss(self, x: Tensor) -> Tensor:
        """‖Q - q‖², with q from the EMA teacher."""
        return (self.strong(x).exp() - self.weak(self.teacher, x)).square().sum()
