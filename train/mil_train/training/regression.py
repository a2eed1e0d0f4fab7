"""A logistic regression on a slide's mean features: a vote in the ensemble, and a first look at the lesions."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

from mil_engine.cohort.slides import Slide
from mil_engine.validation.intervals import Doubles
from mil_train.cohort.splits import Division
from mil_train.training.outcomes import ridge_weights
from mil_train.training.scaling import ScaledBags

INVERSE_PENALTIES = (0.1, 0.01, 1.0)  # the first serves where no slide is held out


@dataclass(frozen=True)
class Regression:
    weight: Tensor
    """[classes, D], on raw features."""
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return linear(features, self.weight, self.bias)


def mean_features(bags: ScaledBags, slides: Sequence[Slide]) -> Tensor:
    return torch.tensor(np.stack([bags.store.moments[slide.source].mean for slide in slides])).float().to(bags.device)


def _fit(bags: ScaledBags, slides: Sequence[Slide], inverse_penalty: float) -> Regression:
    model = LogisticRegression(C=inverse_penalty, class_weight="balanced", max_iter=1000)
    model.fit(bags.scale(mean_features(bags, slides)).cpu().double(), [slide.label for slide in slides])
    return _on_raw(bags, model.coef_, model.intercept_)


def _on_raw(bags: ScaledBags, weights: Doubles, biases: Doubles) -> Regression:
    weight, bias = (torch.tensor(each).float().to(bags.device) for each in (weights, biases))
    if len(weight) == 1:
        weight, bias = torch.cat([0 * weight, weight]), torch.cat([0 * bias, bias])
    weight = bags.damp(weight) / bags.sd
    return Regression(weight, bias - weight @ bags.mean)


def _for_outcome(bags: ScaledBags, divisions: Sequence[Division]) -> list[Regression]:
    def means(slides: Sequence[Slide]) -> Doubles:
        return np.asarray(bags.scale(mean_features(bags, slides)).cpu().double())

    found = ridge_weights(means, [(each.labelled, each.validation) for each in divisions])
    return [_on_raw(bags, each[None], np.zeros(1)) for each in found]


def fit_regressions(bags: ScaledBags, divisions: Sequence[Division]) -> list[Regression]:
    """One for each division, with the penalty that suits their held-out slides."""
    if divisions[0].labelled[0].observed:
        return _for_outcome(bags, divisions)

    def held_out_loss(regressions: list[Regression]) -> float:
        pairs = zip(regressions, divisions, strict=True)
        logits = torch.cat([regression(mean_features(bags, each.validation)) for regression, each in pairs]).cpu()
        labels = torch.tensor([slide.label for each in divisions for slide in each.validation])
        return cross_entropy(logits, labels, 1 / labels.bincount(minlength=logits.shape[1]).clamp(min=1)).item()

    fits = ([_fit(bags, each.labelled, penalty) for each in divisions] for penalty in INVERSE_PENALTIES)
    return min(fits, key=held_out_loss) if divisions[0].validation else next(fits)


def lesion_share(bags: ScaledBags, divisions: Sequence[Division], regressions: Sequence[Regression]) -> float:
    """A low estimate of the share of a positive slide's patches that show its class, from held-out slides.

    Half of a negative slide's patches score above the median of such patches. A positive slide has that much more.
    Whole slides score high or low by chance too, and a share that is too high teaches normal tissue as lesion.
    """
    patients: dict[tuple[bool, str], list[float]] = defaultdict(list)
    for division, regression in zip(divisions, regressions, strict=True):
        scores = {}
        for slide, features in bags.store.tensors(division.validation, bags.device):
            logits = regression(features)
            scores[slide] = logits[:, 1:].mean(1) - logits[:, 0]
        if negative := [values for slide, values in scores.items() if not slide.label]:
            median = torch.cat(negative).median()
            for slide, values in scores.items():
                patients[bool(slide.label), slide.patient].append((values > median).float().mean().item())
    above = [[np.mean(shares) for (its, _), shares in patients.items() if its == kind] for kind in (False, True)]
    if min(map(len, above)) < 2:
        return 0
    error = np.sqrt(sum(np.var(shares, ddof=1) / len(shares) for shares in above))
    return float(2 * (np.mean(above[True]) - np.mean(above[False]) - error))
