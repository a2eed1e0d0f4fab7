"""From the heads' outputs to a label, and the reasons to doubt it."""

import numpy as np

from mil_engine.backends.base import HeadOutputs
from mil_engine.core.arrays import Floats
from mil_engine.core.errors import BackendError, InputError
from mil_engine.inputs.features.bag import Bag
from mil_engine.model.bundle import Manifest
from mil_engine.model.checked import Traits, unlikeness
from mil_engine.scoring.result import Quality


def require_fit(bag: Bag, manifest: Manifest) -> list[str]:
    """Refuse a feature file that the model cannot judge. Returns doubts about one that cannot be told."""
    recipe, width = manifest.recipe, len(manifest.summary.mean)
    remedy = "score the slide itself, or extract it with `--encoder` set to this bundle"
    if bag.features.shape[1] != width:
        raise InputError(f"it has {bag.features.shape[1]} features a patch, and the model takes {width}; {remedy}")
    if recipe and bag.recipe and bag.recipe != recipe:
        raise InputError(
            f"its features are of another recipe than the model's ({bag.recipe.differences(recipe)}); {remedy}"
        )
    if differences := bag.peer.differences(manifest.peer):
        raise InputError(f"its features are of another recipe than the model's ({differences}); extract them alike")
    if recipe and bag.peer.has_other_size(recipe):
        raise InputError(f"its patches are {bag.peer.patch_um:g} µm, and the model's {recipe.patch_um:g} µm; {remedy}")
    if recipe and not bag.recipe and not manifest.recipe_stated:
        return ["the file states no recipe, so its features may not be the model's kind"]
    if bag.recipe and not recipe:
        return ["the model's recipe is unknown, so these features may not be its kind"]
    return []


def require_finite(*outputs: Floats) -> None:
    if not all(np.isfinite(values).all() for values in outputs):
        raise BackendError("the model gave NaN or infinity; try --precision fp32")


def judge(
    heads: HeadOutputs,
    manifest: Manifest,
    doubts: list[str],
    stain_depth: Floats | None,
    marks_share: float | None,
    damaged: int,
) -> tuple[str, dict[str, float], Quality]:
    """The label, the probabilities and the quality."""
    require_finite(*vars(heads).values())
    calibration, summary, classes = manifest.calibration, manifest.summary, manifest.task.classes
    probabilities = calibration.probabilities(heads.bag_logits[0])
    traits = Traits.of(heads.patch_scores, stain_depth, summary.distance(heads.feature_mean))
    reasons = [*doubts, *unlikeness(traits, summary, manifest.checked), *calibration.doubts(probabilities)]
    if damaged:
        reasons.append(f"{damaged} damaged patches were left out")
    quality = Quality(
        needs_review=bool(reasons),
        reasons=reasons,
        distance=traits.distance,
        background=traits.background.tolist(),
        stain_depth=None if stain_depth is None else stain_depth.tolist(),
        distance_limit=summary.limit,
        marks_share=marks_share,
        damaged_patches=damaged,
    )
    return classes[calibration.decide(probabilities)], dict(zip(classes, probabilities.tolist(), strict=True)), quality
