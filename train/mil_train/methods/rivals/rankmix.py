"""RankMix (Chen and Lu 2023): mixup of two bags of any sizes and classes, after a first stage without it."""

from torch import Tensor
from torch.distributions import Beta

from mil_engine.cohort.slides import Slide
from mil_train.methods.rivals.mixing import Mixing


class RankMix(Mixing):
    def pseudo_bag(self, slide: Slide, x: Tensor) -> tuple[Tensor, list[tuple[Slide, float]]]:
        """Each bag is cut to its top k = min(n_a, n_b) patches; those and the labels are mixed by λ ~ Beta(α, α)."""
        ((partner, other),) = self.partners(slide, 1, same_class=False)
        k, share = min(len(x), len(other)), Beta(self.config.alpha, self.config.alpha).sample().item()
        return self.key_patches(x, k).lerp(self.key_patches(other, k), share), [(slide, 1 - share), (partner, share)]
