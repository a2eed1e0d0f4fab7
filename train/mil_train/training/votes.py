"""The votes of an ensemble on held-out slides, and their weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np
import torch

from mil_engine.cohort.slides import Slide
from mil_engine.core.arrays import Floats, Ints
from mil_engine.model.task import Calibration, Task
from mil_engine.validation.calibrate import fit_probabilities, spread, weigh_votes
from mil_train.cohort.store import BagStore
from mil_train.network.ensemble import Blend, vote_priors
from mil_train.network.model import Network
from mil_train.training.outcomes import weigh_for_outcome
from mil_train.training.regression import Regression
from mil_train.training.scaling import ScaledBags


def new_blend(bags: ScaledBags, slides: Sequence[Slide], task: Task, regressions: Sequence[Regression]) -> Blend:
    """With the weights still to be fitted."""
    blend = Blend(bags.store.width, task).to(bags.device).requires_grad_(False)
    blend.cuts *= math.log(median(bags.store.moments[slide.source].count for slide in slides))
    blend.regression.weight.copy_(torch.stack([each.weight for each in regressions]).mean(0))
    blend.regression.bias.copy_(torch.stack([each.bias for each in regressions]).mean(0))
    return blend


@dataclass(frozen=True)
class Judged:
    """A slide, as one member scores it."""

    votes: Floats
    """[V, classes]"""
    patch_scores: Floats


def judge_slides(
    store: BagStore, slides: Sequence[Slide], network: Network, regression: Regression, blend: Blend | None
) -> dict[Slide, Judged]:
    found = {}
    for slide, features in store.tensors(slides, network.mean.device):
        out = network.on_raw(features)
        votes = network.class_logits(out)
        if blend:
            votes = torch.cat([blend.network_votes(network, out), regression(features.mean(0, keepdim=True))])
        found[slide] = Judged(votes.cpu().numpy(), network.patch_logits(out).sigmoid().cpu().numpy())
    return found


def weigh_outcome(
    votes: Floats, slides: Sequence[Slide], task: Task, blend: Blend | None, are_held_out: bool
) -> tuple[Floats, Calibration, dict[str, float]]:
    """As `weigh`, for a risk or a score."""
    weights, bias, calibration = weigh_for_outcome(votes, slides, are_held_out)
    if not blend:
        return votes[:, 0], calibration.model_copy(update={"scale": float(weights[0]), "bias": [0.0, bias]}), {}
    blend.weights.copy_(torch.from_numpy(weights[:, None]))
    blend.bias[1], reach = bias, spread(weights[:, None] * votes)
    logits = (weights[:, None] * votes).sum(1) + np.array([0, bias])
    return (
        logits.astype(np.float32),
        calibration,
        dict(zip(vote_priors(task), (reach / reach.sum()).tolist(), strict=True)),
    )


def weigh(votes: Floats, labels: Ints, task: Task, blend: Blend | None) -> tuple[Floats, Calibration, dict[str, float]]:
    """The slides' logits, their calibration, and each vote's influence. A `blend` is fitted to need no calibration."""
    if not blend:
        return votes[:, 0], fit_probabilities(votes[:, 0], labels, task), {}
    priors = vote_priors(task)
    weights = weigh_votes(votes, list(priors.values()), labels, task)
    fitted = fit_probabilities((weights * votes).sum(1), labels, task)
    blend.weights.copy_(torch.from_numpy(fitted.scale * weights))
    blend.bias.copy_(torch.tensor(fitted.bias))
    logits, reach = fitted.scale * (weights * votes).sum(1) + fitted.bias, spread(weights * votes)
    calibration = fitted.model_copy(update={"scale": 1.0, "bias": [0.0] * len(task.classes)})
    return logits.astype(np.float32), calibration, dict(zip(priors, (reach / reach.sum()).tolist(), strict=True))
