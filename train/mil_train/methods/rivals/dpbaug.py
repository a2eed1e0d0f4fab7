"""DPBAug (Dong et al. 2025), as section 2 of the C²Aug paper describes it."""

import math

import torch

from mil_engine.cohort.slides import Slide
from mil_train.methods.batch import Sample
from mil_train.methods.rivals.mixing import Mixing

PARTNERS = 3


class DpbAug(Mixing):
    def pseudo_bag(self, sample: Sample) -> tuple[Sample, Slide, float]:
        """Equally many key patches from this bag and from three others of its class."""
        slide = sample.slide
        bags = [each.x for each in (sample, *self.partners(slide, PARTNERS, same_class=True))]
        count = math.ceil(self.config.key_share * min(map(len, bags)))
        return Sample.whole(slide, torch.cat([self.key_patches(bag, count) for bag in bags])), slide, 0
