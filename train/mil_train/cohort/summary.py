"""What the training slides' features are like, so that a slide that is unlike them can be told."""

from collections.abc import Sequence

import numpy as np
from sklearn.covariance import ledoit_wolf_shrinkage
from sklearn.utils.extmath import randomized_svd

from mil_engine.cohort.folds import hold_out, shuffled
from mil_engine.cohort.slides import Slide
from mil_engine.model.summary import FeatureSummary, packed
from mil_train.cohort.store import BagStore, Moments

MIN_SD = 0.1  # of the median sd, or a feature that is all but constant would magnify rounding noise
MOST_DIRECTIONS = 32  # more caught no more slides of other organs
LEAST_SHRINKAGE = 0.01
FOLDS = 10


def _fitted(slides: Sequence[Moments]) -> FeatureSummary:
    """Each slide counts alike. Their means' covariance is Ledoit and Wolf's, cut to its main directions."""
    means = np.stack([each.mean for each in slides])
    sd = np.sqrt(means.var(0) + np.mean([each.variance for each in slides], axis=0))
    sd = np.maximum(sd, MIN_SD * np.median(sd[sd > 0]) if sd.any() else 1)
    offsets = (means - means.mean(0)) / sd
    count, width = min(MOST_DIRECTIONS, len(means) - 1, len(sd) - 1), len(sd)
    directions = np.zeros((0, width))
    if count and offsets.any():
        _, lengths, axes = randomized_svd(offsets, count, random_state=0)
        variances, usual = lengths**2 / len(means), np.mean(offsets**2)
        shrinkage = max(ledoit_wolf_shrinkage(offsets), LEAST_SHRINKAGE)
        others = (usual * width - variances.sum()) / (width - count)
        main, rest = ((1 - shrinkage) * each + shrinkage * usual for each in (variances, others))
        directions = axes * np.sqrt((1 - np.sqrt(rest / main)).clip(min=0))[:, None]
    draft = FeatureSummary(
        mean=means.mean(0).tolist(), sd=sd.tolist(), directions=packed(directions), usual_distance=0, limit=0
    )
    within = draft.mean_square(np.concatenate([each.offsets for each in slides]))
    return draft.model_copy(update={"patch_variance": within})


def summarise(store: BagStore, slides: Sequence[Slide]) -> tuple[FeatureSummary, dict[Slide, float]]:
    """With each slide's distance from the other patients' slides, which set the limit."""
    patients, distances = shuffled({slide.patient for slide in slides}, "summary", 0), dict[Slide, float]()
    for fold in range(min(FOLDS, len(patients))):
        rest, held = hold_out(slides, set(patients[fold::FOLDS]))
        others = _fitted([store.moments[slide.source] for slide in rest])
        for slide in held:
            distances[slide] = others.distance(store.moments[slide.source].mean, store.moments[slide.source].count)
    return _fitted([store.moments[slide.source] for slide in slides]).usual_at([*distances.values()]), distances
