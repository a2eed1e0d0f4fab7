"""RankMix (Chen and Lu 2023): mixup of two bags of any sizes and classes, after a first stage without it."""

from torch.distributions import Beta

from mil_engine.cohort.slides import Slide
from mil_train.methods.batch import Sample
from mil_train.methods.rivals.mixing import Mixing


class RankMix(Mixing):
    def pseudo_bag(self, sample: Sample) -> tuple[Sample, Slide, float]:
        """Each bag is cut to its top k = min(n_a, n_b) patches; those and the labels are mixed by λ ~ Beta(α, α)."""
        (partner,) = self.partners(sample.slide, 1, same_class=False)
        k, share = min(len(sample.x), len(partner.x)), Beta(self.config.alpha, self.config.alpha).sample().item()
        mixed = self.key_patches(sample.x, k).lerp(self.key_patches(partner.x, k), share)
        return Sample.whole(sample.slide, mixed), partner.slide, share
