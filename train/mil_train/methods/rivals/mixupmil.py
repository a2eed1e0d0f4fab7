"""MixupMIL (Gadermayr et al. 2023), in its intra-slide, multilinear form."""

from dataclasses import replace

import torch

from mil_engine.cohort.slides import Slide
from mil_train.methods.batch import Sample
from mil_train.methods.rivals.mixing import Mixing


class MixupMil(Mixing):
    ranks = False

    def pseudo_bag(self, sample: Sample) -> tuple[Sample, Slide, float]:
        """Some patches become (1 - α) ⊙ x_i + α ⊙ x_j, with j from the same bag and α ~ U(0, 1) for each feature."""
        x = sample.x
        chosen = torch.randperm(len(x), device=x.device)[: round(self.config.mixed_share * len(x))]
        own, other = x[chosen], x[torch.randint_like(chosen, len(x))]
        return replace(sample, x=x.index_copy(0, chosen, own.lerp(other, torch.rand_like(own)))), sample.slide, 0
